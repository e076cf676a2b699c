"""A repro file as a value. A scaffold, a replay and the test of a job are all written from one."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._writing.rendering import Code, render_file
from pytest_cudarepro._writing.values import as_code

LINE_WIDTH = 100


@dataclass(frozen=True)
class Marker:
    """A marker. Its arguments are values, which are written as literals, or else `Code`."""

    name: str
    arguments: tuple[object, ...] = ()
    options: Mapping[str, object] = field(default_factory=dict, hash=False)

    def with_variables(self, variables: Mapping[str, str]) -> Marker:
        """The marker with these variables as its `env`, if there are any."""
        if not variables:
            return self
        return replace(self, options={**self.options, "env": dict(variables)})

    @property
    def written_arguments(self) -> list[str]:
        written = [_as_argument(argument) for argument in self.arguments]
        for name, value in self.options.items():
            written.append(f"{name}={_as_argument(value)}")
        return written

    @property
    def code(self) -> str:
        return f"pytest.mark.{self.name}({', '.join(self.written_arguments)})"


def _as_argument(value: object) -> str:
    if isinstance(value, Code):
        return value.text
    return as_code(value)


CONTROL = Marker("control")


def repro_marker(url: str, kind: Kind | None, match: str | None) -> Marker:
    """The `repro` marker of a new test, whose cause nobody has confirmed yet."""
    options = {"expect": kind.value if kind else None}
    if match:
        options["match"] = match
    options["cause"] = "hypothesis"
    return Marker("repro", (url,), options)


@dataclass(frozen=True, kw_only=True)
class ReproTest:
    """One test function of a repro file."""

    name: str
    marker: Marker
    fixture: str
    """The one fixture that it takes, or an empty string."""
    body: Sequence[str]
    """Its lines of code, without the function's indentation."""
    comment: str = ""
    """It stands above the test."""


@dataclass(frozen=True, kw_only=True)
class ReproFile:
    """A file for the catalogue: a docstring, the markers of the module, and its tests."""

    docstring: str
    imports: frozenset[str] = frozenset()
    """The import statements that the tests' bodies need."""
    definitions: Sequence[str] = ()
    """The lines of code that follow the imports."""
    comment: str = ""
    """It stands above the markers."""
    markers: Sequence[Marker]
    tests: Sequence[ReproTest]
    is_to_be_edited: bool = False
    """Whether each argument of a test's marker gets a line, so that more are easy to add."""

    @property
    def import_blocks(self) -> list[list[str]]:
        """The imports of the standard library and then all others, each in isort's order."""
        standard, others = [], []
        statements = sorted({*self.imports, "import pytest"})
        for statement in sorted(statements, key=lambda statement: statement.startswith("from ")):
            if statement.split()[1] in sys.stdlib_module_names:
                standard.append(statement)
            else:
                others.append(statement)
        return [block for block in (standard, others) if block]

    def render(self) -> str:
        return render_file("repro_file.py.jinja", file=self, width=LINE_WIDTH)
