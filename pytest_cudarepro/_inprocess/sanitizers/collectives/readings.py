"""Bringing fingerprints to the host without ever waiting for a GPU."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pytest_cudarepro._inprocess.sanitizers.tool import own_work
from pytest_cudarepro._util.unpatched import threading, time

Numbers = list[list[Any]]
_MOST_WAITING = 4096
_PATIENCE_SECONDS = 1.0
"""At the end, a GPU may still be in a collective that never finishes."""


class Reading(NamedTuple):
    """Small tensors on their way to the host."""

    tensors: list[torch.Tensor]
    events: list[Any]

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor]) -> Reading:
        """Call this within `own_work`, while the stream that has computed them is current."""
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        on_the_host = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        return cls(on_the_host, [torch.cuda.current_stream(one).record_event() for one in devices])


class Readings:
    """The records that wait for their readings. On the CPU none has to."""

    def __init__(self) -> None:
        self.begin_again()

    def begin_again(self) -> None:
        self._waiting: deque[tuple[Sequence[Reading], Callable[..., None]]] = deque()
        self._delivering = threading.Lock()

    @property
    def is_full(self) -> bool:
        return len(self._waiting) >= _MOST_WAITING

    def when_there(self, readings: Sequence[Reading], take: Callable[..., None]) -> None:
        """Call `take` with the `Numbers` of each reading, now or at a later call."""
        if any(reading.events for reading in readings):
            self._waiting.append((readings, take))
        else:
            _deliver(readings, take)
        self.deliver()

    def deliver(self) -> None:
        if not self._waiting or not self._delivering.acquire(blocking=False):
            return
        try:
            with own_work():
                # Asking for an event would break a capture.
                while self._waiting and not torch.cuda.is_current_stream_capturing():
                    readings, _ = self._waiting[0]
                    if not all(event.query() for reading in readings for event in reading.events):
                        return
                    _deliver(*self._waiting.popleft())
        finally:
            self._delivering.release()

    def deliver_the_rest(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        self.deliver()
        while self._waiting and time.monotonic() < deadline:
            time.sleep(0.002)
            self.deliver()


def _deliver(readings: Sequence[Reading], take: Callable[..., None]) -> None:
    with own_work():
        numbers = [[tensor.tolist() for tensor in reading.tensors] for reading in readings]
    take(*numbers)
