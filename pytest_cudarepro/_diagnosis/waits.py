"""Which call each rank waits in, and for whom.

A call is recorded when it is made, and its wait comes later. So a call counts as unfinished if a
member of its group has made fewer calls there, or its peer fewer sends or receives.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping

from pytest_cudarepro._diagnosis.matching import is_recent
from pytest_cudarepro._facts.calls import Call, Group
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.rank_state import RankState
from pytest_cudarepro._facts.situation import Wait

_NEEDS_EVERY_MEMBER = re.compile(r"all|barrier|reduce_scatter")


def find(ranks: Mapping[int, RankState], failures: Mapping[int, Failure]) -> dict[int, Wait]:
    """Of the ranks that are still at work, or that have reported a timeout or a lost peer."""
    counts = CallCounts(ranks)
    waits, may_wait = {}, set()
    for rank, state in ranks.items():
        failure = failures.get(rank)
        if failure and failure.is_collateral:
            wait = _wait_of(state, failure.line, counts, has_failed=True)
        elif state.is_at_work and (state.stacks.collective or not state.stacks.is_idle):
            wait = _wait_of(state, state.stacks.where, counts, has_failed=False)
        else:
            continue
        may_wait.add(rank)
        if wait:
            waits[rank] = wait
    if not any(wait.absent for wait in waits.values()):
        waits |= _with_other_tags(ranks, may_wait) or _in_another_order(ranks, may_wait)
    return dict(sorted(waits.items()))


def cycle(absent: Mapping[int, frozenset[int]]) -> set[int]:
    """The ranks that wait for each other, without those that only wait behind them."""
    core = set(absent)
    while True:
        awaited: set[int] = set().union(*{absent[rank] for rank in core})
        if core <= awaited:
            return core
        core &= awaited


def deadlocked(needs: Mapping[int, frozenset[int]]) -> set[int]:
    """The ranks that can never go on: those in a cycle, and those that need one of them."""
    stuck = set(needs)
    while free := {rank for rank in stuck if stuck.isdisjoint(needs[rank])}:
        stuck -= free
    return stuck


def needs_among(waits: Mapping[int, Wait], ranks: Collection[int]) -> dict[int, frozenset[int]]:
    return {rank: needed_by(wait) for rank, wait in waits.items() if rank in ranks}


def needed_by(wait: Wait) -> frozenset[int]:
    """The ranks that must certainly move on before this wait can end."""
    call = wait.call
    if call is None:
        return frozenset()
    if len(call.group.members) == 2 or call.is_between_two or needs_every_member(call):
        return wait.absent
    if call.name in ("broadcast", "scatter"):
        return wait.absent & {call.peer}
    return frozenset()


def needs_every_member(call: Call) -> bool:
    """A broadcast or a gather can end on one rank before another has called it."""
    return bool(_NEEDS_EVERY_MEMBER.search(call.name))


class CallCounts:
    """How many calls each rank has made in each group, and with each peer."""

    def __init__(self, ranks: Mapping[int, RankState]) -> None:
        self._made: dict[int, Counter[Hashable]] = {}
        for rank, state in ranks.items():
            if state.has_all_calls:
                self._made[rank] = Counter({call.channel: call.number for call in state.calls})
        self._absent: dict[tuple[Group, int], frozenset[int]] = {}

    def unfinished(self, state: RankState) -> list[Wait]:
        """Each of the rank's calls that another rank has yet to make, oldest first."""
        if not state.has_all_calls:
            return []
        waits = []
        for call in state.calls:
            if call.is_between_two:
                absent = self._absent_peer(state.rank, call)
            else:
                absent = self._absent_members(call)
            if absent:
                waits.append(_wait_in(call, absent))
        return waits

    def _absent_members(self, call: Call) -> frozenset[int]:
        key = call.group, call.number
        if key not in self._absent:
            known = [rank for rank in call.group.members if rank in self._made]
            behind = [rank for rank in known if self._made[rank][call.group] < call.number]
            self._absent[key] = frozenset(behind)
        return self._absent[key]

    def _absent_peer(self, rank: int, call: Call) -> frozenset[int]:
        if call.peer is None or call.peer not in self._made:
            return frozenset()
        receiver, answer = rank, "send"
        if call.name == "send":
            receiver, answer = call.peer, "recv"
        # A receive from any rank takes one of the sends, and no record says which.
        takes_from_any_rank = self._made[receiver][call.group, "recv", None] > 0
        peer_has_called = self._made[call.peer][call.group, answer, rank] >= call.number
        if peer_has_called or takes_from_any_rank:
            return frozenset()
        return frozenset([call.peer])


def _wait_in(call: Call, absent: Collection[int] = ()) -> Wait:
    return Wait(name=call.name, call=call, absent=frozenset(absent), is_lined_up=True)


def _wait_of(
    state: RankState, line: str | None, counts: CallCounts, *, has_failed: bool
) -> Wait | None:
    """A call may have been started for later, as a receive often is, so the rank's line decides."""
    stacks, unfinished = state.stacks, counts.unfinished(state)
    for wait in unfinished:
        if wait.call and line and wait.call.where == line:
            return wait
    for wait in unfinished:
        if wait.call and wait.call.is_on_a_gpu and not _has_ended_alone(wait.call, state):
            return wait
    pending = state.pending_calls or ()
    # A GPU runs its calls in order, so the rank may stand in a later one than that which keeps it.
    if pending and pending[0].is_on_a_gpu and pending[0].where not in (None, line):
        return Wait(name=pending[0].name, call=pending[0])
    is_in_a_call = has_failed or stacks.collective is not None
    if is_in_a_call and line and state.calls and state.calls[-1].where == line:
        return _wait_in(state.calls[-1])
    if unfinished and (has_failed or stacks.may_wait):
        return unfinished[0]
    for call in pending:
        if call.is_on_a_gpu or not call.inputs or stacks.may_wait:
            return Wait(name=call.name, call=call)
    if is_in_a_call:
        return Wait(name=stacks.collective or "")
    return None


def _has_ended_alone(call: Call, state: RankState) -> bool:
    """Whether the rank has only had to send, and the flight recorder has nothing pending."""
    if state.pending_calls is None or state.pending_calls:
        return False
    if call.name in ("broadcast", "scatter"):
        return call.peer == state.rank
    return call.peer not in (None, state.rank) and call.name != "recv"


def _with_other_tags(ranks: Mapping[int, RankState], may_wait: set[int]) -> dict[int, Wait]:
    """A send and a receive that would meet, but for their tags."""
    last = {}
    for rank in sorted(may_wait):
        if ranks[rank].calls and ranks[rank].has_all_calls:
            last[rank] = ranks[rank].calls[-1]
    for sender, send in last.items():
        receiver = send.peer
        if send.name != "send" or receiver is None or receiver not in last:
            continue
        receive = last[receiver]
        is_a_pair = (receive.name, receive.peer, receive.number) == ("recv", sender, send.number)
        if is_a_pair and receive.tag != send.tag:
            return {sender: _wait_in(send, [receiver]), receiver: _wait_in(receive, [sender])}
    return {}


def _in_another_order(ranks: Mapping[int, RankState], may_wait: set[int]) -> dict[int, Wait]:
    """NCCL only enqueues a call, so ranks that wait for each other may have made all their calls.

    This plays the calls as if each waited for all members. Where ranks have long made them in
    different orders, they do so on purpose, and that is no finding.
    """
    if len(may_wait) < 2:
        return {}
    queues = _calls_that_all_members_have_made(ranks)
    arrived: dict[Hashable, set[int]] = defaultdict(set)
    moving = list(queues)
    while moving:
        rank = moving.pop()
        if not queues[rank]:
            continue
        call = queues[rank][-1]
        present = arrived[call.group, call.number]
        present.add(rank)
        if len(present) == len(call.group.members):
            for member in present:
                queues[member].pop()
            moving += present

    waits = {}
    for rank, queue in queues.items():
        if not queue:
            continue
        call = queue[-1]
        # gloo runs the calls of different groups side by side, so their order does no harm.
        is_on_the_cpu = bool(call.dtypes) and not call.is_on_a_gpu
        if is_on_the_cpu or rank not in may_wait or not is_recent(call, ranks[rank]):
            return {}
        waits[rank] = _wait_in(call, set(call.group.members) - arrived[call.group, call.number])
    return waits


def _calls_that_all_members_have_made(ranks: Mapping[int, RankState]) -> dict[int, list[Call]]:
    """For each rank, its collectives with the oldest last."""
    collectives = {}
    for rank, state in ranks.items():
        if state.has_all_calls:
            collectives[rank] = [call for call in reversed(state.calls) if not call.is_between_two]
    callers = Counter((call.group, call.number) for own in collectives.values() for call in own)
    return {
        rank: [call for call in own if callers[call.group, call.number] == len(call.group.members)]
        for rank, own in collectives.items()
    }
