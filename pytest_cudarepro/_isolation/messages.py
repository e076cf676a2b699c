"""Everything that the parent and its children say to each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._raised import Raised

Variables = dict[str, str | None]
TestKey = tuple[str, str]
"""A test's file, and its name within that file."""


# Between the parent and a forker: a template, or a collector forked from one.


@dataclass(frozen=True)
class Fork:
    """Comes with the new process's descriptors, its channel first."""

    role: Literal["collector", "rank"]


@dataclass(frozen=True)
class Exec:
    """Like `Fork`, for a rank that must be a fresh interpreter under another program."""

    argv: list[str]
    variables: Variables


@dataclass(frozen=True)
class Forked:
    pid: int


@dataclass(frozen=True)
class Exited:
    pid: int
    status: int
    """The exit code, or minus the signal."""


@dataclass(frozen=True)
class Signal:
    pid: int
    number: int


@dataclass(frozen=True)
class Clear:
    """End these processes and all that they started."""

    pids: list[int]


@dataclass(frozen=True)
class Cleared:
    pass


@dataclass(frozen=True)
class Ready:
    pid: int
    problem: str | None = None
    """Why this process cannot do its job."""
    remedy: str | None = None


# From the parent to a collector or a rank.


@dataclass(frozen=True)
class Session:
    """How to start pytest as the parent did, and what to collect."""

    args: list[str]
    plugins: list[str]
    argv: list[str]
    directory: Path
    sys_path: list[str]
    markers: list[str]
    options: dict[str, Any]
    workerinput: dict[str, Any] | None
    files: tuple[Path, ...] = ()
    variables: Variables = field(default_factory=dict)
    basetemp: Path | None = None


@dataclass(frozen=True)
class Seat:
    rank: int
    world_size: int
    backend: str | None
    gpus: tuple[Gpu, ...]
    folder: Path
    variables: Variables
    session: Session | None
    """`None` where the rank is forked from a collector, and so has one already."""

    @property
    def device_index(self) -> int:
        return self.rank % max(len(self.gpus), 1)


@dataclass(frozen=True)
class SetUp:
    """May come with a listening socket, for rank 0 to host the rendezvous on."""

    test: TestKey
    folder: Path
    timeout: float
    port: int | None = None
    swept: bool = False
    check_leaks: bool = False
    post_mortem: bool = False


@dataclass(frozen=True)
class Call:
    pass


@dataclass(frozen=True)
class Example:
    pickled: bytes | None
    """`None` when there are no more."""


@dataclass(frozen=True)
class TearDown:
    next_test: TestKey | None


@dataclass(frozen=True)
class Leave:
    pass


@dataclass(frozen=True)
class Inspect:
    """Goes to the side channel, which a rank answers even while its test is stuck."""


@dataclass(frozen=True)
class Terminal:
    """Comes with the user's standard input and output, unless refused."""

    refusal: str | None = None
    taken: bool = False


# From a rank to the parent.


@dataclass(frozen=True)
class Observations:
    """What an example told Hypothesis."""

    notes: tuple[str, ...] = ()
    events: dict[str, Any] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Warned:
    categories: tuple[tuple[str, str], ...]
    """The module and name of the warning's class, then of its bases."""
    message: str
    filename: str
    lineno: int


@dataclass(frozen=True)
class Report:
    data: dict[str, Any]
    """pytest's serialized report of one phase."""
    raised: tuple[Raised, ...] = ()
    subtests: tuple[dict[str, Any], ...] = ()
    xfail: str | None = None
    warnings: tuple[Warned, ...] = ()
    observations: Observations | None = None
    spent: bool = False
    """The process is no longer fit for another test."""

    @property
    def failed(self) -> bool:
        return bool(self.data["outcome"] == "failed")

    @property
    def xfailed(self) -> bool:
        return self.data["outcome"] == "skipped" and "wasxfail" in self.data

    @property
    def skipped(self) -> bool:
        return self.data["outcome"] == "skipped" and "wasxfail" not in self.data


@dataclass(frozen=True)
class Served:
    """The rank waits for an example; these are the results of the last one."""

    observations: Observations = field(default_factory=Observations)
    rejected: bool = False


@dataclass(frozen=True)
class Refused:
    reason: str


@dataclass(frozen=True)
class Quit:
    """The test called `pytest.exit`."""

    reason: str
    returncode: int | None


@dataclass(frozen=True)
class WantTerminal:
    pass


@dataclass(frozen=True)
class Collective:
    group: str
    members: tuple[int, ...]
    """Empty where the recorder does not say."""
    name: str
    number: int | None
    """Its place among the group's collectives; `None` for a send or receive."""
    inputs: str
    pending: bool


@dataclass(frozen=True)
class Snapshot:
    variables: dict[str, str]
    collectives: tuple[Collective, ...] | None
    """`None` where torch has no flight recorder."""
