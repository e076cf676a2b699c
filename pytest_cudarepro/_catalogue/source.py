"""Reading repro files without running them, so that listing needs neither torch nor pytest."""

from __future__ import annotations

import ast
import io
import tokenize
from collections.abc import Iterator, Sequence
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
"""The limit for one statement. Python 3.10's `ast.parse` crashes on a far longer `1+1+...`."""
_UNREADABLE = (BadInput, OSError, SyntaxError, TypeError, ValueError, tokenize.TokenError)


@dataclass(frozen=True, kw_only=True)
class ParsedFile:
    """What the source of one repro file says."""

    path: Path
    docstring: str
    tests: dict[str, Plan]
    """The plan of each test, by its name within the file."""


def read_folder(folder: Path) -> tuple[list[ParsedFile], list[str]]:
    """The files that can be read, and what is wrong with the others."""
    files, problems = [], []
    for path in sorted(folder.rglob("test_*.py")):
        try:
            files.append(read_file(path))
        except (MemoryError, RecursionError):  # This is also how Python's parser gives up.
            problems.append(f"{path.relative_to(folder)} cannot be listed: it is nested too deeply")
        except _UNREADABLE as error:
            problems.append(f"{path.relative_to(folder)} cannot be listed: {error}")
    return files, problems


def read_file(path: Path) -> ParsedFile:
    if not path.is_file() or path.stat().st_size > _MAX_KIB * 1024:
        raise BadInput(f"it is not a file of at most {_MAX_KIB} KiB")
    source = path.read_bytes()
    _check_statement_lengths(source)
    module = ast.parse(source)
    tests = dict(_tests(module, [], Constants(_assignments(module))))
    return ParsedFile(path=path, docstring=ast.get_docstring(module) or "", tests=tests)


def _check_statement_lengths(source: bytes) -> None:
    if len(source) <= _MAX_TOKENS:  # as most repros are, and this check is half of reading one
        return
    length = 0
    for token in tokenize.tokenize(io.BytesIO(source).readline):
        length += 1
        if token.type == tokenize.NEWLINE:
            length = 0
        if length > _MAX_TOKENS:
            raise BadInput(f"it has a statement of more than {_MAX_TOKENS:,} tokens")


def _assignments(scope: ast.Module | ast.ClassDef) -> dict[str, ast.expr]:
    assigned = {}
    for node in scope.body:
        if not isinstance(node, ast.Assign):
            continue
        for target in node.targets:
            if isinstance(target, ast.Name):
                assigned[target.id] = node.value
    return assigned


def _tests(
    scope: ast.Module | ast.ClassDef, outer: list[Mark], constants: Constants
) -> Iterator[tuple[str, Plan]]:
    """The name and the plan of each test in a scope. Lists of marks have the closest first."""
    inherited = outer
    pytestmark = _assignments(scope).get("pytestmark")
    if pytestmark:
        inherited = _marks([pytestmark], constants) + outer
    for node in scope.body:
        if isinstance(node, ast.ClassDef) and node.name.startswith("Test"):
            marks = _marks(node.decorator_list[::-1], constants) + inherited
            for name, plan in _tests(node, marks, constants):
                yield f"{node.name}::{name}", plan
        elif isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
            marks = _marks(node.decorator_list[::-1], constants) + inherited
            yield node.name, _plan(node, marks)


def _plan(test: ast.FunctionDef, marks: Sequence[Mark]) -> Plan:
    by_name: dict[str, list[Mark]] = {}
    for mark in marks:
        by_name.setdefault(_SPELLINGS[mark.name], []).append(mark)
    parameters = {parameter.arg.removeprefix(names.PREFIX) for parameter in test.args.args}
    fixtures = parameters.intersection(names.FIXTURES)
    # Of several backends and sizes, list those that need least.
    size = None
    if "ranks" in by_name:
        size = min(markers.read(by_name["ranks"][0], markers.ranks).sizes)
    return make_plan(by_name, fixtures, backend="gloo", size=size)


def _marks(nodes: Sequence[ast.expr], constants: Constants) -> list[Mark]:
    """Our marks among decorators, or in the value of `pytestmark`."""
    marks = []
    for node in nodes:
        for expression in _flattened(constants.put_in(node)):
            mark = _mark(expression, constants)
            if mark:
                marks.append(mark)
    return marks


def _flattened(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, ast.List | ast.Tuple):
        for element in node.elts:
            yield from _flattened(element)
    else:
        yield node


def _mark(node: ast.expr, constants: Constants) -> Mark | None:
    if not isinstance(node, ast.Call):
        node = ast.Call(node, [], [])  # A bare marker is one without arguments.
    match node.func:
        case ast.Attribute(ast.Name("mark") | ast.Attribute(_, "mark"), name) if name in _SPELLINGS:
            return Mark(name, _arguments(node, constants), _keywords(node, constants))
    return None


def _arguments(call: ast.Call, constants: Constants) -> tuple[Any, ...]:
    arguments: list[Any] = []
    for argument in call.args:
        if isinstance(argument, ast.Starred):
            arguments.extend(constants.value(argument.value))
        else:
            arguments.append(constants.value(argument))
    return tuple(arguments)


def _keywords(call: ast.Call, constants: Constants) -> dict[str, Any]:
    keywords = {}
    for keyword in call.keywords:
        value = constants.value(keyword.value)
        if keyword.arg is None:  # It is `**value`.
            keywords.update(value)
        else:
            keywords[keyword.arg] = value
    return keywords
