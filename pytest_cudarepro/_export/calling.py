"""The code that sets up a test's module, its class and its own fixtures, and then calls it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent

from pytest_cudarepro._writing.rendering import Code
from pytest_cudarepro._writing.values import as_code

NAME = "run_test"
"""The name of that code's function in the script."""


@dataclass(frozen=True, kw_only=True)
class OwnFixture:
    """A fixture of the user's project, which the script takes along."""

    name: str
    function: str
    """Its function as its file defines it, such as `mesh` or `TestModel.mesh`."""
    file: Path
    arguments: tuple[str, ...]
    is_a_generator: bool


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """A `setup_method` or one of its kind, and what undoes it.

    Each is the code of a function and then of its arguments, or is empty.
    """

    set_up: tuple[str, ...] = ()
    tear_down: tuple[str, ...] = ()
    clean_up: tuple[str, ...] = ()
    """It is called last, even if the set-up has failed."""

    @property
    def functions(self) -> list[str]:
        return [*self.set_up[:1], *self.tear_down[:1]]


@dataclass(frozen=True)
class Owner:
    """The class of a test that is a method."""

    name: str
    is_of_unittest: bool


def function(
    test: str, arguments: Sequence[str], owner: Owner | None, steps: Sequence[OwnFixture | Hooks]
) -> Code:
    """`run_test`, which gets the plugin's fixtures and the test's parameters as `given`."""
    if owner is None:
        lines = []
        call_of_test = _call(test, arguments)
    elif owner.is_of_unittest:
        lines = [f"instance = {owner.name}({as_code(test)})"]
        call_of_test = "instance.debug()"  # unlike `run`, it lets the test's error through
    else:
        lines = [f"instance = {owner.name}()"]
        call_of_test = _call(f"instance.{test}", arguments)

    imports = {"from contextlib import ExitStack"}
    for step in steps:
        if isinstance(step, Hooks):
            lines += _of_hooks(step)
        else:
            code = _of_fixture(step)
            lines.append(code.text)
            imports |= code.imports
    body = indent("\n".join([*lines, call_of_test]), " " * 8)
    return Code(f"def {NAME}(**given):\n    with ExitStack() as stack:\n{body}", frozenset(imports))


def _call(callee: str, names: Sequence[str]) -> str:
    return f"{callee}({', '.join(map(_passed_on, names))})"


def _passed_on(name: str) -> str:
    return f"{name}=given[{as_code(name)}]"


def _of_fixture(fixture: OwnFixture) -> Code:
    imports = set()
    arguments = []
    for name in fixture.arguments:
        if name == "request":  # a fixture that uses more than its `param` is not exported
            arguments.append(f"request=SimpleNamespace(param=given.get({as_code(fixture.name)}))")
            imports.add("from types import SimpleNamespace")
        else:
            arguments.append(_passed_on(name))

    class_name, _, callee = fixture.function.rpartition(".")
    if class_name:
        callee = f"instance.{callee}"
    if fixture.is_a_generator:
        value = f"stack.enter_context(contextmanager({callee})({', '.join(arguments)}))"
        imports.add("from contextlib import contextmanager")
    else:
        value = f"{callee}({', '.join(arguments)})"
    return Code(f"given[{as_code(fixture.name)}] = {value}", frozenset(imports))


def _of_hooks(hooks: Hooks) -> list[str]:
    lines = []
    if hooks.clean_up:
        lines.append(f"stack.callback({', '.join(hooks.clean_up)})")
    if hooks.set_up:
        callee, *arguments = hooks.set_up
        lines.append(f"{callee}({', '.join(arguments)})")
    if hooks.tear_down:
        lines.append(f"stack.callback({', '.join(hooks.tear_down)})")
    return lines
