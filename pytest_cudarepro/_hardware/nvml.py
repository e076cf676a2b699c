"""Taking inventory through NVML, which does not start CUDA."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pynvml

from pytest_cudarepro._hardware.inventory import COMPUTE_MODES, Gpu, Inventory

# Plain numbers, as nvidia-ml-py 12.535.77 defines the first as a tuple by mistake.
_P2P_READ = 0
_P2P_NVLINK = 2
_P2P_OK = 0
_LINK_TO_SWITCH = 2
_NAME_OF_COMPUTE_MODE = dict(enumerate(COMPUTE_MODES))


@dataclass(frozen=True, kw_only=True)
class _Device:
    """A GPU with what is needed to find its peers."""

    handle: Any
    gpu: Gpu
    bus_id: str | None
    link_ends: frozenset[str | None] | None
    """Where its active NVLinks lead: bus ids, or "switch". It is `None` if NVML cannot tell."""


def read_inventory() -> Inventory:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return Inventory(gpus=(), problems=("no NVIDIA driver",))
        return Inventory(gpus=(), problems=(f"NVML failed: {error}",))
    try:
        return _read()
    except pynvml.NVMLError as error:
        return Inventory(gpus=(), problems=(f"NVML failed: {error}",))
    finally:
        # NVML's state does not survive a fork, and NCCL in a forked child uses NVML.
        _ask(pynvml.nvmlShutdown)


def _read() -> Inventory:
    devices, problems = [], []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            devices.append(_device(index))
        except pynvml.NVMLError as error:
            problems.append(f"GPU {index}: {error}")
    return Inventory(
        gpus=tuple(_with_peers(device, devices) for device in devices),
        driver=_ask(pynvml.nvmlSystemGetDriverVersion),
        cuda_driver=_cuda_driver(),
        problems=tuple(problems),
    )


def _ask(query: Callable[..., Any], *args: object) -> Any:
    """A query's answer, or `None` where this GPU or driver has none."""
    try:
        return query(*args)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
    except UnicodeDecodeError:  # Some drivers for WSL2 give a name that is not text.
        pass
    return None


def _cuda_driver() -> str | None:
    """Such as `12.8`, which NVML gives as 12080."""
    number = _ask(pynvml.nvmlSystemGetCudaDriverVersion)
    if not number:
        return None
    major, rest = divmod(number, 1000)
    return f"{major}.{rest // 10}"


def _device(index: int) -> _Device:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    gpu = Gpu(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=_ask(pynvml.nvmlDeviceGetName, handle),
        capability=_capability(handle),
        memory_bytes=_memory(handle),
        compute_mode=_NAME_OF_COMPUTE_MODE.get(_ask(pynvml.nvmlDeviceGetComputeMode, handle)),
    )
    current_and_pending_mig_mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    if current_and_pending_mig_mode and current_and_pending_mig_mode[0]:
        gpu = replace(gpu, mig_slices=_slices(handle, gpu))
    return _Device(
        handle=handle,
        gpu=gpu,
        bus_id=_bus_id(pynvml.nvmlDeviceGetPciInfo, handle),
        link_ends=_link_ends(handle),
    )


def _capability(handle: object) -> str | None:
    capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    if not capability:
        return None
    major, minor = capability
    return f"{major}.{minor}"


def _memory(handle: object) -> int | None:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    if not memory or not memory.total:
        return None
    return int(memory.total)


def _bus_id(query: Callable[..., Any], *args: object) -> str | None:
    info = _ask(query, *args)
    if not info:
        return None
    return str(info.busId)


def _slices(handle: object, gpu: Gpu) -> tuple[Gpu, ...]:
    slices = []
    slots = _ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0
    for slot in range(slots):
        slice_handle = _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)
        if slice_handle is None:
            continue
        uuid = _ask(pynvml.nvmlDeviceGetUUID, slice_handle)
        if not uuid:
            continue
        name = _ask(pynvml.nvmlDeviceGetName, slice_handle) or gpu.name
        slices.append(replace(gpu, uuid=uuid, name=name, memory_bytes=_memory(slice_handle)))
    return tuple(slices)


def _link_ends(handle: object) -> frozenset[str | None] | None:
    links = range(pynvml.NVML_NVLINK_MAX_LINKS)
    states = [_ask(pynvml.nvmlDeviceGetNvLinkState, handle, link) for link in links]
    if all(state is None for state in states):
        return None
    ends: set[str | None] = set()
    for link, is_active in enumerate(states):
        if not is_active:
            continue
        if _ask(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link) == _LINK_TO_SWITCH:
            ends.add("switch")
        else:
            ends.add(_bus_id(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link))
    return frozenset(ends)


def _with_peers(device: _Device, devices: list[_Device]) -> Gpu:
    linked, readable = {}, {}
    for other in devices:
        if other is not device:
            linked[other.gpu.index] = _is_linked(device, other)
            readable[other.gpu.index] = _has_access(device, other, _P2P_READ)
    return replace(device.gpu, nvlink_peers=_peers(linked), p2p_peers=_peers(readable))


def _has_access(device: _Device, other: _Device, capability: int) -> bool | None:
    status = _ask(pynvml.nvmlDeviceGetP2PStatus, device.handle, other.handle, capability)
    if status is None:
        return None
    return bool(status == _P2P_OK)


def _is_linked(device: _Device, other: _Device) -> bool | None:
    if device.link_ends is None:
        return None
    if "switch" in device.link_ends and other.link_ends and "switch" in other.link_ends:
        # Two GPUs on switches may still be in different partitions of the fabric.
        return _has_access(device, other, _P2P_NVLINK) is not False
    return other.bus_id is not None and other.bus_id in device.link_ends


def _peers(answers: Mapping[int, bool | None]) -> tuple[int, ...] | None:
    """The indices for which the answer is yes, or `None` if NVML has answered for none."""
    if answers and all(answer is None for answer in answers.values()):
        return None
    return tuple(index for index, answer in answers.items() if answer)
