"""Matching what a test needs against what is here."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet

from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._hardware.machine import NO_SANITIZER, Machine
from pytest_cudarepro._hardware.versions import holds
from pytest_cudarepro._plan.markers import VERSION_KEYS, GpuNeeds
from pytest_cudarepro._plan.plan import Plan
from pytest_cudarepro._util.text import counted


@dataclass(frozen=True)
class Shortfall:
    needs: str
    found: str
    is_hardware: bool = False
    to_install: str | None = None
    """The requirement that would mend it, if a package is all that is missing."""

    def __str__(self) -> str:
        return f"needs {self.needs}; found {self.found}"


def fits(gpu: Gpu, needs: GpuNeeds) -> bool:
    """Whether one GPU could be among those that a test gets. What is unknown never fits."""
    return (
        gpu.compute_mode != "prohibited"
        and not (gpu.is_slice and needs.count > 1)
        and (needs.capability is None or holds(gpu.capability, needs.capability))
        and (needs.memory is None or (gpu.memory_bytes or 0) >= needs.memory)
        and (needs.name is None or bool(re.search(needs.name, gpu.name or "", re.IGNORECASE)))
        and (needs.compute_mode is None or gpu.compute_mode == needs.compute_mode)
        and (not needs.nvlink or bool(gpu.nvlink_peers))
        and (not needs.p2p or bool(gpu.p2p_peers))
    )


def choose(needs: GpuNeeds, gpus: Sequence[Gpu]) -> tuple[Gpu, ...] | None:
    """The earliest `needs.count` of these GPUs that fit and are linked each to each."""

    def reaches(source: Gpu, target: Gpu) -> bool:
        return (not needs.nvlink or target.index in (source.nvlink_peers or ())) and (
            not needs.p2p or target.index in (source.p2p_peers or ())
        )

    def groups(chosen: tuple[Gpu, ...], rest: list[Gpu]) -> Iterator[tuple[Gpu, ...]]:
        if len(chosen) == needs.count:
            yield chosen
        elif len(chosen) + len(rest) >= needs.count:
            for position, gpu in enumerate(rest, start=1):
                peers = [
                    each for each in rest[position:] if reaches(gpu, each) and reaches(each, gpu)
                ]
                yield from groups((*chosen, gpu), peers)

    return next(groups((), [gpu for gpu in gpus if fits(gpu, needs)]), None)


def attainable(plan: Plan, gpus: Sequence[Gpu], share: bool) -> GpuNeeds | None:
    """The plan's needs or, where ranks may share GPUs, the most of them that can be met."""
    if plan.gpu is None or choose(plan.gpu, gpus):
        return plan.gpu
    if share and plan.gpu.compute_mode != "exclusive-process":
        for count in range(plan.gpu.count - 1, plan.min_gpus - 1, -1):
            # A GPU in exclusive-process mode would refuse its second rank.
            needs = replace(plan.gpu, count=count, alone=True, compute_mode="default")
            if choose(needs, gpus):
                return needs
    return None


def shortfalls(
    plan: Plan, machine: Machine, gpus: Sequence[Gpu], *, share: bool = False
) -> list[Shortfall]:
    """All that a machine lacks for a test. Both a run and `cudarepro list --runs-here` ask this."""
    of_hardware = _host_shortfall(plan, machine), _gpu_shortfall(plan, machine, gpus, share)
    found = [*filter(None, of_hardware)]
    found += _version_shortfalls(plan, machine)
    if plan.rank_spec and plan.rank_spec.sanitize and not machine.find_sanitizer():
        found.append(Shortfall("compute-sanitizer", NO_SANITIZER))
    return found


def _host_shortfall(plan: Plan, machine: Machine) -> Shortfall | None:
    if plan.hosts <= (machine.torchrun.hosts if machine.torchrun else 1):
        return None
    found = machine.torchrun.hosts if machine.torchrun else "1 (pytest was not started by torchrun)"
    return Shortfall(counted(plan.hosts, "host"), str(found), is_hardware=True)


def _gpu_shortfall(
    plan: Plan, machine: Machine, gpus: Sequence[Gpu], share: bool
) -> Shortfall | None:
    if plan.gpu is None:
        return None
    if attainable(plan, gpus, share) is None:
        found = describe_found(gpus, plan.gpu)
        reasons = list(machine.inventory.problems)
        if hidden := len(machine.inventory.gpus) - len({gpu.index for gpu in gpus}):
            reasons.append(f"{hidden} left out by --gpus or CUDA_VISIBLE_DEVICES")
        if reasons:
            found += f" ({'; '.join(reasons)})"
        return Shortfall(describe_needs(plan.gpu), found, is_hardware=True)
    if plan.needs_cuda_build and not machine.simulation and machine.version("cuda") is None:
        wanted = "a CUDA build of torch" + (", with NCCL" if plan.backend == "nccl" else "")
        return Shortfall(wanted, f"torch {machine.version('torch')}", is_hardware=True)
    return None


def _version_shortfalls(plan: Plan, machine: Machine) -> Iterator[Shortfall]:
    for name, specifier in plan.versions:
        version, wanted = machine.version(name), name + specifier
        if version is None and name not in VERSION_KEYS:
            # pip takes the newest release, so a lower bound need not be typed.
            is_open = all(each.operator in (">", ">=") for each in SpecifierSet(specifier))
            found = f"none (pip install {shlex.quote(wanted)})"
            yield Shortfall(wanted, found, to_install=name if is_open else wanted)
        elif not holds(version, specifier):
            yield Shortfall(wanted, f"{name} {version or 'unknown'}")


def describe_needs(needs: GpuNeeds) -> str:
    traits = {
        f"capability {needs.capability}": needs.capability,
        f"{gibibytes(needs.memory)} of memory": needs.memory,
        f"a name matching {needs.name!r}": needs.name,
        "NVLink": needs.nvlink,
        "peer access": needs.p2p,
        f"compute mode {needs.compute_mode}": needs.compute_mode,
    }
    wanted = " and ".join(text for text, asked in traits.items() if asked)
    return counted(needs.count, "GPU") + (f" with {wanted}" if wanted else "")


def describe_found(gpus: Sequence[Gpu], needs: GpuNeeds | None = None) -> str:
    """The GPUs by name, with those of their traits that `needs` asks about."""
    asked = needs or GpuNeeds()

    def describe(gpu: Gpu) -> str:
        traits = {
            gpu.name or "unknown name": True,
            f"capability {gpu.capability or 'unknown'}": asked.capability,
            gibibytes(gpu.memory_bytes): asked.memory,
            counted(len(gpu.nvlink_peers or ()), "NVLink peer"): asked.nvlink and len(gpus) > 1,
            counted(len(gpu.p2p_peers or ()), "P2P peer"): asked.p2p and len(gpus) > 1,
            f"compute mode {gpu.compute_mode or 'unknown'}": asked.compute_mode
            or gpu.compute_mode == "prohibited",
            "a MIG slice": gpu.is_slice,
        }
        return ", ".join(text for text, shown in traits.items() if shown)

    sorts = Counter(map(describe, gpus))
    names = (text if len(sorts) == 1 else f"{count} x {text}" for text, count in sorts.items())
    return f"{len(gpus)} ({'; '.join(names)})" if gpus else "none"


def gibibytes(size: int | None) -> str:
    return "unknown memory" if size is None else f"{size / 2**30:.3g} GiB"
