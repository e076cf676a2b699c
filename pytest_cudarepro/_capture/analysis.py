"""From a capture to the one cause of the job's failure."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_cudarepro._capture import faults, matching
from pytest_cudarepro._capture.faults import Fault
from pytest_cudarepro._capture.folder import Capture, Recording
from pytest_cudarepro._capture.matching import Mismatch
from pytest_cudarepro._capture.world import World, has_finished, world_of
from pytest_cudarepro._diagnosis import evidence
from pytest_cudarepro._diagnosis.reading import describe_status
from pytest_cudarepro._facts.calls import Call, Op
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs.cause import Triage, triage
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._util.text import name_ranks

QUIET_SECONDS = 5.0
"""Without `--stall`, a job that has been quiet for less is not said to hang."""
_OF_WAITING = (Kind.HANG, Kind.COLLECTIVE_TIMEOUT, Kind.PEER_LOST)
_STALE_STACK_SECONDS = 5.0


@dataclass(frozen=True)
class Finding:
    fault: Fault
    """Its rank, line and call are those of the rank to blame."""
    note: str | None = None
    """Why the rank is unknown, or how it was inferred."""
    difference: Mismatch | None = None
    """The difference between the ranks' calls, if that is the cause."""
    on_all_ranks: bool = False


@dataclass(frozen=True)
class CaptureAnalysis:
    """All that is known of a capture."""

    capture: Capture
    world: World
    finding: Finding | None
    log_cause: Triage | None = None
    """The cause by the job's output alone."""
    faults: Mapping[int, Fault] = field(default_factory=dict)
    ranks: Mapping[int, matching.Rank] = field(default_factory=dict)
    difference: Mismatch | None = None


def analyse(capture: Capture, errors: LogErrors) -> CaptureAnalysis:
    world, log_cause = world_of(capture), triage(errors)
    own = {
        rank: fault
        for rank, each in world.ranks.items()
        if (fault := faults.of_rank(rank, each, errors.events))
    }
    ranks = {rank: _standing(each, own.get(rank)) for rank, each in world.ranks.items()}
    mismatch = matching.first_mismatch(ranks)
    analysis = CaptureAnalysis(capture, world, None, log_cause, own, ranks, mismatch)
    cause = _first_fault(analysis)
    if cause is None:
        return analysis
    if mismatch and _follows_from(cause, mismatch, ranks):
        return replace(analysis, finding=_blame_by_calls(cause, mismatch, analysis))
    if cause.kind in _OF_WAITING or cause.is_an_echo:
        waits = matching.waits(ranks)
        finding = _blame_by_calls(cause, waits, analysis) if waits else _all_alike(cause, analysis)
        return replace(analysis, finding=finding, difference=waits or mismatch)
    return replace(analysis, finding=_blame_by_itself(cause, analysis))


def quiet_seconds(capture: Capture) -> float:
    states = [host.state for host in capture.hosts]
    stalls = [each.cut.quiet for each in states if each.cut and each.cut.signal is None]
    return max(stalls, default=0) or min((each.cut or each).quiet for each in states)


def _standing(recording: Recording, fault: Fault | None) -> matching.Rank:
    stack, host = recording.stack, recording.host
    now = recording.gone_at or (host.state.cut or host.state).at
    if stack and now - stack.at > _STALE_STACK_SECONDS:  # it has held the GIL since
        stack = None
    if fault and (fault.where or recording.ending):
        where, is_idle = fault.where, False
    else:
        dumped = faults.line_in_dump(recording.dump, of_crash=False)
        where = dumped or (stack.where if stack else None)
        is_idle = bool(stack and stack.is_idle and stack.where == where)
    finished = has_finished(recording)
    where = None if finished else where
    return matching.Rank(recording.calls, not recording.flaw, where, is_idle or finished, finished)


def _first_fault(analysis: CaptureAnalysis) -> Fault | None:
    capture, world, log_cause = analysis.capture, analysis.world, analysis.log_cause
    found = [each for each in analysis.faults.values() if each.kind is not Kind.STOPPED]
    statuses = {host.state.status for host in capture.hosts}
    cuts = [host.state.cut for host in capture.hosts if host.state.cut]
    is_stalled = any(cut.signal is None for cut in cuts)
    if not (found or is_stalled) and statuses == {0}:
        return None
    if log_cause and _counts(log_cause, analysis):
        found.append(faults.of_the_output(log_cause, dict(world.ranks)))
    if any(each.is_own for each in found):
        return _earliest(found)
    timeouts = [each for each in found if each.kind is Kind.COLLECTIVE_TIMEOUT]
    if timeouts:
        return _earliest(timeouts)
    quiet, running = quiet_seconds(capture), not all(map(has_finished, world.ranks.values()))
    vanished = None if is_stalled and found else _vanished(analysis)
    if vanished and (found or cuts or any(host.is_live for host in capture.hosts)):
        return vanished
    if is_stalled or (quiet >= QUIET_SECONDS and running and not found):
        return Fault(Kind.HANG, None, 0, f"no rank made a call or printed for {quiet:.0f} s")
    if found:
        return _earliest(found)
    stops = [each for each in analysis.faults.values() if each.kind is Kind.STOPPED]
    stops += [Fault(Kind.STOPPED, None, 0, f"it got {c.signal}", c.signal or "") for c in cuts]
    stops += (
        [faults.of_the_output(log_cause, {})]
        if log_cause and log_cause.kind is Kind.STOPPED
        else []
    )
    return replace(stops[0], rank=None, where=None) if stops else vanished or _outside(analysis)


def _outside(analysis: CaptureAnalysis) -> Fault | None:
    """The job has failed, though none of its ranks is known to have."""
    capture, ranks = analysis.capture, analysis.world.ranks
    status = next(filter(None, (host.state.status for host in capture.hosts)), None)
    if status is None:
        return None
    others = (each for each in capture.recordings if each.process.rank is None)
    if found := list(filter(None, map(faults.of_another_process, others))):
        return _earliest(found)
    is_alone = len(ranks) == len(capture.recordings) == 1
    if status > 0 and not is_alone:
        return None
    end, rank = describe_status(status), min(ranks) if is_alone else None
    return Fault(Kind.CRASH, rank, 0, f"the job's command ended with {end}", end * (status < 0))


def _earliest(found: Sequence[Fault]) -> Fault:
    return found[evidence.cause([each.evidence for each in found], is_dated=True)]


def _counts(log_cause: Triage, analysis: CaptureAnalysis) -> bool:
    """Whether the output tells of a fault that the ranks' own records lack."""
    known, ranks = analysis.faults, analysis.world.ranks
    if log_cause.kind is Kind.STOPPED or log_cause.rank in known:
        return False
    if log_cause.rank is None and any(each.is_own for each in known.values()):
        return False
    # A job prints errors that it has handled, and an earlier run has printed its own.
    suspects = [each for rank, each in ranks.items() if log_cause.rank in (rank, None)]
    has_one_died = any(each.gone_at and not has_finished(each) for each in suspects)
    if log_cause.kind.is_collateral or log_cause.kind.loses_context:
        return not analysis.world.earlier_runs or has_one_died
    is_over = all(host.state.status and not host.state.cut for host in analysis.capture.hosts)
    return has_one_died or is_over


def _vanished(analysis: CaptureAnalysis) -> Fault | None:
    """The one rank that was gone first, if it has left no word."""
    ranks, hosts = analysis.world.ranks, analysis.capture.hosts
    ends = {
        rank: each.ending.at if each.ending else each.gone_at or math.inf
        for rank, each in ranks.items()
        if rank not in analysis.faults
    }
    first = [rank for rank, at in ends.items() if at == min(ends.values()) < math.inf]
    if len(first) != 1 or ranks[first[0]].ending or ranks[first[0]].flaw:
        return None
    if log_cause := analysis.log_cause:
        pid = ranks[first[0]].path.name.partition("-")[0]
        texts = (each.text for each in log_cause.echoes)
        if log_cause.kind is Kind.STOPPED or any(
            re.search(rf"\b{pid}\b.*SIGTERM", t) for t in texts
        ):
            return None
    waits = matching.waits(analysis.ranks)
    if waits and waits.culprit not in (None, first[0]) and first[0] in waits.calls:
        return None  # it was waiting itself, and a launcher has ended it
    status = hosts[0].state.status if len(analysis.capture.recordings) == 1 else None
    return faults.of_vanished(first[0], ranks[first[0]], status)


def _follows_from(cause: Fault, mismatch: Mismatch, ranks: Mapping[int, matching.Rank]) -> bool:
    """A dead rank's own fault comes first, unless it is the abort or the error of the mismatch."""
    if not any(matching.is_recent(call, ranks[rank]) for rank, call in mismatch.calls.items()):
        return False
    if cause.kind in (*_OF_WAITING, Kind.NCCL_ERROR) or cause.is_an_echo:
        return True
    call = None if cause.rank is None else mismatch.calls.get(cause.rank)
    if cause.signal == "SIGABRT" and cause.kind is Kind.CRASH:
        return cause.rank is None or call is not None
    return call is not None and cause.op is None and cause.where == call.where


def _blame_by_calls(cause: Fault, difference: Mismatch, analysis: CaptureAnalysis) -> Finding:
    rank, noticed = difference.culprit, cause.rank
    call: Call | None = None
    op: Op | None = None
    where = None
    if rank is None:
        note = "the calls differ, but do not show which rank is wrong"
        if difference.is_a_mismatch and len(difference.calls) == 2:
            note = "two ranks disagree, and either may be wrong"
    elif call := difference.calls.get(rank):
        where, note = call.where, f"the other ranks agree, and rank {rank} differs"
    else:
        where, note = analysis.ranks[rank].where, f"the other ranks wait for rank {rank}"
        if not analysis.ranks[rank].has_finished:
            op = faults.open_op(analysis.world.ranks[rank], where)
    text = cause.text
    if noticed not in (None, rank) and noticed in analysis.faults:
        text = f"rank {noticed}: {text}"
    blamed = replace(cause, rank=rank, where=where, call=call, op=op, text=text)
    return Finding(blamed, note, difference)


def _all_alike(cause: Fault, analysis: CaptureAnalysis) -> Finding:
    """The ranks have made the same calls, as far as they were recorded."""
    ranks, world, log_cause = analysis.ranks, analysis.world, analysis.log_cause
    unknown = replace(cause, rank=None, where=None, call=None, op=None)
    if unseen := [*world.missing, *(rank for rank, each in ranks.items() if not each.is_whole)]:
        return Finding(unknown, f"the calls of {name_ranks(unseen)} are needed to tell")
    if not ranks:
        return Finding(cause, log_cause.rank_note if log_cause else None)
    stuck = {rank: each for rank, each in ranks.items() if not each.has_finished}
    outside = {
        rank: each.where
        for rank, each in stuck.items()
        if each.is_elsewhere or not each.calls or each.where not in (None, each.calls[-1].where)
    }
    places = set(outside.values())
    is_everywhere = len(outside) == len(ranks) and len(places) == 1
    if cause.kind is Kind.HANG and (is_everywhere or len(outside) == 1):
        rank, where = next(iter(outside.items()))
        op = faults.open_op(world.ranks[rank], where)
        is_on_a_gpu = world.backend == "nccl" and len(ranks) > 1 and is_everywhere
        note = "a kernel or the network may be stuck, as NCCL waits later" if is_on_a_gpu else None
        blamed = replace(cause, rank=rank, where=where, op=op)
        return Finding(blamed, note, on_all_ranks=is_everywhere and len(ranks) > 1)
    return Finding(unknown, "all ranks have made the same calls, so none is singled out")


def _blame_by_itself(cause: Fault, analysis: CaptureAnalysis) -> Finding:
    if cause.kind is Kind.STOPPED:
        return Finding(cause, "the job was ended from outside, and not by a rank")
    if cause.rank not in analysis.faults:
        is_told = analysis.log_cause and analysis.log_cause.cause.text == cause.text
        return Finding(
            cause, analysis.log_cause.rank_note if analysis.log_cause and is_told else None
        )
    alike = [
        each
        for each in analysis.faults.values()
        if (each.kind, each.signal, each.where) == (cause.kind, cause.signal, cause.where)
    ]
    if len(alike) == analysis.world.size > 1 and cause.where:
        return Finding(alike[0], on_all_ranks=True)
    own = {rank: analysis.world.ranks[rank].host for rank, f in analysis.faults.items() if f.is_own}
    if len(own) == 1:
        return Finding(cause)
    order = "by the clocks of their hosts" if len(set(own.values())) > 1 else "as far as is known"
    return Finding(cause, f"{name_ranks(own)} have failed; {order}, rank {cause.rank} was first")
