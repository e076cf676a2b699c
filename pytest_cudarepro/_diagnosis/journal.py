"""Reading what the watcher has written, for a live rank or from the files of a capture."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import msgspec

from pytest_cudarepro._facts.calls import Call, Membership
from pytest_cudarepro._inprocess import names, ring

_MEMBERSHIP = b'{"is":"membership"'


def read_records(content: bytes, size: int, sort: Any) -> tuple[list[tuple[ring.Entry, Any]], bool]:
    """A ring's records of this type, oldest first, and whether none is missing or damaged."""
    entries, is_whole = ring.read(content, size)
    records = _decoded(entries, sort)
    return records, is_whole and len(records) == len(entries)


class CallRecords(NamedTuple):
    """What a ring of calls holds, oldest first."""

    calls: list[Call]
    memberships: list[Membership]
    is_whole: bool
    """Whether the last ones are surely among them."""


def read_calls(content: bytes) -> CallRecords:
    entries, is_whole = ring.read(content, names.RING_BYTES[names.CALLS])
    of_calls = [entry for entry in entries if not entry.text.startswith(_MEMBERSHIP)]
    of_memberships = [entry for entry in entries if entry.text.startswith(_MEMBERSHIP)]
    calls, memberships = _decoded(of_calls, Call), _decoded(of_memberships, Membership)
    # A call is written again if it is refused, and in each lap while it is the last of its group.
    by_index = {call.index: call for _, call in calls}
    distinct = dict.fromkeys(membership for _, membership in memberships)
    return CallRecords(
        calls=[by_index[index] for index in sorted(by_index)],
        memberships=sorted(distinct, key=lambda membership: membership.at),
        is_whole=is_whole and len(calls) + len(memberships) == len(entries),
    )


def _decoded(entries: list[ring.Entry], sort: Any) -> list[tuple[ring.Entry, Any]]:
    decode = _decoder(sort).decode
    records = []
    for entry in entries:
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            records.append((entry, decode(entry.text)))
    return records


def as_calls(records: Iterable[object]) -> list[Call]:
    """The flight recorder's entries. Its format is private, so what does not fit is left out."""
    calls = []
    for record in records:
        try:
            calls.append(msgspec.convert(record, Call))
        except msgspec.ValidationError:
            continue
    return calls


@cache
def _decoder(sort: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(sort)
