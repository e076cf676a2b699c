"""The private API of torch's dispatcher, on which the recorder rests. This imports torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

GoOn = Callable[[], Any]
"""Runs the op that was intercepted, and gives its result."""

_P = ParamSpec("_P")
_T = TypeVar("_T")
_native: Any = torch._C
_KEY = _native.DispatchKey
_CONJUGATE, _NEGATIVE = _KEY.Conjugate, _KEY.Negative
_PLAIN = torch.Tensor.__torch_dispatch__
_frames = _native._dynamo.eval_frame
_stack_size = _native._len_torch_dispatch_stack
_exclude = _native._SetExcludeDispatchKeyGuard
Unobserved = _native.DisableTorchFunction
"""Outside it, even reading a tensor's shape would call the job's own `__torch_function__`."""


def _c10d() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]


def _hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` would otherwise compile it. torch's own decorator is slow to import."""

    def hidden(*args: Any, **kwargs: Any) -> Any:
        compiler = _frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _frames.set_eval_frame(compiler)

    if hasattr(_frames, "set_code_exec_strategy"):
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(hidden.__code__, _frames._FrameExecStrategy(skip, skip))
    else:
        _frames.skip_code(hidden.__code__)
    return hidden


def unobserved(function: Callable[_P, _T]) -> Callable[_P, _T]:
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with Unobserved():
            return function(*args, **kwargs)

    return call


def schema_of(op: Any) -> tuple[str, str, list[str]] | None:
    """Its name, its overload and its arguments' names. `torch.cond` and its like have none."""
    if not isinstance(op, torch._ops.OpOverload):
        return None
    schema = op._schema
    arguments = [each.name for each in schema.arguments]
    return schema.name.replace("::", "."), schema.overload_name or "default", arguments


def watch_c10d(ops: Iterable[str], around: Callable[[str, dict[str, Any], GoOn], Any]) -> object:
    """Call `around` in each of these ops, in every thread, for as long as the result is kept."""
    library: Any = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    below = _native._dispatch_keyset_full_after(_KEY.BackendSelect)

    def kernel(name: str, op: Any, names: list[str], keys: Any, *args: Any, **kwargs: Any) -> Any:
        go_on = partial(op.redispatch, keys & below, *args, **kwargs)
        return around(name, dict(zip(names, args, strict=False), **kwargs), go_on)

    for name in ops:
        if hasattr(torch.ops.c10d, name):
            op = getattr(torch.ops.c10d, name).default
            bound = partial(kernel, name, op, [each.name for each in op._schema.arguments])
            library.impl(name, _hidden_from_dynamo(bound), "BackendSelect", with_keyset=True)
    return library


def open_group(boxed: Any) -> tuple[str, str, list[int]]:
    """Its id, the name that the job gave it, and its ranks, if torch.distributed knows it."""
    group = _native._distributed_c10d.ProcessGroup.unbox(boxed)
    members = _c10d()._world.pg_group_ranks.get(group)
    if members is None:
        return f"unregistered {group.size()}", "", []
    name = getattr(group, "group_desc", "")
    return group.group_name, {"default_pg": "default", "undefined": ""}.get(name, name), [*members]


def group_exists(identity: str) -> bool:
    return identity in _c10d()._world.pg_names.values()


def name_of_reduction(boxed: Any) -> str | None:
    """As in `ReduceOp`. An older torch does not tell it."""
    return _reductions().get(int(boxed.op())) if hasattr(boxed, "op") else None


@cache
def _reductions() -> dict[int, str]:
    sorts = _native._distributed_c10d.ReduceOp.RedOpType.__members__
    return {int(sort): name for name, sort in sorts.items()}


def on_default_group(tell: Callable[[int, int, str], object]) -> None:
    """`tell` gets the rank, the world's size and the backend, once the ranks have met."""
    if not torch.distributed.is_available():
        return
    c10d = _c10d()
    update = c10d._update_default_pg

    def update_and_tell(group: Any) -> None:
        update(group)
        if isinstance(group, c10d.ProcessGroup):
            has_nccl = any(device.type == "cuda" for device in group._device_types)
            backend = str(c10d._world.pg_map.get(group, [""])[0])
            tell(
                group.rank(),
                group.size(),
                "nccl" if has_nccl and "gloo" not in backend else backend,
            )

    c10d._update_default_pg = update_and_tell


class Mode(TorchDispatchMode):
    """Calls `around` in place of each op on real tensors, and changes no result."""

    supports_higher_order_operators = True

    def __init__(self, around: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._around = around

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def enter(self) -> None:
        """In this thread. Not above a mode of the job's, which would take this off in its place."""
        if not _stack_size():
            _native._push_on_torch_dispatch_stack(self)

    def leave(self) -> None:
        if _stack_size() == 1 and _native._get_dispatch_stack_at(0) is self:
            _native._pop_torch_dispatch_stack(None)

    @contextmanager
    def while_in_thread(self) -> Iterator[None]:
        self.enter()
        try:
            yield
        finally:
            self.leave()

    @_hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _stack_size():
            return op(*args, **kwargs)
        if types and (subclasses := _subclasses(types)):
            if subclasses & {"FakeTensor", "FunctionalTensor"}:
                return op(*args, **kwargs)
            if isinstance(op, torch._ops.OpOverload):
                return NotImplemented  # DTensor goes first, and its local ops then come here
        # torch turns these off under any mode, which makes a complex `linalg.pinv` wrong.
        with _exclude(_CONJUGATE, False), _exclude(_NEGATIVE, False):
            return self._around(op, args, kwargs)


def _subclasses(types: Iterable[Any]) -> set[str]:
    return {each.__name__ for each in types if each.__torch_dispatch__ is not _PLAIN}
