"""This machine as one run sees it. Each fact is looked up when first needed."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from pytest_cudarepro._hardware import inventory, versions, visibility
from pytest_cudarepro._hardware.inventory import Gpu, Inventory
from pytest_cudarepro._markers import VERSION_KEYS

INVENTORY_VARIABLE = "CUDAREPRO_INVENTORY"
LEASE_VARIABLE = "CUDAREPRO_LEASE"
"""`<scope>:<uuid>,...`: tells a nested pytest which GPUs its test holds."""


class Machine:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.environ = dict(environ)
        file = environ.get(INVENTORY_VARIABLE)
        self.simulation = inventory.load(Path(file)) if file else None

    @cached_property
    def inventory(self) -> Inventory:
        if self.simulation:
            return self.simulation
        from pytest_cudarepro._hardware.nvml import read_inventory

        return read_inventory()

    @cached_property
    def seen_by_cuda(self) -> tuple[Gpu, ...]:
        """The devices of a process that has this environment, in CUDA's order."""
        gpus, setting = self.inventory.gpus, self.environ.get("CUDA_VISIBLE_DEVICES")
        order = self.environ.get("CUDA_DEVICE_ORDER")
        if not self.simulation and not visibility.order_is_certain(gpus, setting, order):
            setting = self._ask_driver() or setting
        return visibility.visible(gpus, setting)

    @cached_property
    def visible(self) -> tuple[Gpu, ...]:
        """Those of them that this run may use."""
        leased = self.environ.get(LEASE_VARIABLE, "").partition(":")[2].split(",")
        return tuple(gpu for gpu in self.seen_by_cuda if gpu.uuid in leased) or self.seen_by_cuda

    def version(self, name: str) -> str | None:
        """The version of one of `VERSION_KEYS`, or of an installed distribution."""
        match name:
            case "torch":
                return self._torch_build.get("__version__")
            case "cuda":
                return self._torch_build.get("cuda")
            case "nccl":
                return self._nccl
            case "driver":
                return self.inventory.driver
            case "linux":
                return versions.of_linux()
        return versions.of_distribution(name)

    def versions(self) -> dict[str, str | None]:
        return {name: self.version(name) for name in VERSION_KEYS}

    @cached_property
    def _torch_build(self) -> dict[str, str]:
        return versions.of_torch_build()

    @cached_property
    def _nccl(self) -> str | None:
        return versions.of_nccl(self.version("cuda"))

    def _ask_driver(self) -> str | None:
        script = Path(__file__).with_name("ask_driver.py")
        try:
            answer = subprocess.run(
                [sys.executable, "-I", script],
                env=self.environ,
                capture_output=True,
                text=True,
                timeout=60,
                check=True,
            )
        except subprocess.SubprocessError:
            return None
        return ",".join(answer.stdout.split())
