"""What a Triton kernel reads and writes, as far as its source tells. This needs no Triton.

Each value in the source is followed as far as the addresses need: which of the kernel's arguments
it may point into, and whether it is zero, or the argument itself, in the first program's first
lane. The statements are taken once and in order, which is the first round of each loop.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import NamedTuple

from pytest_cudarepro._inprocess.sanitizers.extents import FIRST, MAYBE, SOME

_DEEPEST_CALL = 8
_ZERO_AT_FIRST = ("program_id", "zeros", "zeros_like")
_KEEP_THEIR_FIRST_ARGUMENT = (
    *("arange", "to", "cast", "multiple_of", "max_contiguous", "max_constancy", "reshape"),
    *("expand_dims", "broadcast_to"),
)


class Touch(NamedTuple):
    argument: str
    writes: bool


class _Value(NamedTuple):
    bases: frozenset[str] = frozenset()
    """The arguments that may be the pointer in it."""
    starts: frozenset[str] = frozenset()
    """Those among them to which nothing has been added at first."""
    is_zero: bool = False
    is_a_choice: bool = False
    """It points into one of its bases, and which one is not known."""


def touches_of(
    kernel: FunctionType, function_of: Callable[[object], FunctionType | None]
) -> dict[Touch, int]:
    """The extent of each. `function_of` gives the function behind a value with `@triton.jit`."""
    touches: dict[Touch, int] = {}
    names = list(inspect.signature(kernel).parameters)
    values = {name: _Value(frozenset([name]), frozenset([name])) for name in names}
    try:
        _Body(kernel, values, touches, function_of, depth=0, is_conditional=False).run()
    except (OSError, SyntaxError):  # its source is gone
        return {Touch(name, True): MAYBE for name in names}
    return touches


class _Body:
    """One call of a kernel, or of a function that it calls."""

    def __init__(
        self,
        function: FunctionType,
        values: dict[str, _Value],
        touches: dict[Touch, int],
        function_of: Callable[[object], FunctionType | None],
        *,
        depth: int,
        is_conditional: bool,
    ) -> None:
        self._function = function
        self._values = values
        self._touches = touches
        self._function_of = function_of
        self._depth = depth
        self._is_conditional = is_conditional
        self._returned: list[_Value] = []

    def run(self) -> _Value:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(self._function))).body
        assert isinstance(definition, ast.FunctionDef)
        self._run_all(definition.body)
        return _either(self._returned)

    def _run_all(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._run(statement)

    def _run(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                for target, value in zip(targets, list(map(self._evaluate, values)), strict=False):
                    self._assign(target, value)
            case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target) if statement.value:
                self._assign(target, self._evaluate(statement.value))
            case ast.AugAssign(target=target, op=operator, value=operand):
                left, right = self._evaluate(target), self._evaluate(operand)
                self._assign(target, _combined(left, operator, right))
            case ast.For(iter=ast.Call(args=bounds)):
                is_zero = len(bounds) == 1 or (bool(bounds) and self._evaluate(bounds[0]).is_zero)
                self._assign(statement.target, _Value(is_zero=is_zero))
                self._run_all(statement.body)
            case ast.If() | ast.While():
                self._run_branches(statement)
            case ast.Return(value=ast.expr() as value):
                self._returned.append(self._evaluate(value))
            case ast.Expr(value=value):
                self._evaluate(value)
            case ast.For(body=body) | ast.With(body=body):
                self._run_all(body)

    def _run_branches(self, statement: ast.If | ast.While) -> None:
        self._evaluate(statement.test)
        was_conditional, before = self._is_conditional, self._values
        self._is_conditional = True
        outcomes = []
        for branch in (statement.body, statement.orelse):
            self._values = dict(before)
            self._run_all(branch)
            outcomes.append(self._values)
        self._is_conditional = was_conditional
        self._values = {}
        for name in outcomes[0].keys() | outcomes[1].keys():
            self._values[name] = _either([values[name] for values in outcomes if name in values])

    def _assign(self, target: ast.expr, value: _Value) -> None:
        if isinstance(target, ast.Name):
            self._values[target.id] = value
        elif isinstance(target, ast.Tuple):
            for part in target.elts:
                self._assign(part, _Value(value.bases, is_a_choice=True))

    def _evaluate(self, node: ast.expr) -> _Value:
        match node:
            case ast.Name(id=name):
                return self._values.get(name, _Value())
            case ast.Constant(value=constant):
                return _Value(is_zero=constant == 0)
            case ast.BinOp():
                return _combined(self._evaluate(node.left), node.op, self._evaluate(node.right))
            case ast.Subscript(value=value):
                return self._evaluate(value)
            case ast.Call():
                return self._call(node)
        parts = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        bases = _either(list(map(self._evaluate, parts))).bases
        if isinstance(node, ast.IfExp | ast.Tuple | ast.List):
            return _Value(bases, is_a_choice=True)
        return _Value()

    def _call(self, call: ast.Call) -> _Value:
        given = list(map(self._evaluate, call.args))
        named = {word.arg or "": self._evaluate(word.value) for word in call.keywords}
        callee = self._function_of(self._global(call.func))
        if callee and self._depth < _DEEPEST_CALL and not callee.__module__.startswith("triton."):
            values = dict(zip(inspect.signature(callee).parameters, given, strict=False), **named)
            return _Body(
                callee,
                values,
                self._touches,
                self._function_of,
                depth=self._depth + 1,
                is_conditional=self._is_conditional,
            ).run()

        name = getattr(call.func, "id", "")
        if isinstance(call.func, ast.Attribute):
            name = call.func.attr
            if self._global(call.func.value) is None:  # it is a method
                given.insert(0, self._evaluate(call.func.value))
        everything = [*given, *named.values()]
        first = named.get("pointer") or named.get("base") or next(iter(everything), _Value())
        return self._built_in(name, first, everything)

    def _built_in(self, name: str, first: _Value, everything: list[_Value]) -> _Value:
        if name in ("load", "gather") or name.startswith("atomic_"):
            self._touch(first, writes=False)
        if name in ("store", "scatter") or name.startswith("atomic_"):
            self._touch(first, writes=True)
        if name in _ZERO_AT_FIRST:
            return _Value(is_zero=True)
        if name in _KEEP_THEIR_FIRST_ARGUMENT:
            return first
        if name in ("make_block_ptr", "advance", "make_tensor_descriptor"):
            return first._replace(starts=frozenset())
        if name == "where":
            return _either(everything[1:])._replace(starts=frozenset())
        return _Value()

    def _touch(self, pointer: _Value, *, writes: bool) -> None:
        for argument in pointer.bases:
            extent = FIRST if argument in pointer.starts else SOME
            if self._is_conditional or pointer.is_a_choice:
                extent = MAYBE
            touch = Touch(argument, writes)
            self._touches[touch] = max(extent, self._touches.get(touch, MAYBE))

    def _global(self, node: ast.expr) -> object:
        """What a dotted name means, unless it begins with a variable of the function."""
        if isinstance(node, ast.Attribute):
            return getattr(self._global(node.value), node.attr, None)
        if isinstance(node, ast.Name) and node.id not in self._values:
            nonlocals = inspect.getclosurevars(self._function).nonlocals
            return nonlocals.get(node.id, self._function.__globals__.get(node.id))
        return None


def _combined(left: _Value, operator: ast.operator, right: _Value) -> _Value:
    if isinstance(operator, ast.Add | ast.Sub):
        if right.is_zero:
            return left
        if left.is_zero and isinstance(operator, ast.Add):
            return right
        return _Value(left.bases | right.bases, is_a_choice=left.is_a_choice or right.is_a_choice)
    if isinstance(operator, ast.Mult):
        return _Value(is_zero=left.is_zero or right.is_zero)
    return _Value(is_zero=left.is_zero and isinstance(operator, ast.FloorDiv | ast.Mod))


def _either(values: Sequence[_Value]) -> _Value:
    if not values:
        return _Value()
    return _Value(
        bases=frozenset().union(*(value.bases for value in values)),
        starts=frozenset.intersection(*(value.starts for value in values)),
        is_zero=all(value.is_zero for value in values),
        is_a_choice=any(one.is_a_choice or one.bases != values[0].bases for one in values),
    )
