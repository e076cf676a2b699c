"""The rules that say which rank, and which of its lines, is to blame for a failure.

The rank that reports an error is often only the one that noticed it. Each rule below looks at the
failure and at all ranks, and either answers or passes. The first answer counts, so a new rule is
one function and its place in `RULES_FOR_ANY_FAILURE`, or in `RULES_FOR_WAITS` if it is for hangs,
timeouts and lost peers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from pytest_cudarepro._diagnosis import waits
from pytest_cudarepro._diagnosis.matching import is_recent, odd_rank
from pytest_cudarepro._facts.calls import Call, Group
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.rank_state import Progress, RankState
from pytest_cudarepro._facts.situation import Mismatch, Situation

_NO_CULPRIT = "the calls differ, but do not show which rank is wrong"


@dataclass(frozen=True, kw_only=True)
class Blame:
    """A rule's answer."""

    rank: int | None
    note: str | None = None
    """Why it is that rank, or why none is named."""
    suspects: Collection[int] = ()
    """Where no rank is named, those that may be to blame. A line is named if they share it."""
    mismatch: Mismatch | None = None
    on_all_ranks: bool = False


Rule = Callable[[Failure, Situation], Blame | None]


def assign(failure: Failure, situation: Situation) -> Failure:
    """The failure with the rank and the line of the first rule that answers, or else as it is."""
    rules = RULES_FOR_ANY_FAILURE
    if _needs_a_culprit(failure, situation):
        rules += RULES_FOR_WAITS
    for rule in rules:
        if blame := rule(failure, situation):
            return _apply(blame, failure, situation)
    return failure


def mismatched_calls(failure: Failure, situation: Situation) -> Blame | None:
    """Calls have met and do not fit. The rank that differs is to blame, whichever has failed."""
    mismatch = situation.mismatch
    if mismatch is None or not _follows_from(failure, mismatch, situation):
        return None
    if mismatch.culprit is not None:
        note = _differs(mismatch.culprit, situation)
    elif len(mismatch.calls) == 2:
        note = "two ranks disagree, and either may be wrong"
    else:
        note = _NO_CULPRIT
    return Blame(rank=mismatch.culprit, note=note, suspects=mismatch.calls, mismatch=mismatch)


def the_only_rank(failure: Failure, situation: Situation) -> Blame | None:
    states = situation.states
    if states.size == len(states.ranks) == 1:
        return Blame(rank=min(states.ranks))
    return None


def ranks_that_still_go_on(failure: Failure, situation: Situation) -> Blame | None:
    """They are only slow, or loop together. Any of them may have been caught between two calls."""
    at_work = situation.states.at_work
    if failure.timeout is None or len(at_work) < 2:
        return None
    if situation.states.all_go_on:
        ranks = [state.rank for state in at_work]
        return Blame(rank=None, note="the ranks were still making calls", suspects=ranks)
    return None


def awaited_ranks_that_have_finished(failure: Failure, situation: Situation) -> Blame | None:
    """Either they have left out a call, or the rank that waits for them has made one too many."""
    ranks, awaited = situation.states.ranks, _awaited_and_not_waiting(situation)
    if not awaited or not all(ranks[rank].has_finished for rank in awaited):
        return None
    if len(awaited) > 1 and len(situation.waits) == 1:
        [waiter] = situation.waits
        return Blame(rank=waiter, note=f"only {situation.roster.one(waiter)} has made this call")
    calls = [wait.call for wait in situation.waits.values() if wait.call]
    unseen = _unseen_members({call.group for call in calls if not call.is_between_two}, situation)
    if unseen and len(situation.waits) == 1:  # they may have finished without the call too
        return _for_lack_of(unseen, situation)
    counts = {rank: _collectives_by_sort(state) for rank, state in ranks.items()}
    odd = odd_rank({rank: frozenset(made.items()) for rank, made in counts.items()})
    # It has made a call in one group, where all others have made theirs in another.
    if odd is not None and odd in situation.waits and counts[min(awaited)] - counts[odd]:
        return Blame(rank=odd, note=_differs(odd, situation))
    return None


def a_deadlock_beside_other_waits(failure: Failure, situation: Situation) -> Blame | None:
    """Some ranks can never go on. The waits of the others may be those of an ordinary step."""
    stuck = waits.deadlocked(waits.needs_among(situation.waits, situation.states.standing_still))
    behind = {rank: wait for rank, wait in situation.waits.items() if wait.absent & stuck}
    deadlock = replace(situation, waits=behind)
    if _awaited_and_not_waiting(deadlock) and not situation.states.has_stalled_in_a_cycle:
        return None
    return a_cycle_of_waits(failure, deadlock)


def the_end_of_the_waits(failure: Failure, situation: Situation) -> Blame | None:
    """Ranks wait, directly or through others, for one that does not wait itself."""
    awaited = _awaited_and_not_waiting(situation)
    if not awaited:
        return None
    ranks, roster = situation.states.ranks, situation.roster
    awaited = (awaited & situation.states.standing_still) or awaited
    if len({roster[rank].world for rank in awaited}) > 1:
        # The ranks of an idle engine wait for the one that waits for requests.
        awaited = {rank for rank in awaited if not _is_a_server(ranks[rank])} or awaited
    if len(awaited) > 1:
        note = f"the others wait for {roster.briefly(awaited)}"
        return Blame(rank=None, note=note, suspects=awaited)
    [rank] = awaited
    who = roster.one(rank)
    if _may_wait_for_an_unseen_rank(ranks[rank], situation):
        return Blame(rank=None, note=f"{who} may itself wait for one that was not recorded")
    return Blame(rank=rank, note=f"the other ranks wait for {who}")


def a_cycle_of_waits(failure: Failure, situation: Situation) -> Blame | None:
    """Ranks wait for each other. One is to blame if all others of them wait in the same call."""
    calls = _calls_in_a_cycle(situation)
    if not calls:
        return None
    odd = _odd_caller(calls)
    if len(calls) == 2:  # those that wait behind them may side with one of the two
        odd = _odd_caller({rank: wait.call for rank, wait in situation.waits.items() if wait.call})
    unseen = _unseen_members({call.group for call in calls.values()}, situation)
    could_be_outvoted = bool(unseen) and len(unseen) >= len(calls) - 2
    if odd not in calls or could_be_outvoted:
        return Blame(rank=None, note=_NO_CULPRIT, suspects=calls)
    return Blame(rank=odd, note=_differs(odd, situation))


def ranks_that_were_not_seen(failure: Failure, situation: Situation) -> Blame | None:
    """The rules after this one go by where each rank is, so they need to know that of all."""
    states = situation.states
    unseen = list(states.missing)
    for state in states.at_work:
        if not (state.has_all_calls or state.stacks.threads):
            unseen.append(state.rank)
    if unseen:
        return _for_lack_of(unseen, situation)
    return None


def the_one_that_does_not_wait(failure: Failure, situation: Situation) -> Blame | None:
    """No call says for whom the others wait, as in `new_group`, but only one rank is left."""
    states = situation.states
    left = [state for state in states.at_work if _is_by_itself(state, situation)]
    if not situation.waits and len(states.at_work) == 1:
        left = states.at_work
    finished = [state for state in states.ranks.values() if state.has_finished]
    # A rank that is still busy when the time is up has hung, whatever the others wait for.
    if failure.is_a_hang and len(left) == 1:
        return Blame(rank=left[0].rank)
    left += finished
    if len(left) == 1 and len(situation.waits) == len(states.ranks) - 1:
        rank = left[0].rank
        return Blame(rank=rank, note=f"only {situation.roster.one(rank)} has not waited")
    return None


def all_at_one_line(failure: Failure, situation: Situation) -> Blame | None:
    ranks = situation.states.ranks
    if not failure.is_a_hang or not all(
        _is_by_itself(state, situation) for state in ranks.values()
    ):
        return None
    if _shared_line(ranks, situation) is None:
        return None
    note = None
    if any(call.is_on_a_gpu for state in ranks.values() for call in state.calls[-1:]):
        note = "a kernel or the network may be stuck, as NCCL waits later"
    return Blame(rank=min(ranks), note=note, on_all_ranks=True)


def the_one_in_another_function(failure: Failure, situation: Situation) -> Blame | None:
    """All wait, and only their stacks say in what."""
    names = {rank: wait.name for rank, wait in situation.waits.items()}
    if len(names) < len(situation.states.ranks) or not all(names.values()):
        return None
    first_pending = set()
    for state in situation.states.ranks.values():
        pending = state.pending_calls
        first_pending.add((pending[0].group, pending[0].number) if pending else None)
    if len(first_pending) == 1 and None not in first_pending:
        return None  # a call that all have made is stuck, and some have merely gone on further
    odd = odd_rank(names)
    if odd is None:
        return None
    return Blame(rank=odd, note=_differs(odd, situation))


def nobody(failure: Failure, situation: Situation) -> Blame:
    at_work = [state.rank for state in situation.states.at_work]
    busy = [rank for rank in at_work if rank not in situation.waits]
    note = "neither the calls nor the stacks single one out"
    return Blame(rank=None, note=note, suspects=busy or situation.waits)


RULES_FOR_ANY_FAILURE: tuple[Rule, ...] = (mismatched_calls,)
RULES_FOR_WAITS: tuple[Rule, ...] = (
    the_only_rank,
    ranks_that_still_go_on,
    awaited_ranks_that_have_finished,
    a_deadlock_beside_other_waits,
    the_end_of_the_waits,
    a_cycle_of_waits,
    ranks_that_were_not_seen,
    the_one_that_does_not_wait,
    all_at_one_line,
    the_one_in_another_function,
    nobody,
)


def _needs_a_culprit(failure: Failure, situation: Situation) -> bool:
    """Whether it says only that some rank has waited in vain."""
    states = situation.states
    if not states.ranks:
        return False
    if failure.is_a_hang:
        # A rank that has died of its own watchdog's alarm is the one that hung.
        return failure.rank not in situation.failures
    # The loss of a rank that may die is for the test to handle.
    return failure.is_collateral and states.size > 1 and not states.departed


def _apply(blame: Blame, failure: Failure, situation: Situation) -> Failure:
    rank, states = blame.rank, situation.states
    call = None
    if rank is None:
        line = _shared_line(blame.suspects, situation, blame.mismatch)
    else:
        line = situation.line_of(rank)
        if blame.mismatch:
            call = blame.mismatch.calls[rank]
            line = call.where
        elif rank in situation.waits:
            call = situation.waits[rank].call
    blamed = replace(
        failure,
        rank=rank,
        rank_note=blame.note,
        location=line or states.file_name,
        called=call.name if call else None,
        call=call,
        op=None,
        difference=blame.mismatch or situation.as_difference(rank),
        on_all_ranks=blame.on_all_ranks,
    )
    if failure.rank in situation.failures and failure.rank != rank:
        blamed = replace(blamed, seen_by=failure.rank)
    cut_off = [state.rank for state in states.at_work if state.rank not in situation.waits]
    if states.is_of_a_test and failure.is_a_wait and cut_off:
        ended = situation.roster.name(cut_off)
        return blamed.noting(f"The plugin ended {ended}, so any later error there is missing.")
    return blamed


def _differs(rank: int, situation: Situation) -> str:
    return f"the other ranks agree, and {situation.roster.one(rank)} differs"


def _for_lack_of(unseen: Collection[int], situation: Situation) -> Blame:
    note = f"the calls of {situation.roster.briefly(unseen)} are needed to tell"
    return Blame(rank=None, note=note)


def _is_a_server(state: RankState) -> bool:
    return state.stacks.waits_for_a_process and not state.stacks.awaits_a_task


def _shared_line(
    ranks: Iterable[int], situation: Situation, mismatch: Mismatch | None = None
) -> str | None:
    if mismatch:
        lines = {call.where for call in mismatch.calls.values()}
    else:
        lines = set(map(situation.line_of, ranks))
    if len(lines) == 1:
        return lines.pop()
    return None


def _follows_from(failure: Failure, mismatch: Mismatch, situation: Situation) -> bool:
    """A rank's own fault comes first, unless it is the abort or the error of the mismatch."""
    ranks = situation.states.ranks
    if not any(is_recent(call, ranks[rank]) for rank, call in mismatch.calls.items()):
        return False
    if failure.kind.is_of_waiting or failure.kind is Kind.NCCL_ERROR or failure.follows_a_peer:
        # If the ranks have got past it, or one has left the test, their waits say more.
        if mismatch.can_complete:
            return mismatch.calls.keys() <= situation.waits.keys() and not situation.as_difference()
        return True
    if mismatch.can_complete:
        return False
    if failure.kind is Kind.CRASH and failure.signal == "SIGABRT":
        return failure.rank is None or failure.rank in mismatch.calls
    if failure.rank is None or failure.rank not in mismatch.calls or failure.op is not None:
        return False
    return failure.line is not None and failure.line == mismatch.calls[failure.rank].where


def _awaited_and_not_waiting(situation: Situation) -> set[int]:
    """A rank that has skipped or failed is left out, as it is not what keeps the others."""
    ranks = situation.states.ranks
    awaited: set[int] = set().union(*{wait.absent for wait in situation.waits.values()})
    awaited -= situation.waits.keys()
    return {rank for rank in awaited if ranks[rank].progress is not Progress.GAVE_UP}


def _calls_in_a_cycle(situation: Situation) -> dict[int, Call]:
    difference = situation.as_difference()
    if difference is None:
        return {}
    return {rank: difference.calls[rank] for rank in sorted(waits.cycle(difference.absent))}


def _odd_caller(calls: dict[int, Call]) -> int | None:
    # The groups of one dimension of a mesh share a name.
    sorts = {rank: (call.group.name or call.group.id, call.name) for rank, call in calls.items()}
    return odd_rank(sorts)


def _collectives_by_sort(state: RankState) -> Counter[object]:
    """How many it has made in each sort of group. Those of one dimension of a mesh are one sort."""
    made = {call.group: call.number for call in state.calls if not call.is_between_two}
    counts: Counter[object] = Counter()
    for group, number in made.items():
        counts[group.name or len(group.members)] += number
    return counts


def _unseen_members(groups: Iterable[Group], situation: Situation) -> set[int]:
    ranks = situation.states.ranks
    members = {rank for group in groups for rank in group.members}
    return {rank for rank in members if rank not in ranks or not ranks[rank].has_all_calls}


def _is_by_itself(state: RankState, situation: Situation) -> bool:
    """Whether the rank is known to be at work outside any call."""
    if not state.is_at_work or state.rank in situation.waits:
        return False
    stacks = state.stacks
    if stacks.is_idle or stacks.is_finishing_gpu_work or not stacks.may_wait or not state.calls:
        return True
    return stacks.where not in (None, state.calls[-1].where)


def _may_wait_for_an_unseen_rank(state: RankState, situation: Situation) -> bool:
    """Its last call may lack a rank that was not recorded, unless another rank has got past it."""
    if not state.is_at_work or _is_by_itself(state, situation):
        return False
    last = state.calls[-1]
    if not _unseen_members([last.group], situation):
        return False
    # A call with a root can end on some ranks before others have made it.
    if last.peer is not None:
        return True
    for other in situation.states.ranks.values():
        for call in other.calls:
            if call.channel == last.group and call.number > last.number:
                return False
    return True
