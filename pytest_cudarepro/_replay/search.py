"""Choosing what to replay of a capture, and how the test is to know the same failure."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from pytest_cudarepro._capture import report
from pytest_cudarepro._capture.analysis import CaptureAnalysis, Finding
from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._replay import of_calls, of_op
from pytest_cudarepro._replay.draft import CannotReplay, Draft, ReplayedBug
from pytest_cudarepro._replay.trials import DraftTester
from pytest_cudarepro._util.privacy import secrets_in
from pytest_cudarepro._writing import addresses, match_pattern
from pytest_cudarepro._writing.variables import relevant_variables

_WAITS = (Kind.HANG, Kind.COLLECTIVE_TIMEOUT, Kind.PEER_LOST)
_OF_THE_LAUNCHER = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "CUDA_MODULE_LOADING", "CUDA_DEVICE_ORDER")


@dataclass(frozen=True)
class Search:
    what: str
    """A name for the file."""
    bug: ReplayedBug
    first: Draft
    run: Callable[[DraftTester], None]


def plan(analysis: CaptureAnalysis, finding: Finding, url: str) -> Search:
    fault, world, difference = finding.fault, analysis.world, finding.difference
    blamed = None if fault.rank is None else world.ranks.get(fault.rank)
    secrets = secrets_in(os.environ)
    backend = "nccl" if "nccl" in (world.backend or "") and _uses_gpus(analysis) else "gloo"
    # Under the plugin a rank that has left waits for the others, and the test's timeout is first.
    kind = Kind.HANG if fault.kind in _WAITS and difference else fault.kind
    run: Callable[[DraftTester], None]
    if report.surfaces_late(finding, blamed):
        command = report.command_again(analysis, blocking=True)
        raise CannotReplay(f"CUDA reported the error late, so its op is not known. Run: {command}")
    if difference:
        drafts = _until_too_large(
            of_calls.of_difference(difference, backend, is_a_hang=kind is Kind.HANG)
        )
        name, first, run = (
            next(iter(difference.calls.values())).name,
            drafts[0],
            partial(_first_of, drafts),
        )
        absent = {rank: None for ranks in difference.absent.values() for rank in ranks}
        original = of_calls.describe(dict(sorted({**absent, **difference.calls}.items())))
    elif fault.op:
        op = of_op.without_secrets(fault.op, secrets)
        name, first, run = (
            op.name.partition(".")[2],
            of_op.first_draft(op),
            partial(of_op.shrink, op),
        )
        odd = "; ".join(call_text.oddities(op))
        original = call_text.op(op) + f", where {odd}" * bool(odd)
    elif (call := fault.call) and fault.is_own:
        made = {
            rank: each
            for rank, standing in analysis.ranks.items()
            for each in standing.calls
            if each is call
            or (
                not each.is_between_two and (each.group, each.number) == (call.channel, call.number)
            )
        }
        drafts = _until_too_large(of_calls.of_one_call(call, made, backend))
        name, first, run = call.name, drafts[0], partial(_first_of, drafts)
        original = of_calls.describe(made)
    else:
        raise CannotReplay(_why_not(analysis, finding))
    what = addresses.slug(f"{name}_{kind}")
    failure = Failure(kind, fault.rank, message=fault.text, signal=fault.signal or None)
    recording = blamed or next(iter(world.ranks.values()))
    variables = {
        name: value
        for name, value in recording.process.variables.items()
        if value is not None and name not in _OF_THE_LAUNCHER
    }
    rank = "The job" if fault.rank is None else f"Rank {fault.rank} of {world.size}"
    line = f" in {fault.where}" if fault.where else ""
    symptom = f"{rank}: {failure.what}{line}, replayed from a capture."
    match = match_pattern.match(failure, secrets)
    bug = ReplayedBug(
        url=url,
        kind=kind,
        match=match,
        symptom=symptom,
        original=original,
        variables=relevant_variables(variables),
    )
    return Search(what, bug, first, run)


def _uses_gpus(analysis: CaptureAnalysis) -> bool:
    calls = (call for each in analysis.ranks.values() for call in each.calls[-8:])
    layouts = [layout for call in calls for layout, _ in call.inputs + call.outputs]
    return not layouts or any(getattr(each, "device", "") == "cuda" for each in layouts)


def _until_too_large(drafts: Iterator[Draft]) -> list[Draft]:
    made = [next(drafts)]
    with suppress(CannotReplay):
        for draft in drafts:
            made.append(draft)
    return made


def _first_of(drafts: list[Draft], trials: DraftTester) -> None:
    any(map(trials.attempt, drafts))


def _why_not(analysis: CaptureAnalysis, finding: Finding) -> str:
    fault = finding.fault
    if fault.kind in _WAITS:
        return f"the recorded calls do not differ ({finding.note or 'no rank waits for another'})"
    if fault.kind in (
        Kind.STOPPED,
        Kind.HOST_OUT_OF_MEMORY,
        Kind.RENDEZVOUS_ERROR,
        Kind.HARDWARE_FAULT,
    ):
        return f"a failure of the kind {fault.kind} does not come from a call"
    if any(host.job.ops for host in analysis.capture.hosts):
        return (
            f"no op has failed at {fault.where or 'the failure'}. The error lies in Python, in"
            f" autograd"
            " or in compiled code, which a replay of ops does not reach"
        )
    return f"ops were not recorded. Run: {report.command_again(analysis, blocking=False)}"
