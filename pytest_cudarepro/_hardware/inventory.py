"""What GPUs a machine has, and the file that describes them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pytest_cudarepro._util.errors import BadInput

FORMAT = 1
COMPUTE_MODES = ("default", "exclusive-thread", "prohibited", "exclusive-process")

_PATTERNS_AND_EXAMPLES = {
    "uuid": (r"(GPU|MIG)-[\w/-]+", "GPU-5f3c..."),
    "capability": (r"\d+\.\d+", "9.0"),
    "compute_mode": ("|".join(COMPUTE_MODES), "exclusive-process"),
}


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A GPU, or a MIG slice under its GPU's index. `None` means unknown.

    Ranks unpickle it, so it is a plain dataclass, for which they need not import msgspec.
    """

    index: int
    uuid: str
    name: str | None = None
    capability: str | None = None
    memory_bytes: int | None = None
    compute_mode: str | None = None
    nvlink_peers: tuple[int, ...] | None = None
    p2p_peers: tuple[int, ...] | None = None
    mig_slices: tuple[Gpu, ...] | None = None
    """It is `None` unless MIG is on."""

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """The GPUs and the driver of a machine, as NVML or an inventory file gives them."""

    gpus: tuple[Gpu, ...]
    driver: str | None = None
    cuda_driver: str | None = None
    """The newest CUDA that the driver supports."""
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


def _gpu_to_json(gpu: Gpu) -> dict[str, Any]:
    fields = asdict(gpu)
    if gpu.mig_slices is None:
        del fields["mig_slices"]
    else:
        fields["mig_slices"] = [_gpu_to_json(mig_slice) for mig_slice in gpu.mig_slices]
    return fields


def load(path: Path) -> Inventory:
    """Read the inventory file of a machine that is to be simulated."""
    from pytest_cudarepro._util import json_files  # It imports msgspec.

    try:
        document = json_files.read_versioned(path, FORMAT, max_mib=1)
        stored = json_files.convert(document, Inventory)
        _check_spellings(stored.gpus, "$.gpus")
        if len({gpu.index for gpu in stored.gpus}) < len(stored.gpus):
            raise BadInput("gives two GPUs the same index")
        if len({gpu.uuid for gpu in stored.gpus}) < len(stored.gpus):
            raise BadInput("gives two GPUs the same uuid")
    except BadInput as error:
        raise type(error)(f"CUDAREPRO_INVENTORY: the inventory file {path} {error}") from None
    gpus = sorted(stored.gpus, key=lambda gpu: gpu.index)
    return replace(stored, gpus=tuple(gpus), problems=(), simulated=True)


def _check_spellings(gpus: Sequence[Gpu], place: str) -> None:
    """Check the strings that a person may have typed. `place` is a path as msgspec writes it."""
    for position, gpu in enumerate(gpus):
        for field, (pattern, example) in _PATTERNS_AND_EXAMPLES.items():
            value = getattr(gpu, field)
            if value is not None and not re.fullmatch(pattern, value):
                raise BadInput(
                    f"has {field}={value!r:.60} at `{place}[{position}]`;"
                    f" expected a value such as {example!r}"
                )
        if gpu.mig_slices:
            _check_spellings(gpu.mig_slices, f"{place}[{position}].mig_slices")
