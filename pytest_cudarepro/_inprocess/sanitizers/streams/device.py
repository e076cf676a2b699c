"""Feeding the model with what the job asks of CUDA: waits, allocations and graphs."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pytest_cudarepro._compat import trace_api
from pytest_cudarepro._inprocess.sanitizers import sites
from pytest_cudarepro._inprocess.sanitizers.streams.memory import (
    Block,
    Memory,
    Race,
    Touch,
    Use,
    Work,
)
from pytest_cudarepro._inprocess.sanitizers.streams.order import Actor, Order
from pytest_cudarepro._inprocess.sanitizers.tool import Part, hidden, hiding_ops
from pytest_cudarepro._util.unpatched import BUILTINS, atexit, os, threading

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

__tracebackhide__ = True

_Captured = dict[tuple[Block, Touch], Work]
_OWN_FRAMES = 2
"""`_free`, and torch's `fire_callbacks`."""


@dataclass(kw_only=True)
class NcclCall:
    """Nothing names NCCL's stream. It is the first other one to wait for an event in the call."""

    caller: Actor
    tick_of_the_caller: int
    stream: Actor | None = None
    tick: int = 0


class _Thread(threading.local):
    nccl_call: NcclCall | None = None


class Device:
    """The hooks on CUDA's side, which belong to the listener that makes this."""

    def __init__(
        self, part: Part, order: Order, memory: Memory, report: Callable[[Race], None]
    ) -> None:
        self.thread = _Thread()
        self.capture: _Captured | None = None
        """The uses of the graph that is being captured, which happen only at its replays."""
        self._part = part
        self._order = order
        self._memory = memory
        self._report = report
        self._graphs: weakref.WeakKeyDictionary[Any, _Captured] = weakref.WeakKeyDictionary()
        self._has_a_cache = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"

    def install_hooks(self) -> None:
        order = self._order
        callbacks: dict[str, Callable[..., object]] = {
            "event_record": lambda event, handle: order.record(event, self._traced(handle)),
            "event_wait": self._wait,
            "event_deletion": order.forget,
            "event_synchronization": order.synchronize_event,
            "stream_synchronization": lambda handle: order.synchronize(self._traced(handle).clock),
            "device_synchronization": lambda: order.synchronize_device(trace_api.current_device()),
        }
        trace_api.listen(
            **{name: self._of_the_job(call) for name, call in callbacks.items()},
            memory_allocation=self._allocate,
            memory_deallocation=self._free,
        )
        trace_api.wrap_queries(
            of_event=partial(self._query, self._event_is_over),
            of_stream=partial(self._query, self._stream_is_idle),
        )
        trace_api.wrap_graphs(begin=self._begin_capture, end=self._end_capture, replay=self._replay)
        trace_api.wrap_empty_cache(self._empty_cache)
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        self._part.stop()  # without the trace, it would miss every wait
        if trace_api.has_started():
            with suppress(OSError, ValueError):  # another build of torch may hide the flag
                trace_api.stop_listening()

    def current_stream(self, device: int) -> Actor:
        return self._order.stream(device, trace_api.current_stream(device))

    def settle_suspects(self) -> None:
        """C++ records streams unseen, as autograd does. The allocator then holds the block back."""
        self._memory.bury(partial(_has_address, _sorted_blocks(lambda block: block.is_free)))

    def note_captured(self, block: Block, work: Work, touch: Touch) -> bool:
        """Keep the use for the replays, if its stream is being captured."""
        if self.capture is None or not trace_api.is_capturing():
            return False
        self.capture[block, touch] = work
        return True

    def _of_the_job(self, callback: Callable[..., object]) -> Callable[..., None]:
        part = self._part

        def unless_it_is_ours(*args: int) -> None:
            try:
                if part.is_listening and not hidden.device_calls:
                    callback(*args)
            except Exception as error:
                part.watcher.handle_fault(part, error)

        return unless_it_is_ours

    def _traced(self, handle: int) -> Actor:
        """The trace gives no device, but torch has made the stream's device the current one."""
        return self._order.stream(trace_api.current_device(), handle)

    def _wait(self, event: int, handle: int) -> None:
        stream, call = self._traced(handle), self.thread.nccl_call
        self._order.wait(event, stream)
        if call and call.stream is None and stream is not call.caller:
            # The tick must come before the event that marks the collective's end.
            call.stream, call.tick = stream, self._order.tick(stream)

    # These two come with each op, so they do for themselves what `_of_the_job` does.

    def _allocate(self, start: int) -> None:
        try:
            if self._part.is_listening and not hidden.device_calls:
                device = trace_api.current_device()
                owner = self._order.stream(device, trace_api.current_stream(device))
                block = self._memory.allocate(start, owner)
                if self.capture is not None or not self._has_a_cache:
                    block.is_of_a_graph, block.tenant = self.capture is not None, None
        except Exception as error:
            self._part.watcher.handle_fault(self._part, error)

    def _free(self, start: int) -> None:
        try:
            if self._part.is_listening and not hidden.device_calls:
                self._memory.free(start, sites.here(_OWN_FRAMES))
        except Exception as error:
            self._part.watcher.handle_fault(self._part, error)

    def _query(self, tell: Callable[[Any], None], original: Callable[..., Any], of: Any) -> Any:
        is_over = original(of)
        if is_over and not hidden.device_calls:
            self._part.guarded(tell)(of)
        return is_over

    def _event_is_over(self, event: Any) -> None:
        self._order.synchronize_event(trace_api.handle_of_event(event))

    def _stream_is_idle(self, stream: Any) -> None:
        if place := trace_api.place_of_stream(stream):
            self._order.synchronize(self._order.stream(*place).clock)

    def _empty_cache(self, original: Callable[..., Any], *args: Any) -> Any:
        self._memory.forget_the_freed()
        return original(*args)

    def _begin_capture(
        self, original: Callable[..., Any], graph: Any, *args: Any, **named: Any
    ) -> Any:
        with hiding_ops():  # torch fills in its generators' state, on any stream
            result = original(graph, *args, **named)
        self.capture = self._graphs[graph] = {}
        return result

    def _end_capture(self, original: Callable[..., Any], *args: Any, **named: Any) -> Any:
        self.capture = None
        return original(*args, **named)

    def _replay(self, original: Callable[..., Any], graph: Any) -> Any:
        # First, since a replay that reads freed memory may never return.
        self._part.guarded(self._use_again)(self._graphs.get(graph, {}))
        with hiding_ops():
            return original(graph)

    def _use_again(self, captured: _Captured) -> None:
        self._part.ledger.count("replays")
        stream, site = self.current_stream(trace_api.current_device()), sites.here()
        tick = self._order.tick(stream)
        freed = []
        for (block, touch), work in list(captured.items()):
            again = Work(stream, tick, f"a replay of {work.op}", site)
            if block.freed_at is None:
                for race in self._memory.races_of(block, again, touch, stream):
                    self._report(race)
                block.add(again, touch)
                continue
            del captured[block, touch]
            if not block.is_of_a_graph:  # a graph's pool keeps what its capture has allocated
                freed.append((block, Use(work, *touch), Use(again, *touch)))
        private = _sorted_blocks(lambda block: block.is_private) if freed else []
        for block, earlier, later in freed:
            if not _has_address(private, block.start):
                at = block.freed_at
                self._report(
                    Race(sort="graph", earlier=earlier, later=later, is_certain=True, freed_at=at)
                )


def _sorted_blocks(is_wanted: Callable[[trace_api.Extent], bool]) -> list[trace_api.Extent]:
    return sorted(filter(is_wanted, trace_api.allocators_blocks()))


def _has_address(blocks: list[trace_api.Extent], address: int) -> bool:
    place = bisect_right(blocks, address, key=lambda block: block.start)
    return place > 0 and address < blocks[place - 1].end
