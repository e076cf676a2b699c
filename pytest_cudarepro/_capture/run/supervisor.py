"""Running the job, and noting from outside what its processes cannot note themselves."""

from __future__ import annotations

import errno
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from pytest_cudarepro._capture import folder as folders
from pytest_cudarepro._capture.records import State, Termination
from pytest_cudarepro._capture.run.activity import RECENT_LOOKS, Activity
from pytest_cudarepro._capture.run.output import Log, open_streams
from pytest_cudarepro._capture.run.signals import ENDING, Received, Signals
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util import own_files, processes
from pytest_cudarepro._util.errors import BadInput

_LOOK_SECONDS = 0.1
_SAVE_SECONDS = 0.5
_STACKS_SECONDS = 2.0
_GRACE_SECONDS = 3.0
_SURVIVED_SECONDS = 30.0
"""A job that still makes calls this long after a signal has not been ended by it."""


class Supervisor:
    """The parent of the job's command, which passes on its signals and output, and saves its state.

    Making it starts the job, and `watch` returns when the job's command has ended. In between it
    looks at the host's folder ten times a second. The first signal that tells the job to end, or a
    stall, is noted as the cut, after which nothing counts as evidence. Only a stall makes the
    supervisor end the job itself.
    """

    def __init__(
        self, folder: Path, command: list[str], environ: dict[str, str], stall: float | None
    ) -> None:
        self._folder = folder
        self._stall = stall
        self._cut: Termination | None = None
        self._has_warned = False
        self._log = Log(folder)
        self._signals = Signals()
        streams = open_streams(self._log)
        self._streams = list(dict.fromkeys(streams.values()))
        if stall:
            processes.adopt_orphans()
        descriptors = {ours: stream.for_the_job for ours, stream in streams.items()}
        try:
            self._job = self._start(command, environ, descriptors)
        except OSError:
            self._signals.close()
            self._signals.restore()
            raise
        for stream in self._streams:
            stream.start()
        self._activity = Activity(folder, self._streams, self._job.pid)

    @property
    def has_lost_output(self) -> bool:
        return any(stream.has_lost_output for stream in self._streams)

    def watch(self) -> State:
        saved_at = 0.0
        while self._job.poll() is None:
            self._pass_on(self._signals.wait(_LOOK_SECONDS))
            self._look()
            if time.monotonic() - saved_at > _SAVE_SECONDS:
                saved_at = time.monotonic()
                self._save()
            if self._has_stalled():
                self._end_job()
        self._pass_on(self._signals.wait(0))  # it may be what has ended the job
        for stream in self._streams:
            stream.finish()
        self._look()
        self._signals.close()
        return self._save()

    def _start(
        self, command: list[str], environ: dict[str, str], descriptors: dict[int, int]
    ) -> subprocess.Popen[bytes]:
        def prepare() -> None:
            processes.signal_when_orphaned(signal.SIGTERM)  # SIGKILL cannot be passed on
            self._signals.restore()

        def start(words: list[str]) -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                words,
                env=environ,
                stdout=descriptors.get(1),
                stderr=descriptors.get(2),
                close_fds=False,
                preexec_fn=prepare,
            )

        try:
            return start(command)
        except OSError as error:
            script = shutil.which(command[0])
            if error.errno != errno.ENOEXEC or script is None:
                raise
        # It has no #! line. A shell and `execvp` take such a file for a shell script.
        return start(["/bin/sh", script, *command[1:]])

    def _pass_on(self, received: Received | None) -> None:
        if received is None:
            return
        if received.number in ENDING and self._cut is None:
            self._cut = Termination(
                at=time.time() - RECENT_LOOKS * _LOOK_SECONDS,
                quiet=self._activity.quiet_lately,
                output=self._log.cut(),
                signal=received.number.name,
            )
            self._save()
        if received.number is signal.SIGWINCH:
            for stream in self._streams:
                stream.resize()
        if received.is_for_us_alone:
            self._job.send_signal(received.number)

    def _look(self) -> None:
        has_called = self._activity.look()
        if has_called and self._cut and time.time() - self._cut.at > _SURVIVED_SECONDS:
            self._cut = None
        self._activity.note_deaths(is_being_ended=self._cut is not None)
        if self._stall:
            self._reap_orphans()

    def _reap_orphans(self) -> None:
        while self._job.returncode is None:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended is None or ended.si_pid == self._job.pid:
                return
            os.waitpid(ended.si_pid, 0)

    def _has_stalled(self) -> bool:
        """Whether the job has been quiet for too long, on all hosts that share the folder."""
        if not self._stall or self._activity.quiet < self._stall:
            return False
        try:
            hosts = folders.read_hosts([self._folder.parent]).hosts
            others = [host for host in hosts if host.folder != self._folder and host.is_live]
        except (OSError, BadInput):
            return True
        return all(host.state.cut or host.state.quiet >= self._stall for host in others)

    def _end_job(self) -> None:
        """End all the job's processes, after taking each rank's stacks."""
        quiet = self._activity.quiet
        ranks = {}
        for name in self._activity.live_ranks:
            pid = names.local_pid(name)
            if pid and processes.is_descendant(pid):
                ranks[name] = pid
        self._cut = Termination(at=time.time(), quiet=quiet, output=self._log.cut())
        self._save()
        for name, pid in ranks.items():
            with suppress(OSError):
                if not names.has_died(name):
                    os.kill(pid, names.DUMP_SIGNAL)
        self._await_stacks([self._folder / (name + names.STACKS) for name in ranks])
        self._signals.close()
        processes.end_children(grace=_GRACE_SECONDS)
        self._job.returncode = -signal.SIGTERM

    def _await_stacks(self, paths: list[Path]) -> None:
        hosts = list(self._folder.parent.glob(f"{names.HOST_PREFIX}*"))
        deadline = time.monotonic() + _STACKS_SECONDS
        with suppress(OSError):
            while time.monotonic() < deadline and not all(path.stat().st_size for path in paths):
                time.sleep(0.02)
        if len(hosts) > 1:
            time.sleep(1.0)  # the other hosts must see the stall too, before their ranks lose ours
        else:
            time.sleep(0.1)  # the stacks have begun, but may not be whole

    def _save(self) -> State:
        quiet = self._activity.quiet
        if self._job.returncode is not None:
            quiet = self._activity.quiet_before_a_death or 0
        state = State(
            at=time.time(),
            quiet=quiet,
            status=self._job.returncode,
            cut=self._cut,
            gone=self._activity.gone,
        )
        content = msgspec.json.encode(state)
        try:
            own_files.replace_atomically(self._folder / names.STATE, content, mode=0o600)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                names.warn_that_recording_is_off(self._folder, str(error.strerror))
        return state
