"""Which names the statements of a module bind and use, and so which of them a test needs."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

Function = ast.FunctionDef | ast.AsyncFunctionDef
Import = ast.Import | ast.ImportFrom


def needed_for(names: Iterable[str], body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """What defines these names, each statement that is there for its effect, and all they use."""
    needed = set(names)
    kept = set(filter(_has_effect, body))
    while True:
        needed.update(*map(used_names, kept))
        definitions = {node for node in body if bound_names(node) & needed}
        if definitions <= kept:
            return [node for node in body if node in kept]
        kept |= definitions


def bound_names(node: ast.stmt) -> set[str]:
    """The names to which the statement gives a value."""
    if isinstance(node, Function | ast.ClassDef):
        return {node.name}
    if isinstance(node, Import):
        return set(map(name_of, node.names))
    return {name.id for name in _names(node) if isinstance(name.ctx, ast.Store)}


def used_names(node: ast.AST) -> set[str]:
    """The names that the code may read from its module."""
    used = {name.id for name in _names(node) if not isinstance(name.ctx, ast.Store)}
    for inner in ast.walk(node):
        # `SIZES += [2]` stores a name, but needs its earlier value too.
        if isinstance(inner, ast.AugAssign) and isinstance(inner.target, ast.Name):
            used.add(inner.target.id)
    if isinstance(node, Function):
        # An argument that is named after a fixture does not refer to the fixture's function.
        arguments = node.args
        used -= {argument.arg for argument in [*arguments.args, *arguments.kwonlyargs]}
        for outside in [*node.decorator_list, *arguments.defaults, *arguments.kw_defaults]:
            if outside is not None:
                used |= used_names(outside)
    return used


def name_of(alias: ast.alias) -> str:
    """The name that an import binds: `nn` for `torch.nn as nn`, and `torch` for `torch.nn`."""
    if alias.asname:
        return alias.asname
    return alias.name.partition(".")[0]


def _has_effect(node: ast.stmt) -> bool:
    """Whether the statement matters even if no name that it binds is used."""
    if isinstance(node, ast.ImportFrom):
        return node.module == "__future__" or node.names[0].name == "*"
    if isinstance(node, ast.If) and "__name__" in used_names(node.test):
        return False
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return not bound_names(node)  # as in `os.environ["NAME"] = "1"`
    return not isinstance(node, Function | ast.ClassDef | ast.Import)


def _names(node: ast.AST) -> Iterator[ast.Name]:
    return (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))
