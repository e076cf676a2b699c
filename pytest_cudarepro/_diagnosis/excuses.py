"""Whether ranks are stuck only because another has left the test early.

A rank is *excused* once it has skipped, xfailed, rejected an example or met a repro's bug. The
ranks that wait for it have not hung. Those that wait only for each other, or for a rank that has
finished, have.
"""

from __future__ import annotations

from collections.abc import Mapping

from pytest_cudarepro._diagnosis import waits
from pytest_cudarepro._facts.rank_state import Progress, RankState
from pytest_cudarepro._facts.situation import Wait


def all_wait(ranks: Mapping[int, RankState]) -> bool:
    """Whether every rank that is still at work waits for some peer."""
    found = waits.find(ranks, {})
    return all(_waits_for_a_peer(state, found) for state in ranks.values() if state.is_at_work)


def cover(ranks: Mapping[int, RankState]) -> bool:
    """Whether every stuck rank waits for an excused one, directly or through other waiters.

    A rank that waits for an unknown peer is taken to wait for an excused one.
    """
    found, counts = waits.find(ranks, {}), waits.CallCounts(ranks)
    stuck = [state for state in ranks.values() if state.is_at_work]
    if not all(_waits_for_a_peer(state, found) for state in stuck):
        return False
    unfinished = {state.rank: counts.unfinished(state) for state in stuck}
    explained = {rank for rank, state in ranks.items() if state.progress is Progress.GAVE_UP}
    unexplained = {
        state.rank: _awaited_ranks(state, found.get(state.rank), unfinished[state.rank])
        for state in stuck
    }
    while unexplained:
        newly = [rank for rank, peers in unexplained.items() if peers is None or peers & explained]
        if not newly:
            return False
        for rank in newly:
            explained.add(rank)
            del unexplained[rank]
    needs = {
        rank: _needed_ranks(ranks[rank], wait, unfinished[rank]) for rank, wait in found.items()
    }
    # Ranks in a cycle would be stuck even if the excused one, which they also wait for, had come.
    return not waits.deadlocked(needs)


def _waits_for_a_peer(state: RankState, found: Mapping[int, Wait]) -> bool:
    stacks = state.stacks
    if not stacks.threads:  # it holds the GIL, and may well be busy
        return False
    return state.rank in found or stacks.waits_on_a_handle or stacks.waits_in_a_store


def _awaited_ranks(state: RankState, wait: Wait | None, unfinished: list[Wait]) -> set[int] | None:
    """Every rank that a stuck one may be waiting for. None where that is not known."""
    if wait is None or wait.call is None or state.stacks.waits_in_a_store:
        return None
    call = wait.call
    if wait.absent:
        awaited = set(wait.absent)
    elif call.is_between_two and call.peer is not None:
        awaited = {call.peer}
    elif call.group.members:
        awaited = set(call.group.members)
    else:
        return None
    # A GPU runs its calls in order, and a handle does not say of which call it is. So then any
    # unfinished call may be what keeps the rank.
    for other in unfinished:
        if other.call and (other.call.is_on_a_gpu or state.stacks.collective is None):
            awaited |= other.absent
    return awaited - {state.rank}


def _needed_ranks(state: RankState, wait: Wait, unfinished: list[Wait]) -> frozenset[int]:
    """The ranks that must certainly move on before this one can."""
    if wait.call is None or not wait.absent or state.stacks.waits_in_a_store:
        return frozenset()
    is_blocked_in_it = state.stacks.collective is not None and wait.call is state.calls[-1]
    if len(unfinished) > 1 and not is_blocked_in_it:
        return frozenset()
    return waits.needed_by(wait)
