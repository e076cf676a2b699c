"""Hooks on optimizers, DDP, DTensor and the loss scaler. This imports torch.

`torch.compile` may trace through these hooks, so each does nothing while it compiles.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from importlib import import_module
from typing import Any

import torch

from pytest_cudarepro._compat.dispatch_api import hidden_from_dynamo
from pytest_cudarepro._util.unpatched import gc

__tracebackhide__ = True

_native: Any = torch._C
AVERAGERS = "torch.distributed.algorithms.model_averaging.averagers"
DTENSOR_MODULES = ("torch.distributed.tensor._api", "torch.distributed._tensor.api")
"""The second has DTensor in torch 2.4, and is an alias later."""


def after_each_step(tell: Callable[[Any], object]) -> None:
    """Call `tell` with the optimizer, unless it has stepped within another, as under ZeRO."""

    @hidden_from_dynamo
    def tell_if_outermost(optimizer: Any) -> None:
        if _steps_on_the_stack() <= 1:
            tell(optimizer)

    def hook(optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling():
            tell_if_outermost(optimizer)

    import_module("torch.optim.optimizer").register_optimizer_step_post_hook(hook)


def _steps_on_the_stack() -> int:
    steps = 0
    frame: Any = sys._getframe()
    while frame:
        code = frame.f_code
        if code.co_name == "wrapper" and code.co_filename.endswith("/optim/optimizer.py"):
            steps += 1
        frame = frame.f_back
    return steps


def parameters_of(optimizer: Any) -> Iterator[Any]:
    for group in optimizer.param_groups:
        yield from group["params"]


def after_call(owner: Any, name: str, tell: Callable[..., object]) -> None:
    """Call `tell` with the result and the first argument, after each call of a Python method."""
    is_static = isinstance(vars(owner)[name], staticmethod)
    original = getattr(owner, name)
    hidden = hidden_from_dynamo(tell)

    @wraps(original)
    def call_and_tell(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            hidden(result, args[0] if args else None)
        return result

    setattr(owner, name, staticmethod(call_and_tell) if is_static else call_and_tell)


def replicated_by_ddp(model: Any) -> Iterator[tuple[str, Any]]:
    for name, parameter in model.module.named_parameters():
        if name not in model.parameters_to_ignore:
            yield name, parameter


def is_a_dtensor(value: object) -> bool:
    return type(value).__name__ == "DTensor"


def local_part(tensor: Any) -> Any:
    if is_a_dtensor(tensor):
        return tensor._local_tensor
    return tensor


def groups_that_replicate(dtensor: Any) -> Iterator[Any]:
    """The groups within which its local tensors must be equal."""
    mesh, placements = dtensor.device_mesh, dtensor.placements
    if mesh.get_coordinate() is None or any(placement.is_partial() for placement in placements):
        return
    for axis, placement in enumerate(placements):
        if placement.is_replicate() and mesh.size(axis) > 1:
            try:
                yield mesh.get_group(axis)
            except (RuntimeError, AssertionError):  # a mesh need not have groups, or they are gone
                continue


def named_parameters() -> Iterator[tuple[str, Any]]:
    """Those of every module that is alive. This is slow, and is for making a report."""
    for value in gc.get_objects():
        if issubclass(type(value), torch.nn.Module) and "_modules" in vars(value):
            yield from torch.nn.Module.named_parameters(value)


next_node_number: Callable[[], int] = _native._autograd._get_sequence_nr
"""That which autograd will give to the next node that this thread makes."""
current_node: Callable[[], Any] = _native._current_autograd_node
"""The node that the backward pass is running in this thread, if any."""


def number_of_node(node: Any) -> int:
    return int(node._sequence_nr())
