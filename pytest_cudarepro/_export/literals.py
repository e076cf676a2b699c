"""A test's parameters, examples and variables as code that needs only torch, and has no secret."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Collection, Container, Iterable, Iterator, Mapping

import torch

from pytest_cudarepro._execution.sweeps.tensor_spec import TensorSpec
from pytest_cudarepro._plan.markers import Env
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import is_shareable, secrets_in
from pytest_cudarepro._util.text import one_line

_NAMESPACES = (
    "torch",
    "torch.nn",
    "torch.nn.functional",
    "torch.nn.attention.SDPBackend",
    "torch.optim",
    "torch.distributed",
    "torch.distributed.ReduceOp",
)
_DEEPEST_REFERENCE = 3


class _Secret(Exception):
    """Its message says what is known of it, as in `the value of HF_TOKEN`."""


class Literals:
    """Writes values out. One that may be a secret is left for the script to look up or work out."""

    def __init__(
        self, module: Mapping[str, object], written: Collection[str], words: Container[str]
    ) -> None:
        """`module` has the names of the test's module, and `written` the strings in its source.

        `words` are those of all the project's code.
        """
        self._module, self._written = module, written
        self.secrets = secrets_in(os.environ, words)
        self._variable_of = {
            value: name
            for name, value in os.environ.items()
            if value and value not in written and not is_shareable(name, value)
        }

    def arguments(self, arguments: Mapping[str, object]) -> list[str]:
        parts = []
        for name, value in arguments.items():
            try:
                parts.append(f"{name}={self._code(value)}")
            except ValueError:
                text = one_line(self.secrets.hide(repr(value)))
                raise BadInput(f"{name}={text} cannot be written as code") from None
            except _Secret as secret:
                raise BadInput(
                    f"{name} holds {secret}, which may be a secret; give that value a name at the"
                    " top of the test's module, and the script will work it out for itself"
                ) from None
        return parts

    def variables(self, env: Env) -> str:
        """A value from elsewhere than the test's source may be a secret, so it is looked up."""
        entries = []
        for name, value in env:
            if value is None or value in self._written or self._is_harmless(name, value):
                entries.append(f"{name!r}: {value!r}")
            else:
                entries.append(f"{name!r}: os.environ.get({name!r})")
        return f"{{{', '.join(entries)}}}"

    def _is_harmless(self, name: str, value: str) -> bool:
        return is_shareable(name, value) and not self.secrets.first_in(value)

    def _code(self, value: object) -> str:
        if type(value) is str and value in self._variable_of:
            return f"os.environ[{self._variable_of[value]!r}]"
        try:
            self._check(value)
            return self._literal(value)
        except _Secret:
            if reference := self._reference_to(value):
                return reference
            raise

    def _check(self, value: object) -> None:
        if isinstance(value, bytes):
            text = value.decode(errors="replace")
        elif type(value) in (str, int):
            text = str(value)
        else:
            return
        if text in self._written or not (found := self.secrets.first_in(text)):
            return
        if found.variable:
            raise _Secret(f"the value of {found.variable} or a part of it")
        raise _Secret("a word that looks like a token or a password")

    def _reference_to(self, value: object) -> str | None:
        """Such as `CONFIG['login']`. The script takes along the code that defines the name."""
        named = [
            (name, each)
            for name, each in self._module.items()
            if name.isidentifier() and not name.startswith("__")
        ]
        for _ in range(_DEEPEST_REFERENCE):
            for code, each in named:
                if each is value and not self.secrets.first_in(code):
                    return code
            named = [member for code, each in named for member in _members(code, each)]
        return None

    def _literal(self, value: object) -> str:
        def joined(values: Iterable[object]) -> str:
            return ", ".join(map(self._code, values))

        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or type(value) in (bool, int, float, str, bytes, range, slice):
            return repr(value)
        if isinstance(value, torch.dtype | torch.memory_format | torch.layout | torch.Size):
            return repr(value)
        if isinstance(value, torch.device):
            return f'torch.device("{value}")'
        if type(value) is list:
            return f"[{joined(value)}]"
        if type(value) is tuple:
            return f"({joined(value)}{',' * (len(value) == 1)})"
        if type(value) is set:
            return f"{{{joined(value)}}}" if value else "set()"
        if type(value) is dict:
            items = (f"{self._code(key)}: {self._code(item)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        if isinstance(value, TensorSpec):
            fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return f"TensorSpec({joined(fields)})"
        return _by_name(value, self._module)


def _members(code: str, container: object) -> Iterator[tuple[str, object]]:
    if type(container) is dict:
        for key, item in container.items():
            if type(key) in (str, int):
                yield f"{code}[{key!r}]", item
    elif type(container) is list or type(container) is tuple:
        for index, item in enumerate(container):
            yield f"{code}[{index}]", item


def _by_name(value: object, module: Mapping[str, object]) -> str:
    name = getattr(value, "__name__", None) or getattr(value, "name", None)
    for path in _NAMESPACES if isinstance(name, str) else ():
        known: object = torch
        for part in f"{path}.{name}".split(".")[1:]:
            known = getattr(known, part, None)
        if type(known) is type(value) and known == value:
            return f"{path}.{name}"
    for own_name, own in module.items():
        if own is value:
            return own_name
    raise ValueError
