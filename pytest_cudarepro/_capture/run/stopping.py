"""Taking the stacks of processes that are stuck, and stopping a job that runs on a Ray cluster."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._capture.recording import Recording, content_of
from pytest_cudarepro._capture.records import Submission
from pytest_cudarepro._compat import ray_api
from pytest_cudarepro._facts.stacks import fatal_signal
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util import processes
from pytest_cudarepro._util.text import first_few, one_line
from pytest_cudarepro._util.unpatched import os, subprocess, time

_STACKS_SECONDS = 2.0
_STOP_SECONDS = 60.0
_LEAVE_SECONDS = 10.0
_MOST_NAMED = 8


def take_stacks(folder: Path, watched: Iterable[str]) -> None:
    """Have each of these write its stacks, if it is a descendant of ours that still can."""
    paths = []
    for name in watched:
        pid, path = names.local_pid(name), folder / (name + names.STACKS)
        if pid is None or not processes.is_descendant(pid) or names.has_died(name):
            continue
        is_crashing = fatal_signal(content_of(path).decode(errors="replace"))
        if not is_crashing and processes.catches(pid, names.DUMP_SIGNAL):
            with suppress(OSError):
                os.truncate(path, 0)  # which fails for a test's rank, whose parent asks it
                os.kill(pid, names.DUMP_SIGNAL)
                paths.append(path)
    deadline = time.monotonic() + _STACKS_SECONDS
    # A dump has no last line to wait for, so wait until all have begun and none grows.
    sizes: list[int] = []
    while paths and time.monotonic() < deadline:
        earlier, sizes = sizes, [len(content_of(path)) for path in paths]
        if all(sizes) and sizes == earlier:
            return
        time.sleep(0.05)


def stop_submitted_jobs(recordings: Iterable[Recording]) -> list[str]:
    """Ask the cluster to stop each job that these have submitted, and say what came of it."""
    lines = []
    for recording in recordings:
        for job in recording.submissions:
            name = one_line(job.id, 100)
            if _stop(job):
                lines.append(f"the Ray job {name} was stopped")
            else:
                lines.append(f"the Ray job {name} could not be stopped; try ray job stop {name}")
    return lines


def describe_survivors(recordings: Iterable[Recording]) -> list[str]:
    """The ranks and actors that live on, which are no descendants of ours."""
    others = [one for one in recordings if one.calls or one.process.is_an_actor]
    deadline = time.monotonic() + _LEAVE_SECONDS
    if any(one.process.is_an_actor for one in others):
        deadline += ray_api.ACTOR_GRACE_SECONDS
    while any(_lives_here(one) for one in others) and time.monotonic() < deadline:
        time.sleep(0.1)
    left = [f"{one_line(one.label, 60)} (pid {one.pid})" for one in others if _lives_here(one)]
    lines = []
    if left:
        lines.append(f"still running: {', '.join(first_few(left, _MOST_NAMED, 'and {} more'))}")
    elsewhere = [one for one in others if names.local_pid(one.name) is None and not one.ended_at]
    if elsewhere:
        lines.append(f"whether {len(elsewhere)} processes on other nodes still run is not known")
    return lines


def _lives_here(recording: Recording) -> bool:
    return names.local_pid(recording.name) is not None and not names.has_died(recording.name)


def _stop(job: Submission) -> bool:
    """Ray is no dependency of ours, so the Python that has submitted the job stops it."""
    environ = {name: value for name, value in os.environ.items() if name != names.FOLDER_VARIABLE}
    # These two would win over the address that is given.
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        environ.pop(name, None)
    command = [job.python, "-c", ray_api.STOP_JOB, job.address, job.id]
    try:
        stopped = subprocess.run(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_STOP_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return stopped.returncode == 0
