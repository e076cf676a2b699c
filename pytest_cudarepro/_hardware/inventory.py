"""What GPUs a machine has, and the file that describes them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.json_files import optional, read_versioned, required

FORMAT = 1
COMPUTE_MODES = ("default", "exclusive-thread", "prohibited", "exclusive-process")


@dataclass(frozen=True)
class Gpu:
    """A GPU, or a MIG slice under its GPU's index. `None` means unknown."""

    index: int
    uuid: str
    name: str | None = None
    capability: str | None = None
    memory_bytes: int | None = None
    compute_mode: str | None = None
    nvlink_peers: tuple[int, ...] | None = None
    p2p_peers: tuple[int, ...] | None = None
    mig_slices: tuple[Gpu, ...] | None = None
    """`None` unless MIG is on."""

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    cuda_driver: str | None = None
    problems: tuple[str, ...] = ()
    """Why GPUs may be missing from the list."""
    simulated: bool = False

    @property
    def has_slices(self) -> bool:
        return any(gpu.mig_slices is not None for gpu in self.gpus)


def to_json(inventory: Inventory) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "driver": inventory.driver,
        "cuda_driver": inventory.cuda_driver,
        "gpus": [_gpu_to_json(gpu) for gpu in inventory.gpus],
    }


def load(path: Path) -> Inventory:
    try:
        document = read_versioned(path, FORMAT, max_mib=1)
        gpus = sorted(map(_gpu_from_json, required(document, "gpus", list)), key=lambda g: g.index)
        if len({gpu.index for gpu in gpus}) < len(gpus):
            raise BadInput("gives two GPUs the same index")
        if len({gpu.uuid for gpu in gpus}) < len(gpus):
            raise BadInput("gives two GPUs the same uuid")
        return Inventory(
            tuple(gpus),
            optional(document, "driver", str),
            optional(document, "cuda_driver", str),
            simulated=True,
        )
    except BadInput as error:
        raise BadInput(f"CUDAREPRO_INVENTORY: the inventory file {path} {error}") from None


def _gpu_to_json(gpu: Gpu) -> dict[str, Any]:
    fields = dict(vars(gpu))
    if (slices := fields.pop("mig_slices")) is not None:
        fields["mig_slices"] = [_gpu_to_json(each) for each in slices]
    return fields


def _gpu_from_json(entry: object) -> Gpu:
    def text(key: str, pattern: str, example: str) -> str | None:
        value = optional(entry, key, str)
        if value is not None and not re.fullmatch(pattern, value):
            raise BadInput(f"has {key}={value!r:.60}; expected a value such as {example!r}")
        return value

    def peers(key: str) -> tuple[int, ...] | None:
        indices = optional(entry, key, list)
        if indices and not all(type(index) is int for index in indices):
            raise BadInput(f"has {key}={indices!r:.60}; expected a list of GPU indices")
        return None if indices is None else tuple(indices)

    slices = optional(entry, "mig_slices", list)
    return Gpu(
        required(entry, "index", int),
        text("uuid", r"(GPU|MIG)-[\w/-]+", "GPU-5f3c...") or required(entry, "uuid", str),
        optional(entry, "name", str),
        text("capability", r"\d+\.\d+", "9.0"),
        optional(entry, "memory_bytes", int),
        text("compute_mode", "|".join(COMPUTE_MODES), "exclusive-process"),
        peers("nvlink_peers"),
        peers("p2p_peers"),
        None if slices is None else tuple(map(_gpu_from_json, slices)),
    )
