"""This machine as one run sees it. Each fact is looked up when first needed."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from pytest_cudarepro._hardware import inventory, torchrun, versions, visibility
from pytest_cudarepro._hardware.inventory import Gpu, Inventory
from pytest_cudarepro._plan.markers import VERSION_KEYS

INVENTORY_VARIABLE = "CUDAREPRO_INVENTORY"
LEASE_VARIABLE = "CUDAREPRO_LEASE"
"""`<scope>:<uuid>,...`: tells a nested pytest which GPUs its test holds."""
NO_SANITIZER = (
    "none. Install the CUDA toolkit, or run: pip install 'nvidia-cuda-sanitizer-api>=13.5'"
)


class Machine:
    """The GPUs, versions and tools that a process with this environment would find."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.environ = dict(environ)
        self.torchrun = torchrun.find(environ)
        self.simulation: Inventory | None = None
        inventory_file = environ.get(INVENTORY_VARIABLE)
        if inventory_file:
            self.simulation = inventory.load(Path(inventory_file))

    @cached_property
    def inventory(self) -> Inventory:
        if self.simulation:
            return self.simulation
        from pytest_cudarepro._hardware.nvml import read_inventory

        return read_inventory()

    @cached_property
    def seen_by_cuda(self) -> tuple[Gpu, ...]:
        """The devices of a process that has this environment, in CUDA's order."""
        gpus = self.inventory.gpus
        setting = self.environ.get("CUDA_VISIBLE_DEVICES")
        order = self.environ.get("CUDA_DEVICE_ORDER")
        is_certain = not self.inventory.problems and visibility.order_is_certain(
            gpus, setting, order
        )
        if gpus and not is_certain and not self.simulation:
            uuids = self._ask_driver()
            if uuids:
                setting = uuids
        return visibility.visible(gpus, setting)

    @cached_property
    def visible(self) -> tuple[Gpu, ...]:
        """The devices that this run may use. A nested pytest has those that its test holds."""
        leased_uuids = self.environ.get(LEASE_VARIABLE, "").partition(":")[2].split(",")
        leased = tuple(gpu for gpu in self.seen_by_cuda if gpu.uuid in leased_uuids)
        if leased:
            return leased
        return self.seen_by_cuda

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
            case "python":
                return platform.python_version()
        return versions.of_distribution(name)

    def public_versions(self) -> dict[str, str | None]:
        public = {name: self.version(name) for name in (*VERSION_KEYS, "python")}
        # The rest of a kernel's release can name the host that built it.
        public["linux"] = versions.release(public["linux"])
        return public

    def find_sanitizer(self) -> Path | None:
        """Find compute-sanitizer: the one that the user has named, or one in a usual place."""
        chosen = self.environ.get("CUDAREPRO_SANITIZER")
        if chosen:
            found = shutil.which(chosen, path=self.environ.get("PATH"))
        else:
            found = shutil.which("compute-sanitizer", path=os.pathsep.join(self._tool_folders()))
        if not found:
            return None
        return Path(found).absolute()

    def _tool_folders(self) -> list[str]:
        folders = [folder for folder in self.environ.get("PATH", "").split(os.pathsep) if folder]
        for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"):
            if self.environ.get(name):
                folders.append(os.path.join(self.environ[name], "bin"))
        folders.append(os.path.join(sys.prefix, "bin"))
        for site in sys.path:
            of_wheels = sorted(Path(site).glob("nvidia/cu[0-9]*/bin"))
            folders += map(str, of_wheels)
        folders.append("/usr/local/cuda/bin")
        return folders

    @cached_property
    def _torch_build(self) -> dict[str, str]:
        return versions.of_torch_build()

    @cached_property
    def _nccl(self) -> str | None:
        return versions.of_nccl(self.version("cuda"), self.environ)

    def _ask_driver(self) -> str | None:
        """The UUIDs of the devices that CUDA sees, as a value for `CUDA_VISIBLE_DEVICES`."""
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
