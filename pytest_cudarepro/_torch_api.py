"""All use of torch's private API. Nothing here imports torch or starts CUDA."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from typing import Any

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


def cuda_in_use() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())


def _devices_in_use() -> list[int | None]:
    # Touching any other device would give this process a context there.
    torch = sys.modules["torch"]
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    return list(filter(has_context, range(torch.cuda.device_count()))) if has_context else [None]


def synchronize() -> None:
    """Raise any error that a kernel has left behind."""
    if cuda_in_use():
        for device in _devices_in_use():
            sys.modules["torch"].cuda.synchronize(device)


def memory_held() -> tuple[int, int]:
    """The bytes in tensors, and those taken from the driver, once all caches are emptied."""
    if not cuda_in_use():
        return 0, 0
    torch = sys.modules["torch"]
    if clear_workspaces := getattr(torch._C, "_cuda_clearCublasWorkspaces", None):
        clear_workspaces()
    torch.cuda.empty_cache()
    devices = _devices_in_use()
    return (
        sum(map(torch.cuda.memory_allocated, devices)),
        sum(map(torch.cuda.memory_reserved, devices)),
    )


def use_agent_store(our_port: int, key_prefix: Callable[[], str | None]) -> None:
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
        os.environ[_AGENT_STORE] = "True"
        try:
            store = create(hostname, port, *args, **kwargs)
        finally:
            del os.environ[_AGENT_STORE]
        prefix = key_prefix()
        return sys.modules["torch.distributed"].PrefixStore(prefix, store) if prefix else store

    rendezvous._create_c10d_store = create_store


def skipped_its_body(test_case: Any) -> bool:
    """Whether a `MultiProcessTestCase` only waited for processes, of which it had started none."""
    main = getattr(test_case, "MAIN_PROCESS_RANK", None)
    return main is not None and (
        getattr(test_case, "rank", None) == main and getattr(test_case, "pid_to_pipe", None) == {}
    )


def flight_records() -> list[dict[str, Any]]:
    """The dump of each recorder that this torch has: gloo's, NCCL's, both or neither."""
    c10d = sys.modules["torch"]._C._distributed_c10d
    dumps = (getattr(c10d, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"))
    return [json.loads(dump()) for dump in dumps if dump]
