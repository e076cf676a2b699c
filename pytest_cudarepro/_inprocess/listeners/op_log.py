"""The listener that logs each compute op, for `capture --ops`.

Each record is the JSON of an `Op` of `_facts/calls.py`. It is joined from cached pieces of JSON,
which is much faster than encoding it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from json import loads
from operator import add
from typing import Any, NamedTuple

import torch

from pytest_cudarepro._compat import dispatch_api
from pytest_cudarepro._inprocess import describing, names, raised, ring
from pytest_cudarepro._inprocess.listeners.base import Listener, OpCall
from pytest_cudarepro._inprocess.ring import Record
from pytest_cudarepro._util.unpatched import os

_INDICES = (torch.int64, torch.int32, torch.int16)
"""Not bytes, which may be a pickle of the job's."""
_ORDERED = (
    *_INDICES,
    torch.int8,
    torch.uint8,
    torch.half,
    torch.bfloat16,
    torch.float,
    torch.double,
)
_SMALL = 4096
"""The most elements that are kept before an op, for all its tensors together."""
_AFTER_AN_ERROR = 16384
"""The same, after an op has raised an error."""
_SEARCHED = 1 << 26
"""The most elements among which the least and the greatest are looked for."""
_UNRECORDED = ("c10d", "_c10d_functional", "profiler", "prim")
_VIEWS = re.compile(
    r"aten\.(view|_unsafe_view|t|transpose|permute|detach|expand|select|slice|(un)?squeeze)"
)
"""They touch no element, so they cannot crash or hang. They are recorded only if they raise."""


class _Schema(NamedTuple):
    """What all calls of one op have in common."""

    op: object
    """It is kept, so that no other op gets its id."""
    head: str = ""
    """Its record as JSON, up to the arguments. It is empty for an op that is not recorded."""
    keys: Sequence[str] = ()
    reads_values: bool = False
    is_a_view: bool = False


_Written = tuple[int, str]
"""The position of a record in the ring, and its JSON."""


class OpLog(Listener):
    """Writes an open record to a ring before each op, and marks it when the op has ended.

    A record that is still open therefore shows the op in which the process has crashed or hangs.
    An op that raises an error is written a second time, with the values of its inputs.
    """

    wants_ops = True

    def __init__(self, descriptor: int, *, on_fault: Callable[[Exception], None]) -> None:
        self._ring = ring.Ring(descriptor, names.RING_BYTES[names.OPS], tuple)
        self._on_fault = on_fault
        self._launches_block = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
        self._schemas: dict[int, _Schema] = {}
        """By the op's id, since its own hash is slow."""

    def before_op(self, call: OpCall) -> _Written | None:
        schema = self._schemas.get(id(call.op))
        if schema is None:
            schema = _schema_of(call.op)
            self._schemas[id(call.op)] = schema
        if schema.is_a_view or not schema.head:
            return None
        return self._write(schema, call)

    def after_op(self, call: OpCall, note: _Written | None, result: Any) -> None:
        if note is not None:
            self._ring.mark(note[0], ring.DONE)

    def op_raised(self, call: OpCall, note: _Written | None, error: BaseException) -> None:
        is_an_error = isinstance(error, Exception)  # and not an interrupt
        schema = self._schemas.get(id(call.op))
        if is_an_error and schema is not None and schema.is_a_view:
            note = self._write(schema, call)
        if note is None:
            return
        position, text = note
        if is_an_error:
            record = _with_all_values(loads(text), [*call.args, *call.kwargs.values()])
            raised.tag(error, op=self._ring.write(record, ring.RAISED))
        self._ring.mark(position, ring.RAISED)

    def after_fault(self, error: Exception) -> None:
        self._on_fault(error)

    def _write(self, schema: _Schema, call: OpCall) -> _Written | None:
        keys = schema.keys
        given = call.args
        if call.kwargs:
            keys = [*keys[: len(call.args)], *map(_key, call.kwargs)]
            given = (*call.args, *call.kwargs.values())
        arguments = ",".join(map(add, keys, map(describing.as_json, given)))
        where = describing.users_line_as_json()
        text = f'{schema.head}{arguments}}},"positional":{len(call.args)},"where":{where}}}'
        if schema.reads_values and '"dtype":"int' in arguments:
            text = ring.encode(self._with_indices(loads(text), given))
        position = self._ring.write_json(text.encode(), ring.OPEN)
        if position is None:
            return None
        return position, text

    def _with_indices(self, record: Record, given: Sequence[Any]) -> Record:
        """An index that is out of range may crash the process, so it is read before the op."""
        room = _SMALL
        for tensor, layout in _readable(given, list(record["arguments"].values())):
            if tensor.dtype in _INDICES and tensor.numel() <= room and self._may_read(tensor):
                room -= tensor.numel()
                layout.update(describing.values(tensor, _SMALL))
        return record

    def _may_read(self, tensor: torch.Tensor) -> bool:
        """A copy from the GPU waits for it, which would hide a race unless all launches wait."""
        if tensor.is_cpu:
            return True
        if not (self._launches_block and tensor.is_cuda):
            return False
        return not torch.cuda.is_current_stream_capturing()


def _with_all_values(record: Record, given: Sequence[Any]) -> Record:
    """After an error the inputs are still alive, so their values cost other ops nothing."""
    room = _AFTER_AN_ERROR
    for tensor, layout in _readable(given, list(record["arguments"].values())):
        is_wanted = "values" not in layout and tensor.dtype in _ORDERED
        if is_wanted and tensor.is_cpu and tensor.numel() <= _SEARCHED:
            with suppress(RuntimeError, MemoryError):  # the error may be a lack of memory
                layout.update(describing.values(tensor, room))
            room -= len(layout.get("values", ()))
    return record


def _schema_of(op: Any) -> _Schema:
    schema = dispatch_api.schema_of(op)
    if schema is None or op.namespace in _UNRECORDED:
        return _Schema(op)
    name, overload, arguments = schema
    return _Schema(
        op,
        head=f'{{"name":"{name}","overload":"{overload}","arguments":{{',
        keys=[_key(argument) for argument in arguments],
        # The others only move values about, or have none yet.
        reads_values=not (op.is_view or "empty" in name),
        is_a_view=bool(_VIEWS.fullmatch(name)),
    )


def _key(name: str) -> str:
    return f'"{name}":'


def _readable(given: Any, described: list[Any]) -> Iterator[tuple[torch.Tensor, Record]]:
    """Each tensor whose elements exist, with its layout."""
    for value, layout in zip(given, described, strict=True):
        if type(layout) is list:
            yield from _readable(value, layout)
        elif type(layout) is dict and layout["is"] == "tensor" and "storage" not in layout:
            yield value, layout
