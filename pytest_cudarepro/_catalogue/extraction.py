"""Cutting one test, with all that it refers to, out of its module."""

from __future__ import annotations

import ast
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from pytest_cudarepro._errors import BadInput

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_TENSOR_SPEC = Path(__file__).parents[1] / "_tensor_spec.py"


class Extract:
    def __init__(self, source: str, test: str, also: Collection[str]) -> None:
        """`also` has further names that the script uses, of the module or `TensorSpec`."""
        module = ast.parse(source)
        self.docstring = ast.get_docstring(module) or ""
        self.imports: list[str] = []
        self.definitions: list[str] = []
        self.names: set[str] = set()
        self._lines = source.split("\n")
        body = module.body[bool(self.docstring) :]
        tests = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == test]
        if not tests:
            raise BadInput(f"{test} is not a plain function at the top of its module")
        tests[-1].decorator_list = []
        kept = _closure(body, tests[-1], set(also))
        used = set(also).union(*map(_used, kept))
        for node in kept:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._add_import(node, used)
            else:
                for inner in ast.walk(node):
                    _check_import(inner)
                self.definitions.append(self._text(node))
            self.names |= _bound(node)
        if "TensorSpec" in used and not any(
            "class TensorSpec" in text for text in self.definitions
        ):
            spec = Extract(
                _TENSOR_SPEC.read_text(encoding="utf-8") + "def _(): TensorSpec", "_", ()
            )
            self.imports += spec.imports
            self.definitions.insert(0, spec.definitions[0])

    def _add_import(self, node: ast.Import | ast.ImportFrom, used: set[str]) -> None:
        future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
        node.names = [
            alias
            for alias in node.names
            if (future or alias.name == "*" or _name_of(alias) in used)
            and alias.name != "TensorSpec"
        ]
        _check_import(node)
        if isinstance(node, ast.Import):
            self.imports += [f"import {ast.unparse(alias)}" for alias in node.names]
        elif node.names:
            self.imports.append(ast.unparse(node))

    def _text(self, node: ast.stmt) -> str:
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
        while first > 1 and self._lines[first - 2].startswith("#") and not _is_test(node):
            first -= 1
        return "\n".join(self._lines[first - 1 : node.end_lineno])


def _closure(body: list[ast.stmt], test: ast.stmt, needed: set[str]) -> list[ast.stmt]:
    """The test, each statement that is there for its effect, and the definitions that they use."""
    kept = {test, *filter(_has_effect, body)}
    while True:
        needed = needed.union(*map(_used, kept))
        more = {node for node in body if _bound(node) & needed} - kept
        if not more:
            return [node for node in body if node in kept]
        kept |= more


def _is_test(node: ast.stmt) -> bool:
    return isinstance(node, _Function) and node.name.startswith("test")


def _has_effect(node: ast.stmt) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.module == "__future__" or node.names[0].name == "*"
    if isinstance(node, ast.If) and "__name__" in _used(node.test):
        return False
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return not _bound(node)
    return not isinstance(node, _Function | ast.ClassDef | ast.Import)


def _bound(node: ast.stmt) -> set[str]:
    if isinstance(node, _Function | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return set(map(_name_of, node.names))
    return {name.id for name in _names(node) if isinstance(name.ctx, ast.Store)}


def _used(node: ast.AST) -> set[str]:
    loaded = {name.id for name in _names(node) if not isinstance(name.ctx, ast.Store)}
    if isinstance(node, _Function):  # a fixture's argument is not the fixture's function
        outside = [*node.decorator_list, *node.args.defaults, *filter(None, node.args.kw_defaults)]
        loaded -= {each.arg for each in [*node.args.args, *node.args.kwonlyargs]}
        return loaded.union(*map(_used, outside))
    return loaded


def _names(node: ast.AST) -> Iterator[ast.Name]:
    return (each for each in ast.walk(node) if isinstance(each, ast.Name))


def _name_of(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _check_import(node: ast.AST) -> None:
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        names = [f"{module}.{alias.name}" for alias in node.names]
    else:
        return
    for name in names:
        if name.partition(".")[0] not in ("torch", *sys.stdlib_module_names):
            raise BadInput(
                f"it uses {name}, and a script may use only torch and the standard library"
            )
