"""The listener that logs each collective, send and receive, beneath DDP, FSDP and compiled code.

Each record is the JSON of a `Call` or a `Membership` of `_facts/calls.py`. Every rank pays for this
file, so a call is joined from cached pieces of JSON, which is much faster than encoding it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import count, groupby
from sys import exc_info
from typing import Any, NamedTuple

from pytest_cudarepro._compat import dispatch_api
from pytest_cudarepro._facts.members import as_members
from pytest_cudarepro._inprocess import describing, names, raised, ring
from pytest_cudarepro._inprocess.listeners.base import CollectiveCall, Listener, SharedGroup, World
from pytest_cudarepro._inprocess.listeners.c10d_ops import OPS, flattened
from pytest_cudarepro._util.exceptions import message_of
from pytest_cudarepro._util.unpatched import BUILTINS, time

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

_MOST_LAYOUTS = 16
_MOST_SPLITS = 256
_MOST_CHANNELS = 1024
_LONGEST_ERROR = 200
_MOST_WORLDS, _MOST_SHARED_GROUPS = 8, 64


class _Group(NamedTuple):
    """What is known of a process group. The group itself is not kept alive."""

    id: str
    table: object
    """torch's table of its ranks. A later group with the same id has another."""
    members: Sequence[int]
    json: str


class _LastCall(NamedTuple):
    group_id: str
    number: int
    json: bytes


class _Logged(NamedTuple):
    """A call on its way to the backend."""

    position: int
    channel: Hashable
    call: _LastCall
    previous: _LastCall | None


class CallLog(Listener):
    """Writes a record to a ring before each call, so that it is there if the call never returns.

    Calls are numbered within their channel, which is a group, or the sends to or the receives from
    one peer in it. The ring never loses the last call of a channel, nor the last memberships. A new
    world starts the numbers again, as torch then starts the ids of its groups again.
    """

    def __init__(self, descriptor: int, *, on_fault: Callable[[Exception], None]) -> None:
        self.last_call_at = 0.0
        self._ring = ring.Ring(descriptor, names.RING_BYTES[names.CALLS], self._pinned_records)
        self._on_fault = on_fault
        self._worlds_joined = 0
        self._indices = count()
        self._groups: dict[str, _Group] = {}
        self._last: dict[Hashable, _LastCall] = {}
        """By channel, with the oldest call first."""
        self._worlds: deque[bytes] = deque(maxlen=_MOST_WORLDS)
        self._shared_groups: deque[bytes] = deque(maxlen=_MOST_SHARED_GROUPS)

    def new_world(self, world: World) -> None:
        self._worlds.append(self._write_membership(world, world=self._worlds_joined))
        self._worlds_joined += 1
        self._groups = {}
        self._last = {}

    def new_shared_group(self, group: SharedGroup) -> None:
        self._shared_groups.append(self._write_membership(group, group=group.id))
        # One that is made again under its old name has new members, which count from 1.
        for channel, call in list(self._last.items()):
            if call.group_id == group.id:
                del self._last[channel]

    def before_collective(self, call: CollectiveCall) -> _Logged | None:
        if call.op not in OPS:
            return None
        name, input_place, output_place = OPS[call.op]
        arguments = call.arguments
        group = self._group_of(arguments["process_group"])
        details = _details(arguments, group.members)

        channel: Hashable = group.id
        if name in ("send", "recv"):
            channel = (group.id, name, details.get("peer"))
        previous = self._last.get(channel)
        number = 1
        if previous is not None:
            number = previous.number + 1

        index = next(self._indices)
        self.last_call_at = time.time()
        fields = [
            f'"index":{index},"at":{self.last_call_at},"name":"{name}","number":{number}',
            f'"group":{group.json},"where":{describing.users_line_as_json()}',
        ]
        given = list(arguments.values())
        if input_place is not None:
            fields.append(_tensor_fields("input", given[input_place]))
        if output_place is not None:
            fields.append(_tensor_fields("output", given[output_place]))
        if details:
            fields.append(ring.encode(details)[1:-1])
        record = f"{{{','.join(fields)}}}".encode()

        latest = _LastCall(group.id, number, record)
        self._remember(channel, latest)
        self._ring.write_json(record, ring.DONE)
        return _Logged(index, channel, latest, previous)

    def collective_raised(
        self, call: CollectiveCall, note: _Logged | None, error: BaseException
    ) -> None:
        """A call that the backend has refused gives its number back, as no peer has seen it."""
        if note is None:
            return
        raised.tag(error, call=note.position)
        has_waited = call.op == "monitored_barrier_" or not isinstance(error, Exception)
        if has_waited or self._last.get(note.channel) is not note.call:
            return
        del self._last[note.channel]
        if note.previous is not None:
            self._last[note.channel] = note.previous
        self._ring.write_json(note.call.json[:-1] + b',"was_refused":true}', ring.DONE)

    def after_fault(self, error: Exception) -> None:
        self._on_fault(error)

    def _write_membership(self, of: World | SharedGroup, **which: object) -> bytes:
        seat = {"at": time.time(), "store": of.store, "rank": of.rank, "size": of.size}
        record = ring.encode({"is": "membership", **seat, **which}).encode()
        self._ring.write_json(record, ring.DONE)
        return record

    def _group_of(self, boxed: object) -> _Group:
        identity, label, table = dispatch_api.open_group(boxed)
        known = self._groups.get(identity)
        if known is not None and known.table is table:
            return known
        members = list(table or ())
        record = {"id": identity, "name": label, **as_members(members)}
        if self._worlds_joined > 1:
            record["world"] = self._worlds_joined - 1
        if len(self._groups) >= _MOST_CHANNELS:
            self._groups.clear()
        group = _Group(id=identity, table=table, members=members, json=ring.encode(record))
        self._groups[identity] = group
        return group

    def _remember(self, channel: Hashable, call: _LastCall) -> None:
        self._last.pop(channel, None)
        self._last[channel] = call
        if len(self._last) > _MOST_CHANNELS:
            # A job may make and destroy groups without end.
            oldest_channel = next(iter(self._last))
            oldest = self._last.pop(oldest_channel)
            if dispatch_api.group_exists(oldest.group_id):
                self._last[oldest_channel] = oldest

    def _pinned_records(self) -> list[bytes]:
        """The newest come first, as there may not be room for all."""
        calls = list(self._last.values())
        return [*self._worlds, *self._shared_groups, *(call.json for call in reversed(calls))]


def _details(arguments: dict[str, Any], members: Sequence[int]) -> ring.Record:
    """The fields that most calls lack."""
    details: ring.Record = {}
    for key in ("root_rank", "src", "dst"):
        if key in arguments and 0 <= arguments[key] < len(members):
            details["peer"] = members[arguments[key]]
    if arguments.get("tag"):
        details["tag"] = arguments["tag"]
    if "input_split_sizes" in arguments:
        for side in ("input", "output"):
            splits = arguments[f"{side}_split_sizes"]
            if 0 < len(splits) <= _MOST_SPLITS:
                details[f"{side}_splits"] = splits
    if "reduce_op" in arguments:
        reduction = dispatch_api.name_of_reduction(arguments["reduce_op"])
        if reduction != "SUM":
            details["reduction"] = reduction or "unknown"
    error = exc_info()[1]
    if error is not None:
        message = describing.text(message_of(error), _LONGEST_ERROR)
        details["handling"] = f"{type(error).__name__}: {message}"[:_LONGEST_ERROR]
    return details


def _tensor_fields(side: str, given: Any) -> str:
    """Each layout with the number of tensors in a row that have it, and the bytes of them all."""
    layouts = []
    size = 0
    for tensor in flattened(given):
        layouts.append(describing.tensor_as_json(tensor))
        size += describing.bytes_of(tensor)
    runs = [f"[{layout},{len(list(equal))}]" for layout, equal in groupby(layouts)]
    return f'"{side}s":[{",".join(runs[:_MOST_LAYOUTS])}],"{side}_bytes":{size}'
