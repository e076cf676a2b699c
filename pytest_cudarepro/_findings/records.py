"""The records of a ledger, and the file of a capture's findings. Each is checked as it is read."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct, field

from pytest_cudarepro._facts.calls import RankNumber, Tagged
from pytest_cudarepro._facts.sanitizers import Sink, Source

_Size = Annotated[int, Meta(ge=1, le=1 << 24)]
_Shapes = tuple[tuple[int, ...], ...]


class Process(Tagged, frozen=True):
    label: str = ""
    is_an_actor: bool = False
    test_rank: RankNumber | None = None
    """It is set for a test's own process."""
    rank: RankNumber | None = None
    """That in its latest world, which has this `size`."""
    size: _Size | None = None


class Tally(Tagged, frozen=True):
    counts: dict[str, int]


class Fault(Tagged, frozen=True):
    reason: str


class Join(Tagged, frozen=True):
    """The process has joined a world, or a group that has a store of its own."""

    index: int
    at: float
    place: str
    """What all that meet there know alike."""
    rank: RankNumber
    size: _Size


class Race(Tagged, frozen=True):
    at: float
    sort: str
    where: str | None
    problem: str
    details: tuple[str, ...]
    is_certain: bool


class Piece(Struct, frozen=True):
    """The fingerprint of what one rank sends to another, or gets. `None` is a NaN or an Inf."""

    exact: int | None = None
    linear: tuple[float | None, ...] = ()
    """The norm, and then the projections."""
    sample: tuple[int | float | None, ...] = ()


class Call(Tagged, frozen=True, kw_only=True):
    """A collective, send or receive that has ended. Its ranks are those within its group."""

    at: float
    join: int
    channel: str
    number: int
    rank: RankNumber
    size: _Size
    name: str
    where: str | None = None
    dtype: str
    item_size: int
    inputs: _Shapes = ()
    outputs: _Shapes = ()
    reduction: str | None = None
    peer: int | None = None
    limits: tuple[float, float, float] | None = None
    """The epsilon, the smallest normal value and the largest, of a floating type."""
    is_strided: bool = False
    is_ignored: bool = False
    sent: tuple[Piece, ...] | None = None
    got: tuple[Piece, ...] | None = None


class Replicas(Tagged, frozen=True, kw_only=True):
    at: float
    join: int
    channel: str
    occasion: str
    rank: RankNumber
    size: _Size
    where: str | None = None
    step: int | None = None
    """That of the optimizer, counted from 1, after which they were looked at."""
    names: tuple[str, ...]
    hashes: tuple[int, ...]


class Origin(Struct, frozen=True, kw_only=True):
    """The fields are those of its namesake in `_inprocess/sanitizers/nan/origins.py`."""

    source: Source
    op: str
    at: float
    steps: int = 0
    value: str = "a NaN"
    where: str | None = None
    lines: str = ""
    backward_of: str = ""
    is_ignored: bool = False
    call: tuple[int, str, int] | None = None
    if_it_was_meant: Origin | None = None


class Sent(Tagged, frozen=True):
    """The process has given a collective values that are not finite."""

    join: int
    channel: str
    number: int
    origin: Origin


class Arrival(Tagged, frozen=True):
    at: float
    origin: Origin
    sink: Sink
    what: str
    lines: str


Record = Process | Tally | Fault | Join | Race | Call | Replicas | Sent | Arrival


class Writer(Struct):
    """The process that has written a ledger. Its `process` follows the latest such record."""

    name: str
    process: Process = Process()


class Finding(Struct, frozen=True, kw_only=True):
    at: float
    tool: str
    variety: str
    blamed: Writer | None
    """None where the ranks differ, and none is outvoted."""
    where: str | None
    called: str | None = None
    message: str
    details: tuple[str, ...] = ()
    is_certain: bool = True
    topic: str
    """What its repeats have in common, in one process or in many."""


class Verdict(Struct, kw_only=True):
    """All that a judge has found so far."""

    findings: list[Finding] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    ledgers: list[str] = field(default_factory=list)
    """The names of those that it has read and that are still there."""
    is_final: bool = False
