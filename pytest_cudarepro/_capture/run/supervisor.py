"""Running the job, and noting from outside what its processes cannot note themselves."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import msgspec

from pytest_cudarepro._capture import folder as folders
from pytest_cudarepro._capture.records import State, Termination
from pytest_cudarepro._capture.run.output import Log, Stream
from pytest_cudarepro._capture.run.signals import ENDING, Signals
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util import processes
from pytest_cudarepro._util.errors import BadInput

_LOOK_SECONDS, _SAVE_SECONDS = 0.1, 0.5
_GRACE_SECONDS = 3.0
_SUSPENDED_SECONDS = 2.0
"""After a longer gap between two looks, Ctrl-Z has probably stopped the job too."""
_SURVIVED_SECONDS = 30.0
"""A job that still makes calls this long after a signal has not been ended by it."""


class Supervisor:
    """Starts the job. `watch` then returns when the job's command has ended."""

    def __init__(
        self, folder: Path, command: list[str], environ: dict[str, str], stall: float | None
    ) -> None:
        self._folder, self._stall = folder, stall
        self._log = Log(folder)
        self._signals = Signals()
        self._streams = [Stream(1, self._log)]
        # One stream keeps the order of the lines.
        self._streams += [] if os.path.sameopenfile(1, 2) else [Stream(2, self._log)]
        self._alive: set[str] = set()
        self._ranks: set[str] = set()
        self._gone: dict[str, float] = {}
        self._changes: dict[str, int] = {}
        self._called_at: float | None = None
        self._quiet_before_a_death: float | None = None
        self._cut: Termination | None = None
        self._has_warned = False
        self._looked_at = time.monotonic()
        self._lately = deque([0.0], maxlen=3)
        """How quiet the job was at the last looks. It answers a signal before we hear of that."""
        if stall:
            processes.adopt_orphans()

        def prepare() -> None:
            processes.signal_when_orphaned(signal.SIGTERM)  # SIGKILL cannot be passed on
            self._signals.restore()

        try:
            self._job = subprocess.Popen(
                command,
                env=environ,
                stdout=self._streams[0].for_the_job,
                stderr=self._streams[-1].for_the_job,
                close_fds=False,
                preexec_fn=prepare,
            )
        except OSError:
            self._signals.close()
            self._signals.restore()
            raise
        for stream in self._streams:
            stream.start()

    def watch(self) -> State:
        saved_at = 0.0
        while self._job.poll() is None:
            if got := self._signals.wait(_LOOK_SECONDS):
                self._pass_on(*got)
            self._look()
            if time.monotonic() - saved_at > _SAVE_SECONDS:
                saved_at = time.monotonic()
                self._save()
            if (
                self._stall
                and self._quiet >= self._stall
                and self._have_others_stalled(self._stall)
            ):
                self._end_job()
        if got := self._signals.wait(0):  # it may be what has ended the job
            self._pass_on(*got)
        for stream in self._streams:
            stream.finish()
        self._look()
        self._signals.close()
        return self._save()

    @property
    def _quiet(self) -> float:
        if self._called_at is None:
            return 0
        active_at = max(self._called_at, *(each.active_at for each in self._streams))
        return max(time.monotonic() - active_at, 0)

    def _pass_on(self, number: signal.Signals, is_for_us_alone: bool) -> None:
        if number in ENDING and self._cut is None:
            at = time.time() - len(self._lately) * _LOOK_SECONDS
            self._cut = Termination(at, max(self._lately), self._log.cut(), number.name)
            self._save()
        if number is signal.SIGWINCH:
            for stream in self._streams:
                stream.resize()
        if is_for_us_alone:
            self._job.send_signal(number)

    def _look(self) -> None:
        looked_at, self._looked_at, changes = self._looked_at, time.monotonic(), {}
        if self._called_at and self._looked_at - looked_at > _SUSPENDED_SECONDS:
            self._called_at = self._looked_at
        self._lately.append(self._quiet)
        with suppress(OSError), os.scandir(self._folder) as entries:
            for entry in entries:
                name, ending = os.path.splitext(entry.name)
                if ending == names.NOTES and name not in self._gone:
                    self._alive.add(name)
                if ending == names.CALLS:
                    self._ranks.add(name)
                if ending in (names.CALLS, names.OPS) and name in self._ranks:
                    changes[entry.name] = entry.stat().st_mtime_ns
        if changes != self._changes:
            self._changes, self._called_at = changes, time.monotonic()
            self._quiet_before_a_death = None
            if self._cut and time.time() - self._cut.at > _SURVIVED_SECONDS:
                self._cut = None
        # The calls of a rank whose recording is off are unseen, so it cannot be said to stall.
        if not all(name + names.CALLS in changes for name in self._ranks):
            self._called_at = None
        for name in list(filter(names.has_died, self._alive)):
            self._alive.remove(name)
            with suppress(OSError):  # a helper that has ended well has removed its files
                dump = (self._folder / (name + names.STACKS)).stat()
                has_crashed = dump.st_size and not self._cut
                self._gone[name] = min(dump.st_mtime, time.time()) if has_crashed else time.time()
            if name in self._ranks and self._quiet_before_a_death is None:
                self._quiet_before_a_death = max(self._lately)
        self._reap_orphans()

    def _reap_orphans(self) -> None:
        while self._stall and self._job.returncode is None:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended is None or ended.si_pid == self._job.pid:
                return
            os.waitpid(ended.si_pid, 0)

    def _have_others_stalled(self, seconds: float) -> bool:
        with suppress(OSError, BadInput):
            hosts = folders.read_hosts([self._folder.parent]).hosts
            others = [each for each in hosts if each.folder != self._folder and each.is_live]
            return all(each.state.cut or each.state.quiet >= seconds for each in others)
        return True

    def _end_job(self) -> None:
        """Take every rank's stack first."""
        quiet = self._quiet
        pids = {name: names.local_pid(name) for name in self._alive & self._ranks}
        ours = {name: pid for name, pid in pids.items() if pid and processes.is_descendant(pid)}
        self._cut = Termination(time.time(), quiet, self._log.cut())
        self._save()
        for name, pid in ours.items():
            with suppress(OSError):
                if not names.has_died(name):
                    os.kill(pid, names.DUMP_SIGNAL)
        self._await_stacks([self._folder / (name + names.STACKS) for name in ours])
        self._signals.close()
        processes.end_children(grace=_GRACE_SECONDS)
        self._job.returncode = -signal.SIGTERM

    def _await_stacks(self, paths: list[Path]) -> None:
        """Long enough for the other hosts to see the stall too, before their ranks lose ours."""
        has_others = len(list(self._folder.parent.glob(f"{names.HOST_PREFIX}*"))) > 1
        deadline = time.monotonic() + 2
        with suppress(OSError):
            while time.monotonic() < deadline and not all(path.stat().st_size for path in paths):
                time.sleep(0.02)
        time.sleep(1.0 if has_others else 0.1)

    def _save(self) -> State:
        is_over = self._job.returncode is not None
        quiet = (self._quiet_before_a_death or 0) if is_over else self._quiet
        state = State(time.time(), quiet, self._job.returncode, self._cut, self._gone)
        path, draft = self._folder / names.STATE, self._folder / f"{names.STATE}.new"
        try:
            draft.touch(0o600)
            draft.write_bytes(msgspec.json.encode(state))
            draft.replace(path)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                names.warn_once(
                    self._folder, f"recording is off, and the job goes on ({error.strerror})"
                )
        return state
