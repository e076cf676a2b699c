"""The format of a capture. A record is checked against these types when it is read.

Format 2 has only added to format 1, so each later field has a default.
"""

from __future__ import annotations

from msgspec import Struct, field

from pytest_cudarepro._facts.calls import RankNumber, Tagged
from pytest_cudarepro._facts.raised import Chain


class Process(Tagged, frozen=True):
    """What a process is. It notes this when it starts, and again when it learns more."""

    began: float
    rank: RankNumber | None
    size: RankNumber | None
    backend: str | None
    """None until it has made its group."""
    is_launcher: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    """Empty until it has imported torch."""
    variables: dict[str, str | None] = field(default_factory=dict)
    label: str = ""
    """Its script, its function or its actor's class. Format 1 lacks this and the rest."""
    ancestors: tuple[str, ...] = ()
    """The names of the processes above it when it began, the nearest first."""
    is_an_actor: bool = False
    port: str = ""
    """The `MASTER_PORT` that came with its `RANK`."""


class Stack(Tagged, frozen=True):
    """Where a rank stands that makes no call. The fields are those of `Stacks`."""

    at: float
    where: str | None
    frames: tuple[str, ...]
    is_idle: bool
    """It sleeps, or waits in the standard library, and so is in no collective."""
    may_wait: bool = True
    collective: str | None = None
    waits_for_a_process: bool = False


class Ending(Tagged, frozen=True):
    """How a process has ended, unless a signal has ended it."""

    at: float
    is_sure: bool
    """False if only its call of `sys.exit` was seen, which the program may have caught."""
    code: int = 0
    where: str | None = None
    errors: Chain = ()
    frames: tuple[str, ...] = ()
    has_more_to_tell: bool = False
    """Its files are wanted even if it has ended well."""


class SentError(Tagged, frozen=True):
    """The error of a task, which a worker has sent to the process that asked for it."""

    at: float
    errors: Chain = ()
    frames: tuple[str, ...] = ()
    explains_the_exit: bool = False
    """It is that of a test, in a process that is a pytest."""


class Child(Tagged, frozen=True):
    """A process that this one has started. It is noted again when it has ended."""

    at: float
    began: float
    name: str
    label: str = ""
    is_a_subprocess: bool = True
    """False for a child of multiprocessing."""
    status: int | None = None
    """The exit code, or minus the signal."""
    is_reaped: bool = False
    """The parent has waited for it, or has asked whether it lives."""
    was_seen: bool = False
    """It has done so in the normal course of its work, and not after an error."""
    output: str = ""
    """The end of what it wrote to a pipe or a file of its own, if it has failed."""


class Signalled(Tagged, frozen=True):
    """This process has told another to end."""

    at: float
    name: str


class Submission(Tagged, frozen=True):
    """A job that this process has submitted to a Ray cluster."""

    at: float
    address: str
    id: str
    python: str


Note = Process | Stack | Ending | SentError | Child | Signalled | Submission


class Job(Struct, frozen=True):
    """What one `capture` command has started."""

    format: int = 1
    command: tuple[str, ...] = ()
    ops: bool = False
    watcher: str = ""
    """The name of the command's own process."""
    sanitize: tuple[str, ...] = ()
    sanitize_ignore: tuple[str, ...] = ()


class Termination(Struct, frozen=True):
    """The moment at which the job was told to end. What comes later is no evidence."""

    at: float
    quiet: float
    output: int
    """The number of the first file of output after it."""
    signal: str | None = None
    """None for a stall."""
    is_a_cycle: bool = False
    """Some ranks have waited for each other for those `quiet` seconds, while others went on."""


class State(Struct, frozen=True):
    """How the job stands, as its `capture` command has last saved it."""

    at: float = 0
    quiet: float = 0
    """The seconds without a sign of life, until now or until the first rank ended."""
    status: int | None = None
    """The exit code, or minus the signal."""
    cut: Termination | None = None
    gone: dict[str, float] = field(default_factory=dict)
    """When each process was found dead."""
    first: str = ""
    """The name of the process that the command has started."""
    began: float = 0
    longest_silence: float = 0
    """The most seconds for which any one live rank had made no call."""
