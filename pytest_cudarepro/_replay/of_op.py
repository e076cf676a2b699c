"""Replaying one op, and shrinking its arguments while it fails in the same way."""

from __future__ import annotations

import json
import keyword
import math
from collections.abc import Callable, Iterator
from dataclasses import replace as with_fields
from itertools import product

from msgspec.structs import replace

from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import (
    Argument,
    Atom,
    Constant,
    Device,
    Element,
    Float,
    Op,
    Opaque,
    Tensor,
)
from pytest_cudarepro._replay import tensors
from pytest_cudarepro._replay.draft import CannotReplay, Draft
from pytest_cudarepro._replay.trials import DraftTester
from pytest_cudarepro._util.secrets import Secrets

_WITH_FILES = ("aten.from_file", "aten.save")
_GPU = "cuda_device"


def without_secrets(op: Op, secrets: Secrets) -> Op:
    """An op such as `_assert_async` takes the job's own message."""
    return _changed(op, lambda atom: secrets.hide(atom) if isinstance(atom, str) else atom)


def first_draft(op: Op) -> Draft:
    if not op.name.startswith("aten.") or op.name in _WITH_FILES:
        raise CannotReplay(f"{op.name} is not one of the ops that a test can call with torch alone")
    return _draft(_small_enough(op))


def shrink(op: Op, trials: DraftTester) -> None:
    """`trials` keeps each draft that has failed as the job did."""
    op = _small_enough(op)
    if not trials.attempt(_draft(op)):
        return

    def take_first(candidates: Iterator[Op], *, with_control: bool) -> bool:
        nonlocal op
        for each in candidates:
            if each != op and trials.attempt(
                _draft(each, with_control), needs_control=with_control
            ):
                op = each
                return True
        return False

    for place in range(len(_tensors(op))):
        for plain in ({"strides": None}, {"values": None, "extremes": ()}):
            simpler = _with_tensor(op, place, replace(_tensors(op)[place], **plain))
            take_first(iter([simpler]), with_control=False)
    # The control keeps the shrinking from drifting: index 500 of 500 rows fails in 1 row too, but
    # so would index 499, which the job could use.
    has_control = take_first(_with_one_odd_element(op), with_control=True) or (
        _tamed(op) != op and trials.attempt(_draft(op, True), needs_control=True)
    )
    for size in sorted(_sizes(op) - _indexed(op), reverse=True):
        while size > 1:
            steps = [new for new in dict.fromkeys((1, 2, size // 2)) if new < size]
            smaller = [(new, each) for new in steps for each in _resized(op, size, new)]
            if not take_first((each for _, each in smaller), with_control=has_control):
                break
            size = next(new for new, each in smaller if each == op)


def _small_enough(op: Op) -> Op:
    while sum(map(tensors.elements, _tensors(op))) > tensors.MOST_ELEMENTS:
        if (size := max(_sizes(op), default=1)) == 1:
            raise CannotReplay("its tensors are too large to try")
        op = _resized(op, size, size // 2)[0]
    return op


def _tensors(op: Op) -> list[Tensor]:
    return [tensor for _, tensor in call_text.tensors_of(op)]


def _sizes(op: Op) -> set[int]:
    return {size for tensor in _tensors(op) for size in tensor.shape}


def _indexed(op: Op) -> set[int]:
    """The sizes that harmless indices may need. An op that checks none would not complain."""
    fills = [each.fill for each in _tensors(op) if type(each.fill) is int and each.fill > 1]
    return {min((size for size in _sizes(op) if size > fill), default=0) for fill in fills}


def _changed(op: Op, change: Callable[[Atom], Atom]) -> Op:
    arguments = {
        name: tuple(map(change, value)) if isinstance(value, tuple) else change(value)
        for name, value in op.arguments.items()
    }
    return replace(op, arguments=arguments)


def _with_tensor(op: Op, place: int, new: Tensor) -> Op:
    all_new = (new if number == place else each for number, each in enumerate(_tensors(op)))
    return _changed(op, lambda atom: next(all_new) if isinstance(atom, Tensor) else atom)


def _with_one_odd_element(op: Op) -> Iterator[Op]:
    """Guesses: one element is to blame, and the others could all be the nearest harmless value."""
    for place, tensor in enumerate(_tensors(op)):
        known = call_text.known_elements(tensor)
        numbers = sorted({value for _, value in known if not isinstance(value, str)})
        guesses: list[tuple[Element, Element | None]] = [
            (odd, None) for odd in ("nan", "inf", "-inf") if any(odd == v for _, v in known)
        ]
        for ends in (numbers[::-1], numbers) if numbers else ():
            guesses += [(ends[0], tame) for tame in (*ends[1:2], ends[len(ends) // 2], None)]
        for odd, tame in dict.fromkeys(each for each in guesses if each[0] != each[1]):
            element = next(each for each in known if each[1] == odd)
            yield _with_tensor(
                op, place, replace(tensor, values=None, extremes=(element,), fill=tame)
            )


def _tamed(op: Op) -> Op:
    def tame(atom: Atom) -> Atom:
        if not isinstance(atom, Tensor):
            return atom
        return replace(atom, strides=None, storage=None, values=None, extremes=())

    return _changed(op, tame)


def _resized(op: Op, size: int, new: int) -> tuple[Op, Op]:
    """With `new` for each dimension of that size, and then also in lists that hold or count it."""

    def of_tensors(atom: Atom) -> Atom:
        return _cropped(atom, size, new) if isinstance(atom, Tensor) else atom

    def of_lists(value: Argument) -> Argument:
        if not isinstance(value, tuple):
            return value
        kept = value[:new] if len(value) == size else value
        return tuple(new if type(each) is int and each == size else each for each in kept)

    smaller = _changed(op, of_tensors)
    listed = replace(smaller, arguments={n: of_lists(v) for n, v in smaller.arguments.items()})
    return listed, smaller


def _cropped(tensor: Tensor, size: int, new: int) -> Tensor:
    """The odd element stays, wherever it was."""
    shape = tuple(new if each == size else each for each in tensor.shape)

    def place_of(index: tuple[int, ...], within: tuple[int, ...]) -> int:
        return sum(at * math.prod(within[axis + 1 :]) for axis, at in enumerate(index))

    values = tensor.values
    if values and len(values) == math.prod(tensor.shape):
        values = tuple(values[place_of(at, tensor.shape)] for at in product(*map(range, shape)))
    extremes = {
        place_of(
            tuple(map(min, call_text.index(place, tensor.shape), (n - 1 for n in shape))), shape
        ): value
        for place, value in tensor.extremes
        if math.prod(shape)
    }
    return replace(tensor, shape=shape, values=values, extremes=tuple(extremes.items()))


def _draft(op: Op, with_control: bool = False) -> Draft:
    body, all_tensors = _statements(op), _tensors(op)
    odd = "; ".join(call_text.oddities(op))
    draft = Draft(
        "cuda_isolated",
        (),
        _GPU if _GPU in "".join(body) else "",
        body,
        (len(body) - 1,),
        call_text.op(op) + f", where {odd}" * bool(odd),
        holds_values=any(each.values or each.extremes for each in all_tensors),
    )
    if not with_control:
        return draft
    name = "harmless_values" if draft.holds_values else "ordinary_tensors"
    return with_fields(draft, control=_statements(_tamed(op)), control_name=name)


def _statements(op: Op) -> tuple[str, ...]:
    lines: list[str] = []
    arguments = []

    def code(name: str, value: Argument) -> str:
        match value:
            case tuple():
                return f"[{', '.join(code(f'{name}{n}', each) for n, each in enumerate(value))}]"
            case Tensor() | Opaque():
                lines.extend(tensors.statements(name, tensors.dense(value), _GPU))
                return name
            case Float(text):
                return f'float("{text}")'
            case Constant(constant):
                return f"torch.{constant}"
            case Device(kind):
                return _GPU if kind == "cuda" else json.dumps(kind)
        return json.dumps(value) if isinstance(value, str) else repr(value)

    for position, (name, value) in enumerate(op.arguments.items()):
        is_taken = keyword.iskeyword(name) or name in ("self", "input", "torch", "float", _GPU)
        text = code("tensor" if name in ("self", "input") else name + "_" * is_taken, value)
        if position >= op.positional:
            text = f'**{{"{name}": {text}}}' if keyword.iskeyword(name) else f"{name}={text}"
        arguments.append(text)
    overload = "" if op.overload == "default" else f".{op.overload}"
    if keyword.iskeyword(op.overload):
        overload = ""  # torch then picks it by the arguments
    return (*lines, f"torch.ops.{op.name}{overload}({', '.join(arguments)})")
