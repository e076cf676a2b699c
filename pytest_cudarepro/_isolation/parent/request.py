"""One run of one test in ranks, with all that has been decided about it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._isolation.protocol.messages import Case, Spawn, TestKey
from pytest_cudarepro._plan.markers import Bug, Env
from pytest_cudarepro._plan.plan import RankSpec

CURRENT_TEST = "PYTEST_CURRENT_TEST"


@dataclass(frozen=True, kw_only=True)
class PickledHarnessCall:
    """A function of another harness, which the ranks call in place of the test's phases."""

    pickled: bytes
    variables: Env
    """Those that differ from the ones with which the run began."""
    on_import: Env
    """Those that differed before the test began, and so are the same for every test of its file."""
    spawns: tuple[Spawn, ...]
    """For each rank."""
    reset: Callable[[], object] | None


@dataclass(frozen=True, kw_only=True)
class PytestTest:
    """A test that each rank collects for itself, and finds by its key."""

    nodeid: str
    name: str
    key: TestKey
    files: tuple[Path, ...]
    """What the ranks collect: the test's file, or all the files of its series."""
    case: Case | None
    has_group: bool
    """Whether it uses `process_group`."""
    swept_function: object = None
    """The function under `@given`, if Hypothesis is to send its examples to the ranks."""
    harness_call: PickledHarnessCall | None = None
    line: int | None = None
    absent_from: frozenset[int] = frozenset()
    """The ranks that do not collect it."""

    @cached_property
    def file(self) -> Path:
        return Path(self.key[0])

    @property
    def is_swept(self) -> bool:
        return self.swept_function is not None


@dataclass(frozen=True, kw_only=True)
class Devices:
    """The GPUs that a test has been given, and the variables that tell its ranks of them."""

    gpus: tuple[Gpu, ...]
    visibility: Env
    """Set before anything is imported, as torch remembers the number of devices."""
    lease: Env
    """Set after the fork, as the imports do not depend on it."""


@dataclass(frozen=True, kw_only=True)
class Interpreter:
    """What is installed beside the Python that the ranks run in."""

    torch_version: str
    sanitizer: Path | None


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The limits and switches that the options and markers have set for a test."""

    timeout: float
    """For set-up, call and teardown together."""
    call_timeout: float | None
    """For the call, if it has a limit of its own."""
    example_timeout: float
    shrink_timeout: float
    check_leaks: bool
    locate: bool
    post_mortem: bool
    set_up_only: bool
    sweeps_all: bool
    shows_statistics: bool
    """Whether pytest is to print Hypothesis's."""


@dataclass(frozen=True, kw_only=True)
class Share:
    """This host's part in a test that runs on several."""

    host: int
    address: str
    port: int
    prefix: str
    """For the keys of this run in torchrun's store."""
    is_one_machine: bool
    """Whether every host reaches that store over loopback."""


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """An order for one run of one test. Reruns, repeats and sweeps make altered copies of it."""

    target: PytestTest
    spec: RankSpec
    devices: Devices
    interpreter: Interpreter
    settings: RunSettings
    bug: Bug | None
    run: int = 1
    """A rerun gets other random numbers."""
    draw: int = 0
    """Runs with different draws share no interpreter: neither hash seeds nor imports."""
    last_draw: int = 0
    """That of the last repeat, up to which templates may be started ahead."""
    example: dict[str, object] | None = None
    """The one example to run, in place of a whole sweep."""
    share: Share | None = None
