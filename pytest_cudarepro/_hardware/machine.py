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
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.environ = dict(environ)
        self.torchrun = torchrun.find(environ)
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
        is_certain = visibility.order_is_certain(gpus, setting, order)
        if gpus and not self.simulation and (self.inventory.problems or not is_certain):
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
            case "python":
                return platform.python_version()
        return versions.of_distribution(name)

    def public_versions(self) -> dict[str, str | None]:
        # The rest of a kernel's release can name the host that built it.
        linux = versions.release(self.version("linux"))
        return {name: self.version(name) for name in (*VERSION_KEYS, "python")} | {"linux": linux}

    def find_sanitizer(self) -> Path | None:
        """compute-sanitizer: the one that the user has named, else the first in a usual place."""
        environ = self.environ
        if chosen := environ.get("CUDAREPRO_SANITIZER"):
            found = shutil.which(chosen, path=environ.get("PATH"))
            return Path(found).absolute() if found else None
        prefixes = [environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
        folders = [
            *environ.get("PATH", "").split(os.pathsep),
            *(Path(prefix, "bin") for prefix in (*prefixes, sys.prefix) if prefix),
            *(path for each in sys.path for path in sorted(Path(each).glob("nvidia/cu[0-9]*/bin"))),
            "/usr/local/cuda/bin",
        ]
        path = os.pathsep.join(map(str, filter(None, folders)))
        found = shutil.which("compute-sanitizer", path=path)
        return Path(found).absolute() if found else None

    @cached_property
    def _torch_build(self) -> dict[str, str]:
        return versions.of_torch_build()

    @cached_property
    def _nccl(self) -> str | None:
        return versions.of_nccl(self.version("cuda"), self.environ)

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
