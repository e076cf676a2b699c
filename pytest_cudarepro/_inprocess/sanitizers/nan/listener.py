"""Looking at what each op writes, and passing on the origin of what is not finite."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from math import isfinite
from typing import Any, NamedTuple

import torch

from pytest_cudarepro._compat import dispatch_api, patching, training_api
from pytest_cudarepro._facts.sanitizers import Sink, Source
from pytest_cudarepro._inprocess.listeners.base import OpCall
from pytest_cudarepro._inprocess.sanitizers import sites, tensors
from pytest_cudarepro._inprocess.sanitizers.accesses import Access, Plan, known_plans, plan_of
from pytest_cudarepro._inprocess.sanitizers.flight import Flight
from pytest_cudarepro._inprocess.sanitizers.kernels import Launch
from pytest_cudarepro._inprocess.sanitizers.nan import values
from pytest_cudarepro._inprocess.sanitizers.nan.arrivals import Arrivals
from pytest_cudarepro._inprocess.sanitizers.nan.origins import Origin, Origins
from pytest_cudarepro._inprocess.sanitizers.sites import Site
from pytest_cudarepro._inprocess.sanitizers.tool import Surroundings, Tool, hidden, own_work
from pytest_cudarepro._util.unpatched import BUILTINS, threading, time

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

__tracebackhide__ = True

_LARGEST_MARKED_ON_THE_CPU = 1 << 30
"""Linux gives pages only when they are touched, and a job may count on that."""
_MOST_NODES = 1 << 16
_TO_A_NUMBER = ("aten._local_scalar_dense", "aten.item")
_OF_FINITE_VALUES = {
    f"aten.{name}"
    for name in ("clone", "cat", "relu", "threshold_backward", "zeros", "zeros_like", "ones_like")
}
"""These cannot make a NaN or an Inf, and only pass one on."""
_FROM_PYTHON = "aten.lift_fresh"
_OWN_FRAMES = 3
"""At least so many lie between `before_op` and the job, its own included."""


class _Cause(NamedTuple):
    """An input that is not finite."""

    origin: Origin
    has_a_nan: bool


_Before = dict[int, _Cause | None]
"""By the id of each tensor that an op will overwrite with a function of itself."""


class _Thread(threading.local):
    last_node = -1
    given: _Cause | None = None
    """The input of the functional collective that it is in, which works on a copy."""


class NotFinite(Tool):
    wants_ops = True

    def __init__(self, surroundings: Surroundings) -> None:
        super().__init__(surroundings)
        self._origins = Origins()
        self._thread = _Thread()
        self._steps = 0
        self._scales_its_loss = False
        self._forward_sites: list[Site] = [()] * _MOST_NODES
        """By the number of autograd's node, for the last so many of them."""
        self.after_fork()

    def after_fork(self) -> None:
        self._arrivals = Arrivals(self.ledger, self.ignore)

    def install_hooks(self) -> None:
        patching.wrap(torch.Tensor, "tolist", self._tolist)
        training_api.after_each_step(self.guarded(self._after_step))
        training_api.after_call(torch.amp.GradScaler, "scale", self.guarded(self._after_scaling))

    # Ops.

    def before_op(self, call: OpCall) -> _Before | None:
        if hidden.ops:
            return None
        node = training_api.next_node_number() - 1
        if node != self._thread.last_node:  # autograd has just made one for this op
            self._thread.last_node = node
            self._forward_sites[node % _MOST_NODES] = _shared(sites.here(_OWN_FRAMES))
        plan = known_plans.get(id(call.op)) or plan_of(call.op)
        if not (plan.touches_data or plan.is_empty or plan.name == _FROM_PYTHON):
            return None
        before: _Before = {}
        for access in plan.accesses if plan.is_a_collective else plan.updated:
            for tensor in tensors.dense_ones(_argument(call, access)):
                before[id(tensor)] = self._known_cause(tensor)
        if plan.is_a_collective:
            self._thread.given = _likeliest(before.values())
            return None
        return before

    def after_op(self, call: OpCall, note: _Before | None, result: Any) -> None:
        if note is None:
            return
        plan = known_plans[id(call.op)]
        if plan.is_empty:
            self._mark(result, plan)
        elif plan.name in _TO_A_NUMBER:
            if isinstance(result, float) and not isfinite(result):
                self._reach_a_number(call.args[0], "item")
        elif plan.name == _FROM_PYTHON:
            self._follow_all(result, call, plan, note, is_new=True)
        else:
            self.ledger.count("finite ops")
            if plan.name in _OF_FINITE_VALUES and not any(
                map(self._origins.may_have, _inputs_of(call, plan, 0))
            ):
                return
            if plan.is_a_copy:
                _await_downloads(call, plan)
            for access in plan.written:
                self._follow_all(_argument(call, access), call, plan, note, is_new=False)
            for value in plan.new_ones(result):
                self._follow_all(value, call, plan, note, is_new=True)

    def _follow_all(
        self, value: Any, call: OpCall, plan: Plan, before: _Before, *, is_new: bool
    ) -> None:
        for place, output in enumerate(value if type(value) in (list, tuple) else [value]):
            if not self._can_look_at(output):
                continue
            if not (values.is_finite(output) if output.is_cpu else _is_finite_on_a_gpu(output)):
                self._follow(output, call, plan, before, place=place, is_new=is_new)
            elif not is_new and self._origins.may_have(output):
                self._origins.replace(output, None)

    def _follow(
        self, output: Any, call: OpCall, plan: Plan, before: _Before, *, place: int, is_new: bool
    ) -> None:
        """The output, which is at this place of its list, is not finite."""
        inputs = _inputs_of(call, plan, place)
        with own_work():
            if is_new and tensors.address_of_storage(output) in map(
                tensors.address_of_storage, inputs
            ):
                return  # it is a view after all
            causes = [before[id(one)] if id(one) in before else self._cause(one) for one in inputs]
            numbers = [one for one in (*call.args, *call.kwargs.values()) if type(one) is float]
            is_given = plan.name == _FROM_PYTHON or not all(map(isfinite, numbers))
            origin = self._origin_of(output, plan.name, inputs, causes, is_given=is_given)
            self._origins.replace(output, origin)
            if not is_new and before.get(id(output)) is None:
                sink = Sink.COPIED_PARAMETER if plan.is_a_copy else Sink.PARAMETER
                self._arrivals.perhaps_at_a_parameter(origin, output, sink)

    def _origin_of(
        self,
        output: torch.Tensor,
        op: str,
        inputs: Sequence[torch.Tensor],
        causes: Sequence[_Cause | None],
        *,
        is_given: bool,
    ) -> Origin:
        """`is_given` says that the job has passed a Python number that is not finite."""
        has_a_nan = values.has_a_nan(output)
        cause = _likeliest(causes, with_a_nan_first=has_a_nan)
        is_first_nan = has_a_nan and not (cause and cause.has_a_nan)
        if cause and not (is_first_nan and cause.origin.source in (Source.MEANT, Source.RECEIVED)):
            if cause.origin.is_marked_memory:
                return replace(cause.origin, is_marked_memory=False)
            return cause.origin
        source = Source.MADE
        if is_given and not has_a_nan:
            source = Source.MEANT
        elif self._may_be_an_overflow([output, *inputs]):
            source = Source.OVERFLOW
        made = self._new_origin(source, op, has_a_nan)
        if cause and cause.origin.source is Source.RECEIVED:
            return replace(cause.origin, if_it_was_meant=made, has_reached=set())
        return made

    def _new_origin(self, source: Source, op: str, has_a_nan: bool = True) -> Origin:
        origin = Origin(source=source, op=op, site=sites.here(), at=time.time(), steps=self._steps)
        if not has_a_nan:
            origin.value = "an Inf"
        node = training_api.current_node()
        if node is not None and source is not Source.RECEIVED:
            origin.backward_of = node.name()
            number = training_api.number_of_node(node)
            if 0 <= self._thread.last_node - number < _MOST_NODES or self._thread.last_node < 0:
                origin.site = self._forward_sites[number % _MOST_NODES] or origin.site
        return origin

    def _may_be_an_overflow(self, operands: Sequence[torch.Tensor]) -> bool:
        """A loss scaler lets gradients overflow, and skips that step. Some jobs have their own."""
        if training_api.current_node() is None:
            return False
        return self._scales_its_loss or any(one.dtype is torch.float16 for one in operands)

    def _after_scaling(self, scaled: Any, scaler: Any) -> None:
        self._scales_its_loss |= scaler.is_enabled()
        with own_work():
            for tensor in filter(self._can_look_at, tensors.dense_ones(scaled)):
                for origin in self._origins.of(tensor):
                    if origin.op == "aten.mul" and origin.site == sites.here():
                        origin.source = Source.OVERFLOW

    # What is known of a tensor.

    def _can_look_at(self, tensor: Any) -> bool:
        if not (isinstance(tensor, dispatch_api.TensorBase) and tensor.dtype in values.FLOATING):
            return False
        if not (tensors.is_readable(tensor) and tensor.numel()):
            return False
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            self.ledger.count("captured ops")
            return False
        return True

    def _known_cause(self, tensor: torch.Tensor) -> _Cause | None:
        """This looks only at a tensor that has an origin, which most have not."""
        if not (self._origins.may_have(tensor) and self._can_look_at(tensor)):
            return None
        if not self._origins.of(tensor):
            return None
        with own_work():
            return self._cause(tensor)

    def _cause(self, tensor: torch.Tensor) -> _Cause | None:
        if not self._can_look_at(tensor) or values.is_finite(tensor):
            return None
        has_a_nan = values.has_a_nan(tensor)
        origins = self._origins.of(tensor)
        if any(one.is_marked_memory for one in origins) and not values.has_the_mark(tensor):
            origins = [one for one in origins if not one.is_marked_memory]
        if not origins:  # it is from a file, from NumPy or from an extension, or is an old mask
            source = Source.UNSEEN if has_a_nan else Source.MEANT
            if has_a_nan and self._may_be_an_overflow([tensor]):
                source = Source.OVERFLOW
            origins = [self._new_origin(source, "", has_a_nan)]
            self._origins.replace(tensor, origins[0])
        return _Cause(min(origins, key=lambda origin: origin.source.weight), has_a_nan)

    def _mark(self, tensor: Any, plan: Plan) -> None:
        if not (self._can_look_at(tensor) and values.can_be_marked(tensor)):
            return
        if tensor.is_cpu and len(tensor.untyped_storage()) > _LARGEST_MARKED_ON_THE_CPU:
            self.ledger.count("large blocks")
            return
        with own_work():
            values.mark_as_unwritten(tensor)
        origin = self._new_origin(Source.UNWRITTEN, plan.name)
        origin.is_marked_memory = True
        self._origins.replace(tensor, origin)

    # Where a value arrives.

    def _reach_a_number(self, tensor: torch.Tensor, op: str) -> None:
        with own_work():
            if cause := self._cause(tensor):
                self._arrivals.at_a_number(cause.origin, op)

    def _tolist(self, original: Callable[..., Any], tensor: torch.Tensor) -> Any:
        numbers = original(tensor)
        if dispatch_api.has_a_mode() and not (hidden.ops or hidden.device_calls):
            self.guarded(self._reach_a_number)(tensor, "tolist")
        return numbers

    def _after_step(self, optimizer: Any) -> None:
        """A fused optimizer may write where no op shows it, and a shard is in no module."""
        self.ledger.count("steps")
        with own_work():
            for parameter in training_api.parameters_of(optimizer):
                local = training_api.local_part(parameter)
                if (
                    parameter.grad is None
                    or not self._can_look_at(local)
                    or values.is_finite(local)
                ):
                    continue
                cause = self._known_cause(local) or self._cause(
                    training_api.local_part(parameter.grad)
                )
                if cause := cause or self._cause(local):
                    self._arrivals.at_a_parameter(cause.origin, local)
        self._steps += 1

    # Collectives and Triton's kernels.

    def before_flight(self, flight: Flight) -> list[Origin | None]:
        given, self._thread.given = self._thread.given, None
        own: list[Origin | None] = []
        with own_work():
            for tensor in flight.inputs:
                is_a_copy = (
                    given is not None and self._can_look_at(tensor) and not self._origins.of(tensor)
                )
                cause = given if is_a_copy else self._cause(tensor)
                own.append(cause.origin if cause else None)
        if flight.channel and any(own):
            likeliest = min(filter(None, own), key=lambda origin: origin.source.weight)
            self._arrivals.sent(likeliest, flight.channel, flight.number)
        return own

    def after_flight(self, flight: Flight, note: list[Origin | None]) -> None:
        """Whatever is not finite in an output from now on, a peer has sent, or this rank itself."""
        received = self._new_origin(Source.RECEIVED, flight.name)
        if flight.channel:
            received.call = flight.channel, flight.number
        for tensor in filter(self._can_look_at, flight.outputs):
            self._origins.replace(tensor, received)

    def before_launch(self, launch: Launch) -> list[_Cause | None]:
        with own_work():
            return [self._cause(tensor) for tensor, writes, _ in launch.operands if not writes]

    def after_launch(self, launch: Launch, note: list[_Cause | None]) -> None:
        self.ledger.count("finite kernels")
        inputs = [tensor for tensor, writes, _ in launch.operands if not writes]
        with own_work():
            for tensor, writes, _ in launch.operands:
                if not (writes and self._can_look_at(tensor)):
                    continue
                if values.is_finite(tensor):
                    self._origins.replace(tensor, None)
                elif values.has_more_than_the_mark(tensor):
                    origin = self._origin_of(tensor, launch.name, inputs, note, is_given=False)
                    self._origins.replace(tensor, origin)
                    self._arrivals.perhaps_at_a_parameter(origin, tensor, Sink.COPIED_PARAMETER)


@lru_cache(maxsize=4096)
def _shared(site: Site) -> Site:
    """The first equal one, since each step of a job comes to the same lines again."""
    return site


def _is_finite_on_a_gpu(tensor: torch.Tensor) -> bool:
    with own_work():
        return values.is_finite(tensor)


def _await_downloads(call: OpCall, plan: Plan) -> None:
    """Until then, pinned memory holds whatever was there before."""
    given = tensors.dense_ones([_argument(call, access) for access in plan.accesses])
    for device in {tensor.device for tensor in given if tensor.is_cuda}:
        with own_work():
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(device).synchronize()


def _argument(call: OpCall, access: Access) -> Any:
    if access.place < len(call.args):
        return call.args[access.place]
    return call.kwargs.get(access.name)


def _inputs_of(call: OpCall, plan: Plan, place: int) -> list[torch.Tensor]:
    """Those on which the output at this place of its list depends."""
    inputs = []
    for access in plan.accesses:
        value = _argument(call, access) if access.reads else None
        if plan.is_for_each and isinstance(value, list | tuple):
            value = value[place : place + 1]
        inputs += tensors.dense_ones(value)
    return inputs


def _likeliest(causes: Iterable[_Cause | None], *, with_a_nan_first: bool = True) -> _Cause | None:
    def weight(cause: _Cause) -> tuple[bool, int]:
        return with_a_nan_first and not cause.has_a_nan, cause.origin.source.weight

    return min(filter(None, causes), key=weight, default=None)
