"""Collectives and ops, with their tensors. These types are also a part of a capture's format."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from pytest_cudarepro._facts.members import MOST_RANKS

RankNumber = Annotated[int, Meta(ge=0, le=MOST_RANKS)]


_Size = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]


_Shape = Annotated[tuple[_Size, ...], Meta(max_length=64)]


# These become parts of a test's code.
_Name = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]{0,99}\Z")]


_Dotted = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]{0,99}\.[A-Za-z0-9_]{1,200}\Z")]


_NotFinite = Literal["nan", "inf", "-inf"]


Element = int | float | _NotFinite


class Tagged(Struct, tag_field="is", tag=str.lower, frozen=True):
    """In JSON, its field `is` has the name of its class."""


class Tensor(Tagged, frozen=True):
    """A tensor's layout, and perhaps some of its values."""

    dtype: _Name
    shape: _Shape
    device: _Name = "cpu"
    strides: _Shape | None = None
    """Only if it is not contiguous."""
    storage: _Size | None = None
    """Its bytes, only if they are too few for the tensor."""
    values: tuple[Element, ...] | None = None
    extremes: tuple[tuple[_Size, Element], ...] = ()
    """Some elements of a larger tensor, each after its place in row-major order."""
    fill: Element | None = None
    """What a replay gives all other elements."""


class Float(Tagged, frozen=True):
    text: _NotFinite


class Constant(Tagged, frozen=True):
    name: _Name


class Device(Tagged, frozen=True):
    type: _Name


class Opaque(Tagged, frozen=True):
    what: str


Atom = Tensor | Float | Constant | Device | Opaque | bool | int | float | str | None


Argument = Atom | tuple[Atom, ...]


class Op(Struct, frozen=True):
    """One call of a compute op, such as `aten.embedding`."""

    name: _Dotted
    overload: _Name
    arguments: dict[_Name, Argument]
    positional: _Size
    where: str | None = None


class Group(Struct, frozen=True):
    """A process group. Its members are a `span`, as for `range`, or else are `listed`."""

    id: str
    name: str
    span: tuple[RankNumber, RankNumber, int] | None = None
    listed: tuple[RankNumber, ...] = ()
    world: int = 0
    """How many default groups the job had destroyed before it."""

    def __post_init__(self) -> None:
        if self.span and not self.span[2]:
            raise ValueError("its step is 0")

    @property
    def members(self) -> Sequence[int]:
        if self.span:
            return range(*self.span)
        return self.listed

    @property
    def is_default(self) -> bool:
        return self.name == "default"


class Membership(Tagged, frozen=True):
    """A process's place in a world, or in a group that has met at a store of its own."""

    at: float
    store: str
    """The same for all members. It is empty where that is not known."""
    rank: RankNumber
    size: RankNumber
    group: str | None = None
    """The group's id. None for a world."""
    world: int = 0
    """For a world, as `Group.world`."""


class Call(Struct, frozen=True, gc=False):
    """One rank's call of a collective, a send or a receive."""

    index: _Size
    """Its place among all calls of its rank."""
    at: float
    name: _Name
    group: Group
    number: _Size
    """Its place, from 1, among the group's collectives, or the sends or receives of one pair."""
    where: str | None = None
    inputs: tuple[tuple[Tensor | Opaque, RankNumber], ...] = ()
    """Each layout, with the number of tensors in a row that have it."""
    outputs: tuple[tuple[Tensor | Opaque, RankNumber], ...] = ()
    input_bytes: _Size = 0
    output_bytes: _Size = 0
    input_splits: tuple[int, ...] = ()
    output_splits: tuple[int, ...] = ()
    peer: RankNumber | None = None
    """The root, or the other end."""
    tag: int = 0
    reduction: _Name | None = None
    """Its name in `ReduceOp`, or `unknown`. A sum has none."""
    handling: str | None = None
    """The exception that the rank was handling."""
    was_refused: bool = False
    """The backend has raised an error at once, so the next call has the same number."""

    @property
    def is_between_two(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def channel(self) -> Hashable:
        """What its number counts in."""
        if self.is_between_two:
            return self.group, self.name, self.peer
        return self.group

    @property
    def is_on_a_gpu(self) -> bool:
        """Such a call returns at once, and its rank blocks at whatever next needs the GPU."""
        layouts = [layout for layout, _ in self.inputs + self.outputs]
        return any(isinstance(layout, Tensor) and layout.device != "cpu" for layout in layouts)

    @property
    def dtypes(self) -> frozenset[str]:
        layouts = [layout for layout, _ in self.inputs + self.outputs]
        return frozenset(layout.dtype for layout in layouts if isinstance(layout, Tensor))
