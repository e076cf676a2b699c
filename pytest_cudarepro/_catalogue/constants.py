"""Reading the arguments of markers, which are literals once a module's constants are put in."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import one_line

_MAX_NODES = 100_000
_MAX_CHARACTERS = 1_000_000


class Constants:
    """The names that one module assigns, which can be put into its expressions.

    Forty constants that each name the last one twice would fill any memory. So one object serves
    a whole file, and refuses to go on once all that it has written out is too large.
    """

    def __init__(self, assigned: Mapping[str, ast.expr]) -> None:
        self._assigned = assigned
        self._nodes = 0
        self._characters = 0

    def value(self, node: ast.expr) -> Any:
        try:
            return ast.literal_eval(self.put_in(node))
        except (TypeError, ValueError):
            raise BadInput(
                f"{one_line(ast.unparse(node))} in a marker is not made of literals and the"
                " module's constants alone; write its value out"
            ) from None

    def put_in(self, node: ast.expr, within: tuple[str, ...] = ()) -> ast.expr:
        """A copy of `node` in which each constant, `*NAME` and `**NAME` is written out.

        `within` has the constants that are being written out already.
        """
        self._count(node)
        match node:
            case ast.Name(name) if name in within:
                raise BadInput(f"the constant {name} refers to itself")
            case ast.Name(name) if name in self._assigned:
                return self.put_in(self._assigned[name], (*within, name))
            case ast.Tuple() | ast.List() | ast.Set():
                return type(node)(self._elements(node.elts, within))
            case ast.Dict():
                return self._dict(node, within)
            case ast.UnaryOp(operator, operand):
                return ast.UnaryOp(operator, self.put_in(operand, within))
        return node

    def _elements(self, nodes: Sequence[ast.expr], within: tuple[str, ...]) -> list[ast.expr]:
        elements = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                elements.append(self.put_in(node, within))
                continue
            unpacked = self.put_in(node.value, within)
            if isinstance(unpacked, ast.Tuple | ast.List | ast.Set):
                elements += unpacked.elts
            else:
                elements.append(node)  # literal_eval will refuse it.
        return elements

    def _dict(self, node: ast.Dict, within: tuple[str, ...]) -> ast.Dict:
        keys: list[ast.expr | None] = []
        values = []
        for key, value in zip(node.keys, node.values, strict=True):
            written_out = self.put_in(value, within)
            if key is not None:
                keys.append(self.put_in(key, within))
                values.append(written_out)
            elif isinstance(written_out, ast.Dict):  # `**` has no key.
                keys += written_out.keys
                values += written_out.values
            else:
                keys.append(None)  # literal_eval will refuse it.
                values.append(written_out)
        return ast.Dict(keys, values)

    def _count(self, node: ast.expr) -> None:
        self._nodes += 1
        if isinstance(node, ast.Constant):
            self._characters += len(str(node.value))
        if self._nodes > _MAX_NODES or self._characters > _MAX_CHARACTERS:
            raise BadInput("its markers are too large once its constants are written out")
