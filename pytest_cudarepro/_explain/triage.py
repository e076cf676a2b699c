"""What `cudarepro triage` says: a failure, with what is known around it, as text and as JSON."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from pytest_cudarepro._diagnosis import wait_text
from pytest_cudarepro._explain import checked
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
class WorldFacts:
    name: str
    numbers: Sequence[int]
    """Those of its ranks in `situation`."""
    situation: Situation


@dataclass(frozen=True, kw_only=True)
class CaptureFacts:
    """What a capture shows beyond its failure."""

    situation: Situation
    """That of the world which matters most, and of those that share a group with it."""
    world: WorldFacts
    worlds: Sequence[WorldFacts]
    """All that were not restarted."""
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


@dataclass(frozen=True, kw_only=True)
class SanitizerFacts:
    """What the plugin's own sanitizers have done in a capture."""

    tools: Sequence[str]
    counts: Mapping[str, int]
    findings: int
    warnings: Sequence[str]
    """The findings that are only possible."""
    faults: Sequence[str]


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
    sanitizers: SanitizerFacts | None = None

    @property
    def headline(self) -> str:
        if self.failure:
            return self.failure.headline
        if self.capture and self.sanitizers and self.sanitizers.faults:
            return f"the job was not checked, as the sanitizers stopped early; {self.capture.state}"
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
        if self.sanitizers:
            yield from _sanitizers_as_text(self.sanitizers)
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
            sanitizers = {"sanitizers": _sanitizers_as_json(self.sanitizers, self.failure)}
            document["capture"] = _capture_as_json(self.capture, self.failure) | sanitizers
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
        yield from (f"  {line}" for line in _waits_in(capture.worlds))
    elif is_only_quiet and (long_waits := _waits_in(capture.worlds)):
        yield "the job shows life, but some ranks have waited for long:"
        yield from (f"  {line}" for line in long_waits)
    if failure is None and (capture.quiet_seconds is not None or situation.mismatch):
        yield from wait_text.describe(situation, most=MOST_LINES)
    if capture.suspects:
        yield "ops since the GPU was last known to be well, the latest last:"
        yield from (f"  {one_line(op, 400)}" for op in capture.suspects)
    yield from (f"note: {one_line(problem, 400)}" for problem in capture.problems)


def _sanitizers_as_text(sanitizers: SanitizerFacts) -> Iterator[str]:
    for warning in sanitizers.warnings:
        yield from f"warning: {warning}".splitlines()
    for fault in sanitizers.faults:
        yield f"note: the sanitizers stopped early: {one_line(fault, 400)}"
    yield from checked.describe(sanitizers.tools, sanitizers.counts)


def _sanitizers_as_json(
    sanitizers: SanitizerFacts | None, failure: Failure | None
) -> dict[str, Any] | None:
    if sanitizers is None:
        return None
    found = next((one for one in failure.with_others() if one.found_by), None) if failure else None
    return {
        "tools": list(sanitizers.tools),
        "findings": sanitizers.findings,
        "first_finding": [found.headline, found.message, *found.evidence] if found else [],
        "warnings": list(sanitizers.warnings),
        "checked": checked.describe(sanitizers.tools, sanitizers.counts),
        "faults": list(sanitizers.faults),
    }


def _waits_in(worlds: Sequence[WorldFacts]) -> list[str]:
    lines = []
    for world in worlds:
        waits = {
            rank: wait for rank, wait in world.situation.waits.items() if rank in world.numbers
        }
        lines += wait_text.who_waits_for_whom(waits, world.situation.roster)
    return first_few(lines, MOST_LINES, "and {} more")


def _capture_as_json(capture: CaptureFacts, failure: Failure | None) -> dict[str, Any]:
    op = failure.op if failure else None
    return {
        "state": capture.state,
        "quiet_seconds": capture.quiet_seconds,
        **_world_as_json(capture.world),
        "all_ranks": failure is not None and failure.on_all_ranks,
        "op": call_text.op(op) if op else None,
        "odd_values": list(call_text.oddities(op)) if op else [],
        "suspects": list(capture.suspects),
        "difference": _difference(capture.situation, failure),
        "stack": _stack_in_a_hang(failure),
        "worlds": [{"name": world.name, **_world_as_json(world)} for world in capture.worlds],
        "problems": list(capture.problems),
    }


def _world_as_json(world: WorldFacts) -> dict[str, Any]:
    """Each number in it is a rank of this world."""
    situation = world.situation
    rank_of = {number: rank for rank, number in enumerate(world.numbers)}
    states = {}
    for number, rank in rank_of.items():
        if number in situation.states.ranks:
            states[rank] = wait_text.state_of(number, situation)
    waits = []
    for absent, numbers in _ranks_by_awaited(world).items():
        wait: dict[str, Any] = {"ranks": [rank_of[number] for number in numbers]}
        wait["for"] = sorted(rank_of[number] for number in absent if number in rank_of)
        if outsiders := absent - rank_of.keys():
            wait["for_others"] = situation.roster.name(outsiders)
        waits.append(wait)
    return {
        "world_size": len(world.numbers),
        "waits": waits,
        "states": [{"ranks": of, "state": text} for text, of in ranks_by_value(states).items()],
        "missing_ranks": [rank for rank in rank_of.values() if rank not in states],
    }


def _difference(situation: Situation, failure: Failure | None) -> list[str]:
    difference = situation.first_difference(failure)
    if difference is None:
        return []
    if difference.is_a_mismatch:
        return wait_text.of_mismatch(difference, situation.roster, _MOST_DIFFERENCES)
    return wait_text.of_groups(situation, difference.culprit, _MOST_DIFFERENCES)


def _stack_in_a_hang(failure: Failure | None) -> list[str]:
    if failure is None or failure.kind is not Kind.HANG or failure.number is None:
        return []
    for situation in failure.situations:
        state = situation.states.ranks.get(failure.number)
        if state and state.stacks.threads:
            frames = state.stacks.threads[0][:_MOST_FRAMES]
            return [f"{frame.file}:{frame.line} in {frame.function}" for frame in frames]
    return []


def _ranks_by_awaited(world: WorldFacts) -> dict[frozenset[int], list[int]]:
    waits = {number: world.situation.waits.get(number) for number in world.numbers}
    return ranks_by_value(
        {rank: wait.absent for rank, wait in waits.items() if wait and wait.absent}
    )
