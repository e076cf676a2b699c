"""Calls and ops in words."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from pytest_cudarepro._facts.calls import (
    Argument,
    Call,
    Constant,
    Device,
    Element,
    Float,
    Group,
    Op,
    Opaque,
    Tensor,
)
from pytest_cudarepro._facts.roster import Roster
from pytest_cudarepro._util.text import one_line

_ROLE_OF_THE_PEER = {"send": "to", "recv": "from"}


def layout(tensor: Tensor | Opaque) -> str:
    """`float32[2, 3]`."""
    if isinstance(tensor, Opaque):
        return tensor.what
    return f"{tensor.dtype}{list(tensor.shape)}"


def layouts(made: Call) -> str:
    """`3 x float32[2], int64[]`."""
    parts = []
    for tensor, count in made.inputs or made.outputs:
        if count > 1:
            parts.append(f"{count} x {layout(tensor)}")
        else:
            parts.append(layout(tensor))
    return ", ".join(parts)


def group(which: Group, roster: Roster) -> str:
    """`mesh_tp [2, 3]`."""
    name = one_line(which.name) or f"group {one_line(which.id)}"
    if which.is_default:
        name = "the default group"
    elif not (which.name or which.id):  # a backend that was made without `new_group`
        name = "an unnamed group"
    if not which.members:
        return name
    return f"{name} [{one_line(roster.members(which.members), 60)}]"


def call(made: Call, roster: Roster) -> str:
    """`all_reduce #6 of int64[2]`, or `recv #3 of float32[4] from rank 0`."""
    text = f"{made.name} #{made.number}"
    if tensors := layouts(made):
        text += f" of {tensors}"
    if made.input_splits:
        text += f", sending {one_line(str(list(made.input_splits)), 60)}"
    if made.output_splits:
        text += f", expecting {one_line(str(list(made.output_splits)), 60)}"
    if made.reduction not in (None, "unknown"):
        text += f" by {made.reduction}"
    if made.peer is not None:
        text += f" {_ROLE_OF_THE_PEER.get(made.name, 'with its root at')} {roster.one(made.peer)}"
    if made.tag:
        text += f" with tag {made.tag}"
    return text


def op(made: Op) -> str:
    """`aten.sum(float32[4], keepdim=True)`."""
    arguments = []
    for position, (name, value) in enumerate(made.arguments.items()):
        if position < made.positional:
            arguments.append(_argument(value))
        else:
            arguments.append(f"{name}={_argument(value)}")
    return one_line(f"{made.name}({', '.join(arguments)})", 300)


def tensors_of(made: Op) -> Iterator[tuple[str, Tensor]]:
    """Each of its tensors, with the name by which a sentence can call it."""
    for name, value in made.arguments.items():
        title = "the tensor" if name == "self" else name
        atoms = value if isinstance(value, tuple) else (value,)
        for atom in atoms:
            if isinstance(atom, Tensor):
                yield title, atom


def oddities(made: Op) -> Iterator[str]:
    """What its tensors hold that an op may not accept."""
    for name, tensor in tensors_of(made):
        if tensor.storage is not None:
            yield f"{name} has a storage of only {tensor.storage} bytes"
        known = known_elements(tensor)
        not_finite = [(place, value) for place, value in known if isinstance(value, str)]
        may_be_indices = "int" in tensor.dtype
        if not_finite:
            yield f"{name} has {_element(not_finite[0], tensor)}"
        elif len(known) == 1 and (may_be_indices or tensor.extremes):
            yield f"{name} has {_element(known[0], tensor)}"
        elif known and may_be_indices:
            least = min(known, key=lambda element: float(element[1]))
            most = max(known, key=lambda element: float(element[1]))
            yield f"{name} ranges from {_element(least, tensor)} to {_element(most, tensor)}"


def known_elements(tensor: Tensor) -> list[tuple[int, Element]]:
    """Each recorded element, after its place in row-major order."""
    size = math.prod(tensor.shape)
    recorded = [*enumerate(tensor.values or ()), *tensor.extremes]
    return [(place, value) for place, value in recorded if place < size]


def index(place: int, shape: Sequence[int]) -> list[int]:
    """The index of the element that has this place in row-major order."""
    return [place // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _element(element: tuple[int, Element], tensor: Tensor) -> str:
    place, value = element
    return f"{value} at {index(place, tensor.shape)}"


def _argument(value: Argument) -> str:
    match value:
        case tuple():
            return f"[{', '.join(map(_argument, value))}]"
        case Tensor() | Opaque():
            return layout(value)
        case Float(text) | Constant(text) | Device(text):
            return text
    return repr(value)
