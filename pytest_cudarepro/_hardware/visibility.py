"""Which GPUs a run may use: `CUDA_VISIBLE_DEVICES` as CUDA reads it, then `--gpus`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_cudarepro._hardware.inventory import Gpu, Inventory
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import counted

_UUID_PREFIXES = ("GPU-", "MIG-")


def visible(gpus: Sequence[Gpu], setting: str | None) -> tuple[Gpu, ...]:
    """The usable devices under this value of `CUDA_VISIBLE_DEVICES`."""
    if setting is None:
        return tuple(device for gpu in gpus for device in _devices(gpu))
    by_uuid = setting.startswith(_UUID_PREFIXES)
    found: list[Gpu] = []
    for entry in setting.split(","):
        matches = _by_uuid(gpus, entry) if by_uuid else _by_index(gpus, entry)
        if len(matches) != 1:
            break
        if matches[0] in found:
            return ()
        found += matches
    # Of a GPU in MIG mode, CUDA takes the first slice.
    return tuple(device for gpu in found for device in _devices(gpu)[:1])


def order_is_certain(gpus: Sequence[Gpu], setting: str | None, order: str | None) -> bool:
    """Whether CUDA numbers the visible devices as `visible` does.

    By default CUDA puts the fastest GPU first, where NVML keeps to the order of the bus.
    """
    if setting is not None and setting.startswith(_UUID_PREFIXES):
        return True
    return order == "PCI_BUS_ID" or len({gpu.name for gpu in gpus}) <= 1


def select(option: str, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """The visible GPUs that `--gpus=<option>` names."""
    text = option.strip()
    if text in ("all", "none"):
        return tuple(gpus) if text == "all" else ()
    if text.isdecimal() and len(text) < 9:
        if int(text) == 0:
            raise BadInput(
                "--gpus=0 is ambiguous: use --gpus=none for no GPU, or --gpus=0, (with the"
                " comma) for the first"
            )
        if int(text) > len(gpus):
            raise BadInput(f"--gpus={text} asks for more than there are: {_found(gpus)}")
        return tuple(gpus[: int(text)])
    chosen = [_entry(option, entry.strip(), gpus) for entry in text.removesuffix(",").split(",")]
    if len(set(chosen)) < len(chosen):
        raise BadInput(f"--gpus={option} names a GPU twice")
    return tuple(chosen)


def as_uuids(gpus: Sequence[Gpu]) -> str:
    return ",".join(gpu.uuid for gpu in gpus)


def variables_for(gpus: Sequence[Gpu], inventory: Inventory, *, by_uuid: bool) -> dict[str, str]:
    """What makes a process see just these GPUs. Many libraries can parse only numbers."""
    if by_uuid or inventory.has_slices or inventory.problems:  # a number could name another GPU
        return {"CUDA_VISIBLE_DEVICES": as_uuids(gpus)}
    numbers = ",".join(str(inventory.gpus.index(gpu)) for gpu in gpus)
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": numbers}


def _entry(option: str, entry: str, gpus: Sequence[Gpu]) -> Gpu:
    if entry.isdecimal() and len(entry) < 9:
        if int(entry) >= len(gpus):
            raise BadInput(f"--gpus={option}: there is no GPU at position {entry}; {_found(gpus)}")
        return gpus[int(entry)]
    if not entry.startswith(_UUID_PREFIXES):
        raise BadInput(
            f"--gpus={option}: expected a count (8), all, none, positions (0,2 or 3,) or UUIDs"
        )
    matches = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
    if len(matches) != 1:
        problem = "starts the UUIDs of several GPUs" if matches else "is an unknown UUID"
        raise BadInput(f"--gpus={option}: {entry} {problem}; {_found(gpus)}")
    return matches[0]


def _found(gpus: Sequence[Gpu]) -> str:
    return f"found {counted(len(gpus), 'visible GPU')}"


def _devices(gpu: Gpu) -> tuple[Gpu, ...]:
    return (gpu,) if gpu.mig_slices is None else gpu.mig_slices


def _by_index(gpus: Sequence[Gpu], entry: str) -> list[Gpu]:
    number = re.match(r"\s*\+?([0-9]{1,9})", entry)
    # NVML's indices count a GPU that cannot be used, and CUDA's do not.
    return [gpu for position, gpu in enumerate(gpus) if number and position == int(number[1])]


def _by_uuid(gpus: Sequence[Gpu], entry: str) -> list[Gpu]:
    devices = [device for gpu in gpus for device in (gpu, *(gpu.mig_slices or ()))]
    return [
        each for each in devices if entry.startswith(_UUID_PREFIXES) and each.uuid.startswith(entry)
    ]
