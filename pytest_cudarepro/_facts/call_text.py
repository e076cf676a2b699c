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
from pytest_cudarepro._util.text import as_ranges, one_line


def layout(tensor: Tensor | Opaque) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}" if isinstance(tensor, Tensor) else tensor.what


def layouts(call: Call) -> str:
    runs = call.inputs or call.outputs
    return ", ".join(f"{count} x " * (count > 1) + layout(each) for each, count in runs)


def group(which: Group) -> str:
    if which.name == "default":
        return "the default group"
    return f"group {which.name or which.id} (ranks {one_line(as_ranges(which.members), 40)})"


def call(made: Call) -> str:
    """`all_reduce #6 of int64[2]`, or `recv #3 of float32[4] from rank 0`."""
    side = {"send": "to", "recv": "from"}.get(made.name, "with its root at")
    peer = "" if made.peer is None else f" {side} rank {made.peer}"
    tensors = f" of {layouts(made)}" if layouts(made) else ""
    for verb, splits in (("sending", made.input_splits), ("expecting", made.output_splits)):
        tensors += f", {verb} {one_line(str(list(splits)), 60)}" if splits else ""
    return f"{made.name} #{made.number}{tensors}{peer}" + f" with tag {made.tag}" * bool(made.tag)


def op(made: Op) -> str:
    arguments = (
        f"{name}=" * (position >= made.positional) + _argument(value)
        for position, (name, value) in enumerate(made.arguments.items())
    )
    return one_line(f"{made.name}({', '.join(arguments)})", 300)


def tensors_of(made: Op) -> Iterator[tuple[str, Tensor]]:
    for name, value in made.arguments.items():
        for each in value if isinstance(value, tuple) else [value]:
            if isinstance(each, Tensor):
                yield "the tensor" if name == "self" else name, each


def oddities(made: Op) -> Iterator[str]:
    """What its tensors hold that an op may not accept."""
    for name, tensor in tensors_of(made):
        if tensor.storage is not None:
            yield f"{name} has a storage of only {tensor.storage} bytes"
        known = known_elements(tensor)
        if odd := next((each for each in known if isinstance(each[1], str)), None):
            yield f"{name} has {odd[1]} at {index(odd[0], tensor.shape)}"
        elif len(known) == 1 and ("int" in tensor.dtype or tensor.extremes):
            yield f"{name} has {known[0][1]} at {index(known[0][0], tensor.shape)}"
        elif known and "int" in tensor.dtype:
            ends = (pick(known, key=lambda each: float(each[1])) for pick in (min, max))
            least, most = (f"{value} at {index(place, tensor.shape)}" for place, value in ends)
            yield f"{name} ranges from {least} to {most}"


def known_elements(tensor: Tensor) -> list[tuple[int, Element]]:
    size = math.prod(tensor.shape)
    return [each for each in (*enumerate(tensor.values or ()), *tensor.extremes) if each[0] < size]


def index(place: int, shape: Sequence[int]) -> list[int]:
    return [place // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _argument(value: Argument) -> str:
    match value:
        case tuple():
            return f"[{', '.join(map(_argument, value))}]"
        case Tensor() | Opaque():
            return layout(value)
        case Float(text) | Constant(text) | Device(text):
            return text
    return repr(value)
