"""Which of a capture's processes are the ranks of the run that matters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from pytest_cudarepro._capture.folder import Capture, Host, Recording
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import name_ranks_briefly

_CLOCK_ERROR_SECONDS = 600.0
"""By how much the clocks of two machines may differ."""

_Run = dict[int, Recording]
"""The ranks that a launcher has started together."""


@dataclass(frozen=True)
class World:
    ranks: Mapping[int, Recording]
    size: int
    earlier_runs: int = 0

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.ranks]

    @property
    def backend(self) -> str | None:
        backends = [recording.process.backend for recording in self.ranks.values()]
        return next(filter(None, backends), None)


def world_of(capture: Capture) -> World:
    """The last run, unless an earlier one is what has failed.

    A launcher may restart its ranks, and a script may launch several jobs.
    """
    runs: list[_Run] = []
    for recordings in capture.recordings_by_host().values():
        for position, part in enumerate(_runs(recordings)):
            if position == len(runs):
                runs.append({})
            runs[position] |= part
    if not runs:
        return _lone_process(capture.recordings)
    position = len(runs) - 1
    has_job_failed = any(host.state.status for host in capture.hosts)
    if has_job_failed and all(recording.has_finished for recording in runs[-1].values()):
        for earlier, run in enumerate(runs):
            if any(recording.has_failed for recording in run.values()):
                position = earlier
    ranks = dict(sorted(runs[position].items()))
    size = max(max(recording.process.size or 0, rank + 1) for rank, recording in ranks.items())
    return World(ranks, size, position)


def check_that_it_is_one_job(capture: Capture) -> None:
    """Refuse folders of different jobs. Hosts that have shared a folder only get a note."""
    starts = [_Start.of(host, own) for host, own in capture.recordings_by_host().items() if own]
    for one, other in combinations(starts, 2):
        reason = one.why_not_beside(other)
        if reason is None:
            continue
        folders = one.host.folder, other.host.folder
        if folders[0].resolve().parent != folders[1].resolve().parent:
            raise BadInput(
                f"{folders[0]} and {folders[1]} are of different jobs: {reason}. Give the folders"
                " of one job at a time"
            )
        capture.problems.append(f"{folders[0]} and {folders[1]} may be of different jobs: {reason}")
        return


@dataclass(frozen=True, kw_only=True)
class _Start:
    """What one host has started first."""

    host: Host
    began: float
    ranks: frozenset[int]
    size: int | None

    @classmethod
    def of(cls, host: Host, recordings: Sequence[Recording]) -> _Start:
        first_run = next(iter(_runs(recordings)), {})
        return cls(
            host=host,
            began=min(recording.process.began for recording in recordings),
            ranks=frozenset(first_run),
            size=_size(first_run),
        )

    def why_not_beside(self, other: _Start) -> str | None:
        if self.size and other.size and self.size != other.size:
            return f"one has {self.size} ranks, and the other {other.size}"
        if both := self.ranks & other.ranks:
            return f"each has {name_ranks_briefly(both)}"
        ends = self.host.state.at, other.host.state.at
        leeway = 0.0 if self.host.machine == other.host.machine else _CLOCK_ERROR_SECONDS
        have_ended = self.host.state.status is not None and other.host.state.status is not None
        if have_ended and max(self.began, other.began) > min(ends) + leeway:
            return "one had ended before the other began"
        return None


def _runs(recordings: Sequence[Recording]) -> list[_Run]:
    runs: list[_Run] = []
    for recording in sorted(recordings, key=lambda recording: recording.process.began):
        rank, has_a_group = recording.process.rank, bool(recording.process.backend)
        if rank is None:
            continue
        earlier = runs[-1].get(rank) if runs else None
        if earlier and _is_alive_at(earlier, recording.process.began):
            if not has_a_group:
                continue  # a helper of that rank, which has inherited its variables
            if not earlier.process.backend:
                # A wrapper has started the rank. A wrapper's failure is only that of its child.
                runs[-1][rank] = recording
                continue
        if earlier or not runs or _size(runs[-1]) != recording.process.size:
            runs.append({})
        runs[-1][rank] = recording
    return runs


def _size(run: _Run) -> int | None:
    return next((recording.process.size for recording in run.values()), None)


def _is_alive_at(recording: Recording, at: float) -> bool:
    return recording.ended_at is None or at < recording.ended_at


def _lone_process(recordings: Sequence[Recording]) -> World:
    """A job with no group counts as one rank. A launcher whose ranks left nothing does not."""
    own = [recording for recording in recordings if not recording.is_a_launcher]
    chosen = [recording for recording in own if recording.has_failed] or own
    if len(chosen) != 1:
        return World({}, 0)
    return World({0: chosen[0]}, 1)
