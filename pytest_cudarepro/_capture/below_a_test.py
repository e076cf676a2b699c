"""What the processes that a test has started add to its failure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_cudarepro._capture.analysis import analyse
from pytest_cudarepro._capture.bystanders import with_the_rest
from pytest_cudarepro._capture.family import Family
from pytest_cudarepro._capture.folder import Capture, read_state
from pytest_cudarepro._capture.hang_trail import HangTrail
from pytest_cudarepro._capture.leads import Leads
from pytest_cudarepro._capture.notes import read_recordings
from pytest_cudarepro._capture.recording import Host, Recording
from pytest_cudarepro._capture.records import Job, Process, State
from pytest_cudarepro._capture.states import Printed
from pytest_cudarepro._capture.trail import Trail
from pytest_cudarepro._capture.world import worlds_of
from pytest_cudarepro._diagnosis.diagnose import diagnose
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.rank_state import RankState, RankStates
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.captured import labels
from pytest_cudarepro._logs.files import LogFiles
from pytest_cudarepro._util.unpatched import time

JOB_PREFIX = "job-"
"""Each command of the `job` fixture has a folder for its output, and for its state if it fails."""
_OUTPUT_CHARACTERS = 64 << 10


@dataclass(frozen=True, kw_only=True)
class TestRanks:
    """The test's own processes at the moment of its failure."""

    states: Mapping[int, RankState]
    """Their calls are as they have recorded them."""
    pids: Mapping[int, int]
    timed_out_after: float | None


def read(folder: Path, host: Host, since: float) -> Capture:
    """The processes in the folder, without those that had ended by then, as in an earlier test."""
    recordings = read_recordings(host, folder, [])
    current = [one for one in recordings if one.ended_at is None or one.ended_at >= since]
    return Capture(hosts=[host], recordings=current)


def explain(failure: Failure, capture: Capture, test: TestRanks) -> Failure:
    """The failure of the child that explains the test's, or else the test's with theirs listed."""
    [host] = capture.hosts
    family = _family_with(test, capture)
    trail = Trail(family, Leads(family))
    hangs = HangTrail(trail, RankStates(ranks={}, timed_out_after=test.timed_out_after))
    has_hung = test.timed_out_after is not None
    own = _on_the_wall_clock(failure)
    circle = family.circle_of(own.rank if own.rank is not None else min(test.states))
    if circle:  # the test is a rank among its children, as under Lightning's launcher
        own = diagnose(circle.situation) or hangs.hang_of_circle(circle)
        own = replace(own, report=own.report or failure.report)
    if own.is_a_hang:
        cause = hangs.follow_hang(own)
    else:
        cause = trail.follow(own)
    cause = with_the_rest(cause, trail, has_hung=has_hung)
    cause = replace(cause, location=cause.location or (host.test_file or Path()).name)
    # A lone test is rank 0, unless that could be taken for a rank that it has started.
    if cause.rank in test.states and not family.circles:
        return cause
    return cause.named(family.roster)


def job_host(job_folder: Path, state: State, test_file: Path) -> Host:
    return Host(job_folder, Job(), state, test_file)


def failure_of_job(folder: Path, host: Host) -> Failure | None:
    """Why a command of the `job` fixture has failed, by the rules of any capture."""
    logs = host.logs
    errors = LogFiles().read([str(path) for path in logs])
    text = b"".join(path.read_bytes() for path in logs[-2:]).decode(errors="replace")
    capture = read(folder, host, host.state.began)
    return analyse(capture, errors, text[-_OUTPUT_CHARACTERS:]).failure


def last_failed_job(folder: Path, pid: int, test_file: Path) -> Host | None:
    """Of those that the test's process with this pid has run."""
    hosts = []
    for job_folder in folder.glob(f"{JOB_PREFIX}{pid}-*"):
        if state := read_state(job_folder / names.STATE):
            hosts.append(job_host(job_folder, state, test_file))
    return max(hosts, key=lambda host: host.state.at, default=None)


def _family_with(test: TestRanks, capture: Capture) -> Family:
    [host] = capture.hosts
    by_pid = {one.pid: one for one in capture.recordings if one.is_a_test}
    ancestors = {name for one in capture.recordings for name in one.process.ancestors}
    names_by_pid = {names.pid_in(name): name for name in ancestors}
    of_test = {}
    for rank, state in test.states.items():
        pid = str(test.pids.get(rank, f"rank{rank}"))
        recording = by_pid.get(pid)
        if recording is None:  # it has started its children in a way that it does not note
            process = Process(began=0, rank=None, size=None, backend=None, label=labels.TEST)
            path = host.folder / (names_by_pid.get(pid, pid) + names.NOTES)
            recording = Recording(host=host, path=path, process=process)
        of_test[replace(recording, memberships=state.memberships)] = _dated_by_the_wall(state)
    recordings = [*of_test, *(one for one in capture.recordings if not one.is_a_test)]
    output = "\n".join(state.output for state in test.states.values())
    return Family(recordings, worlds_of(recordings), Printed(text=output), of_test)


def _wall_time(monotonic: float) -> float:
    return monotonic + time.time() - time.monotonic()


def _on_the_wall_clock(failure: Failure) -> Failure:
    return replace(failure, at=_wall_time(failure.at))


def _dated_by_the_wall(state: RankState) -> RankState:
    """A test's ranks are dated by the monotonic clock, and all other processes by the wall's."""
    death = state.death
    if death:
        death = replace(death, at=_wall_time(death.at))
    return replace(state, failed_at=_wall_time(state.failed_at), death=death)
