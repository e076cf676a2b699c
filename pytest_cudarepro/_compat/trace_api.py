"""The private API through which torch tells what it asks of CUDA. This imports torch.

The trace comes from C++, so it also tells of `item()`, of NCCL's waits and of autograd's. It makes
each later op slower.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pytest_cudarepro._compat import patching
from pytest_cudarepro._compat.dispatch_api import never_compiled
from pytest_cudarepro._compat.patching import Wrapper
from pytest_cudarepro._util.unpatched import ctypes, os, time

__tracebackhide__ = True

_native: Any = torch._C
_LAST_CALLBACK_SECONDS = 0.005
"""For a thread that is in a callback, or waits for the GIL in order to make one."""
HAS_CUDA = hasattr(_native, "_cuda_getCurrentRawStream")
if HAS_CUDA:
    current_device: Callable[[], int] = _native._cuda_getDevice
    current_stream: Callable[[int], int] = _native._cuda_getCurrentRawStream
    """Its handle, which is 0 for the default stream of every device."""
    is_capturing: Callable[[], bool] = _native._cuda_isCurrentStreamCapturing


def has_started() -> bool:
    """Until then nothing is pinned, and asking for a device would start CUDA."""
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def listen(**callbacks: Callable[..., object]) -> None:
    """Each keyword is an event of `torch.cuda._gpu_trace`, such as `event_record`."""
    from torch.cuda import _gpu_trace

    for event, callback in callbacks.items():
        getattr(_gpu_trace, f"register_callback_for_{event}")(never_compiled(callback))
    _native._activate_gpu_trace()


def stop_listening() -> None:
    """Call this before Python ends. torch has no function for it, so this clears its flag.

    NCCL's watchdog destroys events, and the trace then has its thread take the GIL. Python ends
    such a thread once it has begun to shut down, which aborts the process.
    """
    library = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libc10.so"))
    ctypes.c_bool.in_dll(library, "_ZN3c104impl8GPUTrace9haveStateE").value = False
    time.sleep(_LAST_CALLBACK_SECONDS)


def wrap_queries(*, of_event: Wrapper, of_stream: Wrapper) -> None:
    """The trace leaves out a query, although one that answers true is a synchronization."""
    for event in (torch.cuda.Event, getattr(torch, "Event", None)):
        patching.wrap(event, "query", of_event)
    for stream in (torch.cuda.Stream, torch.Stream):
        patching.wrap(stream, "query", of_stream)


def handle_of_event(event: Any) -> int:
    if isinstance(event, _native._CudaEventBase):
        return int(event.cuda_event)
    return int(event.event_id)


def place_of_stream(stream: Any) -> tuple[int, int] | None:
    """The device and the handle of a `torch.Stream`, if it is CUDA's."""
    if stream.device.type != "cuda":
        return None
    of_cuda = _native._CudaStreamBase(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )
    return stream.device_index, of_cuda.cuda_stream


def wrap_graphs(*, begin: Wrapper, end: Wrapper, replay: Wrapper) -> None:
    patching.wrap(torch.cuda.CUDAGraph, "capture_begin", begin)
    patching.wrap(torch.cuda.CUDAGraph, "capture_end", end)
    patching.wrap(torch.cuda.CUDAGraph, "replay", replay)


def wrap_empty_cache(wrapper: Wrapper) -> None:
    patching.wrap(_native, "_cuda_emptyCache", wrapper)
    patching.wrap(_native, "_accelerator_emptyCache", wrapper)


class Extent(NamedTuple):
    """One block of the caching allocator."""

    start: int
    end: int
    is_free: bool
    """The allocator may hand it out now. It holds one back until each recorded stream is done."""
    is_private: bool
    """It is in the pool of a graph."""


def allocators_blocks() -> list[Extent]:
    """This is slow. It is empty with cudaMallocAsync, or with no caching at all."""
    try:
        segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
    except RuntimeError:
        return []
    blocks = []
    for segment in segments:
        start = segment["address"]
        is_private = any(segment["segment_pool_id"])
        for block in segment["blocks"]:
            end = start + block["size"]
            blocks.append(Extent(start, end, block["state"] == "inactive", is_private))
            start = end
    return blocks
