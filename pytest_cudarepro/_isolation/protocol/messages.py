"""Everything that the parent and its children say to each other."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pytest_cudarepro._facts.raised import Chain
from pytest_cudarepro._facts.stacks import Thread
from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._isolation.protocol.topology import Topology

Variables = dict[str, str | None]
TestKey = tuple[str, str]
"""A test's file, and its name within that file."""
RANK_VARIABLES = (
    *("RANK", "ROLE_RANK", "LOCAL_RANK", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "ROLE_WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"),
    *("TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_RUN_ID"),
)
"""Those of torchrun's variables that a rank gets, and that a template must not have."""
EVERY_VARIABLE = "="
"""Stands among the names that an import has used, if it has listed them all."""
INTERRUPT_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 8
"""It raises `KeyboardInterrupt` in a rank, whatever the test has done about SIGINT."""
INTERRUPT_SECONDS = 3.0
"""How long an interrupted rank has to tear its fixtures down."""
RANDOMLY_SEED, VARIES_SEED = "randomly_seed", "cudarepro_varies_seed"
"""pytest-randomly's option, and ours that says that the user has not chosen its value."""


# Between the parent and a server: a template, or a collector forked from one.


@dataclass(frozen=True)
class Fork:
    """Comes with the new process's descriptors, its channel first. A store gets its listener."""

    role: Literal["collector", "rank", "store", "survey"]
    in_huge_pages: bool = False
    """The server first moves its memory into huge pages, which makes its forks cheaper."""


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
    at: float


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
    temporary: tuple[str, ...] = ()
    """Files and folders that its imports have made, to be removed once it is gone."""
    unfit_module: str | None = None
    """A module that it could do its job without preloading."""
    variables_used: Variables = field(default_factory=dict)
    """The variables that its imports have read or set, as they have left them."""


@dataclass(frozen=True)
class SelectedTest:
    key: TestKey
    line: int | None
    fixtures: tuple[str, ...]
    markers: frozenset[str]


@dataclass(frozen=True)
class Selected:
    """What pytest would run in a process that has one rank's variables."""

    tests: tuple[SelectedTest, ...]
    errors: dict[Path, str]
    """Of each file or folder that could not be collected."""


# From the parent to a collector or a rank.


@dataclass(frozen=True)
class PytestInvocation:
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
    """With none, it collects what the command line selects."""
    variables: Variables = field(default_factory=dict)
    basetemp: Path | None = None
    seed: str = ""


@dataclass(frozen=True)
class Spawn:
    """How another harness would have started a process, and the module that it would import."""

    name: str
    is_daemon: bool
    start_method: str
    module: str
    folder: Path
    import_path: tuple[str, ...]
    argv: tuple[str, ...]
    is_plain: bool
    """Whether it only calls a function of the user's, as one of `torch.multiprocessing.spawn` does.

    It has then not imported what PyTorch's harnesses import, and it ends without its peers.
    """


@dataclass(frozen=True)
class SpawnInvocation:
    """How to start as such a process does, with no pytest session."""

    spawn: Spawn
    sys_path: list[str]
    """The parent's, on which the plugin is found."""
    preparation: dict[str, Any]
    """What `multiprocessing` tells a new process about its parent."""
    coverage: dict[str, Any] | None
    """The arguments with which pytest-cov measures, if it does."""
    traceback_style: str
    shows_locals: bool
    variables: Variables = field(default_factory=dict)
    basetemp: Path | None = None
    seed: str = ""


Invocation = PytestInvocation | SpawnInvocation


@dataclass(frozen=True, kw_only=True)
class RankIdentity:
    rank: int
    topology: Topology
    backend: str | None
    gpus: tuple[Gpu, ...]
    folder: Path
    variables: Variables
    """The plugin's own, which no import can change."""
    inherited: Variables
    """Those that an adopted test has changed in the parent, unless its imports have had them."""
    session: Invocation | None
    """`None` where the rank is forked from a collector, and so has one already."""
    seed: str
    run: int
    eager: bool
    may_die: bool
    has_peers: bool
    ends_whole: bool
    """Whether even the shutdown of what a bare `import torch` has set up must run."""

    @property
    def device_index(self) -> int:
        return self.topology.local_ranks[self.rank] % max(len(self.gpus), 1)


@dataclass(frozen=True)
class Case:
    """The parameters that the parent has collected under a test's id."""

    values: dict[str, bytes]
    """The fingerprint of each."""
    all_cases: bytes
    """A digest of those of all cases of the function, in whatever order."""


@dataclass(frozen=True)
class SetUp:
    test: TestKey
    name: str
    case: Case | None
    pids: dict[int, int]
    """Of each rank on this machine whose death would be news."""
    folder: Path
    timeout: float
    swept: bool = False
    check_leaks: bool = False
    post_mortem: bool = False
    harness_call: bytes | None = None
    """For an adopted test, the pickled function to call."""
    line: int | None = None
    """Where the test is defined, counted from 0."""
    absent_from: frozenset[int] = frozenset()
    """The ranks that do not collect the test, and stay out of it."""


@dataclass(frozen=True)
class Join:
    """Asks a rank that has skipped to join the group, which its peers are waiting to make."""


@dataclass(frozen=True)
class HangUp:
    """Asks a rank that has finished to close its connections, as its exit would."""


@dataclass(frozen=True)
class Call:
    pass


@dataclass(frozen=True)
class NextExample:
    pickled: bytes
    may_survive: bool = False
    """A rank in which it raises need not end the test, and may wait for the next example."""


@dataclass(frozen=True)
class NoMoreExamples:
    pass


@dataclass(frozen=True)
class TearDown:
    next_test: TestKey | None


@dataclass(frozen=True)
class Leave:
    briefly: bool = False
    """The rank ends after its exit handlers, and destroys no objects."""


@dataclass(frozen=True)
class Inspect:
    """Goes to the side channel, which a rank answers even while its test is stuck."""

    with_frames: bool


@dataclass(frozen=True)
class TerminalGrant:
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
class JunitEntry:
    """From `record_testsuite_property`, or else from `record_xml_attribute`."""

    name: str
    value: str
    is_of_the_suite: bool


@dataclass(frozen=True)
class Report:
    data: dict[str, Any]
    """pytest's serialized report of one phase."""
    raised: tuple[Chain, ...] = ()
    """The errors of its subtests, then its own."""
    subtests: tuple[dict[str, Any], ...] = ()
    xfail: str | None = None
    warnings: tuple[Warned, ...] = ()
    observations: Observations | None = None
    spent: bool = False
    """The process is no longer fit for another test."""
    at: float = 0.0
    """When the first error arose, on the monotonic clock."""
    gone: tuple[int, ...] = ()
    """The ranks that were dead by then."""
    junit: tuple[JunitEntry, ...] = ()

    @property
    def failed(self) -> bool:
        return bool(self.data["outcome"] == "failed")

    @property
    def xfailed(self) -> bool:
        return self.data["outcome"] == "skipped" and "wasxfail" in self.data

    @property
    def xpassed_strictly(self) -> bool:
        return self.failed and str(self.data["longrepr"]).startswith("[XPASS(strict)]")

    @property
    def skipped(self) -> bool:
        return self.data["outcome"] == "skipped" and "wasxfail" not in self.data


@dataclass(frozen=True)
class Provisional:
    """A failure in a phase that is not over. It stands if the rank dies or hangs before that."""

    report: Report


@dataclass(frozen=True)
class Survived:
    """The error of an example, after which the rank has not ended the test."""

    raised: tuple[Chain, ...]
    at: float
    gone: tuple[int, ...]


@dataclass(frozen=True)
class Served:
    """The rank waits for an example; these are the results of the last one."""

    observations: Observations = field(default_factory=Observations)
    rejected: bool = False
    skip: str | None = None
    """Why this rank runs no example, having skipped in set-up."""
    refusal: str | None = None
    """The words of a `Refusal`, which also counts as a rejection."""
    survived: Survived | None = None


@dataclass(frozen=True)
class Refused:
    reason: str


@dataclass(frozen=True)
class Quit:
    """The test called `pytest.exit`."""

    reason: str
    returncode: int | None


Sink = Literal["live log", "log file", "setup show"]


class LiveText(NamedTuple):
    """What pytest would have written at once. It travels as JSON, from any thread or fork."""

    sink: Sink
    when: str | None
    text: str


@dataclass(frozen=True)
class WantTerminal:
    pass


@dataclass(frozen=True)
class Connecting:
    """Sent before and after NCCL connects in set-up, which does not count as the test's time."""

    done: bool


@dataclass(frozen=True)
class Removed:
    """An exit handler from an import has removed a file that the next fork may need."""


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A rank's answer to `Inspect`."""

    variables: dict[str, str]
    pending_calls: tuple[dict[str, Any], ...] = ()
    """What torch's flight recorder has not seen finish, each as the JSON of a `Call`."""
    main_thread: Thread = ()
