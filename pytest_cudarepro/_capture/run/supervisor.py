"""Running the job, and noting from outside what its processes cannot note themselves."""

from __future__ import annotations

import errno
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from pytest_cudarepro._capture import folder as folders
from pytest_cudarepro._capture.records import State, Termination
from pytest_cudarepro._capture.run import stopping
from pytest_cudarepro._capture.run.activity import RECENT_LOOKS, Activity, describe_long_waits
from pytest_cudarepro._capture.run.census import Census
from pytest_cudarepro._capture.run.output import Log, open_streams
from pytest_cudarepro._capture.run.signals import ENDING, Received, Signals
from pytest_cudarepro._capture.sanitized import LiveJudge
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.sanitizers import asked
from pytest_cudarepro._util import own_files, processes
from pytest_cudarepro._util.errors import BadInput

_LOOK_SECONDS = 0.1
_SAVE_SECONDS = 0.5
_GRACE_SECONDS = 3.0
_SURVIVED_SECONDS = 30.0
"""A job that still makes calls this long after a signal has not been ended by it."""
_NO_RANK_SECONDS = 30.0
_NO_RANK = (
    f"no rank has been recorded in {_NO_RANK_SECONDS:.0f} s, and a stall counts only from the"
    " first. If the job has made its group by now, the recorder has not reached it: each of its"
    " Pythons needs this package, and each node must see the capture's folder"
)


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
        self.last_words: list[str] = []
        """What has become of the processes that a stall could not end by a signal."""
        self._folder = folder
        self._stall = stall
        self._cut: Termination | None = None
        self._has_warned = False
        self._said: set[str] = set()
        self._began = time.time()
        self._longest_silence = 0.0
        self._judge = LiveJudge(folder) if asked.is_asked(folder) else None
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
        self._first = names.name_of_process(self._job.pid, dead_or_alive=True) or ""
        self._census = Census(folder)
        read = partial(folders.read, [folder.parent])
        self._activity = Activity(self._census, self._streams, read, stall)

    @property
    def has_lost_output(self) -> bool:
        return any(stream.has_lost_output for stream in self._streams)

    @property
    def has_a_finding(self) -> bool:
        return self._judge is not None and self._judge.has_a_finding

    def watch(self) -> State:
        saved_at = 0.0
        while self._job.poll() is None:
            self._pass_on(self._signals.wait(_LOOK_SECONDS))
            self._look()
            if self._judge:
                self._judge.look()
            if time.monotonic() - saved_at > _SAVE_SECONDS:
                saved_at = time.monotonic()
                self._save()
            if self._has_stalled():
                self._end_job()
            else:
                self._say_what_is_amiss()
        self._pass_on(self._signals.wait(0))  # it may be what has ended the job
        for stream in self._streams:
            stream.finish()
        self._look()
        if self._judge:
            self._judge.look(is_final=True)
        self._signals.close()
        names.close_folder(self._folder)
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
        has_called = self._activity.look(is_being_ended=self._cut is not None)
        if has_called and self._cut and time.time() - self._cut.at > _SURVIVED_SECONDS:
            self._cut = None
        if self._cut is None:
            self._longest_silence = self._activity.longest_silence
        if self._stall:
            self._reap_orphans()

    def _say_what_is_amiss(self) -> None:
        """While the job runs, and each thing once."""
        activity = self._activity
        has_had_time = time.time() - self._began > _NO_RANK_SECONDS
        if has_had_time and not self._census.ranks:
            self._say_once("no rank", _NO_RANK)
        if activity.family and self._stall and activity.longest_silence >= self._stall:
            # If all are quiet, the stall is about to come, and its report says more.
            waits = describe_long_waits(activity.family, self._stall)
            if waits and activity.quiet < self._stall / 2:
                self._say_once(
                    "a long wait", f"{'; '.join(waits)}. The job shows life, and goes on"
                )

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            names.warn(text)

    def _reap_orphans(self) -> None:
        while self._job.returncode is None:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended is None or ended.si_pid == self._job.pid:
                return
            os.waitpid(ended.si_pid, 0)

    def _has_stalled(self) -> bool:
        """Without a deadlock, the job must have been quiet on all hosts that share the folder."""
        if self._activity.is_deadlocked:
            return True
        if not (self._stall and self._activity.has_been_quiet_for_too_long):
            return False
        try:
            hosts = folders.read_hosts([self._folder.parent]).hosts
            others = [host for host in hosts if host.folder != self._folder and host.is_live]
        except (OSError, BadInput):
            return True
        return all(host.state.cut or host.state.quiet >= self._stall for host in others)

    def _end_job(self) -> None:
        """End all the job's processes, after taking their stacks."""
        self._cut = self._activity.termination(self._log.cut())
        self._save()
        stopping.take_stacks(self._folder, self._census.alive)
        if len(list(self._folder.parent.glob(f"{names.HOST_PREFIX}*"))) > 1:
            time.sleep(1.0)  # the other hosts must see the stall too, before their ranks lose ours
        recordings = []
        with suppress(OSError, BadInput):
            recordings = folders.read([self._folder]).recordings
        self.last_words = stopping.stop_submitted_jobs(recordings)
        self._signals.close()
        processes.end_children(grace=_GRACE_SECONDS)
        self._job.returncode = -signal.SIGTERM
        self.last_words += stopping.describe_survivors(recordings)

    def _save(self) -> State:
        quiet = self._activity.quiet
        if self._job.returncode is not None:
            quiet = self._activity.quiet_before_a_death or 0
        state = State(
            at=time.time(),
            quiet=quiet,
            status=self._job.returncode,
            cut=self._cut,
            gone=self._census.gone,
            first=self._first,
            began=self._began,
            longest_silence=self._longest_silence,
        )
        content = msgspec.json.encode(state)
        try:
            own_files.replace_atomically(self._folder / names.STATE, content, mode=0o600)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                names.warn_that_recording_is_off(self._folder, str(error.strerror))
        return state
