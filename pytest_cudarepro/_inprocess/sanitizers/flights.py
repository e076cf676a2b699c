"""Following each collective until the job waits for it, and telling the tools.

Nothing here waits for a peer, which could hide a race or deadlock the job. A result is read only
where the job's own wait has just shown that it is there.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from pytest_cudarepro._compat import dispatch_api, work_api
from pytest_cudarepro._compat.dispatch_api import GoOn
from pytest_cudarepro._inprocess.listeners.base import CollectiveCall
from pytest_cudarepro._inprocess.listeners.c10d_ops import OPS, flattened
from pytest_cudarepro._inprocess.sanitizers import tensors
from pytest_cudarepro._inprocess.sanitizers.channels import Channels
from pytest_cudarepro._inprocess.sanitizers.flight import Flight
from pytest_cudarepro._inprocess.sanitizers.flight_of_call import flight_of
from pytest_cudarepro._inprocess.sanitizers.tool import (
    Part,
    Surroundings,
    Tool,
    hiding_ops,
    own_work,
)
from pytest_cudarepro._util.unpatched import BUILTINS, threading

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

__tracebackhide__ = True

_MOST_IN_FLIGHT = 4096
"""Beyond this, the oldest is taken to be over."""


class _Caller(threading.local):
    """The call from Python, or the functional op, that this thread is in."""

    flights: list[Flight] | None = None
    arguments: Sequence[Any] = ()
    is_functional = False
    coalesced: list[Flight] | None = None


class Flights(Part):
    """The listener that makes a `Flight` of each op of c10d, and sees its end.

    A flight hangs on what the job can wait for: a `Work`, that one's future, or the result of a
    functional op. Those are held weakly, since keeping a `Work` alive would hide a bug such as
    pytorch#75512. DDP calls and waits in C++, so its flights end with the backward pass. The wait
    of any other caller in C++ is never seen.
    """

    def __init__(
        self, surroundings: Surroundings, channels: Channels, tools: Sequence[Tool]
    ) -> None:
        super().__init__(surroundings)
        self._channels = channels
        self._tools = tools
        self._kernels: object = None
        self.after_fork()

    def after_fork(self) -> None:
        self._caller = _Caller()
        self._handles: dict[int, tuple[weakref.ref[Any], list[Flight]]] = {}
        """By the id of the `Work` or the future."""
        self._functional: dict[int, list[Flight]] = {}
        """By the address of the result's storage."""
        self._unawaited: dict[Flight, None] = {}
        """The oldest comes first."""
        self._dropped: deque[Flight] = deque()

    def install_hooks(self) -> None:
        if not work_api.IS_AVAILABLE:
            return
        work_api.wrap_calls(self._call)
        work_api.wrap_coalescing(start=self._start_coalescing, end=self._end_coalescing)
        work_api.wrap_work(wait=self._wait, is_completed=self._poll, get_future=self._get_future)
        work_api.wrap_future(
            wait=self._wait, done=self._poll, then=self._then, collect=self._collect
        )
        self._kernels = work_api.watch_functional(self._functional_op)

    def flush(self) -> None:
        while self._dropped:
            self._end(self._dropped.popleft(), has_result=False)

    # The watcher's events.

    def before_collective(self, call: CollectiveCall) -> Flight | None:
        if call.op not in OPS:
            return None
        self.flush()
        flight = flight_of(call, self._channels, self._caller.arguments)
        for tool in self._tools:
            note = tool.before_flight(flight)
            if note is not None:
                flight.notes.append((tool, note))
        return flight

    def collective_raised(
        self, call: CollectiveCall, note: Flight | None, error: BaseException
    ) -> None:
        if note is not None and note.channel and call.op != "monitored_barrier_":
            self._channels.take_back(note.channel)

    def after_collective(self, call: CollectiveCall, note: Flight | None, result: Any) -> None:
        flight, caller = note, self._caller
        if flight is None:
            return
        work = work_api.work_in(result)
        is_deferred = caller.is_functional or caller.coalesced is not None
        flight.is_blocking = work is None and not is_deferred
        flight.is_followed = caller.flights is not None
        flight.storages = frozenset(map(tensors.address_of_storage, flight.outputs))
        for tool, tools_note in flight.notes:
            tool.after_flight(flight, tools_note)
        flight.arguments, flight.inputs, flight.outputs = {}, [], []

        if flight.is_blocking:
            flight.is_surely_unchanged = True
            self._arrive([flight], has_result=caller.flights is not None)
        elif caller.flights is not None:
            caller.flights.append(flight)
            self._unawaited[flight] = None
            if len(self._unawaited) > _MOST_IN_FLIGHT:
                self._give_up([next(iter(self._unawaited))])
        elif flight.op == "allreduce_" and work_api.is_in_backward():
            future = work_api.future_of(work)
            work_api.after_this_backward(partial(self.guarded(self._end_of_ddps), flight, future))
        else:
            self._end(flight, has_result=False)

    # The wrappers. Each runs the original whatever has become of the sanitizers.

    def _call(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        go_on = partial(original, *args, **kwargs)
        work, flights = self._as_caller(go_on, (*args, *kwargs.values()), is_functional=False)
        if self._caller.coalesced is not None:
            self._caller.coalesced += flights
        else:
            self.guarded(self._hang_on_work)(work, flights)
        return work

    def _functional_op(self, name: str, args: tuple[Any, ...], go_on: GoOn) -> Any:
        if name == "wait_tensor":
            with hiding_ops():
                result = go_on()
            self.guarded(self._tensor_awaited)(args[0])
            return result
        result, flights = self._as_caller(go_on, args, is_functional=True)
        self.guarded(self._hang_on_results)(flattened(result), flights)
        return result

    def _as_caller(
        self, go_on: GoOn, arguments: Sequence[Any], *, is_functional: bool
    ) -> tuple[Any, list[Flight]]:
        caller = self._caller
        outer = caller.flights, caller.arguments, caller.is_functional
        flights: list[Flight] = []
        caller.flights, caller.arguments, caller.is_functional = flights, arguments, is_functional
        try:
            return go_on(), flights
        except BaseException:
            self.guarded(self._give_up)(flights)
            raise
        finally:
            caller.flights, caller.arguments, caller.is_functional = outer

    def _start_coalescing(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._caller.coalesced = []
        return result

    def _end_coalescing(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        flights, self._caller.coalesced = self._caller.coalesced or [], None
        work = original(*args, **kwargs)
        self.guarded(self._hang_on_work)(work, flights)
        return work

    def _wait(self, original: Callable[..., Any], handle: Any, *args: Any, **kwargs: Any) -> Any:
        flights = self._flights_on(handle)
        if not flights:
            return original(handle, *args, **kwargs)
        try:
            with hiding_ops():  # gloo's reduce-scatter copies its result in here
                result = original(handle, *args, **kwargs)
        except BaseException:
            self.guarded(self._fail)(flights)
            raise
        has_a_timeout = any((*args, *kwargs.values()))  # with which NCCL's wait blocks the host
        self.guarded(self._awaited)(flights, has_a_timeout, result is not False)
        return result

    def _poll(self, original: Callable[..., Any], handle: Any) -> Any:
        is_done = original(handle)
        if is_done and (flights := self._flights_on(handle)):
            self.guarded(self._polled)(handle, flights)
        return is_done

    def _get_future(self, original: Callable[..., Any], work: Any) -> Any:
        future = original(work)
        if flights := self._flights_on(work):
            self.guarded(self._hang_on)(future, flights, self._forgive)
            self.guarded(self._hang_on)(work, flights, None)
        return future

    def _then(self, original: Callable[..., Any], future: Any, callback: Callable[..., Any]) -> Any:
        flights = self._flights_on(future)
        if not flights:
            return original(future, callback)

        def tell_and_call(done: Any) -> Any:
            self.guarded(self._called_back)(done, flights)
            return callback(done)

        self.guarded(self._hang_on)(future, flights, None)
        return original(future, tell_and_call)

    def _collect(self, original: Callable[..., Any], futures: Any) -> Any:
        for future in futures if type(futures) in (list, tuple) else ():
            self.guarded(self._give_up)(self._flights_on(future))
        return original(futures)

    # What a flight hangs on.

    def _flights_on(self, handle: object) -> list[Flight]:
        return self._handles.get(id(handle), (None, []))[1]

    def _hang_on_work(self, work: Any, flights: list[Flight]) -> None:
        if not work_api.has_wrapped_waits(work):
            self._give_up(flights)
        elif flights:
            self._hang_on(work, flights, self._dropped.extend)

    def _hang_on(
        self, handle: object, flights: list[Flight], when_dropped: Callable[..., object] | None
    ) -> None:
        key, handles = id(handle), self._handles

        def forget(_: object) -> None:
            handles.pop(key, None)
            if when_dropped:
                when_dropped(flights)

        handles[key] = weakref.ref(handle, forget), flights

    def _hang_on_results(self, results: list[Any], flights: list[Flight]) -> None:
        for place, result in enumerate(results):
            address = tensors.address_of_storage(result)
            own = [flights[place]] if len(flights) == len(results) else flights
            if address:
                self._functional.setdefault(address, []).extend(own)
            elif len(own) == 1:  # it has no elements, as the result of a send
                self._give_up(own)
        if len(self._functional) > _MOST_IN_FLIGHT:
            self._give_up(self._functional.pop(next(iter(self._functional))))

    # How a flight ends.

    def _awaited(self, flights: list[Flight], by_the_host: bool, has_result: bool) -> None:
        if work_api.is_within_a_blocking_call():
            for flight in flights:
                flight.is_surely_unchanged = True
        for flight in flights:
            if flight.op == "barrier" and flight.backend == "gloo":
                self._give_up(self._covered_by(flight))
        self._arrive(flights, has_result=has_result, by_the_host=by_the_host)

    def _covered_by(self, barrier: Flight) -> list[Flight]:
        """gloo's barrier waits for the earlier collectives of its group."""
        covered: list[Flight] = []
        for flight in list(self._unawaited):
            if flight is barrier:
                return covered
            if flight.group == barrier.group and not flight.is_between_two:
                covered.append(flight)
        return []

    def _polled(self, handle: Any, flights: list[Flight]) -> None:
        if hasattr(handle, "get_future"):
            future = work_api.future_of(handle)
            self._tell_of_wait(flights, by_the_host=True)
        elif flights[0].is_on_cuda:  # such a future is done long before its kernels are
            return
        else:
            future = handle
            self._tell_of_wait(flights, by_the_host=False)
        if future is not None:
            self._arrive(flights, has_result=work_api.has_succeeded(future))

    def _called_back(self, future: Any, flights: list[Flight]) -> None:
        self._arrive(flights, has_result=work_api.has_succeeded(future))

    def _tensor_awaited(self, tensor: torch.Tensor) -> None:
        with dispatch_api.Unobserved():
            address = tensors.address_of_storage(tensor)
        if address in self._functional:
            self._arrive(self._functional.pop(address), has_result=True)
        else:  # the job may have registered a `Work` of its own for the tensor
            self._give_up(
                [flight for flight in list(self._unawaited) if address in flight.storages]
            )

    def _end_of_ddps(self, flight: Flight, future: Any) -> None:
        has_result = future is not None and work_api.has_succeeded(future)
        if has_result and flight.is_on_cuda:
            with own_work():
                future.wait()  # only the stream waits, as DDP has had it do
        self._end(flight, has_result=has_result)

    def _forgive(self, flights: list[Flight]) -> None:
        """C++ may wait for a future that Python has dropped, as DDP does for that of a hook."""
        self.guarded(self._tell_of_wait)(flights, False)
        self._dropped.extend(flights)

    def _give_up(self, flights: Iterable[Flight]) -> None:
        self._arrive(list(flights), has_result=False)

    def _fail(self, flights: list[Flight]) -> None:
        """The job has been told of the error, so there is nothing silent to find."""
        self._tell_of_wait(flights, False)
        for flight in flights:
            flight.has_ended = True

    def _arrive(
        self, flights: list[Flight], *, has_result: bool, by_the_host: bool = False
    ) -> None:
        self._tell_of_wait(flights, by_the_host)
        for flight in flights:
            self._end(flight, has_result=has_result)

    def _tell_of_wait(self, flights: list[Flight], by_the_host: bool) -> None:
        for flight in flights:
            self._unawaited.pop(flight, None)
            for tool, note in flight.notes:
                tool.flight_awaited(note, by_the_host=by_the_host)

    def _end(self, flight: Flight, *, has_result: bool) -> None:
        with flight.ending:  # a future's callback may be reading the result in another thread
            if not flight.has_ended:
                flight.has_ended = True
                with dispatch_api.Unobserved():
                    for tool, note in flight.notes:
                        tool.flight_ended(flight, note, has_result=has_result)
