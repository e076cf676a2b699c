"""What `cudarepro triage` says: a failure, with what is known around it, as text and as JSON."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from pytest_cudarepro._diagnosis import wait_text
from pytest_cudarepro._explain.as_json import as_json, echoes_as_json, place_as_json
from pytest_cudarepro._explain.text import FEW_RANKS, MOST_LINES, explain
from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.failure import Failure, LogLine
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.situation import Situation
from pytest_cudarepro._util.privacy import shown
from pytest_cudarepro._util.text import (
    counted,
    first_few,
    name_ranks_briefly,
    one_line,
    ranks_by_value,
)

_MOST_DIFFERENCES = 12
_MOST_FRAMES = 12


@dataclass(frozen=True, kw_only=True)
class LookAlike:
    """A bug of the catalogue that resembles the failure."""

    name: str
    url: str
    file: str
    symptom: str


@dataclass(frozen=True, kw_only=True)
class CaptureFacts:
    """What a capture shows beyond its failure."""

    situation: Situation
    state: str
    """How the job stands, as a clause."""
    quiet_seconds: float | None
    """For how long its ranks had made no call and printed nothing, if that was long."""
    folder: str
    printed: LogLine | None
    """Where the job's output tells of the failure."""
    suspects: Sequence[str]
    """The ops that may have caused a late CUDA error."""
    problems: Sequence[str]


@dataclass(kw_only=True)
class Triage:
    failure: Failure | None
    stray_errors: Sequence[LogLine] = ()
    """The errors of a log in which none is a cause."""
    earlier_failures: int = 0
    versions: Mapping[str, str] = field(default_factory=dict)
    gpu: str | None = None
    variables: dict[str, str | None] = field(default_factory=dict)
    next_step: str | None = None
    look_alikes: Sequence[LookAlike] = ()
    capture: CaptureFacts | None = None

    @property
    def headline(self) -> str:
        if self.failure:
            return self.failure.headline
        if self.capture:
            return f"no failure found; {self.capture.state}"
        headline = "no CUDA, NCCL or distributed error found"
        for error in self.stray_errors[:1]:
            headline += f"; {error.place} has only: {one_line(error.text, 120)}"
        return headline

    def as_text(self) -> Iterator[str]:
        """Its lines, of which the headline is the first."""
        failure, capture = self.failure, self.capture
        if failure:
            is_large = capture is not None and capture.situation.states.size > FEW_RANKS
            yield from explain(failure, brief=is_large).splitlines()
        else:
            yield self.headline
        if failure and self.earlier_failures:
            others = counted(self.earlier_failures, "other")
            yield f"note: this is the last run that failed, after {others}"
        if capture:
            yield from _capture_as_text(capture, failure)
        if failure and (seen := self._seen()):
            yield one_line(f"seen: {seen}", 400)
        if self.next_step:
            yield f"next: {one_line(self.next_step, 2000)}"
        for bug in self.look_alikes:
            yield one_line(f"looks like {bug.name} ({bug.file}): {bug.symptom}", 600)

    def as_json(self) -> dict[str, Any]:
        variables = {}
        for name, value in self.variables.items():
            variables[name] = shown(name, value) if value is not None else None
        echoes = self.failure.echoes if self.failure else self.stray_errors
        document = as_json(self.failure) | {
            "earlier_failures": self.earlier_failures,
            "echoes": echoes_as_json(echoes),
            "versions": dict(self.versions),
            "gpu": self.gpu,
            "variables": variables,
            "next": self.next_step,
            "look_alikes": list(map(asdict, self.look_alikes)),
        }
        if self.capture:
            document["capture"] = _capture_as_json(self.capture, self.failure)
            if self.capture.printed:
                document |= place_as_json(self.capture.printed)
            elif self.failure:
                document["file"] = one_line(self.capture.folder, 4096)
        return document

    def _seen(self) -> str:
        things = [self.gpu, *(f"{name} {version}" for name, version in self.versions.items())]
        clauses = [", ".join(filter(None, things))]
        if self.capture:
            clauses.append(self.capture.state)
        return "; ".join(filter(None, clauses))


def _capture_as_text(capture: CaptureFacts, failure: Failure | None) -> Iterator[str]:
    situation = capture.situation
    is_only_quiet = failure is None or failure.kind is Kind.STOPPED
    if is_only_quiet and capture.quiet_seconds is not None:
        yield f"quiet for {capture.quiet_seconds:.0f} s: no rank has made a call or printed"
        awaited = []
        for absent, ranks in _ranks_by_awaited(situation).items():
            verb = "waits" if len(ranks) == 1 else "wait"
            awaited.append(f"  {name_ranks_briefly(ranks)} {verb} for {name_ranks_briefly(absent)}")
        yield from first_few(awaited, MOST_LINES, "  and {} more")
    if failure is None and (capture.quiet_seconds is not None or situation.mismatch):
        yield from wait_text.describe(situation, most=MOST_LINES)
    if capture.suspects:
        yield "ops since the GPU was last known to be well, the latest last:"
        yield from (f"  {one_line(op, 400)}" for op in capture.suspects)
    yield from (f"note: {one_line(problem, 400)}" for problem in capture.problems)


def _capture_as_json(capture: CaptureFacts, failure: Failure | None) -> dict[str, Any]:
    situation = capture.situation
    states = {rank: wait_text.state_of(rank, situation) for rank in situation.states.ranks}
    op = failure.op if failure else None
    return {
        "state": capture.state,
        "quiet_seconds": capture.quiet_seconds,
        "world_size": situation.states.size,
        "all_ranks": failure is not None and failure.on_all_ranks,
        "op": call_text.op(op) if op else None,
        "odd_values": list(call_text.oddities(op)) if op else [],
        "suspects": list(capture.suspects),
        "difference": _difference(situation, failure),
        "waits": [
            {"ranks": ranks, "for": sorted(absent)}
            for absent, ranks in _ranks_by_awaited(situation).items()
        ],
        "stack": _stack_in_a_hang(situation, failure),
        "states": [{"ranks": of, "state": text} for text, of in ranks_by_value(states).items()],
        "missing_ranks": list(situation.states.missing),
        "problems": list(capture.problems),
    }


def _difference(situation: Situation, failure: Failure | None) -> list[str]:
    difference = situation.first_difference(failure)
    if difference is None:
        return []
    if difference.is_a_mismatch:
        return wait_text.of_mismatch(difference, _MOST_DIFFERENCES)
    return wait_text.of_groups(situation, difference.culprit, _MOST_DIFFERENCES)


def _stack_in_a_hang(situation: Situation, failure: Failure | None) -> list[str]:
    if failure is None or failure.kind is not Kind.HANG or failure.rank is None:
        return []
    state = situation.states.ranks.get(failure.rank)
    if state is None or not state.stacks.threads:
        return []
    frames = state.stacks.threads[0][:_MOST_FRAMES]
    return [f"{frame.file}:{frame.line} in {frame.function}" for frame in frames]


def _ranks_by_awaited(situation: Situation) -> dict[frozenset[int], list[int]]:
    waits = situation.waits
    return ranks_by_value({rank: wait.absent for rank, wait in waits.items() if wait.absent})
