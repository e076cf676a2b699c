"""Finding the fixtures that an exported script must stand in for, or take along."""

from __future__ import annotations

import ast
import inspect
import sysconfig
import textwrap
from collections.abc import Callable, Container, Sequence
from pathlib import Path

import pytest

from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._export import xunit
from pytest_cudarepro._export.calling import Hooks, OwnFixture
from pytest_cudarepro._export.exportable import FIXTURES
from pytest_cudarepro._plan.names import PREFIX
from pytest_cudarepro._util.errors import BadInput

_Function = Callable[..., object]


class NeededFixtures:
    """The fixtures of one test, sorted by what its script does about them.

    A plugin's fixture is left out if nothing takes its value. Otherwise it raises `BadInput`,
    unless the script has a stand-in for it.
    """

    def __init__(
        self, item: pytest.Function, arguments: Sequence[str], ours: frozenset[str]
    ) -> None:
        """`ours` are the names that mean this plugin's fixtures, and not the project's own."""
        self._item = item
        self._ours = ours
        self.stand_ins: dict[str, str] = {}
        """Those that the script imitates, each with its name in `FIXTURES`."""
        self.steps: dict[str, OwnFixture | Hooks] = {}
        """The project's own fixtures and set-up functions, in pytest's order."""
        initial = pytest_api.fixture_functions(item)
        in_order = [name for name in item.fixturenames if name in initial]
        self._add(in_order, arguments, requested_by=())

    def _add(
        self, names: Sequence[str], arguments: Container[str], requested_by: tuple[str, ...]
    ) -> None:
        """`arguments` are the names whose value is used, and not only their effect."""
        for name, function in pytest_api.fixture_functions(self._item, names).items():
            short_name = name.removeprefix(PREFIX)
            is_pytests = function is not None and function.__module__.startswith("_pytest.")
            hooks = xunit.hooks_behind(name, self._item)
            if hooks:
                self.steps[name] = hooks
            elif short_name in FIXTURES and (short_name in self._ours or is_pytests):
                if name in arguments:
                    self.stand_ins[name] = short_name
            elif function is None:
                raise BadInput(f"it uses the fixture {name}")
            # A fixture that asks for its own name means one that it overrides.
            elif not (is_pytests or _is_installed(function) or name in requested_by):
                self._add_own(name, function, requested_by)
            elif name in arguments:
                raise BadInput(f"it uses the fixture {name}")

    def _add_own(self, name: str, function: _Function, requested_by: tuple[str, ...]) -> None:
        arguments = []
        for parameter in inspect.signature(function).parameters.values():
            if parameter.default is parameter.empty and parameter.name != "self":
                arguments.append(parameter.name)

        needs_request = "request" in arguments and _uses_more_than_param(function)
        is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        is_nested = "<locals>" in function.__qualname__
        if needs_request or is_async or is_nested:
            raise BadInput(f"it uses the fixture {name}, which needs pytest itself")

        dependencies = [argument for argument in arguments if argument != "request"]
        self._add(dependencies, arguments, (*requested_by, name))
        if name not in self.steps:
            self.steps[name] = OwnFixture(
                name=name,
                function=function.__qualname__,
                file=Path(inspect.getfile(function)),
                arguments=tuple(arguments),
                is_a_generator=inspect.isgeneratorfunction(function),
            )


def _uses_more_than_param(function: _Function) -> bool:
    """Whether it uses `request` other than as `request.param`, which a script can imitate."""
    # A method is indented, and a string in it may keep `textwrap.dedent` from undoing that.
    source = "if True:\n" + textwrap.indent(inspect.getsource(function), " ")
    nodes = list(ast.walk(ast.parse(source)))
    before_param = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr == "param":
            before_param.add(node.value)
    for node in nodes:
        if isinstance(node, ast.Name) and node.id == "request" and node not in before_param:
            return True
    return False


def _is_installed(function: _Function) -> bool:
    """Whether a fixture is that of some plugin, rather than the project's."""
    file = inspect.getfile(function)
    return file.startswith(sysconfig.get_path("purelib")) or "site-packages" in file
