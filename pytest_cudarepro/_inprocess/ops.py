"""Recording each compute op, for `--ops`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import add
from typing import Any, NamedTuple

import torch

from pytest_cudarepro._compat import dispatch_api
from pytest_cudarepro._inprocess import describing, endings, ring
from pytest_cudarepro._inprocess.journal import Journal, Record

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
_SEARCHED = 1 << 26
_UNRECORDED = ("c10d", "_c10d_functional", "profiler", "prim")
_VIEWS = re.compile(
    r"aten\.(view|_unsafe_view|t|transpose|permute|detach|expand|select|slice|(un)?squeeze)"
)
"""They touch no element, so they cannot crash or hang. They are recorded only if they raise."""
_as_json = lru_cache(maxsize=4096)(ring.encode)


class _Schema(NamedTuple):
    op: object
    """Kept, so that no other op gets its id."""
    head: str = ""
    """Its record as JSON, up to the arguments. It is empty for an op that is not recorded."""
    keys: Sequence[str] = ()
    reads_values: bool = False
    is_a_view: bool = False


class Ops:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._is_blocking = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
        self._schemas: dict[int, _Schema] = {}
        """By the op's id, since its own hash is slow."""
        self._learn = journal.guarded(self._learn_schema)
        self._begin = journal.guarded(self._note_op)
        self._fail = journal.guarded(dispatch_api.unobserved(self._note_error))
        self._end = journal.guarded(ring.Ring.mark)
        self.mode = dispatch_api.Mode(self._around)

    def _around(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = self._schemas.get(id(op)) or self._learn(op)
        if (ops := self._journal.ops) is None or schema is None or not schema.head:
            return op(*args, **kwargs)
        begun = None if schema.is_a_view else self._begin(ops, schema, args, kwargs)
        mark = ring.RAISED
        try:
            result = op(*args, **kwargs)
            mark = ring.DONE
        except Exception as error:
            if begun := begun or self._begin(ops, schema, args, kwargs):
                self._fail(begun[1], [*args, *kwargs.values()], error)
            raise
        finally:
            if begun and self._journal.ops is ops:  # not in a fork that the op has made
                self._end(ops, begun[0], mark)
        return result

    def _learn_schema(self, op: Any) -> _Schema:
        return self._schemas.setdefault(id(op), _schema_of(op))

    def _note_op(
        self, ops: ring.Ring, schema: _Schema, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[int, str] | None:
        """The record is joined from cached JSON, which is much faster than encoding it."""
        keys, given = schema.keys, args
        if kwargs:
            keys, given = [*keys[: len(args)], *map(_key, kwargs)], (*args, *kwargs.values())
        where = _as_json(describing.users_line())
        with dispatch_api.Unobserved():
            arguments = ",".join(map(add, keys, map(describing.as_json, given)))
            text = f'{schema.head}{arguments}}},"positional":{len(args)},"where":{where}}}'
            if schema.reads_values and '"dtype":"int' in arguments:
                text = ring.encode(self._with_indices(json.loads(text), given))
        position = ops.write_json(text.encode(), ring.OPEN)
        return None if position is None else (position, text)

    def _with_indices(self, record: Record, given: tuple[Any, ...]) -> Record:
        room = _SMALL
        for value, layout in _readable(given, [*record["arguments"].values()]):
            if value.dtype in _INDICES and value.numel() <= room and self._may_read(value):
                room -= value.numel()
                layout.update(describing.values(value, _SMALL))
        return record

    def _note_error(self, text: str, given: list[Any], error: Exception) -> None:
        """The inputs are still alive, so their values can be had now, at no cost to other ops."""
        record, room = json.loads(text), _AFTER_AN_ERROR
        for value, layout in _readable(given, [*record["arguments"].values()]):
            is_wanted = "values" not in layout and value.dtype in _ORDERED
            if is_wanted and value.is_cpu and value.numel() <= _SEARCHED:
                with suppress(RuntimeError, MemoryError):  # the error may be a lack of memory
                    layout.update(describing.values(value, room))
                room -= len(layout.get("values", ()))
        if ops := self._journal.ops:
            endings.tag(error, op=ops.write(record, ring.RAISED))

    def _may_read(self, value: torch.Tensor) -> bool:
        """A copy from the GPU waits for it, which would hide a race unless all launches wait."""
        return value.is_cpu or (
            self._is_blocking and value.is_cuda and not torch.cuda.is_current_stream_capturing()
        )


def _schema_of(op: Any) -> _Schema:
    schema = dispatch_api.schema_of(op)
    if schema is None or op.namespace in _UNRECORDED:
        return _Schema(op)
    name, overload, arguments = schema
    return _Schema(
        op,
        head=f'{{"name":"{name}","overload":"{overload}","arguments":{{',
        keys=[*map(_key, arguments)],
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
