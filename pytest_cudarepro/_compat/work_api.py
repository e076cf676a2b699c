"""The private API through which collectives are started and waited for. This imports torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from pytest_cudarepro._compat import dispatch_api, patching
from pytest_cudarepro._compat.dispatch_api import GoOn
from pytest_cudarepro._compat.patching import Wrapper

__tracebackhide__ = True

_native: Any = torch._C
IS_AVAILABLE = torch.distributed.is_available()
_NOT_CALLS = ("_register_on_completion_hook", "reconfigure", "_end_coalescing")


class Group(NamedTuple):
    """A process group, as one of its members sees it."""

    id: str
    members: Sequence[int] | None
    """None if torch.distributed does not know the group."""
    rank: int
    size: int


def unboxed(boxed: Any) -> Any:
    return _native._distributed_c10d.ProcessGroup.unbox(boxed)


def describe(group: Any) -> Group:
    identity, _, members = dispatch_api.identify(group)
    listed = None if members is None else list(members)
    return Group(identity, listed, group.rank(), group.size())


def backend_of(group: Any, device: torch.device) -> str:
    """Such as `gloo`, `nccl` or `fake`. It is empty if the group has none for this device."""
    try:
        return str(group._get_backend(device).name()).lower()
    except RuntimeError:
        return ""


def work_in(result: Any) -> Any:
    """The `Work` that an op of c10d has returned. From torch 2.8, a blocking NCCL call has none."""
    boxed = result[-1] if type(result) is tuple else result
    if boxed is None:
        return None
    try:
        return _native._distributed_c10d.Work.unbox(boxed)
    except RuntimeError:
        return None


def has_wrapped_waits(work: object) -> bool:
    """A subclass of `Work` has not, and neither has the `None` of a call that gives no work."""
    return type(work) is _native._distributed_c10d.Work


def future_of(work: Any) -> Any:
    """None for gloo's sends, receives and reduce-scatters, which have none."""
    try:
        return _get_future(work)
    except RuntimeError:
        return None


def has_succeeded(future: Any) -> bool:
    """For NCCL this is so at once, and means that waiting for the future will not block."""
    if not future.done():
        return False
    try:
        future.value()
    except Exception:
        return False
    return True


def reduction_among(arguments: Sequence[Any]) -> str | None:
    """That of a method of `ProcessGroup` or a functional op, where c10d's op does not tell it."""
    reductions = _native._distributed_c10d.ReduceOp
    for argument in arguments:
        given = getattr(argument, "reduceOp", argument)
        for name, reduction in reductions.RedOpType.__members__.items():
            if isinstance(given, reductions | reductions.RedOpType) and given == reduction:
                return str(name)
            if isinstance(given, str) and given.upper() == name:
                return str(name)
    return None


def wrap_calls(wrapper: Wrapper) -> None:
    """Wrap each method of `ProcessGroup` that starts a collective, a send or a receive."""
    group = _native._distributed_c10d.ProcessGroup
    for name in list(vars(group)):
        signature = getattr(group, name).__doc__ or ""
        if "Work" in signature and not name.startswith("__") and name not in _NOT_CALLS:
            patching.wrap_virtual(group, name, wrapper)


def wrap_coalescing(*, start: Wrapper, end: Wrapper) -> None:
    group = _native._distributed_c10d.ProcessGroup
    patching.wrap_virtual(group, "_start_coalescing", start)
    patching.wrap_virtual(group, "_end_coalescing", end)


def wrap_work(*, wait: Wrapper, is_completed: Wrapper, get_future: Wrapper) -> None:
    work = _native._distributed_c10d.Work
    patching.wrap_virtual(work, "wait", wait)
    patching.wrap_virtual(work, "is_completed", is_completed)
    patching.wrap_virtual(work, "get_future", get_future)


def wrap_future(*, wait: Wrapper, done: Wrapper, then: Wrapper, collect: Wrapper) -> None:
    patching.wrap(_native.Future, "wait", wait)
    patching.wrap(_native.Future, "done", done)
    patching.wrap(_native.Future, "then", then)
    patching.wrap(_native.Future, "add_done_callback", then)
    patching.wrap(_native, "_collect_all", collect)


def watch_functional(around: Callable[[str, tuple[Any, ...], GoOn], Any]) -> object:
    """Call `around` in each functional collective and in `wait_tensor`, while this is kept."""
    library: Any = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    for name, op in _functional_ops():
        kernel = dispatch_api.kernel_beneath_autograd(op, partial(_with_arguments, around, name))
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


def _functional_ops() -> Iterator[tuple[str, Any]]:
    for qualified_name in _native._dispatch_get_all_op_names():
        space, _, name = qualified_name.partition("::")
        if space == "_c10d_functional" and not name.startswith("_") and "." not in name:
            yield name, getattr(torch.ops._c10d_functional, name).default


def _with_arguments(around: Callable[..., Any], name: str, args: Any, _: Any, go_on: GoOn) -> Any:
    return around(name, args, go_on)


def is_within_a_blocking_call() -> bool:
    """Whether the caller of a wrapper is a function of torch.distributed, such as `all_reduce`."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith("pytest_cudarepro._"):
        frame = frame.f_back
    return bool(frame and frame.f_code.co_filename.endswith("/distributed_c10d.py"))


def is_in_backward() -> bool:
    return bool(_native._current_graph_task_id() != -1)


def after_this_backward(action: Callable[[], object]) -> None:
    """Run it after the callbacks that others queue meanwhile, in one of which DDP waits."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    hidden = dispatch_api.hidden_from_dynamo
    queue(hidden(lambda: queue(hidden(action))))


def version_of(tensor: torch.Tensor) -> int | None:
    """It grows with each write in place. A tensor of inference mode has none."""
    if tensor.is_inference():
        return None
    return tensor._version


if IS_AVAILABLE:
    _get_future = _native._distributed_c10d.Work.get_future
