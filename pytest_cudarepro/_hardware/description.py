"""A machine in words, for a bug report."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._hardware.machine import INVENTORY_VARIABLE, NO_SANITIZER, Machine
from pytest_cudarepro._hardware.requirements import gibibytes
from pytest_cudarepro._hardware.traps import free_shared_memory, traps
from pytest_cudarepro._util.privacy import is_shareable, without_names

_VARIABLE_PREFIXES = ("NCCL_", "CUDA_", "CUBLAS_", "GLOO_", "TORCH_", "PYTORCH_")


def describe(machine: Machine) -> Iterator[str]:
    inventory = machine.inventory
    simulated = f" (simulated by {INVENTORY_VARIABLE})" if inventory.simulated else ""
    reasons = f" ({'; '.join(inventory.problems)})" if inventory.problems else ""
    yield f"GPUs{simulated}: {len(inventory.gpus) or 'none'}{reasons}"
    seen = {gpu.index for gpu in machine.seen_by_cuda}
    for gpu in inventory.gpus:
        yield from _describe_gpu(gpu, gpu.index in seen)
    yield "Versions"
    for name, version in machine.public_versions().items():
        yield f"  {name}: {version or 'unknown'}"
    yield f"  newest CUDA of the driver: {inventory.cuda_driver or 'unknown'}"
    sanitizer = machine.find_sanitizer()
    yield f"compute-sanitizer: {without_names(str(sanitizer)) if sanitizer else NO_SANITIZER}"
    yield f"/dev/shm: {gibibytes(free_shared_memory())} free"
    names = sorted(name for name in machine.environ if name.startswith(_VARIABLE_PREFIXES))
    yield "Variables" if names else "Variables: none set"
    for name in names:
        value = machine.environ[name]
        yield f"  {name}={value}" if is_shareable(name, value) else f"  {name} is set (not shown)"
    found = list(traps(machine, free_shared_memory()))
    yield "Warnings" if found else "Warnings: none"
    for trap in found:
        yield f"  {trap.problem}\n    {trap.remedy}"


def _describe_gpu(gpu: Gpu, visible: bool) -> Iterator[str]:
    def peers(indices: tuple[int, ...] | None) -> str:
        return "unknown" if indices is None else ",".join(map(str, indices)) or "none"

    yield (
        f"  {gpu.index}: {gpu.name or 'unknown name'}, capability {gpu.capability or 'unknown'},"
        f" {gibibytes(gpu.memory_bytes)}, compute mode {gpu.compute_mode or 'unknown'}"
        + ("" if visible else ", not visible to CUDA")
    )
    yield f"     NVLink to {peers(gpu.nvlink_peers)}; peer access to {peers(gpu.p2p_peers)}"
    for part in gpu.mig_slices or ():
        yield f"     MIG slice: {part.name}, {gibibytes(part.memory_bytes)}"
