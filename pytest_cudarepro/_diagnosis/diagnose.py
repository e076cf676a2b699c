"""The one diagnosis: from the states of all ranks to one failure, for tests and captures alike."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from pytest_cudarepro._diagnosis import blame, first_failure, matching, reading, wait_text, waits
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.rank_state import RankStates
from pytest_cudarepro._facts.situation import Situation
from pytest_cudarepro._util.text import name_ranks, ranks_by_value


def diagnose(situation: Situation, printed: Sequence[Failure] = ()) -> Failure | None:
    """The cause, with the rank and the line to blame. None if no rank has failed or hung.

    `printed` are failures of which only the job's output tells.
    """
    states = situation.states
    failures = [*situation.failures.values(), *printed]
    if failures:
        cause = blame.assign(first_failure.choose(failures, states), situation)
        if states.have_hung:
            hang = _hang(situation)
            cause = replace(cause.listing("then", hang), others=(*cause.others, hang))
    elif states.have_hung:
        cause = _hang(situation)
        cause = replace(cause, text=_searchable_text(cause, situation))
    else:
        return None
    for status, ranks in ranks_by_value(states.departed).items():
        how = reading.describe_status(status)
        cause = cause.noting(f"{name_ranks(ranks)} had ended ({how}), which the test allows")
    return replace(cause, situations=(situation,))


def survey(states: RankStates) -> Situation:
    """How each rank has failed, who waits for whom, and whose calls do not fit together."""
    failures = {}
    for rank, state in states.ranks.items():
        if failure := reading.of_rank(state, states.file_name):
            failures[rank] = failure
    return Situation(
        states=states,
        failures=failures,
        waits=waits.find(states.ranks, failures),
        mismatch=matching.first_mismatch(states.ranks),
    )


def is_deadlocked(situation: Situation, among: Collection[int]) -> bool:
    """Whether some of these ranks wait for each other, or in calls that have met and do not fit."""
    mismatch = situation.mismatch
    if mismatch and not mismatch.can_complete:
        calls = {rank: wait.call for rank, wait in situation.waits.items() if rank in among}
        if all(calls.get(rank) == call for rank, call in mismatch.calls.items()):
            return True
    return bool(waits.deadlocked(waits.needs_among(situation.waits, among)))


def _hang(situation: Situation) -> Failure:
    states = situation.states
    kind, message = Kind.HANG, ""
    if states.stalled_after is not None:
        message = f"no rank made a call or printed for {states.stalled_after:.0f} s"
        if states.has_stalled_in_a_cycle:
            message = f"ranks have waited for each other for {states.stalled_after:.0f} s"
    # The watchdog can be slow to abort after its alarm, which must not change the kind.
    lines = (line for state in states.at_work for line in state.output.splitlines())
    if alarm := next((line for line in lines if reading.WATCHDOG_ALARM in line), None):
        kind, message = Kind.COLLECTIVE_TIMEOUT, alarm
    hang = Failure(kind, None, message=message, timeout=states.timed_out_after)
    hang = blame.assign(hang, situation)
    if hang.rank is not None and states.ranks[hang.rank].has_finished:
        return replace(hang, message="it finished, and left the others waiting for it")
    if hang.rank is not None and states.ranks[hang.rank].stacks.awaits_a_task:
        return replace(hang, message="it waits for its next task, and the others wait for it")
    return hang


def _searchable_text(hang: Failure, situation: Situation) -> str:
    """What a repro's `match` can find of a hang: the waits, and the functions on the stacks."""
    lines = [hang.message, *wait_text.describe(situation)]
    for state in situation.states.ranks.values():
        for thread in state.stacks.threads:
            for frame in thread:
                lines.append(f'  File "{frame.file}", line {frame.line} in {frame.function}')
    return "\n".join(lines)
