"""Following a NaN or an Inf from where it has arrived, across ranks, to the op that has made it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pytest_cudarepro._facts.sanitizers import NAN, Source
from pytest_cudarepro._findings.members import Member, name_all
from pytest_cudarepro._findings.records import Arrival, Finding, Origin
from pytest_cudarepro._util.text import counted

_MOST_HOPS = 64

SendersOf = Callable[[Member[Origin]], Sequence[Member[Origin]]]
"""For a value that was received, what the ranks had given to that collective."""


def judge(arrival: Member[Arrival], senders_of: SendersOf) -> Finding | None:
    last = Member(arrival.writer, arrival.record.origin)
    first = _first_origin(last, senders_of, _MOST_HOPS, {})
    origin = first.record
    if origin.is_ignored or not origin.source.counts_at(arrival.record.sink):
        return None
    reached = f"it reached {arrival.record.what} at {arrival.record.lines}"
    if first.writer is not arrival.writer:
        reached += f" on {name_all([arrival.writer])}"
    details = [reached]
    if first is not last and last.record.source is Source.RECEIVED:
        details.append(f"it came there by {last.record.op} at {last.record.lines}")
    return Finding(
        at=origin.at,
        tool=NAN,
        variety=NAN,
        blamed=first.writer,
        where=origin.where,
        message=_how_it_came_about(origin),
        details=tuple(details),
        # If it has reached a parameter too, that is worth a line of its own.
        topic=f"{origin.op} {origin.lines} {arrival.record.sink.is_a_parameter}",
    )


def _first_origin(
    member: Member[Origin],
    senders_of: SendersOf,
    hops: int,
    known: dict[int, Member[Origin]],
) -> Member[Origin]:
    """`known` has the answer for each origin so far, as every rank may pass on the same value."""
    origin = member.record
    if origin.source is not Source.RECEIVED or not hops:
        return member
    if id(origin) not in known:
        known[id(origin)] = member
        firsts = [_first_origin(one, senders_of, hops - 1, known) for one in senders_of(member)]
        first = min(firsts, key=_weight, default=member)
        if first.record.source is Source.MEANT and origin.if_it_was_meant:
            first = Member(member.writer, origin.if_it_was_meant)
        known[id(origin)] = first
    return known[id(origin)]


def _weight(member: Member[Origin]) -> tuple[int, float]:
    return member.record.source.weight, member.record.at


def _how_it_came_about(origin: Origin) -> str:
    when = ""
    if origin.steps:
        when = f", after {counted(origin.steps, 'step')} of the optimizer"
    if origin.source is Source.UNWRITTEN:
        return f"{origin.op} at {origin.lines} gave memory that was read before it was written"
    if origin.source is Source.RECEIVED:
        return (
            f"a NaN or an Inf was in the result of {origin.op} at {origin.lines}{when}, though no"
            " recorded rank had sent one"
        )
    if not origin.op:
        return (
            f"{origin.value} was first read at {origin.lines}{when}. No op had made it, so it may"
            " be from a file, an extension or compiled code"
        )
    if origin.backward_of:
        place = f"in the backward pass ({origin.backward_of}) of {origin.lines}"
        return f"{origin.op} made {origin.value} {place}{when}"
    if origin.op == "aten.lift_fresh":
        return f"a tensor was made of data with {origin.value} at {origin.lines}{when}"
    return f"{origin.op} made {origin.value} at {origin.lines}{when}"
