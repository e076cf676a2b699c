"""One rank's dump, cut down to the calls that can show why a job stands."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from pytest_cudarepro._facts import flight_entries
from pytest_cudarepro._facts.calls import Call, Group
from pytest_cudarepro._facts.flight_entries import Record
from pytest_cudarepro._facts.members import MOST_RANKS, as_members

_CALLS_AROUND = 24
"""So many are kept at the end, and on each side of the first that has not finished."""
_NAMES = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather_into_tensor",
    "_allgather_base": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "allreduce_coalesced": "all_reduce_coalesced",
}
"""The names that users know, where the recorder has others."""
_DTYPES = {
    "Bool": ("bool", 1),
    "Byte": ("uint8", 1),
    "Char": ("int8", 1),
    "Short": ("int16", 2),
    "Int": ("int32", 4),
    "Long": ("int64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
}
"""Python's name for each, and its bytes. The others are mostly of one byte."""

_Text = Annotated[str, Meta(max_length=200)]


class _Heading(Struct, gc=False):
    """What is read of every entry."""

    record_id: int
    process_group: tuple[_Text, _Text]
    profiling_name: _Text
    collective_seq_id: int

    @property
    def is_between_two(self) -> bool:
        return self.profiling_name.startswith(("nccl:send", "nccl:recv"))

    @property
    def ends_a_batch(self) -> bool:
        return self.profiling_name == "nccl:coalesced"


class _Place(NamedTuple):
    """Where a call stands among those that it is counted with."""

    channel: Hashable
    number: int


@dataclass(frozen=True, kw_only=True)
class RankDump:
    calls: Sequence[Call]
    """Oldest first. A group of gloo's has no members, as its recorder does not note them."""
    pending: frozenset[int]
    """The indices of the calls that had not finished."""
    is_whole: bool
    """It begins with the rank's first call, so that its sends and receives could be counted."""
    least_world_size: int
    """By the groups of which it lists the members."""


def from_records(dump: Any) -> RankDump:
    if not isinstance(dump, dict) or not dump.keys() & {"entries", "pg_config"}:
        raise ValueError("it has no entries")
    entries = dump.get("entries", [])  # JSON leaves out an empty list
    headings = msgspec.convert(entries, list[_Heading])
    places = _places_of(headings)
    pending = [place for place in flight_entries.pending_positions(entries) if place in places]
    members = {
        group_id: flight_entries.noted_members(dump, group_id)
        for group_id in dump.get("pg_config", ())
        if group_id  # gloo notes one group under no name, whichever was made last
    }

    groups: dict[tuple[str, str], Group] = {}
    calls = []
    for position in _worth_keeping(places, pending):
        entry, key = entries[position], headings[position].process_group
        noted = members.get(key[0], ())
        record = flight_entries.as_call(entry, noted)
        if key not in groups:
            groups[key] = Group(key[0], record["group"]["name"], **as_members(noted))
        record |= {"group": groups[key], "index": position, "number": places[position].number}
        calls.append(msgspec.convert(_refined(record, entry), Call))
    highest_rank = max((max(ranks, default=0) for ranks in members.values()), default=0)
    if highest_rank >= MOST_RANKS:
        raise ValueError(f"it has more than {MOST_RANKS} ranks")
    return RankDump(
        calls=calls,
        pending=frozenset(pending) & {call.index for call in calls},
        is_whole=all(heading.record_id == position for position, heading in enumerate(headings)),
        least_world_size=highest_rank + 1,
    )


def _places_of(headings: Sequence[_Heading]) -> dict[int, _Place]:
    """By position, for the entries whose numbers can be compared with those of other ranks."""
    miscounted = _groups_that_count_batches(headings)
    with_each_peer: Counter[Hashable] = Counter()
    places = {}
    for position, heading in enumerate(headings):
        group = heading.process_group
        if heading.is_between_two:
            # The recorder has one count for all peers, so two ranks' numbers need not agree.
            channel = group, heading.profiling_name
            with_each_peer[channel] += 1
            places[position] = _Place(channel, with_each_peer[channel])
        elif not heading.ends_a_batch and group not in miscounted:
            places[position] = _Place(group, heading.collective_seq_id)
    return places


def _groups_that_count_batches(headings: Sequence[_Heading]) -> set[tuple[str, str]]:
    """Those in which sends have advanced the count of collectives, which only some members make."""
    if any(later.record_id != heading.record_id + 1 for heading, later in pairwise(headings)):
        return set()  # it has only the unfinished calls, so any count may jump
    counts: dict[tuple[str, str], int] = {}
    found = set()
    for heading in headings:
        group, count = heading.process_group, heading.collective_seq_id
        if heading.is_between_two and counts.get(group, count) != count:
            found.add(group)
        counts[group] = count
    return found


def _worth_keeping(places: dict[int, _Place], pending: list[int]) -> list[int]:
    """A ring holds thousands of calls, and a job may have thousands of rings."""
    positions = list(places)
    kept = set(positions[-_CALLS_AROUND:])
    if pending:
        first = positions.index(pending[0])
        kept.update(positions[max(first - _CALLS_AROUND, 0) : first + _CALLS_AROUND])
    last_of_each = {place.channel: position for position, place in places.items()}
    first_pending_of_each = {places[position].channel: position for position in reversed(pending)}
    return sorted(kept.union(last_of_each.values(), first_pending_of_each.values()))


def _refined(record: Record, entry: Record) -> Record:
    """The call as the watcher would have recorded it, so that it is compared by the same rules."""
    name = _NAMES.get(record["name"], record["name"])
    is_of_nccl = entry["profiling_name"].startswith("nccl:")
    record = {**record, "name": name, "at": entry.get("time_created_ns", 0) / 1e9, "inputs": []}
    # Only the tensors that every member has are kept. NCCL's scatter notes them as its inputs.
    sides = {"input": "input"}
    if name in ("recv", "scatter"):
        sides = {"output": "input" if is_of_nccl else "output"}
    elif name in ("all_gather", "all_gather_into_tensor"):
        sides["output"] = "output"
    for side, noted_as in sides.items():
        sizes, dtypes = entry[f"{noted_as}_sizes"], entry.get(f"{noted_as}_dtypes", ())
        layouts, total_bytes = [], 0
        for dtype, shape in zip(dtypes, msgspec.convert(sizes, list[list[int]]), strict=False):
            python_name, element_bytes = _DTYPES.get(dtype, (dtype.lower(), 1))
            device = "cuda" if is_of_nccl else "cpu"
            layouts.append({"is": "tensor", "dtype": python_name, "shape": shape, "device": device})
            total_bytes += element_bytes * math.prod(shape)
        record[f"{side}s"] = [(layout, len(list(run))) for layout, run in groupby(layouts)]
        record[f"{side}_bytes"] = total_bytes
    return record
