"""Running a command to its end, or a server until the test's end, and failing with its cause."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import msgspec

from pytest_cudarepro._capture import below_a_test
from pytest_cudarepro._capture.folder import Capture
from pytest_cudarepro._capture.records import State, Termination
from pytest_cudarepro._capture.run import stopping
from pytest_cudarepro._capture.run.activity import Activity
from pytest_cudarepro._capture.run.census import Census
from pytest_cudarepro._capture.run.output import Log, Stream
from pytest_cudarepro._diagnosis.reading import describe_status
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.captured import labels
from pytest_cudarepro._inprocess.captured.process import CapturedProcess
from pytest_cudarepro._jobs.command import Command, Word
from pytest_cudarepro._util import processes
from pytest_cudarepro._util.unpatched import os, signal, subprocess, time

_LOOK_SECONDS = 0.1
_GRACE_SECONDS = 5.0
_NO_FAILURES = (None, 0, -signal.SIGTERM, -signal.SIGINT)
_numbers = count(1)


class JobFailed(Exception):
    """A command has failed. The test's report has the job's own cause in place of this error."""


@dataclass(frozen=True, kw_only=True)
class _Started:
    process: subprocess.Popen[bytes]
    name: str
    label: str
    began: float
    folder: Path
    """For its output, and for its state if it fails."""


class _WholeLog(Log):
    """The files of a log are bounded, but `run` returns all output."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.whole = bytearray()

    def add(self, data: bytes) -> None:
        self.whole += data
        super().add(data)


class Job:
    """The value of the fixture `job`. It lasts for one test, and `close` ends what is left."""

    def __init__(self, folder: Path, test: CapturedProcess, test_file: Path) -> None:
        """`folder` is where the processes below the test are recorded."""
        self._folder = folder
        self._test = test
        self._test_file = test_file
        self._started: list[_Started] = []
        self._unchecked: list[_Started] = []

    def run(
        self,
        command: Sequence[Word],
        *,
        env: Mapping[str, object] | None = None,
        cwd: Word | None = None,
        stall: float | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Run a list of arguments to its end. The result's `stdout` has all output, as text.

        The test fails with the job's own cause if the command fails, if it has stalled for `stall`
        seconds, or if one of its ranks fails and is not restarted.
        """
        __tracebackhide__ = True
        checked = Command.of(command, env, cwd)
        if stall is not None and not (isinstance(stall, int | float) and 0 < stall < math.inf):
            raise ValueError(f"job.run(stall={stall!r}): expected a positive number of seconds")
        census, folder = Census(self._folder, removes_files=False), self._new_folder()
        census.look()
        log = _WholeLog(folder)
        stream = Stream(1, log)
        try:
            job = self._start(checked, folder, stream.for_the_job)
        finally:
            stream.start()
        activity = Activity(census, [stream], lambda: self._read(job, census), stall)
        cut, notes = None, []
        try:
            if self._watch(job, activity):
                cut = activity.termination(log.cut())
                stopping.take_stacks(self._folder, census.alive)
                notes = stopping.stop_submitted_jobs(self._read(job, census).recordings)
        finally:
            gone = dict(census.gone)
            if job.process.returncode is None:
                _end([job])
            stream.finish()
        self._check(job, gone, cut, notes)
        output = log.whole.decode(errors="replace")
        return subprocess.CompletedProcess(checked.words, job.process.returncode, output)

    def start(
        self,
        command: Sequence[Word],
        *,
        env: Mapping[str, object] | None = None,
        cwd: Word | None = None,
    ) -> subprocess.Popen[bytes]:
        """Start a server, which shares the test's output, and is ended after the test.

        If it fails before that, and the test has not signalled it, so does the test.
        """
        __tracebackhide__ = True
        server = self._start(Command.of(command, env, cwd), self._new_folder())
        self._unchecked.append(server)
        return server.process

    def check_servers(self) -> None:
        __tracebackhide__ = True
        self._test.note_unreaped_children()
        for server in list(self._unchecked):
            has_failed = server.process.poll() not in _NO_FAILURES
            if has_failed and not self._test.children.has_signalled(server.name):
                self._unchecked.remove(server)
                self._check(server, {})

    def excuse_servers(self) -> None:
        """The test has failed, and its report already tells of any server that has."""
        self._unchecked = []

    def close(self) -> None:
        __tracebackhide__ = True
        try:
            self.check_servers()
        finally:
            _end(self._started)

    def _new_folder(self) -> Path:
        folder = self._folder / f"{below_a_test.JOB_PREFIX}{os.getpid()}-{next(_numbers)}"
        folder.mkdir()
        return folder

    def _start(self, command: Command, folder: Path, output: int | None = None) -> _Started:
        __tracebackhide__ = True
        began = time.time()
        process = command.start(self._folder, output)
        name = names.name_of_process(process.pid, dead_or_alive=True) or ""
        label = labels.of_command(command.words)
        started = _Started(process=process, name=name, label=label, began=began, folder=folder)
        self._started.append(started)
        return started

    def _watch(self, job: _Started, activity: Activity) -> bool:
        """Wait for the job's end or its stall, and tell whether it has stalled."""
        while job.process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                job.process.wait(_LOOK_SECONDS)
            activity.look()
            has_stalled = activity.is_deadlocked or activity.has_been_quiet_for_too_long
            if has_stalled and job.process.returncode is None:
                return True
        return False

    def _read(self, job: _Started, census: Census) -> Capture:
        state = State(at=time.time(), gone=census.gone, first=job.name, began=job.began)
        host = below_a_test.job_host(job.folder, state, self._test_file)
        return below_a_test.read(self._folder, host, job.began)

    def _check(
        self,
        job: _Started,
        gone: dict[str, float],
        cut: Termination | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        """Raise if it has failed, and leave its state for the parent, which makes the report."""
        __tracebackhide__ = True
        self._test.note_unreaped_children()
        status = job.process.returncode
        state = State(
            at=time.time(), status=status, cut=cut, gone=gone, first=job.name, began=job.began
        )
        host = below_a_test.job_host(job.folder, state, self._test_file)
        failure = below_a_test.failure_of_job(self._folder, host)
        if failure is None and not status:
            return
        (job.folder / names.STATE).write_bytes(msgspec.json.encode(state))
        lines = [f"{job.label} has stalled"]
        if cut is None:
            lines = [f"{job.label} ended with {describe_status(status)}"]
        if failure:
            lines.append(failure.summary)
        raise JobFailed("\n".join([*lines, *notes]))


def _end(jobs: Sequence[_Started]) -> None:
    """End these commands with all that they have started, which first gets some time for it."""
    members = []
    for job in jobs:
        # Linux gives a reaped leader's number to a stranger only once its group is empty.
        if names.name_of_process(job.process.pid, dead_or_alive=True) in (None, job.name):
            members += processes.in_group(job.process.pid)
    doomed = list(filter(None, map(names.name_of_process, processes.descendants_of(members))))
    for number in (signal.SIGTERM, signal.SIGKILL):
        for name in doomed:
            if not names.has_died(name):
                with suppress(OSError):
                    os.kill(int(names.pid_in(name)), number)
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and not all(map(names.has_died, doomed)):
            time.sleep(0.01)
    for job in jobs:
        job.process.poll()
