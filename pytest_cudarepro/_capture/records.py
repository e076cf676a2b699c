"""Format 1 of a capture. A record is checked against these types when it is read."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

MOST_RANKS = 1 << 17
_Rank = Annotated[int, Meta(ge=0, le=MOST_RANKS)]
_Size = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
_Shape = Annotated[tuple[_Size, ...], Meta(max_length=64)]
# These become parts of a test's code.
_Name = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]{0,99}\Z")]
_Dotted = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]{0,99}\.[A-Za-z0-9_]{1,200}\Z")]
_NotFinite = Literal["nan", "inf", "-inf"]
Element = int | float | _NotFinite


class _Tagged(Struct, tag_field="is", tag=str.lower, frozen=True):
    pass


class Tensor(_Tagged, frozen=True):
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


class Float(_Tagged, frozen=True):
    text: _NotFinite


class Constant(_Tagged, frozen=True):
    name: _Name


class Device(_Tagged, frozen=True):
    type: _Name


class Opaque(_Tagged, frozen=True):
    what: str


Atom = Tensor | Float | Constant | Device | Opaque | bool | int | float | str | None
Argument = Atom | tuple[Atom, ...]


class Op(Struct, frozen=True):
    name: _Dotted
    overload: _Name
    arguments: dict[_Name, Argument]
    positional: _Size
    where: str | None = None


class Group(Struct, frozen=True):
    id: str
    name: str
    span: tuple[_Rank, _Rank, int] | None = None
    listed: tuple[_Rank, ...] = ()
    world: int = 0
    """How many default groups the job had destroyed before it."""

    def __post_init__(self) -> None:
        if self.span and not self.span[2]:
            raise ValueError("its step is 0")

    @property
    def members(self) -> Sequence[int]:
        return range(*self.span) if self.span else self.listed


class Call(Struct, frozen=True, gc=False):
    index: _Size
    """Its place among all calls of its rank."""
    at: float
    name: _Name
    group: Group
    number: _Size
    """Its place, from 1, among the group's collectives, or the sends or receives of one pair."""
    where: str | None = None
    inputs: tuple[tuple[Tensor | Opaque, _Rank], ...] = ()
    """Each layout, with the number of tensors in a row that have it."""
    outputs: tuple[tuple[Tensor | Opaque, _Rank], ...] = ()
    input_bytes: _Size = 0
    output_bytes: _Size = 0
    input_splits: tuple[int, ...] = ()
    output_splits: tuple[int, ...] = ()
    peer: _Rank | None = None
    """The root, or the other end."""
    tag: int = 0
    reduction: _Name | None = None
    """Its name in `ReduceOp`, or `unknown`. A sum has none."""
    handling: str | None = None
    """The exception that the rank was handling."""

    @property
    def is_between_two(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def channel(self) -> Hashable:
        """What its number counts in."""
        return (self.group, self.name, self.peer) if self.is_between_two else self.group


class Process(_Tagged, frozen=True):
    began: float
    rank: _Rank | None
    size: _Rank | None
    backend: str | None
    """None until it has made its group."""
    is_launcher: bool = False
    versions: dict[str, str] = {}
    variables: dict[str, str | None] = {}


class Stack(_Tagged, frozen=True):
    at: float
    where: str | None
    frames: tuple[str, ...]
    is_idle: bool
    """It sleeps, or waits in the standard library, and so is in no collective."""


class Error(Struct, frozen=True):
    type: str
    message: str
    where: str | None = None
    is_assertion: bool = False
    was_handled: bool = False
    in_distributed: bool = False
    """Whether a line of torch.distributed has raised it."""
    op: int | None = None
    """The position of the op that raised it."""
    call: int | None = None
    """The index of the collective that raised it."""


class Ending(_Tagged, frozen=True):
    at: float
    is_sure: bool
    """Otherwise the program may have caught it, and gone on."""
    code: int = 0
    where: str | None = None
    errors: tuple[Error, ...] = ()


Note = Process | Stack | Ending


class Job(Struct, frozen=True):
    """What one `capture` command has started."""

    format: int = 1
    command: tuple[str, ...] = ()
    ops: bool = False
    watcher: str = ""
    """The name of the command's own process."""


class Cut(Struct, frozen=True):
    """The moment at which the job was told to end. What comes later is no evidence."""

    at: float
    quiet: float
    output: int
    """The number of the first file of output after it."""
    signal: str | None = None
    """None for a stall."""


class State(Struct, frozen=True):
    at: float = 0
    quiet: float = 0
    """The seconds without a call or output, until now or until the first rank ended."""
    status: int | None = None
    """The exit code, or minus the signal."""
    cut: Cut | None = None
    gone: dict[str, float] = {}
    """When each process was found dead."""
