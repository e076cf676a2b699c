"""One host of a capture, and what one of its processes has left."""

from __future__ import annotations

import re
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_cudarepro._capture.records import (
    Child,
    Ending,
    Job,
    Process,
    SentError,
    Stack,
    State,
    Submission,
)
from pytest_cudarepro._diagnosis import journal
from pytest_cudarepro._facts.calls import Call, Membership, Op
from pytest_cudarepro._facts.stacks import Stacks
from pytest_cudarepro._inprocess import names, ring
from pytest_cudarepro._inprocess.captured import labels

_MOST_BYTES = 4 << 20
_OF_LAUNCHERS = ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError")
_SILENT_HOST_SECONDS = 120
"""After this long without saving its state, another machine's `capture` counts as gone."""
_POLITE_ENDS = (-signal.SIGTERM, -signal.SIGINT)
_ANSWERS_TO_THEM = (128 + signal.SIGTERM, 128 + signal.SIGINT)
"""The exit codes of a handler. A shell's `kill` leaves no other trace."""


@dataclass(frozen=True, eq=False)
class Host:
    """The folder of one `capture` command, or that of the processes below a test."""

    folder: Path
    job: Job
    state: State
    test_file: Path | None = None
    """It is set for a test, whose sources are at hand."""

    @property
    def is_live(self) -> bool:
        if self.state.status is not None or names.has_died(self.job.watcher):
            return False
        is_local = names.local_pid(self.job.watcher) is not None
        return is_local or time.time() - self.state.at < _SILENT_HOST_SECONDS

    @property
    def machine(self) -> str:
        return self.job.watcher.rpartition("-")[2]

    @property
    def logs(self) -> list[Path]:
        """The files of the job's output, up to the moment at which it was told to end."""
        cut = self.state.cut
        return [path for number, path in outputs_in(self.folder) if not cut or number < cut.output]

    @property
    def seen_until(self) -> float:
        """The moment at which its job was told to end, or else that of its last state."""
        return (self.state.cut or self.state).at

    def is_in_time(self, at: float) -> bool:
        """Whether something happened before the job was told to end, and so is evidence."""
        return self.state.cut is None or at <= self.state.cut.at


@dataclass(frozen=True, eq=False, kw_only=True)
class Recording:
    """What is known of one process, up to the moment at which it or its job was told to end."""

    host: Host
    path: Path
    process: Process
    is_watched: bool = True
    """False if all that is known of it comes from its parent."""
    as_child: Child | None = None
    """What its parent has noted of it."""
    was_told_to_end: bool = False
    """Another process of the job has signalled it, and it had not failed by then."""
    ending: Ending | None = None
    stack: Stack | None = None
    sent_errors: Sequence[SentError] = ()
    last_start: float = 0.0
    """When it last started a child."""
    submissions: Sequence[Submission] = ()
    calls: Sequence[Call] = ()
    memberships: Sequence[Membership] = ()
    flaw: str | None = None
    """Why its last calls may be missing."""

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def pid(self) -> str:
        return names.pid_in(self.name)

    @property
    def label(self) -> str:
        """A fork that has become another program knows only what it was before."""
        if self.process.label == labels.FORK and self.as_child and self.as_child.label:
            return self.as_child.label
        return self.process.label

    @property
    def is_of_ray(self) -> bool:
        return self.process.is_an_actor or self.process.label == labels.RAY_WORKER

    @property
    def failed_test(self) -> SentError | None:
        """The first, if this process is a pytest."""
        return next((sent for sent in self.sent_errors if sent.explains_the_exit), None)

    @property
    def is_a_test(self) -> bool:
        return self.process.label == labels.TEST

    @property
    def has_torch(self) -> bool:
        return bool(self.process.versions or self.process.backend or not self.process.label)

    @property
    def status(self) -> int | None:
        """The exit code, or minus the signal, as its parent has seen it."""
        if self.as_child is None:
            return None
        return self.as_child.status

    @cached_property
    def gone_at(self) -> float | None:
        """When it was found dead."""
        times = [self.host.state.gone.get(self.name)]
        if self.as_child and self.status is not None:
            times.append(self.as_child.at)
        return min(
            (at for at in times if at is not None and self.host.is_in_time(at)), default=None
        )

    @property
    def ended_at(self) -> float | None:
        if self.ending:
            return self.ending.at
        return self.gone_at

    @cached_property
    def exit_code(self) -> int | None:
        """As its parent has seen it, or as it has noted it itself."""
        # Ray ends a worker by SIGTERM, which that answers with exit code 1.
        if self.was_told_to_end or self.is_of_ray:
            return None
        if self.status is not None and self.status >= 0:
            return self.status
        content = content_of(self.path.with_suffix(names.EXIT))
        if len(content) != 1 or not (self.gone_at or self.ending or self.host.state.cut is None):
            return None
        return content[0]

    @property
    def fatal_signal(self) -> int | None:
        """The signal of which it has died, or is dying, by its own fault."""
        if self.was_told_to_end:
            return None
        # Without a time of death, it may have crashed only as the job was ended.
        if self.dumped_stacks.fatal_signal and (self.gone_at or not self.host.state.cut):
            return self.dumped_stacks.fatal_signal
        if self.status is not None and self.status < 0 and self.status not in _POLITE_ENDS:
            return -self.status
        return None

    @property
    def failing_exit_code(self) -> int:
        """That of the exception or the `SystemExit` that has ended it, or else 0."""
        ending = self.ending
        if ending is None or (self.is_of_ray and not ending.where):
            return 0
        if ending.is_sure:
            return ending.code
        if self.exit_code is not None:
            return self.exit_code
        # It may have caught its `sys.exit`, and gone on. Only the job's own end tells.
        if self.host.state.status == 0:
            return 0
        return ending.code

    @property
    def was_interrupted(self) -> bool:
        errors = self.ending.errors if self.ending else ()
        return bool(errors) and errors[-1].type == "KeyboardInterrupt"

    @property
    def was_ended(self) -> bool:
        """Whether a signal has ended it that says nothing against it."""
        if self.was_told_to_end or self.was_interrupted:
            return True
        return self.status in _POLITE_ENDS or self.exit_code in _ANSWERS_TO_THEM

    @property
    def has_failed(self) -> bool:
        if self.was_interrupted or self.exit_code in _ANSWERS_TO_THEM:
            return False
        return bool(self.failing_exit_code or self.exit_code or self.fatal_signal)

    @property
    def has_finished(self) -> bool:
        has_ended = self.ending is not None or self.exit_code == 0
        return has_ended and not self.has_failed and not self.was_ended

    @property
    def is_a_launcher(self) -> bool:
        errors = self.ending.errors if self.ending else ()
        return self.process.is_launcher or any(error.type in _OF_LAUNCHERS for error in errors)

    @cached_property
    def dumped_stacks(self) -> Stacks:
        """Those that a crash or a stall has made it write."""
        dump = content_of(self.path.with_suffix(names.STACKS)).decode(errors="replace")
        return self.stacks_in(dump)

    def stacks_in(self, dump: str) -> Stacks:
        test_file = self.host.test_file
        return Stacks.of_dump(dump, test_file, is_local=test_file is not None)

    @property
    def ops(self) -> list[tuple[ring.Entry, Op]]:
        return self._ops[0]

    @property
    def lacks_ops(self) -> bool:
        has_begun = bool(self.process.versions or self.process.backend)
        return self.host.job.ops and has_begun and not self._ops[1] and not self.host.is_live

    @cached_property
    def _ops(self) -> tuple[list[tuple[ring.Entry, Op]], bool]:
        return records_in(self.path.with_suffix(names.OPS), Op)


def outputs_in(folder: Path) -> list[tuple[int, Path]]:
    """The files of the job's output, each after its number."""
    pattern = re.compile(names.OUTPUT.format(r"(\d{1,9})"))
    outputs = []
    for path in folder.iterdir():
        name = pattern.fullmatch(path.name)
        if name and path.is_file():
            outputs.append((int(name[1]), path))
    return sorted(outputs)


def records_in(path: Path, sort: object) -> tuple[list[tuple[ring.Entry, Any]], bool]:
    return journal.read_records(content_of(path), names.RING_BYTES[path.suffix], sort)


def content_of(path: Path) -> bytes:
    if not path.is_file():  # a pipe would never end
        return b""
    try:
        with path.open("rb") as file:
            return file.read(_MOST_BYTES)
    except FileNotFoundError:  # its process has just ended well
        return b""
