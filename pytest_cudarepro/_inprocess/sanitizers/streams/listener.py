"""Feeding the model with the job's ops, collectives and kernels, and noting the races."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from pytest_cudarepro._compat import dispatch_api, patching, trace_api
from pytest_cudarepro._facts.sanitizers import STREAMS
from pytest_cudarepro._inprocess.checks import cuda_driver
from pytest_cudarepro._inprocess.listeners.base import OpCall
from pytest_cudarepro._inprocess.sanitizers import sites, tensors
from pytest_cudarepro._inprocess.sanitizers.accesses import Plan, known_plans, plan_of
from pytest_cudarepro._inprocess.sanitizers.extents import ALL, FIRST, SOME
from pytest_cudarepro._inprocess.sanitizers.flight import Flight
from pytest_cudarepro._inprocess.sanitizers.kernels import Launch
from pytest_cudarepro._inprocess.sanitizers.spans import Span
from pytest_cudarepro._inprocess.sanitizers.streams import wording
from pytest_cudarepro._inprocess.sanitizers.streams.device import Device, NcclCall
from pytest_cudarepro._inprocess.sanitizers.streams.host_memory import HostMemory
from pytest_cudarepro._inprocess.sanitizers.streams.memory import Block, Memory, Race, Touch, Work
from pytest_cudarepro._inprocess.sanitizers.streams.order import Actor, Clock, Order
from pytest_cudarepro._inprocess.sanitizers.tensors import dense_ones, span_of
from pytest_cudarepro._inprocess.sanitizers.tool import Surroundings, Tool, hidden
from pytest_cudarepro._util.unpatched import BUILTINS, time

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

__tracebackhide__ = True

_MOST_RACES = 32
"""Of certain ones, and as many of possible ones. One missing wait often gives a dozen."""
_USUAL_TENSORS = (torch.Tensor, torch.nn.Parameter)
_OWN_FRAMES = 5
"""At least so many lie between `_new_work` and the job."""


class _Step:
    """One op or kernel, from its inputs to its results."""

    plan: Plan
    work: Work | None = None
    """That of the last GPU which it has touched."""
    copier: int | None = None
    """The device whose stream touches the pinned memory, in a copy to or from the host."""
    put_off: list[tuple[Block, Work, Touch]] | None = None
    """Set for an op that may turn out to be a view, as these and its races then do not count."""
    races: Sequence[Race] = ()

    @classmethod
    def named(cls, name: str) -> _Step:
        """For what is no op."""
        step = cls()
        step.plan = Plan(op=None, name=name)
        return step


class _Collective:
    def __init__(self, nccl_call: NcclCall | None) -> None:
        self.nccl_call = nccl_call
        self.end: Clock = {}
        """What is over once the host has seen it end."""


class Streams(Tool):
    wants_ops = True

    def __init__(self, surroundings: Surroundings) -> None:
        super().__init__(surroundings)
        self._order, self._memory = Order(), Memory()
        self._device = Device(self, self._order, self._memory, self._report)
        self.after_fork()

    def after_fork(self) -> None:
        """The fork has none of the threads that its parent's collectives ran in, and no CUDA."""
        self._host = HostMemory()
        self._reported: dict[bool, set[object]] = {True: set(), False: set()}

    def install_hooks(self) -> None:
        if trace_api.HAS_CUDA:
            self._device.install_hooks()
        patching.wrap(torch.Tensor, "tolist", self._tolist)
        patching.wrap(torch.Tensor, "numpy", self._numpy)

    # Ops.

    def before_op(self, call: OpCall) -> _Step | None:
        plan = known_plans.get(id(call.op)) or plan_of(call.op)
        if self._memory.suspects:  # before this op can allocate
            self._device.settle_suspects()
        if hidden.ops or not plan.touches_data:
            if plan.name == "aten.record_stream":
                self._note_recorded_stream(*call.args)
            return None
        step = _Step()
        step.plan = plan
        if plan.may_be_a_view:
            step.put_off = []
        if plan.is_a_copy and trace_api.HAS_CUDA:
            step.copier = _device_of_a_transfer(call)
        elif not (self._memory.blocks or self._host.blocks):  # as in most of a job on the CPU
            return step
        args, given = call.args, len(call.args)
        for place, name, _, writes, extent in plan.accesses:
            value: Any = args[place] if place < given else call.kwargs.get(name)
            if type(value) in _USUAL_TENSORS:
                self._use(step, value, writes, extent)
            else:
                for tensor in dense_ones(value):
                    self._use(step, tensor, writes, extent)
        return step

    def after_op(self, call: OpCall, note: _Step | None, result: Any) -> None:
        if note is None:
            return
        if not (self._memory.blocks or self._host.blocks):
            self.ledger.count("host ops")
            return
        plan = note.plan
        is_one_new_tensor = type(result) in _USUAL_TENSORS and plan.new_results[0]
        results = [result] if is_one_new_tensor else dense_ones(plan.new_ones(result))
        if plan.may_return_an_input and results:
            results = _without_aliases(results, call)
            if plan.may_be_a_view and not results:
                return
        for tensor in results:
            if note.copier is not None or tensor.is_cuda:
                self._use(note, tensor, True, ALL)
        if note.put_off or note.races:
            self._commit(note)
        self.ledger.count("host ops" if note.work is None else "device ops")
        if note.copier is not None and note.work and _is_to_pageable_memory(call, results):
            self._order.synchronize(note.work.actor.clock)  # CUDA blocks, even if asked not to

    def op_raised(self, call: OpCall, note: _Step | None, error: BaseException) -> None:
        if note is not None:  # the error may be what the race has led to
            self._commit(note)

    def _note_recorded_stream(self, tensor: torch.Tensor, stream: Any) -> None:
        block = self._memory.blocks.get(tensors.address_of_storage(tensor))
        place = trace_api.place_of_stream(stream)
        if block and place and self._order.stream(*place) not in block.recorded:
            block.recorded += (self._order.stream(*place),)

    def _use(self, step: _Step, tensor: torch.Tensor, writes: bool, extent: int) -> None:
        """This runs for each tensor of each op, so its usual way has as few calls as can be."""
        try:
            first = tensor.data_ptr()
            span = (
                (first, first + tensor.nbytes, None) if tensor.is_contiguous() else span_of(tensor)
            )
        except RuntimeError:  # a sparse tensor has no storage, nor has a wrapper of functorch's
            return
        if not 0 < first < span[1]:
            return
        touch = span, writes, extent
        if not tensor.is_cuda:
            self._use_on_the_host(step, tensor, touch)
            return
        work, device = step.work, tensor.get_device()
        if work is None or work.actor.device != device:
            work = step.work = self._new_work(step.plan.name, device)
        is_usual = step.put_off is None and self._device.capture is None
        if not (is_usual and self._memory.add_if_alone(first, work, touch)):
            self._judge(
                step, self._memory.block_at(tensors.address_of_storage(tensor)), work, touch
            )

    def _use_on_the_host(self, step: _Step, tensor: torch.Tensor, touch: Touch) -> None:
        """A copy's stream touches dense pinned memory late. All else the host touches at once."""
        if not tensor.is_cpu:
            return
        has_gaps = touch[0][2] is not None
        if step.copier is not None and not has_gaps and tensor.is_pinned():
            step.work = step.work or self._new_work(step.plan.name, step.copier)
            self._judge(step, self._host.block_for(tensor), step.work, touch)
        elif self._host.blocks:
            block = self._host.block_of(tensor.untyped_storage())
            step.races = [*step.races, *self._races_of_the_host(block, touch, step.plan.name)]

    def _new_work(self, op: str, device: int) -> Work:
        stream = self._order.stream(device, trace_api.current_stream(device))
        return Work(stream, self._order.tick(stream), op, sites.here(_OWN_FRAMES))

    def _judge(self, step: _Step, block: Block, work: Work, touch: Touch) -> None:
        if self._device.note_captured(block, work, touch):
            return
        if races := self._memory.races_of(block, work, touch, work.actor):
            step.races = [*step.races, *races]
        if step.put_off is None:
            block.add(work, touch)
        else:
            step.put_off.append((block, work, touch))

    def _commit(self, step: _Step) -> None:
        for block, work, touch in step.put_off or ():
            block.add(work, touch)
        for race in step.races:
            self._report(race)

    # The host's own uses.

    def _races_of_the_host(self, block: Block | None, touch: Touch, op: str) -> Sequence[Race]:
        if block is None or block.is_at_rest:
            return ()
        host = self._order.host
        return self._memory.races_of(block, Work(host, 0, op, sites.here()), touch, host)

    def _host_touches(self, start: int, span: Span, writes: bool, extent: int, op: str) -> None:
        for race in self._races_of_the_host(self._host.block_at(start), (span, writes, extent), op):
            self._report(race)

    def _tolist(self, original: Callable[..., Any], tensor: torch.Tensor) -> Any:
        if self._host.blocks and not hidden.device_calls:
            self.guarded(self._read_whole)(tensor)
        return original(tensor)

    def _read_whole(self, tensor: torch.Tensor) -> None:
        with dispatch_api.Unobserved():
            if tensors.is_readable(tensor) and tensor.is_cpu and tensor.numel():
                start = tensors.address_of_storage(tensor)
                self._host_touches(start, span_of(tensor), False, ALL, "tolist")

    def _numpy(self, original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        array = original(tensor, *args, **kwargs)
        watched = self.guarded(self._watched)(tensor, array)
        return array if watched is None else watched

    def _watched(self, tensor: torch.Tensor, array: Any) -> Any:
        """The array of a tensor that is pinned, or that a collective may still be using."""
        with dispatch_api.unseen_by_the_job():
            if hidden.ops or not (tensors.is_readable(tensor) and tensor.is_cpu):
                return None
            start = tensors.address_of_storage(tensor)
            block = self._host.block_at(start)
            is_in_use = block is not None and not block.is_at_rest
            # On some releases, asking would start CUDA, which no later fork could then use.
            may_be_pinned = trace_api.HAS_CUDA and cuda_driver.is_started()
            if not (is_in_use or (may_be_pinned and tensor.is_pinned())):
                return None
        from pytest_cudarepro._inprocess.sanitizers.streams import arrays

        return arrays.watched(array, partial(self.guarded(self._host_touches), start))

    # Triton's kernels.

    def before_launch(self, launch: Launch) -> _Step:
        if self._memory.suspects:
            self._device.settle_suspects()
        step = _Step.named(launch.name)
        for tensor, writes, extent in launch.operands:
            if extent == FIRST:
                with dispatch_api.unseen_by_the_job():
                    first_element = tensor.as_strided((), ())
                self._use(step, first_element, writes, ALL)
            self._use(step, tensor, writes, SOME if extent == FIRST else extent)
        return step

    def after_launch(self, launch: Launch, note: _Step) -> None:
        self._commit(note)
        self.ledger.count("ordered kernels")

    # Collectives.

    def before_flight(self, flight: Flight) -> _Collective | None:
        if flight.backend == "gloo":
            return _Collective(None)
        on_cuda = [tensor for tensor in flight.inputs + flight.outputs if tensor.is_cuda]
        if flight.backend != "nccl" or not on_cuda:
            if flight.inputs or flight.outputs:
                self.ledger.count("unordered calls")
            return None
        caller = self._device.current_stream(on_cuda[0].get_device())
        call = NcclCall(caller=caller, tick_of_the_caller=self._order.tick(caller))
        self._device.thread.nccl_call = call
        return _Collective(call)

    def after_flight(self, flight: Flight, note: _Collective) -> None:
        self._device.thread.nccl_call = None
        call = note.nccl_call
        if call and (flight.is_blocking or call.stream is None):
            actor, tick = call.caller, call.tick_of_the_caller
        elif call and call.stream:
            actor, tick = call.stream, call.tick
            actor.name = "NCCL's stream"
        elif flight.is_followed:
            actor = Actor("gloo")
            tick = self._order.tick(actor)
        else:
            self.ledger.count("unordered calls")
            return
        note.end = actor.clock.copy()
        self.ledger.count("ordered calls")
        step, work = _Step.named(flight.name), Work(actor, tick, flight.name, flight.site, True)
        step.put_off = []  # an input may be a part of the output, and does not race with it
        for operands, writes in ((flight.outputs, True), (flight.inputs, False)):
            for tensor in filter(tensors.is_readable, dense_ones(operands)):
                self._use_in_a_collective(step, tensor, work, (span_of(tensor), writes, ALL))
        self._commit(step)

    def _use_in_a_collective(
        self, step: _Step, tensor: torch.Tensor, work: Work, touch: Touch
    ) -> None:
        if not tensor.is_cuda:
            block, seen_from = self._host.block_for(tensor), self._order.host
        else:
            block, seen_from = self._memory.block_at(tensors.address_of_storage(tensor)), work.actor
            if work.actor.device is None:  # gloo waits for the current stream, and then copies
                seen_from = self._device.current_stream(tensor.get_device())
            elif self._device.note_captured(block, work, touch):
                return
        assert step.put_off is not None
        step.races = [*step.races, *self._memory.races_of(block, work, touch, seen_from)]
        step.put_off.append((block, work, touch))

    def flight_awaited(self, note: _Collective, *, by_the_host: bool) -> None:
        """NCCL's plain wait holds back only the current stream, and the trace has told of that."""
        if by_the_host or note.nccl_call is None:
            self._order.synchronize(note.end)

    def flight_ended(self, flight: Flight, note: _Collective, *, has_result: bool) -> None:
        self._host.sweep_if_cheap()

    # Findings.

    def _report(self, race: Race) -> None:
        earlier, later = race.earlier.work, race.later.work
        key = race.sort, earlier.site, later.site
        reported = self._reported[race.is_certain]
        if key in reported or key in self._reported[True] or len(reported) >= _MOST_RACES:
            return
        if self.ignore and sites.is_ignored([earlier.site, later.site], self.ignore):
            return
        reported.add(key)
        record = {
            "is": "race",
            "at": time.time(),
            "sort": race.sort,
            "where": sites.location(later.site) or sites.location(earlier.site),
            "problem": wording.problem(race),
            "details": wording.details(race),
            "is_certain": race.is_certain,
        }
        self.ledger.keep(record, f"{STREAMS} {race.is_certain}")


def _device_of_a_transfer(call: OpCall) -> int | None:
    """The GPU of a copy between it and the host. None for any other copy."""
    devices = []
    for value in (*call.args, *call.kwargs.values()):
        if isinstance(value, torch.device):
            devices.append(value)
        devices += [tensor.device for tensor in dense_ones(value)]
    if {device.type for device in devices} != {"cpu", "cuda"}:
        return None
    index = next(device.index for device in devices if device.type == "cuda")
    if index is None:
        return trace_api.current_device() if trace_api.has_started() else 0
    return index


def _is_to_pageable_memory(call: OpCall, results: list[torch.Tensor]) -> bool:
    targets = results or dense_ones(call.args[0])
    return any(target.is_cpu and not target.is_pinned() for target in targets)


def _without_aliases(results: list[torch.Tensor], call: OpCall) -> list[torch.Tensor]:
    given = dense_ones([*call.args, *call.kwargs.values()])
    storages = set(map(tensors.address_of_storage, given))
    return [result for result in results if tensors.address_of_storage(result) not in storages]
