"""The entries of torch's flight recorder, whether a live rank has been asked or has dumped them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pytest_cudarepro._util import places

Record = dict[str, Any]

_BETWEEN_TWO = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_GROUP_NAMES = {"default_pg": "default", "undefined": ""}


def pending_in(dump: Record, members: Mapping[str, tuple[int, ...]]) -> Iterator[Record]:
    """`members` are those of each group by its id, which gloo's recorder does not note."""
    entries = dump.get("entries", [])
    for position in pending_positions(entries):
        group_id = entries[position]["process_group"][0]
        yield as_call(entries[position], members.get(group_id) or noted_members(dump, group_id))


def pending_positions(entries: Sequence[Record]) -> Iterator[int]:
    """The positions of the calls that the recorder has not seen finish."""
    last_finished_batch = {}
    for position, entry in enumerate(entries):
        if (entry["profiling_name"], entry["state"]) == ("nccl:coalesced", "completed"):
            last_finished_batch[entry["process_group"][0]] = position
    for position, entry in enumerate(entries):
        if not entry["profiling_name"].startswith("nccl:"):
            is_pending = not entry["retired"]  # gloo's entries stay "scheduled"
        elif entry["state"] == "scheduled":
            # So do the parts of an NCCL batch, which ends with an entry of its own.
            is_pending = position > last_finished_batch.get(entry["process_group"][0], -1)
        else:
            is_pending = entry["state"] != "completed"  # NCCL also retires one that has timed out
        if is_pending:
            yield position


def noted_members(dump: Record, group_id: str) -> tuple[int, ...]:
    noted = str(dump.get("pg_config", {}).get(group_id, {}).get("ranks", ""))
    return tuple(map(int, re.findall(r"\d+", noted)))


def as_call(entry: Record, members: tuple[int, ...]) -> Record:
    """The JSON of a `Call`."""
    group_id, description = entry["process_group"]
    backend, _, name = entry["profiling_name"].partition(":")
    frames = [(frame["filename"], frame["line"]) for frame in entry.get("frames", ())]
    inputs = []
    for dtype, shape in zip(entry.get("input_dtypes", ()), entry["input_sizes"], strict=False):
        layout = {"is": "tensor", "dtype": dtype, "shape": list(shape)}
        if backend == "nccl":
            layout["device"] = "cuda"
        inputs.append([layout, 1])
    call = {
        "index": 0,
        "at": 0.0,
        "name": re.sub(r"\W", "_", name or backend),
        "number": entry["collective_seq_id"],
        "group": {
            "id": group_id,
            "name": _GROUP_NAMES.get(description, description),
            "listed": list(members),
        },
        "where": places.location(frames),
        "inputs": inputs,
    }
    if between_two := _BETWEEN_TWO.fullmatch(name):
        call |= {"name": between_two[1], "number": entry.get("p2p_seq_id", 0)}
        place = int(between_two[2])  # NCCL names a peer by its place in the group
        if place < len(members):
            call["peer"] = members[place]
    return call
