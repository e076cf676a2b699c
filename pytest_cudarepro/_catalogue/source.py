"""Reading repro files without running them, so that listing needs neither torch nor pytest."""

from __future__ import annotations

import ast
import io
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_cudarepro._catalogue.constants import Constants
from pytest_cudarepro._plan import markers, names
from pytest_cudarepro._plan.markers import Mark
from pytest_cudarepro._plan.plan import Plan, make_plan
from pytest_cudarepro._util.errors import BadInput

_SPELLINGS = names.marker_spellings()
_MAX_KIB = 256
_MAX_TOKENS = 5_000
"""Of one statement. Python 3.10 crashes on a far longer chain of operators."""


@dataclass(frozen=True)
class ParsedFile:
    path: Path
    docstring: str
    tests: dict[str, Plan]


def read_folder(folder: Path) -> tuple[list[ParsedFile], list[str]]:
    """The files that can be read, and what is wrong with the others."""
    files, problems = [], []
    for path in sorted(folder.rglob("test_*.py")):
        try:
            module = _parse(path)
            tests = dict(_Reader(module).tests(module, []))
        except (MemoryError, RecursionError):  # how Python's parser gives up, too
            problems.append(f"{path.relative_to(folder)} cannot be listed: it is nested too deeply")
        except (
            BadInput,
            OSError,
            SyntaxError,
            TypeError,
            ValueError,
            tokenize.TokenError,
        ) as error:
            problems.append(f"{path.relative_to(folder)} cannot be listed: {error}")
        else:
            files.append(ParsedFile(path, ast.get_docstring(module) or "", tests))
    return files, problems


def _parse(path: Path) -> ast.Module:
    if not path.is_file() or path.stat().st_size > _MAX_KIB * 1024:
        raise BadInput(f"it is not a file of at most {_MAX_KIB} KiB")
    source, length = path.read_bytes(), 0
    for token in tokenize.tokenize(io.BytesIO(source).readline):
        length = 0 if token.type == tokenize.NEWLINE else length + 1
        if length > _MAX_TOKENS:
            raise BadInput(f"it has a statement of more than {_MAX_TOKENS:,} tokens")
    return ast.parse(source)


class _Reader:
    def __init__(self, module: ast.Module) -> None:
        self._assigned = _assignments(module)
        self._constants = Constants(self._assigned)

    def tests(
        self, scope: ast.Module | ast.ClassDef, outer: list[Mark], prefix: str = ""
    ) -> Iterator[tuple[str, Plan]]:
        pytestmark = _assignments(scope).get("pytestmark")
        inherited = self._marks([pytestmark] if pytestmark else []) + outer
        for node in scope.body:
            if isinstance(node, ast.ClassDef) and node.name.startswith("Test"):
                of_class = self._marks(node.decorator_list[::-1]) + inherited
                yield from self.tests(node, of_class, f"{prefix}{node.name}::")
            elif isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
                marks: dict[str, list[Mark]] = {}
                for mark in self._marks(node.decorator_list[::-1]) + inherited:
                    marks.setdefault(_SPELLINGS[mark.name], []).append(mark)
                arguments = {each.arg.removeprefix(names.PREFIX) for each in node.args.args}
                # Of several backends and sizes, list those that need least.
                size = (
                    min(markers.read(marks["ranks"][0], markers.ranks).sizes)
                    if "ranks" in marks
                    else None
                )
                fixtures = arguments.intersection(names.FIXTURES)
                plan = make_plan(marks, fixtures, backend="gloo", size=size)
                yield prefix + node.name, plan

    def _marks(self, nodes: list[ast.expr]) -> list[Mark]:
        marks: list[Mark] = []
        for node in nodes:
            self._constants.spend()
            call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
            is_named = isinstance(call.func, ast.Attribute | ast.Name)
            *owner, name = ast.unparse(call.func).split(".") if is_named else [""]
            if isinstance(node, ast.List | ast.Tuple):
                marks += self._marks(node.elts)
            elif isinstance(node, ast.Name) and name in self._assigned:
                marks += self._marks([self._assigned[name]])
            elif owner[-1:] == ["mark"] and name in _SPELLINGS:
                keywords: dict[str, Any] = {}
                for each in call.keywords:
                    value = self._constants.value(each.value)
                    keywords |= {each.arg: value} if each.arg else value
                arguments = tuple(map(self._constants.value, call.args))
                marks.append(Mark(name, arguments, keywords))
        return marks


def _assignments(scope: ast.Module | ast.ClassDef) -> dict[str, ast.expr]:
    return {
        target.id: node.value
        for node in scope.body
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
