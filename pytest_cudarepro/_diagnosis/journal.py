"""Reading what the watcher has written, for a live rank or from the files of a capture."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import msgspec

from pytest_cudarepro._facts.calls import Call
from pytest_cudarepro._inprocess import names, ring


def read_records(content: bytes, size: int, sort: Any) -> tuple[list[tuple[ring.Entry, Any]], bool]:
    """A ring's records of this type, oldest first, and whether none is missing or damaged."""
    entries, is_whole = ring.read(content, size)
    decode = _decoder(sort).decode
    records = []
    for entry in entries:
        try:
            records.append((entry, decode(entry.text)))
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            is_whole = False
    return records, is_whole


def read_calls(content: bytes) -> tuple[list[Call], bool]:
    """A rank's calls, oldest first, and whether the last ones are surely among them."""
    records, is_whole = read_records(content, names.RING_BYTES[names.CALLS], Call)
    # A call is written again if it is refused, and in each lap while it is the last of its group.
    by_index = {call.index: call for _, call in records}
    return [by_index[index] for index in sorted(by_index)], is_whole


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
