"""All that `triage` says of dumps, and of the logs that came with them."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from pytest_cudarepro._diagnosis import blame
from pytest_cudarepro._diagnosis.diagnose import survey
from pytest_cudarepro._dumps.world import put_together, read_dumps
from pytest_cudarepro._explain.triage import CaptureFacts, Triage, WorldFacts
from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.situation import Situation
from pytest_cudarepro._logs import triaging
from pytest_cudarepro._logs.cause import find_cause
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._logs.files import report_left_out
from pytest_cudarepro._util.text import counted, name_ranks_briefly

_TURN_IT_ON = (
    "The recorder was off, or no rank had made a call. Set TORCH_FR_BUFFER_SIZE=2000, which is"
    " TORCH_NCCL_TRACE_BUFFER_SIZE in older releases of torch."
)


def triage(errors: LogErrors, catalogue: Path | None) -> Triage:
    """`errors` are those of the logs, and name the dumps that were found beside them."""
    dumps, refusals = read_dumps(errors.dumps)
    report_left_out(refusals, is_anything_left=bool(dumps) or errors.has_text)
    logged = find_cause(errors)
    if not dumps:
        return triaging.triage(logged, errors, catalogue)

    world = put_together(dumps, errors.settle().size or 0)
    situation = survey(world.states)
    failure = _cause(situation, logged)
    found = triaging.triage(failure, errors, catalogue)
    if advice := _next_step(failure, situation):
        found.next_step = triaging.fitted_to(errors, advice)
    facts = WorldFacts(name="", numbers=range(world.states.size), situation=situation)
    state = f"the flight recorder's dumps of {counted(len(dumps), 'rank')}"
    if not situation.waits:
        state += " have no unfinished call"
    found.capture = CaptureFacts(
        situation=situation,
        world=facts,
        worlds=[facts],
        state=state,
        quiet_seconds=None,
        folder=os.path.dirname(errors.dumps[0]) or ".",
        printed=failure.printed if failure else None,
        suspects=(),
        problems=world.problems,
    )
    return found


def _cause(situation: Situation, logged: Failure | None) -> Failure | None:
    """A fault in the logs comes first. Where they tell only of a wait, the dumps say for whom."""
    mismatch = situation.mismatch
    is_stuck = bool(situation.waits) or (mismatch is not None and not mismatch.can_complete)
    if not is_stuck:
        return logged
    if logged is None:
        failure = blame.assign(Failure(Kind.HANG, None), situation)
    elif logged.kind is Kind.STOPPED and logged.printed:
        hang = Failure(Kind.HANG, None).noting(f"then the job was stopped: {logged.message}")
        failure = blame.assign(hang, situation)
    else:
        failure = blame.assign(logged, situation)
        # The rank that the logs name may well be the one that has left no dump.
        if failure.rank is None and logged.rank in situation.states.missing:
            failure = logged
    return replace(_with_the_last_call(failure, situation), situations=(situation,))


def _with_the_last_call(failure: Failure, situation: Situation) -> Failure:
    """A dump does not say where a rank stands that is in no call, but only where it has been."""
    state = situation.states.ranks.get(failure.rank) if failure.rank is not None else None
    if state is None or state.pending_calls or not state.calls:
        return failure
    last = state.calls[-1]
    place = f" at {last.where}" if last.where else ""
    call = call_text.call(last, situation.roster)
    return failure.noting(f"the last call of {failure.who} was {call}{place}")


def _next_step(failure: Failure | None, situation: Situation) -> str | None:
    """None where the advice for the logs alone will do."""
    states = situation.states
    if failure is None:
        has_calls = any(state.calls for state in states.ranks.values())
        return None if has_calls else _TURN_IT_ON
    if not (failure.kind.is_of_waiting or failure.difference) or not failure.situations:
        return None
    if failure.difference and (failure.call or failure.difference.is_a_mismatch):
        return "Look for a branch or a size that depends on a rank's own data."
    if failure.rank is not None:
        return (
            f"Find out why {failure.who} does not go on. The others only wait for it. Read its"
            " log, or take its stack with py-spy dump while it hangs."
        )
    if states.missing:
        return (
            f"Fetch the dump or the log of {name_ranks_briefly(states.missing)}. A rank that has"
            " died or is stuck often writes no dump."
        )
    if failure.difference:
        return "Take the stacks of the ranks that are waited for, with py-spy dump while they hang."
    return (
        "No rank here lacks a call. Check that no dump is missing. If none is, a kernel or the"
        " network is stuck, and the Xid lines in dmesg may tell which."
    )
