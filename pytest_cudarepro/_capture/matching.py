"""Lining the ranks' calls up, to find the first difference.

A call is recorded when it is made, and its wait comes later. So a call counts as unfinished if a
member of its group has made fewer calls there, or its peer fewer sends or receives.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_cudarepro._diagnosis import evidence
from pytest_cudarepro._facts.calls import Call, Group

_RECENT_CALLS = 16
_FAMILIES = {
    "all_gather_into_tensor": "all_gather",
    "gather_into_tensor": "gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
}


@dataclass(frozen=True)
class Rank:
    calls: Sequence[Call]
    is_whole: bool = True
    """Otherwise it may have made later calls."""
    where: str | None = None
    """The line at which it stands now."""
    is_elsewhere: bool = False
    """It has ended, or waits for something other than a collective."""
    has_finished: bool = False


@dataclass(frozen=True)
class Mismatch:
    calls: Mapping[int, Call]
    absent: Mapping[int, frozenset[int]] = field(default_factory=dict)
    """For each rank, those that have not made its call. Empty if the calls met and do not fit."""
    culprit: int | None = None

    @property
    def is_a_mismatch(self) -> bool:
        return not self.absent


def first_mismatch(ranks: Mapping[int, Rank]) -> Mismatch | None:
    """The first calls that have met in a group, and cannot work together."""
    meetings: dict[Hashable, dict[int, Call]] = defaultdict(dict)
    for rank, each in ranks.items():
        for call in each.calls:
            if call.group.members and (call.peer is not None or not call.is_between_two):
                ends = (rank, call.peer) if call.name == "send" else (call.peer, rank)
                meetings[call.group, call.is_between_two and ends, call.number][rank] = call
    unfit = [calls for calls in meetings.values() if not _fit(calls)]
    if not unfit:
        return None
    calls = min(unfit, key=lambda calls: max(call.at for call in calls.values()))
    first = next(iter(calls.values()))
    odd = evidence.odd_rank({rank: signature(call) for rank, call in calls.items()})
    if len(pairs := _unfit_splits(calls)) > 1 and len(common := set.intersection(*pairs)) == 1:
        (odd,) = common
    is_outvoted = len(calls) - 1 > len(first.group.members) / 2
    return Mismatch(calls, culprit=odd if is_outvoted else None)


def is_recent(call: Call, rank: Rank) -> bool:
    """On NCCL a rank goes on for a few calls after the one that will fail."""
    return rank.calls[-1].index - call.index < _RECENT_CALLS


def signature(call: Call) -> tuple[str, int, int | None]:
    """What all members must agree on. `all_to_all` may be uneven, and a root has more tensors."""
    family = _FAMILIES.get(call.name, call.name)
    size = call.output_bytes if family in ("all_gather", "scatter", "recv") else call.input_bytes
    return family, 0 if family == "all_to_all" else size, call.peer


def _unfit_splits(calls: Mapping[int, Call]) -> list[set[int]]:
    """The pairs in an `all_to_all_single` of which one sends what the other does not expect."""
    members = next(iter(calls.values())).group.members
    if any(each.name != "all_to_all_single" for each in calls.values()) or len(members) > 256:
        return []

    def shares(total: int, splits: Sequence[int]) -> dict[int, int]:
        splits = splits or [1] * len(members)
        row = total // max(sum(splits), 1)
        return {member: row * split for member, split in zip(members, splits, strict=False)}

    sent = {rank: shares(each.input_bytes, each.input_splits) for rank, each in calls.items()}
    room = {rank: shares(each.output_bytes, each.output_splits) for rank, each in calls.items()}
    return [{a, b} for a in calls for b in calls if sent[a].get(b) != room[b].get(a)]


def _fit(meeting: Mapping[int, Call]) -> bool:
    calls = list(meeting.values())
    if not calls[0].is_between_two:
        return len(set(map(signature, calls))) == 1 and not _unfit_splits(meeting)
    # gloo lets a receiver have room to spare, and tags let messages overtake each other.
    sent, room = sum(call.input_bytes for call in calls), sum(call.output_bytes for call in calls)
    return len(calls) == 1 or sent <= room or calls[0].tag != calls[1].tag


def waits(ranks: Mapping[int, Rank]) -> Mismatch | None:
    """The call in which each rank waits, and for whom."""
    counts = _Counts(ranks)
    calls, absent = {}, {}
    for rank, each in ranks.items():
        unfinished = [call for call in each.calls if counts.absent_from(rank, call)]
        if unfinished and each.is_whole and not each.is_elsewhere:
            # An earlier one may have been started for later, as a receive often is.
            here = (call for call in unfinished if each.where and call.where == each.where)
            calls[rank] = next(here, unfinished[0])
            absent[rank] = counts.absent_from(rank, calls[rank])
    if not calls:
        return _other_tags(ranks) or _other_order(ranks)
    return Mismatch(calls, absent, _culprit(calls, absent, ranks))


def cycle(absent: Mapping[int, frozenset[int]]) -> set[int]:
    """The ranks that wait, without those that only wait behind them."""
    core = set(absent)
    while core != (awaited := core & set().union(*{absent[rank] for rank in core})):
        core = awaited
    return core


def _culprit(
    calls: Mapping[int, Call], absent: Mapping[int, frozenset[int]], ranks: Mapping[int, Rank]
) -> int | None:
    awaited = set().union(*set(absent.values()))
    if free := awaited - calls.keys():
        if len(calls) == 1 < len(free) and all(ranks[rank].has_finished for rank in free):
            return next(iter(calls))  # it has made a call that no other rank makes
        culprit = evidence.absent_rank(awaited, calls)
        return None if culprit is None or _may_wait_unseen(ranks[culprit], ranks) else culprit
    core = {rank: calls[rank] for rank in sorted(cycle(absent))}
    unseen = {r for group in {c.group for c in core.values()} for r in _unseen(group, ranks)}
    if len(unseen) >= len(core) - 2 and unseen:
        return None
    # The groups of one dimension of a mesh share a name.
    sorts = {rank: (each.group.name or each.group.id, each.name) for rank, each in core.items()}
    return evidence.odd_rank(sorts)


def _unseen(group: Group, ranks: Mapping[int, Rank]) -> Iterator[int]:
    return (rank for rank in group.members if rank not in ranks or not ranks[rank].is_whole)


def _may_wait_unseen(rank: Rank, ranks: Mapping[int, Rank]) -> bool:
    """Its last call may lack a rank that was not recorded, unless another rank has got past it."""
    if rank.is_elsewhere or not rank.calls or rank.where not in (None, rank.calls[-1].where):
        return False
    last = rank.calls[-1]
    later = (c for each in ranks.values() for c in each.calls if c.number > last.number)
    is_over = any(call.group == last.group and not call.is_between_two for call in later)
    # A call with a root can end on some ranks before others have made it.
    return not (is_over and last.peer is None) and any(True for _ in _unseen(last.group, ranks))


class _Counts:
    def __init__(self, ranks: Mapping[int, Rank]) -> None:
        self._made = {
            rank: Counter({call.channel: call.number for call in each.calls})
            for rank, each in ranks.items()
            if each.is_whole
        }
        self._absent: dict[tuple[Group, int], frozenset[int]] = {}

    def absent_from(self, rank: int, call: Call) -> frozenset[int]:
        group, made = call.group, self._made
        if not call.is_between_two:
            if (key := (group, call.number)) not in self._absent:
                known = (each for each in group.members if each in made)
                self._absent[key] = frozenset(r for r in known if made[r][group] < call.number)
            return self._absent[key]
        receiver = rank if call.name == "recv" else call.peer
        # A receive from any rank takes one of the sends, and no record says which.
        if call.peer not in made or receiver not in made or made[receiver][group, "recv", None]:
            return frozenset()
        answer = "send" if call.name == "recv" else "recv"
        return frozenset([call.peer] * (made[call.peer][group, answer, rank] < call.number))


def _other_tags(ranks: Mapping[int, Rank]) -> Mismatch | None:
    last = {rank: each.calls[-1] for rank, each in ranks.items() if each.calls and each.is_whole}
    for rank, call in last.items():
        if call.name == "send" and call.peer is not None and (other := last.get(call.peer)):
            is_pair = (other.name, other.peer, other.number) == ("recv", rank, call.number)
            if is_pair and other.tag != call.tag:
                absent = {rank: frozenset([call.peer]), call.peer: frozenset([rank])}
                return Mismatch({rank: call, call.peer: other}, absent)
    return None


def _other_order(ranks: Mapping[int, Rank]) -> Mismatch | None:
    """NCCL only enqueues a call, so ranks that wait for each other may have made all their calls.

    This plays the calls as if each waited for all members. Where ranks have long made them in
    different orders, they do so on purpose, and that is no finding.
    """
    own = {
        rank: [call for call in each.calls if not call.is_between_two and call.group.members]
        for rank, each in ranks.items()
        if each.is_whole
    }
    holders = Counter((call.group, call.number) for calls in own.values() for call in calls)
    queues = {
        rank: [c for c in reversed(calls) if holders[c.group, c.number] == len(c.group.members)]
        for rank, calls in own.items()
    }
    arrived: dict[Hashable, set[int]] = defaultdict(set)
    moving = list(queues)
    while moving:
        if queue := queues[rank := moving.pop()]:
            (present := arrived[queue[-1].group, queue[-1].number]).add(rank)
            if len(present) == len(queue[-1].group.members):
                moving += [each for each in present if queues[each].pop()]
    calls = {rank: queue[-1] for rank, queue in queues.items() if queue}
    if not calls or not all(is_recent(call, ranks[rank]) for rank, call in calls.items()):
        return None
    absent = {
        rank: frozenset(call.group.members) - arrived[call.group, call.number]
        for rank, call in calls.items()
    }
    return Mismatch(calls, absent, _culprit(calls, absent, ranks))
