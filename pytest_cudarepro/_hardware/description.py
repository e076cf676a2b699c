"""A machine in words, for a bug report."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_cudarepro._facts.settings import settings_in
from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._hardware.machine import INVENTORY_VARIABLE, NO_SANITIZER, Machine
from pytest_cudarepro._hardware.requirements import gibibytes
from pytest_cudarepro._hardware.traps import free_shared_memory, traps
from pytest_cudarepro._util.privacy import is_shareable, without_names


def describe(machine: Machine) -> Iterator[str]:
    yield from _gpus(machine)
    yield from _versions(machine)
    sanitizer = machine.find_sanitizer()
    if sanitizer:
        yield f"compute-sanitizer: {without_names(str(sanitizer))}"
    else:
        yield f"compute-sanitizer: {NO_SANITIZER}"
    yield f"/dev/shm: {gibibytes(free_shared_memory())} free"
    yield from _variables(machine)
    yield from _warnings(machine)


def _gpus(machine: Machine) -> Iterator[str]:
    inventory = machine.inventory
    heading = "GPUs"
    if inventory.simulated:
        heading += f" (simulated by {INVENTORY_VARIABLE})"
    heading += f": {len(inventory.gpus) or 'none'}"
    if inventory.problems:
        heading += f" ({'; '.join(inventory.problems)})"
    yield heading
    seen = {gpu.index for gpu in machine.seen_by_cuda}
    for gpu in inventory.gpus:
        yield from _gpu(gpu, is_visible=gpu.index in seen)


def _gpu(gpu: Gpu, *, is_visible: bool) -> Iterator[str]:
    traits = [
        gpu.name or "unknown name",
        f"capability {gpu.capability or 'unknown'}",
        gibibytes(gpu.memory_bytes),
        f"compute mode {gpu.compute_mode or 'unknown'}",
    ]
    if not is_visible:
        traits.append("not visible to CUDA")
    yield f"  {gpu.index}: {', '.join(traits)}"
    yield f"     NVLink to {_peers(gpu.nvlink_peers)}; peer access to {_peers(gpu.p2p_peers)}"
    for mig_slice in gpu.mig_slices or ():
        yield f"     MIG slice: {mig_slice.name}, {gibibytes(mig_slice.memory_bytes)}"


def _peers(indices: tuple[int, ...] | None) -> str:
    if indices is None:
        return "unknown"
    if not indices:
        return "none"
    return ",".join(map(str, indices))


def _versions(machine: Machine) -> Iterator[str]:
    yield "Versions"
    for name, version in machine.public_versions().items():
        yield f"  {name}: {version or 'unknown'}"
    yield f"  newest CUDA of the driver: {machine.inventory.cuda_driver or 'unknown'}"


def _variables(machine: Machine) -> Iterator[str]:
    settings = settings_in(machine.environ)
    if not settings:
        yield "Variables: none set"
        return
    yield "Variables"
    for name, value in settings.items():
        if is_shareable(name, value):
            yield f"  {name}={value}"
        else:
            yield f"  {name} is set (not shown)"


def _warnings(machine: Machine) -> Iterator[str]:
    found = list(traps(machine, free_shared_memory()))
    if not found:
        yield "Warnings: none"
        return
    yield "Warnings"
    for trap in found:
        yield f"  {trap.problem}\n    {trap.remedy}"
