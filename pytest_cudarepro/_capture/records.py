"""Format 1 of a capture. A record is checked against these types when it is read."""

from __future__ import annotations

from msgspec import Struct, field

from pytest_cudarepro._facts.calls import RankNumber, Tagged
from pytest_cudarepro._facts.raised import Chain


class Process(Tagged, frozen=True):
    """What a process is. It notes this when it starts, and again once it has a group."""

    began: float
    rank: RankNumber | None
    size: RankNumber | None
    backend: str | None
    """None until it has made its group."""
    is_launcher: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str | None] = field(default_factory=dict)


class Stack(Tagged, frozen=True):
    """Where a rank stands that makes no call. The fields are those of `Stacks`."""

    at: float
    where: str | None
    frames: tuple[str, ...]
    is_idle: bool
    """It sleeps, or waits in the standard library, and so is in no collective."""
    may_wait: bool = True
    collective: str | None = None


class Ending(Tagged, frozen=True):
    """How a process has ended, unless a signal has ended it."""

    at: float
    is_sure: bool
    """False if only its call of `sys.exit` was seen, which the program may have caught."""
    code: int = 0
    where: str | None = None
    errors: Chain = ()


Note = Process | Stack | Ending


class Job(Struct, frozen=True):
    """What one `capture` command has started."""

    format: int = 1
    command: tuple[str, ...] = ()
    ops: bool = False
    watcher: str = ""
    """The name of the command's own process."""


class Termination(Struct, frozen=True):
    """The moment at which the job was told to end. What comes later is no evidence."""

    at: float
    quiet: float
    output: int
    """The number of the first file of output after it."""
    signal: str | None = None
    """None for a stall."""


class State(Struct, frozen=True):
    """How the job stands, as its `capture` command has last saved it."""

    at: float = 0
    quiet: float = 0
    """The seconds without a call or output, until now or until the first rank ended."""
    status: int | None = None
    """The exit code, or minus the signal."""
    cut: Termination | None = None
    gone: dict[str, float] = field(default_factory=dict)
    """When each process was found dead."""
