"""A test's parameters, examples and variables as code that needs only torch, and has no secret."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Collection, Container, Iterator, Mapping

import torch

from pytest_cudarepro._execution.sweeps.tensor_spec import TensorSpec
from pytest_cudarepro._execution.sweeps.trial import quote_sorts_of_partial
from pytest_cudarepro._plan.markers import Env
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import is_shareable, secrets_in
from pytest_cudarepro._util.text import one_line
from pytest_cudarepro._writing.values import NotALiteral, as_code

_NAMESPACES = {
    "torch": "import torch",
    "torch.nn": "import torch",
    "torch.nn.functional": "import torch",
    "torch.nn.attention.SDPBackend": "import torch.nn.attention",
    "torch.optim": "import torch",
    "torch.distributed": "import torch",
    "torch.distributed.ReduceOp": "import torch",
}
"""Where a function, class or constant of torch's is looked for, and the import that each needs."""
_OF_PLACEMENTS = "torch.distributed.tensor"
_DEEPEST_REFERENCE = 3


class _Secret(Exception):
    """A value may be a secret. The message says what is known, as in `the value of HF_TOKEN`."""


class _HasNoCode(Exception):
    """A value is no literal, and has no name in torch or in the test's module."""


class Literals:
    """The writer of one script's values. It adds torch's types and secrets to `as_code`.

    A value that may be a secret is left for the script to look up or to work out.
    """

    def __init__(
        self, module: Mapping[str, object], written: Collection[str], words: Container[str]
    ) -> None:
        """`module` has the names of the test's module, and `written` the strings in its source.

        `words` are those of all the project's code.
        """
        self._module = module
        self._written = written
        self.secrets = secrets_in(os.environ, words)
        self.imports = {"import os", "import torch"}
        """The import statements for all that has been written so far."""
        self._variable_of_value = {}
        for name, value in os.environ.items():
            if value and value not in written and not is_shareable(name, value):
                self._variable_of_value[value] = name

    def arguments(self, arguments: Mapping[str, object]) -> list[str]:
        """The code of each keyword argument."""
        parts = []
        for name, value in arguments.items():
            try:
                parts.append(f"{name}={self._code(value)}")
            except _HasNoCode:
                text = one_line(self.secrets.hide(repr(value)))
                raise BadInput(f"{name}={text} cannot be written as code") from None
            except _Secret as secret:
                raise BadInput(
                    f"{name} holds {secret}, which may be a secret; give that value a name at the"
                    " top of the test's module, and the script will work it out for itself"
                ) from None
        return parts

    def variables(self, env: Env) -> str:
        """The code of a dict. A value that may be a secret is looked up when the script runs."""
        entries = []
        for name, value in env:
            if value is None or value in self._written or self._is_harmless(name, value):
                entries.append(f"{as_code(name)}: {as_code(value)}")
            else:
                entries.append(f"{as_code(name)}: os.environ.get({as_code(name)})")
        return "{" + ", ".join(entries) + "}"

    def _is_harmless(self, name: str, value: str) -> bool:
        return is_shareable(name, value) and not self.secrets.first_in(value)

    def _code(self, value: object) -> str:
        if type(value) is str and value in self._variable_of_value:
            return f"os.environ[{as_code(self._variable_of_value[value])}]"
        try:
            self._refuse_a_secret(value)
            return self._written_out(value)
        except _Secret:  # it is the value itself, or one of its members
            if reference := self._reference_to(value):
                return reference
            raise

    def _refuse_a_secret(self, value: object) -> None:
        if isinstance(value, bytes):
            text = value.decode(errors="replace")
        elif type(value) in (str, int):
            text = str(value)
        else:
            return
        if text in self._written:
            return
        found = self.secrets.first_in(text)
        if not found:
            return
        if found.variable:
            raise _Secret(f"the value of {found.variable} or a part of it")
        raise _Secret("a word that looks like a token or a password")

    def _reference_to(self, value: object) -> str | None:
        """A way to the value from a name of the module, such as `CONFIG["login"]`.

        The script takes along the code that defines the name.
        """
        reachable = []
        for name, candidate in self._module.items():
            if name.isidentifier() and not name.startswith("__"):
                reachable.append((name, candidate))
        for _ in range(_DEEPEST_REFERENCE):
            members: list[tuple[str, object]] = []
            for code, candidate in reachable:
                if candidate is value and not self.secrets.first_in(code):
                    return code
                members += _members(code, candidate)
            reachable = members
        return None

    def _written_out(self, value: object) -> str:
        if isinstance(value, torch.dtype | torch.memory_format | torch.layout | torch.Size):
            return repr(value)
        if isinstance(value, torch.device):
            return f"torch.device({as_code(str(value))})"
        if isinstance(value, TensorSpec):
            fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
            if not value.signed:  # the last field, and its default
                fields.pop()
            return f"TensorSpec({', '.join(map(self._code, fields))})"
        if _is_a_placement(value):
            self.imports.add(f"import {_OF_PLACEMENTS}")
            return f"{_OF_PLACEMENTS}.{quote_sorts_of_partial(repr(value))}"
        try:
            return as_code(value, self._code)
        except NotALiteral:
            return self._by_name(value)

    def _by_name(self, value: object) -> str:
        # Functions and classes have a `__name__`, and the members of enums a `name`.
        name = getattr(value, "__name__", None)
        if not name:
            name = getattr(value, "name", None)
        if isinstance(name, str):
            for namespace, statement in _NAMESPACES.items():
                known = _in_torch(f"{namespace}.{name}")
                if type(known) is type(value) and known == value:
                    self.imports.add(statement)
                    return f"{namespace}.{name}"
        for own_name, own in self._module.items():
            if own is value:
                return own_name
        raise _HasNoCode


def _is_a_placement(value: object) -> bool:
    name = type(value).__name__
    module = sys.modules.get(_OF_PLACEMENTS)
    return name in ("Replicate", "Shard", "Partial") and type(value) is getattr(module, name, None)


def _members(code: str, container: object) -> Iterator[tuple[str, object]]:
    """Each member of a plain container, after the code that reaches it."""
    if type(container) is dict:
        for key, item in container.items():
            if type(key) in (str, int):
                yield f"{code}[{as_code(key)}]", item
    elif type(container) is list or type(container) is tuple:
        for index, item in enumerate(container):
            yield f"{code}[{index}]", item


def _in_torch(dotted_name: str) -> object:
    found: object = torch
    for part in dotted_name.split(".")[1:]:
        found = getattr(found, part, None)
    return found
