"""Recording each collective, send and receive, beneath DDP, FSDP, DTensor and compiled code."""

from __future__ import annotations

import sys
import time
from collections.abc import Hashable, Iterator, Sequence
from itertools import count, groupby, islice
from typing import Any

import torch

from pytest_cudarepro._compat import dispatch_api
from pytest_cudarepro._inprocess import describing, endings
from pytest_cudarepro._inprocess.journal import Journal, Record
from pytest_cudarepro._util.exceptions import message_of

_OPS: dict[str, tuple[str, int | None, int | None]] = {
    "allreduce_": ("all_reduce", 0, None),
    "allreduce_coalesced_": ("all_reduce", 0, None),
    "allgather_": ("all_gather", 1, 0),
    "allgather_coalesced_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather_into_tensor", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", 1, 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", 1, 0),
    "alltoall_": ("all_to_all", 1, 0),
    "alltoall_base_": ("all_to_all_single", 1, 0),
    "broadcast_": ("broadcast", 0, None),
    "reduce_": ("reduce", 0, None),
    "gather_": ("gather", 1, 0),
    "gather_into_tensor_": ("gather_into_tensor", 1, 0),
    "scatter_": ("scatter", 1, 0),
    "barrier": ("barrier", None, None),
    "monitored_barrier_": ("monitored_barrier", None, None),
    "send": ("send", 0, None),
    "recv_": ("recv", None, 0),
    "recv_any_source_": ("recv", None, 0),
}
"""For each op of c10d: its name in torch.distributed, and the places of its input and output."""
_MOST_LAYOUTS, _MOST_SPLITS = 16, 256
_MOST_CHANNELS = 1024


class Collectives:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.last_call_at = 0.0
        self._worlds = 0
        self._indices = count()
        self._last: dict[Hashable, Record] = {}
        """The last call in each group, and to and from each peer in it. The oldest comes first."""
        self._note = journal.guarded(dispatch_api.unobserved(self._note_call))
        self._library = dispatch_api.watch_c10d(_OPS, self._around)

    def begin_world(self, *, is_first: bool) -> None:
        """A new default group numbers its groups from 0 again."""
        self._worlds = 0 if is_first else self._worlds + 1
        self._last = {}
        self._journal.open_calls(lambda: reversed(list(self._last.values())))

    def _around(self, op: str, arguments: dict[str, Any], go_on: dispatch_api.GoOn) -> Any:
        record = self._note(op, arguments) if self._journal.calls else None
        try:
            return go_on()
        except Exception as error:
            if record:
                endings.tag(error, call=record["index"])
            raise

    def _note_call(self, op: str, arguments: dict[str, Any]) -> Record:
        name, *places = _OPS[op]
        group, label, members = dispatch_api.open_group(arguments["process_group"])
        self.last_call_at = time.time()
        record: Record = {
            "index": next(self._indices),
            "at": self.last_call_at,
            "name": name,
            "group": {"id": group, "name": label, **_members(members)},
            "where": describing.users_line(),
        }
        if self._worlds:
            record["group"]["world"] = self._worlds
        given = list(arguments.values())
        for side, place in zip(("input", "output"), places, strict=True):
            if place is not None:
                record |= _tensors(side, list(_flat(given[place])))
        record |= _details(arguments, members)
        if (error := sys.exc_info()[1]) is not None:
            message = describing.text(message_of(error), 200)
            record["handling"] = f"{type(error).__name__}: {message}"[:200]
        is_between_two = name in ("send", "recv")
        channel = (group, name, record.get("peer")) if is_between_two else group
        record["number"] = self._last.pop(channel, {"number": 0})["number"] + 1
        self._last[channel] = record
        if len(self._last) > _MOST_CHANNELS:
            self._forget_a_group_that_is_gone()
        if calls := self._journal.calls:
            calls.write(record)
        return record

    def _forget_a_group_that_is_gone(self) -> None:
        oldest = next(iter(self._last))
        record = self._last.pop(oldest)
        if dispatch_api.group_exists(record["group"]["id"]):
            self._last[oldest] = record


def _members(ranks: Sequence[int]) -> Record:
    if len(ranks) > 2 and (step := ranks[1] - ranks[0]):
        span = range(ranks[0], ranks[-1] + 1, step)
        if list(span) == ranks:
            return {"span": (span.start, span.stop, step)}
    return {"listed": ranks}


def _details(arguments: dict[str, Any], members: Sequence[int]) -> Record:
    details: Record = {}
    for key in ("root_rank", "src", "dst"):
        if 0 <= arguments.get(key, -1) < len(members):
            details["peer"] = members[arguments[key]]
    if arguments.get("tag"):
        details["tag"] = arguments["tag"]
    for side in ("input", "output"):
        if 0 < len(splits := arguments.get(f"{side}_split_sizes", ())) <= _MOST_SPLITS:
            details[f"{side}_splits"] = splits
    if "reduce_op" in arguments:
        reduction = dispatch_api.name_of_reduction(arguments["reduce_op"])
        if reduction != "SUM":
            details["reduction"] = reduction or "unknown"
    return details


def _flat(tensors: Any) -> Iterator[torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        yield tensors
    else:
        for each in tensors:
            yield from _flat(each)


def _tensors(side: str, tensors: list[torch.Tensor]) -> Record:
    runs = islice(groupby(map(describing.tensor, tensors)), _MOST_LAYOUTS)
    return {
        f"{side}s": [(layout, len(list(equal))) for layout, equal in runs],
        f"{side}_bytes": sum(each.numel() * each.element_size() for each in tensors),
    }
