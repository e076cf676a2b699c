"""Whether ranks are stuck only because another has left the test early.

A rank is *excused* once it has skipped, xfailed, rejected an example or met a repro's bug. The
ranks that wait for it have not hung. Those that wait only for each other, or for a rank that has
finished, have.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from pytest_cudarepro._isolation.protocol import stacks
from pytest_cudarepro._isolation.protocol.messages import Collective
from pytest_cudarepro._isolation.protocol.outcome import RankOutcome

_NCCL_PEER = re.compile(r"(?:send \d+->|recv \d+<-)(\d+)")
_NEEDS_EVERY_MEMBER = re.compile(r"all|barrier|reduce_scatter")
"""A broadcast or a gather can end on one rank before another has called it."""


def cover(stuck: Sequence[RankOutcome], outcomes: Sequence[RankOutcome]) -> bool:
    """Whether every stuck rank waits for an excused one, directly or through other waiters.

    `stuck` have their stacks and snapshots, and `outcomes` are those of all ranks. A rank that
    waits for an unknown peer is taken to wait for an excused one.
    """
    if not all(map(stacks.waits_for_a_peer, stuck)):
        return False
    explained = {outcome.rank for outcome in outcomes if outcome.left_early}
    unexplained = {outcome.rank: awaited_ranks(outcome) for outcome in stuck}
    while unexplained:
        found = {rank for rank, peers in unexplained.items() if peers is None or peers & explained}
        if not found:
            return False
        explained |= found
        unexplained = {rank: peers for rank, peers in unexplained.items() if rank not in found}
    return not _hold_each_other_up({outcome.rank: outcome for outcome in stuck})


def awaited_ranks(outcome: RankOutcome) -> set[int] | None:
    """Every rank that a stuck one may be waiting for. `None` where that is not known."""
    if outcome.snapshot is None or stacks.waits_in_a_store(outcome.stacks):
        return None
    # NCCL runs calls in order, so an earlier one may be what keeps the main thread.
    calls = [_ranks_of(call) for call in _pending(outcome)]
    if outcome.snapshot.blocked_in:
        calls.append(outcome.snapshot.blocked_in.ranks)
    elif stacks.collective_on_stack(outcome.stacks):  # such as `new_group`, which has no group yet
        return None
    if not calls or not all(calls):
        return None
    return {rank for ranks in calls for rank in ranks} - {outcome.rank}


def _hold_each_other_up(stuck: Mapping[int, RankOutcome]) -> bool:
    """Such ranks would be stuck even if the excused one, which they also wait for, had come."""
    needs = {rank: _needed_ranks(outcome, stuck) for rank, outcome in stuck.items()}
    try:
        TopologicalSorter(needs).prepare()
    except CycleError:
        return True
    return False


def _needed_ranks(outcome: RankOutcome, stuck: Mapping[int, RankOutcome]) -> set[int]:
    """The ranks that must certainly move on before this one can."""
    peers = awaited_ranks(outcome)
    if outcome.snapshot is None or peers is None:
        return set()
    blocked_in, pending = outcome.snapshot.blocked_in, _pending(outcome)
    if blocked_in and blocked_in.is_p2p:
        return set(blocked_in.ranks) if len(blocked_in.ranks) == 1 else set()
    if len(pending) != 1:
        return set()
    [call] = pending
    if call.number is None:
        return peers if len(peers) == 1 else set()
    if not _NEEDS_EVERY_MEMBER.search(call.name):
        return set()
    members = peers.intersection(call.group.members, stuck)
    return {rank for rank in members if _has_yet_to_make(stuck[rank], call)}


def _has_yet_to_make(outcome: RankOutcome, call: Collective) -> bool:
    if outcome.snapshot is None:
        return False
    recorded = outcome.snapshot.collectives or ()
    made = [other.number or 0 for other in recorded if other.group.id == call.group.id]
    return max(made, default=0) < (call.number or 0)


def _pending(outcome: RankOutcome) -> list[Collective]:
    recorded = outcome.snapshot.collectives if outcome.snapshot else None
    return [call for call in recorded or () if call.pending]


def _ranks_of(call: Collective) -> tuple[int, ...]:
    """NCCL names a peer by its place in the group. Empty where the members are not known."""
    if named := _NCCL_PEER.fullmatch(call.name):
        place = int(named[1])
        return call.group.members[place : place + 1]
    return call.group.members
