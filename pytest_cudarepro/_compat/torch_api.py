"""All use of torch's private API. Nothing here imports torch or starts CUDA.

The functions for CUDA call what `torch.cuda` calls in `torch._C`, since a test may have patched
`torch.cuda`. Those for groups use the tables of `_World`, in `torch.distributed.distributed_c10d`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

from pytest_cudarepro._util.unpatched import copy_of, os, pickle

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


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
    """Keep torch's own functions, before any test runs. `None` while torch is not imported."""
    global _seen
    if _seen is None:
        torch = sys.modules.get("torch")
        # It is in `sys.modules` from the start of its import on.
        if isinstance(torch, ModuleType) and {"_C", "cuda"} <= vars(torch).keys():
            _seen = _Torch(torch)
    return _seen


def _with_cuda_started() -> Any:
    """The copy of `torch._C`, but only if `torch.cuda.is_initialized()` would be true."""
    torch = remember()
    if torch is None or not torch.has_cuda:
        return None
    if torch.cuda._initialized is not True or torch.native._cuda_isInBadFork():
        return None
    return torch.native


def cuda_in_use() -> bool:
    return _with_cuda_started() is not None


def _devices_in_use(native: Any) -> list[int]:
    # Touching any other device would give this process a context there.
    devices = range(native._cuda_getDeviceCount())
    return [device for device in devices if native._cuda_hasPrimaryContext(device)]


def synchronize() -> None:
    """Raise any error that a kernel has left behind, as `torch.cuda.synchronize` does."""
    native = _with_cuda_started()
    if native is None:
        return
    for device in _devices_in_use(native):
        previous = native._cuda_exchangeDevice(device)
        try:
            native._cuda_synchronize()
        finally:
            native._cuda_maybeExchangeDevice(previous)


def memory_held() -> tuple[int, int]:
    """The bytes in tensors, and those taken from the driver, once all caches are emptied."""
    native = _with_cuda_started()
    if native is None:
        return 0, 0
    native._cuda_clearCublasWorkspaces()
    native._cuda_emptyCache()
    allocated = 0
    reserved = 0
    for device in _devices_in_use(native):
        statistics = native._cuda_memoryStats(device)  # as `torch.cuda.memory_stats` reads them
        allocated += statistics["allocated_bytes"]["all"]["current"]
        reserved += statistics["reserved_bytes"]["all"]["current"]
    return allocated, reserved


def device_queries() -> list[tuple[ModuleType, str, Callable[[], object] | None]]:
    """The functions with plain answers that modules call on import.

    Each is given by its module and its name, with a function that starts what it would start.
    """
    torch = remember()
    if torch is None or not torch.has_cuda:
        return []
    return [
        # `is_available` and `device_count` of `torch.cuda` go through these two.
        (torch.names["_C"], "_cuda_getDeviceCount", torch.native._cuda_getDeviceCount),
        (torch.cuda, "_device_count_nvml", None),
        (torch.cuda, "get_device_name", torch.cuda.init),
        (torch.cuda, "get_device_capability", torch.cuda.init),
        (torch.cuda, "is_bf16_supported", torch.cuda.init),
    ]


def _module_to_patch(name: str) -> Any:
    """A module of torch, or an empty one where this build has no `torch.distributed`."""
    return sys.modules.get(name, ModuleType("absent"))


@contextmanager
def on_rendezvous(instead: Callable[[], object]) -> Iterator[None]:
    """While this lasts, `init_process_group` calls `instead` before it looks for its peers."""
    c10d = _module_to_patch("torch.distributed.distributed_c10d")
    original = getattr(c10d, "rendezvous", None)
    c10d.rendezvous = lambda *_, **__: instead()
    try:
        yield
    finally:
        c10d.rendezvous = original


@contextmanager
def on_any_group(instead: Callable[[], object]) -> Iterator[None]:
    """Do as `on_rendezvous`, and also for a group of several ranks over the caller's own store.

    torch makes every group in `_new_process_group_helper`, and the stores of its own rendezvous in
    `_create_c10d_store`.
    """
    c10d = _module_to_patch("torch.distributed.distributed_c10d")
    rendezvous = _module_to_patch("torch.distributed.rendezvous")
    create_group = getattr(c10d, "_new_process_group_helper", None)
    create_store = getattr(rendezvous, "_create_c10d_store", None)

    def create_if_alone(
        size: int, rank: int, ranks: object, backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        assert create_group is not None
        if size == 1 or backend == "fake":
            return create_group(size, rank, ranks, backend, *args, **kwargs)
        return instead()

    c10d._new_process_group_helper = create_if_alone
    rendezvous._create_c10d_store = lambda *_, **__: instead()
    try:
        with on_rendezvous(instead):
            yield
    finally:
        c10d._new_process_group_helper = create_group
        rendezvous._create_c10d_store = create_store


def is_own_finalizer(function: object) -> bool:
    """Whether this only takes an operator out of torch's tables, which at exit is wasted time."""
    # Each `torch.library.Library` has a `weakref.finalize` that calls `_del_library`.
    return getattr(function, "__module__", None) == "torch.library"


def owners_of_resources() -> tuple[type, ...]:
    """The native classes of torch whose destructors end threads, or write or remove files."""
    torch = remember()
    assert torch is not None
    return (*_groups_and_stores(), torch.native.PyTorchFileWriter)


def is_group_or_store(value: object) -> bool:
    return issubclass(type(value), _groups_and_stores())


def _groups_and_stores() -> tuple[type, ...]:
    classes = []
    for name in ("ProcessGroup", "Backend", "Store"):
        if cls := getattr(c10d(), name, None):  # a build may have no `torch.distributed`
            classes.append(cls)
    return tuple(classes)


def _world() -> Any:
    """torch's tables of this process's groups, or `None` where it has no `torch.distributed`."""
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def parts_of_group(group: object) -> tuple[object, ...]:
    """The group itself, and the store that torch keeps for it."""
    world = _world()
    if not group or world is None:
        return ()
    return (group, *world.pg_map.get(group, ()))


def has_other_groups(own_group: object) -> bool:
    world = _world()
    if world is None:
        return False
    return any(group is not own_group for group in world.pg_map)


def forget_groups() -> None:
    """Drop torch's references to its process groups, as the interpreter's shutdown would."""
    world = _world()
    if world is None:
        return
    world.default_pg = None
    for table in (
        "pg_map",
        "pg_names",
        "pg_group_ranks",
        "pg_backend_config",
        "tags_to_pg",
        "pg_to_tag",
        "pg_coalesce_state",
        "pg_default_device",  # torch 2.13 no longer has this one
    ):
        getattr(world, table, {}).clear()


def use_agent_store(our_port: int, prefix_of_keys: Callable[[], str | None]) -> None:
    """Make rank 0 a client too for this port; torch's own server listens on every interface.

    `_create_c10d_store`, in `torch.distributed.rendezvous`, does that if a variable is set.
    torchrun sets it for all ports, which hangs a test, or a child of it, that picks its own.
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
        if prefix:
            return c10d().PrefixStore(prefix, store)
        return store

    rendezvous._create_c10d_store = create_store


def c10d() -> Any:
    """The copy of `torch._C._distributed_c10d`, which has the native stores and groups."""
    torch = remember()
    assert torch is not None
    return torch.c10d


def without_how_to_run(message: str) -> str:
    """An error's message without the command that PyTorch's `TestCase` adds to each.

    Its words are in `print_repro_on_failure`, in `torch.testing._internal.common_utils`.
    """
    return message.partition("\n\nTo execute this test, run the following")[0]


def skipped_its_body(test_case: Any) -> bool:
    """Whether a `MultiProcessTestCase` only waited for processes, of which it had started none.

    The class and these attributes are in `torch.testing._internal.common_distributed`.
    """
    main_rank = getattr(test_case, "MAIN_PROCESS_RANK", None)
    if main_rank is None or getattr(test_case, "rank", None) != main_rank:
        return False
    return getattr(test_case, "pid_to_pipe", None) == {}


def flight_records(*, with_frames: bool) -> list[dict[str, Any]]:
    """The dump of each recorder that this torch has: gloo's, NCCL's, both or neither."""
    guard: Any = nullcontext()
    if with_frames:
        guard = _without_inductor()
    records = []
    with guard:
        # Only the pickled form has each call's frames, and torch 2.4 has no other.
        for name in ("_dump_fr_trace", "_dump_nccl_trace"):
            if dump := getattr(c10d(), name, None):
                records.append(pickle.loads(dump(includeStackTraces=with_frames)))
    return records


def members_of_groups() -> dict[str, tuple[int, ...]]:
    """The ranks of each group, by the group's id. gloo's recorder does not note them."""
    world = _world()
    if world is None:
        return {}
    members = {}
    # It is copied, as the test's own thread may be making a group.
    for group, ranks in list(world.pg_group_ranks.items()):
        # The number `NON_GROUP_MEMBER` stands for each group of which this rank is no member.
        if type(group) is not int:
            members[group.group_name] = tuple(ranks)
    return members


@contextmanager
def _without_inductor() -> Iterator[None]:
    """Keep torch from importing `torch._inductor`, which takes seconds, when it names frames."""
    torch = remember()
    assert torch is not None
    names = torch.names
    names.setdefault("_inductor", None)
    try:
        yield
    finally:
        if "_inductor" in names and names["_inductor"] is None:  # else it has been imported
            del names["_inductor"]


@contextmanager
def brief_storages() -> Iterator[None]:
    """Give storages a short `repr`, for a report in which pytest shows each frame's arguments.

    The classes of `torch.storage` print element by element, which takes minutes for 64 MiB.
    """
    module = sys.modules.get("torch.storage")
    originals: dict[Any, object] = {}
    for name in ("TypedStorage", "_StorageBase"):
        cls = getattr(module, name, None)
        if isinstance(cls, type):
            originals[cls] = cls.__repr__
    for storage_class in originals:
        storage_class.__repr__ = _brief_storage
    try:
        yield
    finally:
        for storage_class, original in originals.items():
            storage_class.__repr__ = original


def _brief_storage(storage: Any) -> str:
    untyped = getattr(storage, "_untyped_storage", storage)
    return f"<{type(storage).__name__} of {untyped.nbytes()} bytes on {untyped.device}>"
