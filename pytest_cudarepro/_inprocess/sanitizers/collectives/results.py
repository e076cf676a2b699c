"""Writing down each collective with the fingerprints of what this rank has sent and has got."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from math import isfinite
from typing import Any

import torch

from pytest_cudarepro._compat import work_api
from pytest_cudarepro._inprocess.listeners.base import World
from pytest_cudarepro._inprocess.ring import Record
from pytest_cudarepro._inprocess.sanitizers import sites, tensors
from pytest_cudarepro._inprocess.sanitizers.collectives import fingerprints
from pytest_cudarepro._inprocess.sanitizers.collectives.readings import Numbers, Reading, Readings
from pytest_cudarepro._inprocess.sanitizers.flight import Flight
from pytest_cudarepro._inprocess.sanitizers.tool import Surroundings, Tool, own_work
from pytest_cudarepro._util.unpatched import BUILTINS, time

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

_SAMPLE_OF_A_SUM, _SAMPLE = 8, 32
_MOST_SHAPES = 64
_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
_OF_ONE_TENSOR = ("allreduce_", "broadcast_", "reduce_", "send", "recv_")
"""With several, gloo works across those of one rank too."""
_WITH_ONE_INPUT_FOR_ALL = ("reduce_scatter_tensor", "all_to_all_single")
_WITH_ONE_OUTPUT_OF_ALL = ("all_gather_into_tensor", "gather_into_tensor", "all_to_all_single")
_NOTHING = Reading([], [])


@dataclass(kw_only=True)
class _Call:
    record: Record
    sent: Reading | None
    """None if the values cannot be verified."""
    outputs: list[torch.Tensor] = field(default_factory=list)
    output_splits: Sequence[int] = ()
    versions: list[int | None] = field(default_factory=list)


class Results(Tool):
    def __init__(self, surroundings: Surroundings) -> None:
        super().__init__(surroundings)
        self.readings = Readings()

    def after_fork(self) -> None:
        self.readings.begin_again()

    def new_world(self, world: World) -> None:
        self.ledger.take_its_room()

    def flush(self) -> None:
        self.readings.deliver_the_rest()
        fingerprints.forget_weights()

    def before_flight(self, flight: Flight) -> _Call | None:
        operands = flight.inputs + flight.outputs
        if not operands:
            return None
        if flight.channel is None:
            self.ledger.count("lone calls")
            return None
        call = _Call(record=self._record_of(flight), sent=None)
        if _can_be_verified(flight) and not self.readings.is_full:
            splits = flight.arguments.get("input_split_sizes", ())
            with own_work():
                pieces = _pieces(flight, flight.inputs, splits, is_input=True)
                if pieces is not None:
                    call.sent = reading_of(pieces, flight.reduction)
        return call

    def after_flight(self, flight: Flight, note: _Call) -> None:
        if note.sent is not None:
            note.outputs = flight.outputs
            note.output_splits = flight.arguments.get("output_split_sizes", ())
            note.versions = list(map(work_api.version_of, flight.outputs))

    def flight_ended(self, flight: Flight, note: _Call, *, has_result: bool) -> None:
        outputs, note.outputs = note.outputs, []
        got = None
        if note.sent is None:
            self.ledger.count("odd results")
        elif outputs and has_result and _is_as_it_arrived(flight, outputs, note.versions):
            with own_work():
                pieces = _pieces(flight, outputs, note.output_splits, is_input=False)
                if pieces is not None:
                    got = reading_of(pieces, flight.reduction)
        if outputs and got is None:
            self.ledger.count("unseen results")
        write = partial(self._write, note.record, note.sent is not None, got is not None)
        self.readings.when_there([note.sent or _NOTHING, got or _NOTHING], write)

    def _write(
        self, record: Record, has_sent: bool, has_got: bool, sent: Numbers, got: Numbers
    ) -> None:
        is_reduced = record["reduction"] is not None
        if has_sent:
            record["sent"] = as_pieces(sent, is_reduced=is_reduced)
        if has_got:
            record["got"] = as_pieces(got, is_reduced=is_reduced)
        self.ledger.write(record)

    def _record_of(self, flight: Flight) -> Record:
        assert flight.channel is not None
        operands = flight.inputs + flight.outputs
        dtype = operands[0].dtype
        record = {
            "is": "call",
            "at": time.time(),
            "join": flight.channel.join,
            "channel": flight.channel.name,
            "number": flight.number,
            "rank": flight.rank,
            "size": flight.size,
            "name": flight.name,
            "where": sites.location(flight.site),
            "dtype": str(dtype).removeprefix("torch."),
            "inputs": _shapes(flight.inputs),
            "outputs": _shapes(flight.outputs),
            "item_size": dtype.itemsize,
            "reduction": flight.reduction,
            "peer": flight.peer,
        }
        if flight.reduction and (dtype.is_floating_point or dtype.is_complex):
            limits = torch.finfo(dtype)
            record["limits"] = limits.eps, limits.tiny, limits.max
        if all(map(tensors.is_readable, operands)):
            record["is_strided"] = not all(tensor.is_contiguous() for tensor in operands)
        if self.ignore and sites.is_ignored([flight.site], self.ignore):
            record["is_ignored"] = True
        return record


def _shapes(operands: list[torch.Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in operands[:_MOST_SHAPES] if not tensor.is_nested]


def _can_be_verified(flight: Flight) -> bool:
    operands = flight.inputs + flight.outputs
    if not all(map(tensors.can_be_read_now, operands)) or len({one.dtype for one in operands}) > 1:
        return False
    if flight.op in _OF_ONE_TENSOR and max(len(flight.inputs), len(flight.outputs)) > 1:
        return False
    if flight.op == "allgather_" and len(flight.inputs) > 1:
        return False
    if flight.reduction is None:
        return True
    if flight.reduction == "AVG" and not operands[0].is_floating_point():
        return False
    if operands[0].is_complex():
        return flight.reduction == "SUM"
    return flight.reduction in _REDUCTIONS


def _is_as_it_arrived(
    flight: Flight, outputs: list[torch.Tensor], versions: list[int | None]
) -> bool:
    """After another wait, the job may rightly have written to a result before it waits for this."""
    if not all(map(tensors.can_be_read_now, outputs)):
        return False
    # gloo's own threads count as writers, but on the CPU only its own wait shows a result.
    if flight.is_surely_unchanged or (flight.is_followed and not flight.is_on_cuda):
        return True
    return None not in versions and versions == list(map(work_api.version_of, outputs))


def _pieces(
    flight: Flight, operands: list[torch.Tensor], splits: Sequence[int], *, is_input: bool
) -> list[torch.Tensor] | None:
    """Inputs cut by their receivers, or outputs by their senders. None if they do not divide."""
    if flight.name not in (_WITH_ONE_INPUT_FOR_ALL if is_input else _WITH_ONE_OUTPUT_OF_ALL):
        return operands
    if splits:
        [whole] = operands
        if not whole.dim() or len(splits) != flight.size or sum(splits) != len(whole):
            return None
        return list(torch.split(whole, list(splits))) if min(splits) >= 0 else None
    if any(tensor.numel() % flight.size for tensor in operands):
        return None
    rows = [tensor.reshape(flight.size, tensor.numel() // flight.size) for tensor in operands]
    return [tensor[rank] for rank in range(flight.size) for tensor in rows]


def reading_of(pieces: list[torch.Tensor], reduction: str | None) -> Reading:
    """Data that only moves has one hash for each piece. Each reduced piece has two entries."""
    if not pieces:
        return _NOTHING
    if reduction is None:
        return Reading.of([torch.cat([fingerprints.exact(piece) for piece in pieces])])
    entries: list[torch.Tensor] = []
    for piece in pieces:
        if reduction in ("SUM", "AVG") and (piece.is_floating_point() or piece.is_complex()):
            entries += fingerprints.linear(piece), fingerprints.sample(piece, _SAMPLE_OF_A_SUM)
        else:
            entries += piece.new_empty(0, dtype=torch.int64), fingerprints.sample(piece, _SAMPLE)
    return Reading.of(entries)


def as_pieces(numbers: Numbers, *, is_reduced: bool) -> list[Record]:
    """What `reading_of` has read, as the JSON of `Piece`s."""
    if not is_reduced:
        return [{"exact": exact} for hashes in numbers for exact in hashes]
    pairs = zip(numbers[::2], numbers[1::2], strict=True)
    return [{"linear": _finite(linear), "sample": _finite(sample)} for linear, sample in pairs]


def _finite(numbers: list[Any]) -> list[Any]:
    """JSON has no NaN and no infinity."""
    return [number if isfinite(number) else None for number in numbers]
