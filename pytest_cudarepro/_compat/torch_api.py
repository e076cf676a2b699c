"""All use of torch's private API. Nothing here imports torch or starts CUDA."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from numbers import Integral
from types import FrameType, ModuleType
from typing import Any

from pytest_cudarepro._util.unpatched import copy_of, os, pickle

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_PEER_ARGUMENTS = {"send": "dst", "isend": "dst", "recv": "src", "irecv": "src"}


class _Torch:
    """torch's built-in functions as they were when first seen, before a test could patch them."""

    def __init__(self, torch: ModuleType) -> None:
        self.names = vars(torch)
        self.cuda = torch.cuda
        self.native = copy_of(torch._C)
        self.c10d = copy_of(getattr(torch._C, "_distributed_c10d", torch._C))
        self.has_cuda = hasattr(self.native, "_cuda_synchronize")


_seen: _Torch | None = None


def remember() -> _Torch | None:
    """Call this before tests run. `None` while torch has not been imported."""
    global _seen
    torch = sys.modules.get("torch")
    if _seen is None and isinstance(torch, ModuleType) and {"_C", "cuda"} <= vars(torch).keys():
        _seen = _Torch(torch)
    return _seen


def _with_cuda_started() -> Any:
    torch = remember()
    in_use = torch and torch.has_cuda and torch.cuda._initialized is True
    return torch.native if torch and in_use and not torch.native._cuda_isInBadFork() else None


def cuda_in_use() -> bool:
    return _with_cuda_started() is not None


def _devices_in_use(native: Any) -> list[int]:
    # Touching any other device would give this process a context there.
    return list(filter(native._cuda_hasPrimaryContext, range(native._cuda_getDeviceCount())))


def synchronize() -> None:
    """Raise any error that a kernel has left behind."""
    native = _with_cuda_started()
    for device in _devices_in_use(native) if native else ():
        previous = native._cuda_exchangeDevice(device)
        try:
            native._cuda_synchronize()
        finally:
            native._cuda_maybeExchangeDevice(previous)


def memory_held() -> tuple[int, int]:
    """The bytes in tensors, and those taken from the driver, once all caches are emptied."""
    if (native := _with_cuda_started()) is None:
        return 0, 0
    native._cuda_clearCublasWorkspaces()
    native._cuda_emptyCache()
    statistics = list(map(native._cuda_memoryStats, _devices_in_use(native)))
    return (
        sum(each["allocated_bytes"]["all"]["current"] for each in statistics),
        sum(each["reserved_bytes"]["all"]["current"] for each in statistics),
    )


def device_queries() -> list[tuple[ModuleType, str, Callable[[], object] | None]]:
    """The functions with plain answers that modules call on import, each with what it starts."""
    torch = remember()
    if not (torch and torch.has_cuda):
        return []
    of_a_device = ("get_device_name", "get_device_capability", "is_bf16_supported")
    return [
        (torch.names["_C"], "_cuda_getDeviceCount", torch.native._cuda_getDeviceCount),
        (torch.cuda, "_device_count_nvml", None),
        *((torch.cuda, name, torch.cuda.init) for name in of_a_device),
    ]


@contextmanager
def on_rendezvous(instead: Callable[[], object]) -> Iterator[None]:
    """While this lasts, `init_process_group` calls `instead` before it looks for its peers."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d", ModuleType("absent"))
    original = getattr(c10d, "rendezvous", None)
    c10d.rendezvous = lambda *_, **__: instead()
    try:
        yield
    finally:
        c10d.rendezvous = original


@contextmanager
def on_any_group(instead: Callable[[], object]) -> Iterator[None]:
    """Like `on_rendezvous`, and also for a group of several ranks over the caller's own store."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d", ModuleType("absent"))
    rendezvous: Any = sys.modules.get("torch.distributed.rendezvous", ModuleType("absent"))
    create_group = getattr(c10d, "_new_process_group_helper", None)
    create_store = getattr(rendezvous, "_create_c10d_store", None)

    def create_if_alone(
        size: int, rank: int, ranks: object, backend: str, *a: Any, **k: Any
    ) -> Any:
        assert create_group is not None
        return (
            create_group(size, rank, ranks, backend, *a, **k)
            if size == 1 or backend == "fake"
            else instead()
        )

    c10d._new_process_group_helper = create_if_alone
    rendezvous._create_c10d_store = lambda *_, **__: instead()
    try:
        with on_rendezvous(instead):
            yield
    finally:
        c10d._new_process_group_helper, rendezvous._create_c10d_store = create_group, create_store


def is_own_finalizer(function: object) -> bool:
    """Whether this only takes an operator out of torch's tables, which at exit is wasted time."""
    return getattr(function, "__module__", None) == "torch.library"


def owners_of_resources() -> tuple[type, ...]:
    """The native classes of torch whose destructors end threads, or write or remove files."""
    torch = remember()
    assert torch is not None
    return (*_groups_and_stores(), torch.native.PyTorchFileWriter)


def is_group_or_store(value: object) -> bool:
    return issubclass(type(value), _groups_and_stores())


def _groups_and_stores() -> tuple[type, ...]:
    classes = (getattr(c10d(), name, None) for name in ("ProcessGroup", "Backend", "Store"))
    return tuple(filter(None, classes))


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def parts_of_group(group: object) -> tuple[object, ...]:
    """The group itself, and the store that torch keeps for it."""
    return (group, *_world().pg_map.get(group, ())) if group and _world() else ()


def has_other_groups(own_group: object) -> bool:
    return bool(_world()) and any(group is not own_group for group in _world().pg_map)


def forget_groups() -> None:
    """Drop torch's references to its process groups, as the interpreter's shutdown would."""
    if world := _world():
        world.default_pg = None
        tables = "pg_map pg_names pg_group_ranks pg_backend_config tags_to_pg pg_to_tag"
        for name in [*tables.split(), "pg_coalesce_state", "pg_default_device"]:
            getattr(world, name, {}).clear()


def use_agent_store(our_port: int, prefix_of_keys: Callable[[], str | None]) -> None:
    """Make rank 0 a client too for this port; torch's own server listens on every interface.

    torchrun says so for all ports, which hangs a test, or a child of it, that picks its own.
    """
    rendezvous: Any = sys.modules.get("torch.distributed.rendezvous")
    create = getattr(rendezvous, "_create_c10d_store", None)
    if create is None:
        os.environ[_AGENT_STORE] = "True"
        return

    def create_store(hostname: str, port: int, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        if port != our_port or _AGENT_STORE in os.environ:
            return create(hostname, port, *args, **kwargs)
        prefix = prefix_of_keys()
        os.environ[_AGENT_STORE] = "True"
        try:
            store = create(hostname, port, *args, **kwargs)
        finally:
            del os.environ[_AGENT_STORE]
        return c10d().PrefixStore(prefix, store) if prefix else store

    rendezvous._create_c10d_store = create_store


def c10d() -> Any:
    torch = remember()
    assert torch is not None
    return torch.c10d


def skipped_its_body(test_case: Any) -> bool:
    """Whether a `MultiProcessTestCase` only waited for processes, of which it had started none."""
    main = getattr(test_case, "MAIN_PROCESS_RANK", None)
    return main is not None and (
        getattr(test_case, "rank", None) == main and getattr(test_case, "pid_to_pipe", None) == {}
    )


def flight_records(*, with_frames: bool) -> list[dict[str, Any]]:
    """The dump of each recorder that this torch has: gloo's, NCCL's, both or neither."""
    # Only the pickled form has each call's frames, and torch 2.4 has no other.
    dumps = (getattr(c10d(), name, None) for name in ("_dump_fr_trace", "_dump_nccl_trace"))
    with _without_inductor() if with_frames else nullcontext():
        return [pickle.loads(dump(includeStackTraces=with_frames)) for dump in dumps if dump]


def members_of_groups() -> dict[str, tuple[int, ...]]:
    """By each group's id. gloo's recorder does not note them."""
    world = _world()
    groups = list(world.pg_group_ranks.items()) if world else []
    # A number stands for each group of which this rank is no member.
    return {group.group_name: tuple(ranks) for group, ranks in groups if type(group) is not int}


def ranks_of_call(innermost: FrameType) -> tuple[tuple[int, ...], bool] | None:
    """The ranks of the c10d call that a thread is in, and whether it is a send or a receive.

    The flight recorder lacks gloo's sends and receives, and a call in which NCCL still connects.
    """
    module: Any = sys.modules.get("torch.distributed.distributed_c10d")
    frame: FrameType | None = innermost
    while module and frame and frame.f_globals is vars(module):
        code = frame.f_code
        if "group" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            arguments = frame.f_locals
            group = module._world.default_pg if arguments["group"] is None else arguments["group"]
            members = tuple(module._world.pg_group_ranks[group])
            if code.co_name not in _PEER_ARGUMENTS:
                return members, False
            name = _PEER_ARGUMENTS[code.co_name]
            if isinstance(peer := arguments.get(name), Integral):
                return (int(peer),), True
            if isinstance(peer := arguments.get(f"group_{name}"), Integral):
                return (members[int(peer)],), True
            return members, True
        frame = frame.f_back
    return None


@contextmanager
def _without_inductor() -> Iterator[None]:
    """To name frames, torch looks for `torch._inductor`, which would import it and take seconds."""
    torch = remember()
    names = torch.names if torch else {}
    names.setdefault("_inductor", None)
    try:
        yield
    finally:
        if names.get("_inductor", ...) is None:
            del names["_inductor"]


@contextmanager
def brief_storages() -> Iterator[None]:
    """For making a report, in which pytest shows each frame's arguments.

    A storage prints itself element by element, which takes minutes for 64 MiB.
    """
    module = sys.modules.get("torch.storage")
    classes = [getattr(module, name, None) for name in ("TypedStorage", "_StorageBase")]
    before = {each: each.__repr__ for each in classes if isinstance(each, type)}
    for each in before:
        each.__repr__ = _brief_storage  # type: ignore[assignment]
    try:
        yield
    finally:
        for each, own in before.items():
            each.__repr__ = own  # type: ignore[method-assign]


def _brief_storage(storage: Any) -> str:
    untyped = getattr(storage, "_untyped_storage", storage)
    return f"<{type(storage).__name__} of {untyped.nbytes()} bytes on {untyped.device}>"
