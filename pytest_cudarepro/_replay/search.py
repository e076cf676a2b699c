"""Choosing what to replay of a capture, and how the test is to know the same failure."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from pytest_cudarepro._capture import report
from pytest_cudarepro._capture.analysis import CaptureAnalysis
from pytest_cudarepro._capture.late_errors import surfaces_late
from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import Call, Op
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._replay import needs, of_call, of_op
from pytest_cudarepro._replay.draft import CannotReplay, Draft, ReplayedBug
from pytest_cudarepro._replay.trials import DraftTester
from pytest_cudarepro._util.privacy import secrets_in
from pytest_cudarepro._writing import addresses, match_pattern
from pytest_cudarepro._writing.paths import Destination

_NOT_FROM_A_CALL = (
    Kind.HOST_OUT_OF_MEMORY,
    Kind.RENDEZVOUS_ERROR,
    Kind.HARDWARE_FAULT,
)


@dataclass(frozen=True, kw_only=True)
class Search:
    """The search for a short test that fails as the job did."""

    what: str
    """A name for the file."""
    bug: ReplayedBug
    first: Draft
    run: Callable[[DraftTester], None]


@dataclass(frozen=True, kw_only=True)
class _Subject:
    """The call or op that is to be replayed."""

    name: str
    original: str
    """What the job did, in words."""
    first: Draft
    run: Callable[[DraftTester], None]


def plan(analysis: CaptureAnalysis, failure: Failure, destination: Destination) -> Search:
    if surfaces_late(analysis):
        command = report.command_again(analysis.capture, blocking=True)
        raise CannotReplay(f"CUDA reported the error late, so its op is not known. Run: {command}")
    if failure.difference:
        raise CannotReplay("the ranks' calls do not fit together, which is the job's own mistake")
    if failure.kind.is_of_waiting or failure.is_a_hang:
        raise CannotReplay("a replay does not show why a rank has waited in vain")
    if failure.op:
        subject = _of_op(failure.op)
    elif failure.call and not failure.is_collateral:
        subject = _of_call(failure.call, analysis)
    else:
        raise CannotReplay(_why_not(analysis, failure))

    who = "The job"
    if failure.rank is not None:
        who = f"Rank {failure.rank} of {analysis.world.size}"
    expected = Failure(
        failure.kind,
        failure.rank,
        location=failure.location,
        message=failure.message,
        signal=failure.signal,
    )
    what = addresses.slug(f"{subject.name}_{failure.kind}")
    bug = ReplayedBug(
        url=destination.label(what),
        kind=failure.kind,
        match=match_pattern.match(expected, secrets_in(os.environ)),
        symptom=f"{who}: {expected.what}, replayed from a capture.",
        original=subject.original,
        variables=needs.variables(analysis.blamed or needs.first_process(analysis.capture)),
    )
    return Search(what=what, bug=bug, first=subject.first, run=subject.run)


def _of_op(recorded: Op) -> _Subject:
    op = of_op.without_secrets(recorded, secrets_in(os.environ))
    original = call_text.op(op)
    if oddities := "; ".join(call_text.oddities(op)):
        original += f", where {oddities}"
    return _Subject(
        name=op.name.partition(".")[2],
        original=original,
        first=of_op.first_draft(op),
        run=partial(of_op.shrink, op),
    )


def _of_call(failed: Call, analysis: CaptureAnalysis) -> _Subject:
    made = {}
    for rank, state in analysis.situation.states.ranks.items():
        for call in (*state.refused_calls, *state.calls):
            has_met_it = (call.channel, call.number) == (failed.channel, failed.number)
            if call is failed or (has_met_it and not call.is_between_two):
                made[rank] = call
    drafts = _until_too_large(of_call.drafts(failed, made, _backend(analysis)))
    return _Subject(
        name=failed.name,
        original=of_call.describe(made),
        first=drafts[0],
        run=partial(_first_of, drafts),
    )


def _backend(analysis: CaptureAnalysis) -> str:
    """A group that has both backends uses gloo for tensors on the CPU."""
    uses_gpus = any(map(needs.uses_a_gpu, analysis.world.ranks.values()))
    if uses_gpus and "nccl" in (analysis.world.backend or ""):
        return "nccl"
    return "gloo"


def _why_not(analysis: CaptureAnalysis, failure: Failure) -> str:
    if failure.kind in _NOT_FROM_A_CALL:
        return f"a failure of the kind {failure.kind} does not come from a call"
    if analysis.capture.has_ops:
        return (
            f"no op has failed at {failure.location or 'the failure'}. The error lies in Python, in"
            " autograd or in compiled code, which a replay of ops does not reach"
        )
    return f"ops were not recorded. Run: {report.command_again(analysis.capture, blocking=False)}"


def _until_too_large(drafts: Iterator[Draft]) -> list[Draft]:
    made = [next(drafts)]
    with suppress(CannotReplay):
        for draft in drafts:
            made.append(draft)
    return made


def _first_of(drafts: list[Draft], trials: DraftTester) -> None:
    for draft in drafts:
        if trials.attempt(draft):
            return
