"""Writing down that a value has reached a parameter or a Python number, or was sent to a peer."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pytest_cudarepro._compat import training_api
from pytest_cudarepro._facts.sanitizers import NAN, Sink, Source
from pytest_cudarepro._inprocess.ring import Record
from pytest_cudarepro._inprocess.sanitizers import sites, tensors
from pytest_cudarepro._inprocess.sanitizers.flight import Channel
from pytest_cudarepro._inprocess.sanitizers.ledger import Ledger
from pytest_cudarepro._inprocess.sanitizers.nan.origins import Origin
from pytest_cudarepro._inprocess.sanitizers.parameters import parameters_with_names
from pytest_cudarepro._util.unpatched import time

_MOST_REMEMBERED = 4096


class Arrivals:
    def __init__(self, ledger: Ledger, ignore: Sequence[str]) -> None:
        self._ledger = ledger
        self._ignore = ignore
        self._told: set[object] = set()
        self._writers_of_no_parameter: set[object] = set()

    def at_a_number(self, origin: Origin, op: str) -> None:
        if self._is_news(origin, Sink.NUMBER):
            self._write(origin, Sink.NUMBER, f"a Python number in {op}")

    def at_a_parameter(self, origin: Origin, parameter: torch.Tensor) -> None:
        if self._is_news(origin, Sink.PARAMETER):
            what = _name_of(parameter) or f"a parameter of shape {tuple(parameter.shape)}"
            self._write(origin, Sink.PARAMETER, what)

    def perhaps_at_a_parameter(self, origin: Origin, target: torch.Tensor, sink: Sink) -> None:
        """An op has written the value into a tensor that was there before."""
        if not self._is_news(origin, sink):
            return
        if isinstance(target, torch.nn.Parameter):
            self._write(origin, sink, _name_of(target) or "a parameter")
            return
        # It may be a parameter's `data`. The search is slow, so each line gets only one.
        site = sites.here()
        if origin.source is Source.OVERFLOW or site in self._writers_of_no_parameter:
            return
        if name := _name_of(target):
            self._write(origin, sink, name)
        elif len(self._writers_of_no_parameter) < _MOST_REMEMBERED:
            self._writers_of_no_parameter.add(site)

    def sent(self, origin: Origin, channel: Channel, number: int) -> None:
        call = {"join": channel.join, "channel": channel.name, "number": number}
        record = {"is": "sent", "origin": self._as_json(origin), **call}
        self._ledger.keep(record, f"{NAN} sent {origin.source.value}")

    def _is_news(self, origin: Origin, sink: Sink) -> bool:
        if not origin.source.counts_at(sink) or sink.is_a_parameter in origin.has_reached:
            return False
        # Only the judge knows whether what was received is a fault, so each such arrival is news.
        return origin.call is not None or _key_of(origin, sink) not in self._told

    def _write(self, origin: Origin, sink: Sink, what: str) -> None:
        site = sites.here()
        if self._ignore and sites.is_ignored([site], self._ignore):
            return
        origin.has_reached.add(sink.is_a_parameter)
        if len(self._told) < _MOST_REMEMBERED:
            self._told.add(_key_of(origin, sink))
        record = {
            "is": "arrival",
            "at": time.time(),
            "origin": self._as_json(origin),
            "sink": sink.value,
            "what": what,
            "lines": sites.in_words(site),
        }
        self._ledger.keep(record, f"{NAN} arrival {origin.call is None}")

    def _as_json(self, origin: Origin) -> Record:
        record: Record = {
            "source": origin.source.value,
            "op": origin.op,
            "at": origin.at,
            "steps": origin.steps,
            "value": origin.value,
            "where": sites.location(origin.site),
            "lines": sites.in_words(origin.site),
            "backward_of": origin.backward_of,
            "is_ignored": sites.is_ignored([origin.site], self._ignore),
        }
        if origin.call:
            channel, number = origin.call
            record["call"] = channel.join, channel.name, number
        if origin.if_it_was_meant:
            record["if_it_was_meant"] = self._as_json(origin.if_it_was_meant)
        return record


def _key_of(origin: Origin, sink: Sink) -> object:
    return origin.source, origin.op, origin.site, sink.is_a_parameter


def _name_of(tensor: torch.Tensor) -> str | None:
    """That of the parameter whose memory this is."""
    start, end, _ = tensors.span_of(tensor)
    for name, parameter in parameters_with_names():
        local = training_api.local_part(parameter)
        if tensors.is_readable(local) and local.numel():
            first, after_last, _ = tensors.span_of(local)
            if first < end and start < after_last:
                return f"parameter {name}"
    return None
