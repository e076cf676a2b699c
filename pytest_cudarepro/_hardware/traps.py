"""The known traps that a machine can have for CUDA and NCCL."""

from __future__ import annotations

import shutil
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._hardware.requirements import gibibytes
from pytest_cudarepro._hardware.versions import holds

_ENOUGH_SHARED_MEMORY = 2**30
_EFFECT_OF_COMPUTE_MODE = {
    "exclusive-process": "a second process there gets 'busy or unavailable'",
    "prohibited": "no process can use it",
}


@dataclass(frozen=True)
class Trap:
    """Something about a machine that is known to cause failures, and what to do about it."""

    problem: str
    remedy: str


def free_shared_memory() -> int | None:
    with suppress(OSError):
        return shutil.disk_usage("/dev/shm").free
    return None


def is_look_up_slow(seconds: float = 2) -> bool:
    """Whether the look-up that torch makes, of 127.0.0.1 in its IPv6 form, takes this long."""

    def look_up() -> None:
        with suppress(OSError):
            socket.getnameinfo(("::ffff:127.0.0.1", 0), socket.NI_NUMERICSERV)

    thread = threading.Thread(target=look_up, daemon=True)
    thread.start()
    thread.join(seconds)
    return thread.is_alive()


def traps(machine: Machine, shared_memory: int | None) -> Iterator[Trap]:
    yield from _traps_of_any_machine(machine)
    if not machine.inventory.gpus:
        return
    yield from _traps_of_the_build(machine)
    yield from _traps_of_gpus(machine)
    if shared_memory is not None and shared_memory < _ENOUGH_SHARED_MEMORY:
        yield Trap(
            f"/dev/shm has only {gibibytes(shared_memory)} free, which NCCL and data loaders need.",
            "Start the container with --shm-size=8g or --ipc=host.",
        )


def _traps_of_any_machine(machine: Machine) -> Iterator[Trap]:
    for problem in machine.inventory.problems:
        if "mismatch" in problem:
            yield Trap(problem, "The driver was upgraded under a running kernel: reboot.")
        elif problem != "no NVIDIA driver":
            yield Trap(problem, "Run nvidia-smi, and look for Xid errors in the kernel's log.")
    if holds(machine.version("linux"), "==6.11.*"):
        yield Trap(
            "Linux 6.11 can fail to pin 2 GiB or more (CUDA error: invalid argument), and may then"
            " leak that RAM until reboot.",
            "Use another kernel, or pin_memory=False for tensors over 1 GiB.",
        )
    if "TORCH_CUDA_SANITIZER" in machine.environ:
        yield Trap(
            "TORCH_CUDA_SANITIZER turns torch's stream sanitizer on, even when it is 0.",
            "Unset it unless you are looking for a race between streams.",
        )
    if holds(machine.version("torch"), "<2.13") and is_look_up_slow():
        yield Trap(
            "Looking up the name of 127.0.0.1 is slow, and this torch does so for every TCPStore.",
            "Name a DNS server that answers in /etc/resolv.conf, or use the process_group fixture.",
        )
    if machine.version("linux") == "4.4.0":  # Every release of gVisor calls itself that.
        yield Trap(
            "This looks like gVisor. Before April 2025 it listed the addresses of lo in changing"
            " order, so that gloo's ranks could fail to connect.",
            "If gloo complains of an address family, upgrade gVisor or turn IPv6 off.",
        )


def _traps_of_the_build(machine: Machine) -> Iterator[Trap]:
    inventory = machine.inventory
    cuda = machine.version("cuda")
    if cuda is None:
        yield Trap(
            f"torch {machine.version('torch') or 'unknown'} is a CPU-only build on a GPU machine.",
            "Install a CUDA build of torch.",
        )
        return
    major = cuda.partition(".")[0]
    if holds(inventory.cuda_driver, f"<{major}"):
        yield Trap(
            f"The driver is too old for this torch: it supports CUDA {inventory.cuda_driver},"
            f" and torch was built for {cuda}.",
            f"Upgrade the driver, or install a torch built for CUDA {inventory.cuda_driver}.",
        )


def _traps_of_gpus(machine: Machine) -> Iterator[Trap]:
    gpus, environ = machine.inventory.gpus, machine.environ
    for mode, effect in _EFFECT_OF_COMPUTE_MODE.items():
        indices = [str(gpu.index) for gpu in gpus if gpu.compute_mode == mode]
        if indices:
            yield Trap(
                f"GPU {', '.join(indices)} is in {mode} mode: {effect}.",
                "Ask the administrator or the scheduler for the default compute mode.",
            )
    if machine.inventory.has_slices:
        yield Trap(
            "MIG is on: a process sees one slice, and NCCL cannot join slices.",
            "Run tests that need several GPUs on whole ones.",
        )
    if "CUDA_VISIBLE_DEVICES" in environ and not machine.seen_by_cuda:
        yield Trap(
            "CUDA_VISIBLE_DEVICES hides every GPU: it is empty, invalid or names a GPU twice.",
            "Unset it, or list indices or UUIDs.",
        )
    gpus_differ = len({gpu.name for gpu in gpus}) > 1
    if gpus_differ and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        yield Trap(
            "The GPUs differ, so CUDA may number them otherwise than nvidia-smi does.",
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name GPUs by UUID.",
        )
