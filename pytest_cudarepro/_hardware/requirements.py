"""Matching what a test needs against what is here."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from packaging.specifiers import SpecifierSet

from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._hardware.machine import NO_SANITIZER, Machine
from pytest_cudarepro._hardware.versions import holds
from pytest_cudarepro._plan.markers import VERSION_KEYS, GpuNeeds
from pytest_cudarepro._plan.plan import Plan
from pytest_cudarepro._util.text import counted


@dataclass(frozen=True)
class Shortfall:
    """One thing that a test needs and a machine lacks."""

    needs: str
    found: str
    # Hosts send this class, and Python 3.10 cannot read the types of one that has `KW_ONLY`.
    is_hardware: bool = field(default=False, kw_only=True)
    to_install: str | None = field(default=None, kw_only=True)
    """The requirement that would mend it, if a package is all that is missing."""

    def __str__(self) -> str:
        return f"needs {self.needs}; found {self.found}"


def fits(gpu: Gpu, needs: GpuNeeds) -> bool:
    """Whether one GPU could be among those that a test gets. What is unknown never fits."""
    if gpu.compute_mode == "prohibited":
        return False
    if gpu.is_slice and needs.count > 1:
        return False
    if needs.capability is not None and not holds(gpu.capability, needs.capability):
        return False
    if needs.memory is not None and (gpu.memory_bytes or 0) < needs.memory:
        return False
    if needs.name is not None and not re.search(needs.name, gpu.name or "", re.IGNORECASE):
        return False
    if needs.compute_mode is not None and gpu.compute_mode != needs.compute_mode:
        return False
    if needs.nvlink and not gpu.nvlink_peers:
        return False
    lacks_peer_access = needs.p2p and not gpu.p2p_peers
    return not lacks_peer_access


def choose(needs: GpuNeeds, gpus: Sequence[Gpu]) -> tuple[Gpu, ...] | None:
    """The earliest `needs.count` of these GPUs that fit and are linked each to each."""
    return _complete(needs, (), [gpu for gpu in gpus if fits(gpu, needs)])


def _complete(
    needs: GpuNeeds, chosen: tuple[Gpu, ...], candidates: list[Gpu]
) -> tuple[Gpu, ...] | None:
    """Add to `chosen` until there are enough. Every candidate is linked to all the chosen."""
    if len(chosen) == needs.count:
        return chosen
    if len(chosen) + len(candidates) < needs.count:
        return None
    for position, gpu in enumerate(candidates):
        later = candidates[position + 1 :]
        peers = [other for other in later if _are_linked(gpu, other, needs)]
        group = _complete(needs, (*chosen, gpu), peers)
        if group is not None:
            return group
    return None


def _are_linked(first: Gpu, second: Gpu, needs: GpuNeeds) -> bool:
    for source, target in ((first, second), (second, first)):
        if needs.nvlink and target.index not in (source.nvlink_peers or ()):
            return False
        if needs.p2p and target.index not in (source.p2p_peers or ()):
            return False
    return True


def attainable(plan: Plan, gpus: Sequence[Gpu], share: bool) -> GpuNeeds | None:
    """The plan's needs or, where ranks may share GPUs, the most of them that can be met."""
    if plan.gpu is None or choose(plan.gpu, gpus):
        return plan.gpu
    # A GPU in exclusive-process mode would refuse its second rank.
    if not share or plan.gpu.compute_mode == "exclusive-process":
        return None
    for count in reversed(range(plan.min_gpus, plan.gpu.count)):
        needs = replace(plan.gpu, count=count, alone=True, compute_mode="default")
        if choose(needs, gpus):
            return needs
    return None


def shortfalls(
    plan: Plan, machine: Machine, gpus: Sequence[Gpu], *, share: bool = False
) -> list[Shortfall]:
    """All that a machine lacks for a test. Both a run and `cudarepro list --runs-here` ask this."""
    found = []
    for shortfall in (_host_shortfall(plan, machine), _gpu_shortfall(plan, machine, gpus, share)):
        if shortfall:
            found.append(shortfall)
    found += _version_shortfalls(plan, machine)
    if plan.rank_spec and plan.rank_spec.sanitize and not machine.find_sanitizer():
        found.append(Shortfall("compute-sanitizer", NO_SANITIZER))
    return found


def _host_shortfall(plan: Plan, machine: Machine) -> Shortfall | None:
    if machine.torchrun:
        hosts = machine.torchrun.hosts
        found = str(hosts)
    else:
        hosts = 1
        found = "1 (pytest was not started by torchrun)"
    if plan.hosts <= hosts:
        return None
    return Shortfall(counted(plan.hosts, "host"), found, is_hardware=True)


def _gpu_shortfall(
    plan: Plan, machine: Machine, gpus: Sequence[Gpu], share: bool
) -> Shortfall | None:
    if plan.gpu is None:
        return None
    if attainable(plan, gpus, share) is None:
        found = describe_found(gpus, plan.gpu)
        reasons = list(machine.inventory.problems)
        hidden = len(machine.inventory.gpus) - len({gpu.index for gpu in gpus})
        if hidden:
            reasons.append(f"{hidden} left out by --gpus or CUDA_VISIBLE_DEVICES")
        if reasons:
            found += f" ({'; '.join(reasons)})"
        return Shortfall(describe_needs(plan.gpu), found, is_hardware=True)
    if plan.needs_cuda_build and not machine.simulation and machine.version("cuda") is None:
        wanted = "a CUDA build of torch"
        if plan.backend == "nccl":
            wanted += ", with NCCL"
        return Shortfall(wanted, f"torch {machine.version('torch')}", is_hardware=True)
    return None


def _version_shortfalls(plan: Plan, machine: Machine) -> Iterator[Shortfall]:
    for name, specifier in plan.versions:
        version = machine.version(name)
        wanted = name + specifier
        if version is None and name not in VERSION_KEYS:
            found = f"none (pip install {shlex.quote(wanted)})"
            yield Shortfall(wanted, found, to_install=_shortest_requirement(name, specifier))
        elif not holds(version, specifier):
            yield Shortfall(wanted, f"{name} {version or 'unknown'}")


def _shortest_requirement(name: str, specifier: str) -> str:
    # pip takes the newest release, so a lower bound need not be typed.
    if all(bound.operator in (">", ">=") for bound in SpecifierSet(specifier)):
        return name
    return name + specifier


def describe_needs(needs: GpuNeeds) -> str:
    traits = []
    if needs.capability:
        traits.append(f"capability {needs.capability}")
    if needs.memory:
        traits.append(f"{gibibytes(needs.memory)} of memory")
    if needs.name:
        traits.append(f"a name matching {needs.name!r}")
    if needs.nvlink:
        traits.append("NVLink")
    if needs.p2p:
        traits.append("peer access")
    if needs.compute_mode:
        traits.append(f"compute mode {needs.compute_mode}")
    gpus = counted(needs.count, "GPU")
    if not traits:
        return gpus
    return f"{gpus} with {' and '.join(traits)}"


def describe_found(gpus: Sequence[Gpu], needs: GpuNeeds | None = None) -> str:
    """The GPUs by name, with those of their traits that `needs` asks about."""
    if not gpus:
        return "none"
    if needs is None:
        needs = GpuNeeds()
    counts = Counter(_describe_gpu(gpu, needs, has_others=len(gpus) > 1) for gpu in gpus)
    if len(counts) == 1:
        descriptions = list(counts)
    else:
        descriptions = [f"{count} x {description}" for description, count in counts.items()]
    return f"{len(gpus)} ({'; '.join(descriptions)})"


def _describe_gpu(gpu: Gpu, needs: GpuNeeds, *, has_others: bool) -> str:
    traits = [gpu.name or "unknown name"]
    if needs.capability:
        traits.append(f"capability {gpu.capability or 'unknown'}")
    if needs.memory:
        traits.append(gibibytes(gpu.memory_bytes))
    if needs.nvlink and has_others:
        traits.append(counted(len(gpu.nvlink_peers or ()), "NVLink peer"))
    if needs.p2p and has_others:
        traits.append(counted(len(gpu.p2p_peers or ()), "P2P peer"))
    if needs.compute_mode or gpu.compute_mode == "prohibited":
        traits.append(f"compute mode {gpu.compute_mode or 'unknown'}")
    if gpu.is_slice:
        traits.append("a MIG slice")
    return ", ".join(traits)


def gibibytes(size: int | None) -> str:
    if size is None:
        return "unknown memory"
    return f"{size / 2**30:.3g} GiB"
