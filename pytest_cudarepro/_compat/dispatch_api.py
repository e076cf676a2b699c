"""The private API of torch's dispatcher, on which the watcher rests. This imports torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import local
from types import TracebackType
from typing import Any, NamedTuple
from zlib import crc32

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

from pytest_cudarepro._compat import under_a_mode
from pytest_cudarepro._util.unpatched import BUILTINS, os

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

__tracebackhide__ = True

GoOn = Callable[[], Any]
"""Runs the op that was intercepted, and gives its result."""

_native: Any = torch._C
_KEY = _native.DispatchKey
_CONJUGATE, _NEGATIVE = _KEY.Conjugate, _KEY.Negative
_TRACER = _native._dispatch_key_parse("Tracer")
_META = _KEY.Meta
_OUR_PACKAGE = __name__.partition(".")[0] + "._"
_PLAIN = torch.Tensor.__torch_dispatch__
_frames = _native._dynamo.eval_frame
_stack_size = _native._len_torch_dispatch_stack
_exclude = _native._SetExcludeDispatchKeyGuard
_set_excluded = _native._dispatch_tls_set_dispatch_key_excluded
_is_excluded = _native._dispatch_tls_is_dispatch_key_excluded
_get_tracing_state = _native._get_tracing_state
_OpOverload = torch._ops.OpOverload
_OF_COMPILERS = {"FakeTensor", "FunctionalTensor"}
Unobserved = _native.DisableTorchFunction
"""Outside it, even reading a tensor's shape would call the job's own `__torch_function__`."""


# A test may patch `torch.Tensor` and `torch.UntypedStorage`, but not their native bases.
TensorBase = _native.TensorBase
StorageBase = _native.StorageBase

_HAS_DISTRIBUTED = torch.distributed.is_available()
if _HAS_DISTRIBUTED:
    _c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
    _ProcessGroup = _native._distributed_c10d.ProcessGroup
    _unbox, _rank_in, _size_of = _ProcessGroup.unbox, _ProcessGroup.rank, _ProcessGroup.size
    _REDUCTIONS = {
        int(reduction): name
        for name, reduction in _native._distributed_c10d.ReduceOp.RedOpType.__members__.items()
    }
_LABELS = {"default_pg": "default", "undefined": ""}


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` would otherwise compile it. torch's own decorator is slow to import."""

    def hidden(*args: Any, **kwargs: Any) -> Any:
        compiler = _frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            # From Python 3.11, a bare `raise` keeps this traceback, and adds no frame to it.
            error.__traceback__ = _without_our_frames(error.__traceback__)
            raise
        finally:
            _frames.set_eval_frame(compiler)

    if not _skip_with_its_callees(hidden):
        _frames.skip_code(hidden.__code__)
    return hidden


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `hidden_from_dynamo`, but it mostly needs no wrapper, and then trims no traceback."""
    if _skip_with_its_callees(function):
        return function
    return hidden_from_dynamo(function)


def _skip_with_its_callees(function: Callable[..., Any]) -> bool:
    if not hasattr(_frames, "set_code_exec_strategy"):  # before torch 2.7
        return False
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return True


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(_OUR_PACKAGE):
        trace = trace.tb_next
    return trace


def schema_of(op: Any) -> tuple[str, str, list[str]] | None:
    """Its name, its overload and its arguments' names. `torch.cond` and its like have none."""
    if not isinstance(op, _OpOverload):
        return None
    schema = op._schema
    arguments = [argument.name for argument in schema.arguments]
    return schema.name.replace("::", "."), schema.overload_name or "default", arguments


class Slot(NamedTuple):
    """An argument or a result in an op's schema."""

    name: str
    is_a_tensor: bool
    """Or a list of them."""
    is_an_alias: bool
    is_written: bool
    is_out: bool


class Signature(NamedTuple):
    namespace: str
    name: str
    arguments: list[Slot]
    results: list[Slot]
    is_composite: bool
    """It is made of other ops, and comes to a mode whole only where autograd is off."""
    changes_only_a_view: bool


def signature_of(op: Any) -> Signature | None:
    if not under_a_mode.is_in_the_dispatcher(op):
        return None
    return Signature(
        namespace=op.namespace,
        name=op._schema.name.partition("::")[2],
        arguments=list(map(_slot_of, op._schema.arguments)),
        results=list(map(_slot_of, op._schema.returns)),
        is_composite=op.has_kernel_for_dispatch_key(_KEY.CompositeImplicitAutograd),
        changes_only_a_view=torch.Tag.inplace_view in op.tags,
    )


def _slot_of(argument: Any) -> Slot:
    alias = argument.alias_info
    return Slot(
        name=argument.name,
        is_a_tensor="Tensor" in str(argument.type),
        is_an_alias=alias is not None,
        is_written=alias is not None and alias.is_write,
        is_out=argument.is_out,
    )


def is_plain(value: object) -> bool:
    """Whether it is a tensor whose ops are torch's own, as a parameter is and a DTensor is not."""
    return isinstance(value, TensorBase) and type(value).__torch_dispatch__ is _PLAIN


def has_a_mode() -> bool:
    """torch turns all modes off while it prints a tensor."""
    return bool(_stack_size())


@contextmanager
def unseen_by_the_job() -> Iterator[None]:
    """Ops in here pass by all modes and autograd, and are not traced."""
    trace = _get_tracing_state()
    if trace is not None:
        _set_tracing_state(None)
    try:
        with _native._DisableTorchDispatch(), Unobserved(), _native._AutoDispatchBelowAutograd():
            yield
    finally:
        if trace is not None:
            _set_tracing_state(trace)


def watch_c10d(around: Callable[[str, dict[str, Any], GoOn], Any]) -> object:
    """Call `around` in each op of a process group, in every thread, while the result is kept."""
    if not _HAS_DISTRIBUTED:
        return None
    library: Any = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    for qualified_name in _native._dispatch_get_all_op_names():
        if not qualified_name.startswith("c10d::") or "." in qualified_name:
            continue
        name = qualified_name.removeprefix("c10d::")
        op = getattr(torch.ops.c10d, name).default
        names = [argument.name for argument in op._schema.arguments]
        if "process_group" in names:
            kernel = kernel_beneath_autograd(op, partial(_by_names, around, name, names))
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


def _by_names(
    around: Callable[..., Any], name: str, names: list[str], args: Any, kwargs: Any, go_on: GoOn
) -> Any:
    return around(name, dict(zip(names, args, strict=False), **kwargs), go_on)


def kernel_beneath_autograd(op: Any, around: Callable[[Any, Any, GoOn], Any]) -> Callable[..., Any]:
    """A kernel for the key `BackendSelect`, which gives the op's arguments to `around`."""
    below = _native._dispatch_keyset_full_after(_KEY.BackendSelect)
    redispatch = op._handle.redispatch_boxed

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        go_on = partial(redispatch, keys & below, *args, **kwargs)
        if keys.has(_META):  # a compiler is tracing the call, which reaches no peer
            return go_on()
        return around(args, kwargs, go_on)

    return hidden_from_dynamo(kernel)


def open_group(boxed: Any) -> tuple[str, str, Iterable[int] | None]:
    return identify(_unbox(boxed))


def identify(group: Any) -> tuple[str, str, Iterable[int] | None]:
    """Its id, the name that the job gave it, and its ranks, if torch.distributed knows it."""
    members = _c10d._world.pg_group_ranks.get(group)
    if members is None:
        return f"unregistered {_size_of(group)}", "", None
    description = group.group_desc
    return group.group_name, _LABELS.get(description, description), members


def group_exists(identity: str) -> bool:
    return identity in _c10d._world.pg_names.values()


def name_of_reduction(boxed: Any) -> str | None:
    """Its name in `ReduceOp`. An older torch, such as 2.7, does not tell it."""
    try:
        number = boxed.op()
    except AttributeError:
        return None
    return _REDUCTIONS.get(number)


def default_group() -> tuple[int, int, str, str] | None:
    """This process's rank, and the world's size, backend and store, if there is such a group."""
    if not _HAS_DISTRIBUTED:
        return None
    group = _c10d._world.default_pg
    if _ProcessGroup not in type(group).__mro__:  # a mock can pass `isinstance`
        return None
    backend = str(_c10d._world.pg_map.get(group, [""])[0])
    has_cuda = any(device.type == "cuda" for device in group._device_types)
    if has_cuda and "gloo" not in backend:
        backend = "nccl"
    return _rank_in(group), _size_of(group), backend, _store_of(group)


def seat_outside_the_world(group: Any) -> tuple[str, int, int, str] | None:
    """Its id, this process's rank in it, its size and its store, unless it is of the world."""
    # `init_process_group` makes the default group before it says that this is the one.
    if _ProcessGroup not in type(group).__mro__ or group.group_desc == "default_pg":
        return None
    store, world = _store_of(group), default_group()
    if not store or (world and store == world[3]):
        return None
    return group.group_name, _rank_in(group), _size_of(group), store


def _store_of(group: Any) -> str:
    """What all members know of their store alike. Each may have another name for its host."""
    stores = _native._distributed_c10d
    _, store = _c10d._world.pg_map.get(group, (None, None))
    while isinstance(store, stores.PrefixStore):
        store = store.underlying_store
    if type(store).__name__ == "TCPStore":
        return f"port {store.port}"
    if type(store).__name__ == "FileStore":
        return f"file {crc32(os.fsencode(os.path.realpath(store.path))):08x}"
    return ""


def on_new_group(tell: Callable[[Any], object]) -> None:
    """Call `tell` with each group that torch.distributed has made, once its ranks have met."""
    if not _HAS_DISTRIBUTED:
        return
    register = _c10d._register_process_group

    def register_and_tell(name: str, group: Any) -> None:
        register(name, group)
        tell(group)

    _c10d._register_process_group = register_and_tell


def on_default_group(tell: Callable[[], object]) -> None:
    """Call `tell` whenever the default group has been made, once its ranks have met, or is gone."""
    if not _HAS_DISTRIBUTED:
        return
    update = _c10d._update_default_pg

    def update_and_tell(group: Any) -> None:
        update(group)
        tell()

    _c10d._update_default_pg = update_and_tell


class Mode(TorchDispatchMode):
    """The dispatch mode, which calls `around` in place of each op on real tensors.

    It lies at the bottom of a thread's stack, so the job's own modes and subclasses come first, and
    it sees what they pass on. `under_a_mode.py` undoes what any mode would change about an op.
    """

    supports_higher_order_operators = True

    def __init__(self, around: Callable[[Any, tuple[Any, ...], dict[str, Any], GoOn], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._around = around
        self._thread = _ThreadState()
        self._kernels: object = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def enter(self) -> None:
        """Push it in this thread, unless the job has a mode, whose exit would pop this instead."""
        if self._kernels is None:
            self._kernels = under_a_mode.reroute_ops_that_a_mode_breaks(self._run_without_it)
        if not _stack_size():
            _native._push_on_torch_dispatch_stack(self)

    def leave(self) -> bool:
        """Pop it in this thread if it is the only mode, and tell whether it was."""
        if _stack_size() != 1 or _native._get_dispatch_stack_at(0) is not self:
            return False
        _native._pop_torch_dispatch_stack(None)
        return True

    def _run_without_it(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        has_left = self.leave()
        try:
            return function(*args, **kwargs)
        finally:
            if has_left:
                self.enter()

    @never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        trace, are_off = None, False
        try:
            if _stack_size():  # a compiler's modes lie even lower, and it is tracing
                return op(*args, **kwargs)
            needs = under_a_mode.known_needs.get(id(op)) or under_a_mode.needs_of(op)
            if types:
                names = {kind.__name__ for kind in types if kind.__torch_dispatch__ is not _PLAIN}
                if names & _OF_COMPILERS:
                    return op(*args, **kwargs)
                if names and isinstance(op, _OpOverload):
                    return self._let_subclass_go_first(op, args, kwargs, needs)

            given = args
            if needs.tensor_places:
                given = under_a_mode.with_tensors_for_numbers(args, needs.tensor_places)
            # A mode or a subclass of the job's has the same effect on its ops with or without ours.
            if needs.keys and not (is_in_torch_dispatch_mode() or self._thread.is_in_a_subclass):
                go_on = partial(_run_with_keys, needs.keys, op, given, kwargs)
            else:
                go_on = partial(needs.call, *given, **kwargs)

            # Under `torch.jit.trace`, asking for a tensor's size would add a node to the graph.
            trace = _get_tracing_state()
            if trace is not None:
                _set_tracing_state(None)
            # torch turns these off under any mode, which makes a complex `linalg.pinv` wrong. Its
            # guards for that would take longer than all the rest.
            are_off = _is_excluded(_CONJUGATE)
            _set_excluded(_CONJUGATE, False)
            _set_excluded(_NEGATIVE, False)
            return self._around(op, args, kwargs, go_on)
        except BaseException as error:
            error.__traceback__ = _without_our_frames(error.__traceback__)
            raise
        finally:
            if are_off:
                _set_excluded(_CONJUGATE, True)
                _set_excluded(_NEGATIVE, True)
            if trace is not None:
                _set_tracing_state(trace)

    def _let_subclass_go_first(
        self, op: Any, args: Any, kwargs: dict[str, Any], needs: under_a_mode.Needs
    ) -> Any:
        """A DTensor, for example, then runs ops on its local tensor, which come to this mode."""
        if not needs.keys or self._thread.is_in_a_subclass:
            return NotImplemented
        # Dispatch it once more, so as to know when the subclass has finished.
        self._thread.is_in_a_subclass = True
        _native._push_on_torch_dispatch_stack(self)
        try:
            return op(*args, **kwargs)
        finally:
            _native._pop_torch_dispatch_stack(None)
            self._thread.is_in_a_subclass = False


class _ThreadState(local):
    is_in_a_subclass = False


def _set_tracing_state(trace: object) -> None:
    with _exclude(_TRACER, False):  # torch asserts that
        _native._set_tracing_state(trace)


def _run_with_keys(keys: tuple[Any, ...], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    lost_keys = under_a_mode.active_at_the_call(keys)
    for key in lost_keys:
        _set_excluded(key, False)
    try:
        return op(*args, **kwargs)
    finally:
        for key in lost_keys:
            _set_excluded(key, True)
