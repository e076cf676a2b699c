"""Lining the ranks' calls up, to find those that have met and do not fit together.

The n-th collective of a group on one rank meets the n-th on each other member, and the n-th send
to a rank meets that rank's n-th receive from the sender.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from pytest_cudarepro._facts.calls import Call, Group
from pytest_cudarepro._facts.rank_state import RankState
from pytest_cudarepro._facts.situation import Mismatch

_RECENT_CALLS = 16
_MOST_RECORDED_SPLITS = 256
_FAMILIES = {
    "all_gather_into_tensor": "all_gather",
    "gather_into_tensor": "gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
}

_Meeting = dict[int, Call]
"""The calls that have met, by rank."""


def first_mismatch(ranks: Mapping[int, RankState]) -> Mismatch | None:
    """The first calls that have met and do not fit. Those that may be why ranks stand go first."""
    mismatches = list(filter(None, map(_mismatch_in, _meetings(ranks))))

    def order(mismatch: Mismatch) -> tuple[bool, bool, float]:
        calls = mismatch.calls
        is_old = not any(is_recent(call, ranks[rank]) for rank, call in calls.items())
        return is_old, mismatch.can_complete, max(call.at for call in calls.values())

    return min(mismatches, key=order, default=None)


def is_recent(call: Call, state: RankState) -> bool:
    """Whether it can be why the rank stands. On NCCL a rank goes on for a few more calls."""
    is_among_the_last = state.calls[-1].index - call.index < _RECENT_CALLS
    return is_among_the_last or call in (state.pending_calls or ())


def odd_rank(values: Mapping[int, Hashable]) -> int | None:
    """The one rank that differs, where at least two others all agree."""
    counts = Counter(values.values())
    if len(counts) != 2 or len(values) < 3:
        return None
    return next((rank for rank, value in values.items() if counts[value] == 1), None)


def signature(call: Call) -> tuple[str, int, int | None]:
    """What all members must agree on for a collective to end: its sort, its size and its root."""
    family = _FAMILIES.get(call.name, call.name)
    if family == "all_to_all":  # it may be uneven
        return family, 0, call.peer
    # On the other side, the root has more tensors than the rest.
    if family in ("all_gather", "scatter", "recv"):
        return family, call.output_bytes, call.peer
    return family, call.input_bytes, call.peer


def meaning(call: Call) -> Hashable:
    """What they must also agree on for its result to be right: its dtypes and its reduction."""
    return call.dtypes, call.reduction


def _groups_with_a_receive_from_any(state: RankState) -> set[Group]:
    """The groups in which it has received from any rank. No record says which send that took."""
    return {call.group for call in state.calls if call.name == "recv" and call.peer is None}


def _meetings(ranks: Mapping[int, RankState]) -> list[_Meeting]:
    meetings: dict[Hashable, _Meeting] = defaultdict(dict)
    for rank, state in ranks.items():
        unnumbered = _groups_with_a_receive_from_any(state)
        for call in state.calls:
            if not call.group.members:
                continue
            if call.name == "send":
                meetings[call.group, call.number, rank, call.peer][rank] = call
            elif call.name != "recv":
                meetings[call.group, call.number][rank] = call
            elif call.group not in unnumbered:
                meetings[call.group, call.number, call.peer, rank][rank] = call
    return [meeting for meeting in meetings.values() if len(meeting) > 1]


def _mismatch_in(meeting: _Meeting) -> Mismatch | None:
    first, *others = meeting.values()
    if first.is_between_two:
        return _mismatch_of_a_pair(meeting)
    # Nearly all meetings are of equal calls, which this tells quickly.
    if first.name != "all_to_all_single" and all(_is_the_same(first, other) for other in others):
        return None
    signatures: Mapping[int, Hashable] = {rank: signature(call) for rank, call in meeting.items()}
    if len(set(signatures.values())) > 1:
        return Mismatch(meeting, culprit=_if_outvoted(odd_rank(signatures), meeting))
    if pairs := _unfit_splits(meeting):
        in_every_pair = set.intersection(*pairs)
        odd = None
        if len(pairs) > 1 and len(in_every_pair) == 1:
            [odd] = in_every_pair
        return Mismatch(meeting, culprit=_if_outvoted(odd, meeting))
    meanings = {rank: meaning(call) for rank, call in meeting.items()}
    if len(set(meanings.values())) > 1:
        culprit = _if_outvoted(odd_rank(meanings), meeting)
        return Mismatch(meeting, culprit=culprit, can_complete=True)
    return None


def _is_the_same(call: Call, other: Call) -> bool:
    return (
        call.name == other.name
        and call.inputs == other.inputs
        and call.outputs == other.outputs
        and call.input_bytes == other.input_bytes
        and call.output_bytes == other.output_bytes
        and call.peer == other.peer
        and call.reduction == other.reduction
    )


def _mismatch_of_a_pair(meeting: _Meeting) -> Mismatch | None:
    one, other = meeting.values()
    if one.tag != other.tag:  # tags let messages overtake each other
        return None
    # gloo lets a receiver have room to spare.
    if one.input_bytes + other.input_bytes > one.output_bytes + other.output_bytes:
        return Mismatch(meeting)
    if one.dtypes != other.dtypes:
        return Mismatch(meeting, can_complete=True)
    return None


def _if_outvoted(odd: int | None, meeting: _Meeting) -> int | None:
    """The odd rank, if those that agree are most of the group, some of which may not have come."""
    members = next(iter(meeting.values())).group.members
    if len(meeting) - 1 > len(members) / 2:
        return odd
    return None


def _unfit_splits(meeting: _Meeting) -> list[set[int]]:
    """The pairs in an `all_to_all_single` of which one sends what the other does not expect."""
    members = next(iter(meeting.values())).group.members
    if len(members) > _MOST_RECORDED_SPLITS:
        return []
    if any(call.name != "all_to_all_single" for call in meeting.values()):
        return []
    # Even splits fit if all totals agree. That is the usual case, and takes no look at each pair.
    if not any(call.input_splits or call.output_splits for call in meeting.values()):
        totals = {call.input_bytes for call in meeting.values()}
        totals |= {call.output_bytes for call in meeting.values()}
        if len(totals) == 1:
            return []
    sent, expected = {}, {}
    for place, rank in enumerate(members):
        if call := meeting.get(rank):
            sent[place] = _shares(call.input_bytes, call.input_splits, len(members))
            expected[place] = _shares(call.output_bytes, call.output_splits, len(members))
    if len(sent) == len(members) and list(zip(*sent.values(), strict=True)) == [*expected.values()]:
        return []
    pairs = []
    for sender, shares in sent.items():
        for receiver, room in expected.items():
            if shares[receiver] != room[sender]:
                pairs.append({members[sender], members[receiver]})
    return pairs


def _shares(total_bytes: int, splits: Sequence[int], size: int) -> tuple[int, ...]:
    """The bytes for each member of the group."""
    if len(splits) != size:
        return (total_bytes // size,) * size
    row_bytes = total_bytes // max(sum(splits), 1)
    return tuple([row_bytes * split for split in splits])
