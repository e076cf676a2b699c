"""Reading repro files without running them, so that listing needs neither torch nor pytest."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_cudarepro import _names
from pytest_cudarepro._errors import BadInput
from pytest_cudarepro._markers import Mark
from pytest_cudarepro._plan import Plan, make_plan

_SPELLINGS = _names.marker_spellings()
_CONSTANT_NODES = (
    *(ast.Constant, ast.Tuple, ast.List, ast.Dict, ast.Name, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.JoinedStr, ast.FormattedValue),
)


@dataclass(frozen=True)
class ReproFile:
    path: Path
    docstring: str
    tests: dict[str, Plan]


def default_folders() -> list[Path]:
    """The `repros` of the current folder, then the catalogue that came with the package."""
    package = Path(__file__).parents[1]
    packaged = package / "repros" if (package / "repros").is_dir() else package.parent / "repros"
    folders = {each.resolve(): each for each in (Path("repros"), packaged) if each.is_dir()}
    return list(folders.values()) or [Path("repros")]


def read_folder(folder: Path) -> tuple[list[ReproFile], list[str]]:
    """The files that can be read, and what is wrong with the others."""
    files, problems = [], []
    for path in sorted(folder.rglob("test_*.py")):
        try:
            module = ast.parse(path.read_bytes())
            tests = dict(_Reader(module).tests(module, {}))
        except (BadInput, OSError, SyntaxError, ValueError) as error:
            problems.append(f"{path.relative_to(folder)} cannot be listed: {error}")
        else:
            files.append(ReproFile(path, ast.get_docstring(module) or "", tests))
    return files, problems


class _Reader:
    def __init__(self, module: ast.Module) -> None:
        self._assigned = _assignments(module)

    def tests(
        self, scope: ast.Module | ast.ClassDef, outer: dict[str, Mark], prefix: str = ""
    ) -> Iterator[tuple[str, Plan]]:
        pytestmark = _assignments(scope).get("pytestmark")
        inherited = outer | self._marks([pytestmark] if pytestmark else [])
        for node in scope.body:
            if isinstance(node, ast.ClassDef) and node.name.startswith("Test"):
                marks = inherited | self._marks(node.decorator_list)
                yield from self.tests(node, marks, f"{prefix}{node.name}::")
            elif isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
                marks = inherited | self._marks(node.decorator_list)
                arguments = {each.arg.removeprefix(_names.PREFIX) for each in node.args.args}
                # Of several backends, gloo is the one that needs least.
                plan = make_plan(marks, arguments.intersection(_names.FIXTURES), backend="gloo")
                yield prefix + node.name, plan

    def _marks(self, nodes: list[ast.expr]) -> dict[str, Mark]:
        marks: dict[str, Mark] = {}
        for node in nodes:
            call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
            *owner, name = ast.unparse(call.func).split(".")
            if isinstance(node, ast.List | ast.Tuple):
                marks |= self._marks(node.elts)
            elif isinstance(node, ast.Name) and name in self._assigned:
                marks |= self._marks([self._assigned[name]])
            elif owner[-1:] == ["mark"] and name in _SPELLINGS:
                keywords: dict[str, Any] = {}
                for each in call.keywords:
                    value = self._value(each.value)
                    keywords |= {each.arg: value} if each.arg else value
                marks[_SPELLINGS[name]] = Mark(name, tuple(map(self._value, call.args)), keywords)
        return marks

    def _value(self, node: ast.expr) -> Any:
        parts = list(ast.walk(node))
        names = {part.id for part in parts if isinstance(part, ast.Name)}
        problem = f"{ast.unparse(node)} in a marker is not a literal or a constant of the module"
        if not all(isinstance(part, _CONSTANT_NODES) for part in parts):
            raise BadInput(problem)
        try:
            constants = {name: self._value(self._assigned[name]) for name in names}
            return eval(compile(ast.Expression(node), "", "eval"), {"__builtins__": {}}, constants)
        except (ArithmeticError, KeyError, RecursionError, TypeError):
            raise BadInput(problem) from None


def _assignments(scope: ast.Module | ast.ClassDef) -> dict[str, ast.expr]:
    return {
        target.id: node.value
        for node in scope.body
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
