"""Simpler and smaller variants of a recorded op. `of_op.shrink` tries which of them still fail."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from msgspec.structs import replace

from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import Argument, Atom, Element, Op, Tensor


def tensors_of(op: Op) -> list[Tensor]:
    return [tensor for _, tensor in call_text.tensors_of(op)]


def with_atoms(op: Op, change: Callable[[Atom], Atom]) -> Op:
    """The op with `change` applied to each argument, and to each member of a list, in order."""
    arguments: dict[str, Argument] = {}
    for name, value in op.arguments.items():
        if isinstance(value, tuple):
            arguments[name] = tuple(map(change, value))
        else:
            arguments[name] = change(value)
    return replace(op, arguments=arguments)


def with_tensor(op: Op, position: int, tensor: Tensor) -> Op:
    """The op with another tensor at this position among its tensors."""
    tensors = tensors_of(op)
    tensors[position] = tensor
    in_order = iter(tensors)
    return _with_tensors(op, lambda _: next(in_order))


def tamed(op: Op) -> Op:
    """The op on ordinary tensors: contiguous, with their whole storage and with harmless values."""

    def tame(tensor: Tensor) -> Tensor:
        return replace(tensor, strides=None, storage=None, values=None, extremes=())

    return _with_tensors(op, tame)


def with_one_odd_element(op: Op) -> Iterator[Op]:
    """Guesses that one element is to blame, and that the others can all have a harmless value."""
    for position, tensor in enumerate(tensors_of(op)):
        known = call_text.known_elements(tensor)
        values = [value for _, value in known]
        for odd, harmless in _odd_and_harmless_values(values):
            element = known[values.index(odd)]
            simpler = replace(tensor, values=None, extremes=(element,), fill=harmless)
            yield with_tensor(op, position, simpler)


def _odd_and_harmless_values(values: Sequence[Element]) -> list[tuple[Element, Element | None]]:
    """Pairs of a suspect and a fill for the rest, the likeliest first. None is the usual fill."""
    guesses: list[tuple[Element, Element | None]] = []
    for not_finite in ("nan", "inf", "-inf"):
        if not_finite in values:
            guesses.append((not_finite, None))

    ascending = sorted({value for value in values if not isinstance(value, str)})
    if not ascending:
        return guesses
    for numbers in (ascending[::-1], ascending):
        extreme = numbers[0]
        # The nearest value comes first, as the control then shows where the limit lies.
        nearest = numbers[1:2]
        median = numbers[len(numbers) // 2]
        for harmless in (*nearest, median, None):
            if harmless != extreme and (extreme, harmless) not in guesses:
                guesses.append((extreme, harmless))
    return guesses


def resized(op: Op, size: int, new_size: int) -> Op:
    """The op with `new_size` for each dimension of its tensors that has `size`."""
    return _with_tensors(op, lambda tensor: _cropped(tensor, size, new_size))


def resized_with_lists(op: Op, size: int, new_size: int) -> Op:
    """As `resized`, and also in each list that holds `size`, or has that many members."""
    smaller = resized(op, size, new_size)
    arguments = dict(smaller.arguments)
    for name, value in smaller.arguments.items():
        if isinstance(value, tuple):
            arguments[name] = _resized_list(value, size, new_size)
    return replace(smaller, arguments=arguments)


def _resized_list(members: tuple[Atom, ...], size: int, new_size: int) -> tuple[Atom, ...]:
    if len(members) == size:
        members = members[:new_size]
    changed: list[Atom] = []
    for member in members:
        if type(member) is int and member == size:
            changed.append(new_size)
        else:
            changed.append(member)
    return tuple(changed)


def _with_tensors(op: Op, change: Callable[[Tensor], Tensor]) -> Op:
    def change_if_a_tensor(atom: Atom) -> Atom:
        if isinstance(atom, Tensor):
            return change(atom)
        return atom

    return with_atoms(op, change_if_a_tensor)


def _cropped(tensor: Tensor, size: int, new_size: int) -> Tensor:
    """A corner of the tensor. An extreme that lies outside it moves to the nearest place inside."""
    sides = list(tensor.shape)
    for axis, side in enumerate(sides):
        if side == size:
            sides[axis] = new_size
    shape = tuple(sides)

    values = tensor.values
    if values and len(values) == math.prod(tensor.shape):
        corner = product(*map(range, shape))
        values = tuple(values[_place_of(index, tensor.shape)] for index in corner)

    extremes = {}
    if 0 not in shape:
        for place, value in tensor.extremes:
            index = call_text.index(place, tensor.shape)
            inside = [min(at, side - 1) for at, side in zip(index, shape, strict=True)]
            extremes[_place_of(inside, shape)] = value
    return replace(tensor, shape=shape, values=values, extremes=tuple(extremes.items()))


def _place_of(index: Sequence[int], shape: Sequence[int]) -> int:
    """An element's place in row-major order."""
    place = 0
    for at, side in zip(index, shape, strict=True):
        place = place * side + at
    return place
