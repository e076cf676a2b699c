"""Which GPUs a run may use: `CUDA_VISIBLE_DEVICES` as CUDA reads it, then `--gpus`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_cudarepro._hardware.inventory import Gpu, Inventory
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import counted, whole_number

_UUID_PREFIXES = ("GPU-", "MIG-")


def visible(gpus: Sequence[Gpu], setting: str | None) -> tuple[Gpu, ...]:
    """The usable devices under this value of `CUDA_VISIBLE_DEVICES`."""
    devices: list[Gpu] = []
    if setting is None:
        for gpu in gpus:
            devices += _devices(gpu)
        return tuple(devices)
    for gpu in _named(gpus, setting):
        # Of a GPU in MIG mode, CUDA takes the first slice.
        devices += _devices(gpu)[:1]
    return tuple(devices)


def _named(gpus: Sequence[Gpu], setting: str) -> list[Gpu]:
    """CUDA stops at the first entry that is invalid, and shows no GPU if one is named twice."""
    named: list[Gpu] = []
    for entry in setting.split(","):
        if setting.startswith(_UUID_PREFIXES):
            gpu = _by_uuid(gpus, entry)
        else:
            gpu = _by_index(gpus, entry)
        if gpu is None:
            break
        if gpu in named:
            return []
        named.append(gpu)
    return named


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
    if text == "all":
        return tuple(gpus)
    if text == "none":
        return ()
    count = whole_number(text)
    if count is not None:
        if count == 0:
            raise BadInput(
                "--gpus=0 is ambiguous: use --gpus=none for no GPU, or --gpus=0, (with the"
                " comma) for the first"
            )
        if count > len(gpus):
            raise BadInput(f"--gpus={text} asks for more than there are: {_found(gpus)}")
        return tuple(gpus[:count])
    entries = text.removesuffix(",").split(",")
    chosen = [_entry(option, entry.strip(), gpus) for entry in entries]
    if len(set(chosen)) < len(chosen):
        raise BadInput(f"--gpus={option} names a GPU twice")
    return tuple(chosen)


def as_uuids(gpus: Sequence[Gpu]) -> str:
    return ",".join(gpu.uuid for gpu in gpus)


def variables_for(gpus: Sequence[Gpu], inventory: Inventory, *, by_uuid: bool) -> dict[str, str]:
    """The variables that make a process see just these GPUs.

    They give numbers where that is safe, as many libraries cannot parse UUIDs.
    """
    numbers_are_unsafe = inventory.has_slices or bool(inventory.problems)
    if by_uuid or numbers_are_unsafe:
        return {"CUDA_VISIBLE_DEVICES": as_uuids(gpus)}
    numbers = ",".join(str(inventory.gpus.index(gpu)) for gpu in gpus)
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": numbers}


def _entry(option: str, entry: str, gpus: Sequence[Gpu]) -> Gpu:
    position = whole_number(entry)
    if position is not None:
        if position >= len(gpus):
            raise BadInput(f"--gpus={option}: there is no GPU at position {entry}; {_found(gpus)}")
        return gpus[position]
    if not entry.startswith(_UUID_PREFIXES):
        raise BadInput(
            f"--gpus={option}: expected a count (8), all, none, positions (0,2 or 3,) or UUIDs"
        )
    matches = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
    if not matches:
        raise BadInput(f"--gpus={option}: {entry} is an unknown UUID; {_found(gpus)}")
    if len(matches) > 1:
        raise BadInput(f"--gpus={option}: {entry} starts the UUIDs of several GPUs; {_found(gpus)}")
    return matches[0]


def _found(gpus: Sequence[Gpu]) -> str:
    return f"found {counted(len(gpus), 'visible GPU')}"


def _devices(gpu: Gpu) -> tuple[Gpu, ...]:
    if gpu.mig_slices is None:
        return (gpu,)
    return gpu.mig_slices


def _by_index(gpus: Sequence[Gpu], entry: str) -> Gpu | None:
    number = re.match(r"\s*\+?([0-9]{1,9})", entry)
    if not number:
        return None
    # NVML's indices count a GPU that cannot be used, and CUDA's do not.
    position = int(number[1])
    if position >= len(gpus):
        return None
    return gpus[position]


def _by_uuid(gpus: Sequence[Gpu], entry: str) -> Gpu | None:
    """The GPU or slice whose UUID starts with `entry`, if there is just one."""
    if not entry.startswith(_UUID_PREFIXES):
        return None
    devices = list(gpus)
    for gpu in gpus:
        devices += gpu.mig_slices or ()
    matches = [device for device in devices if device.uuid.startswith(entry)]
    if len(matches) != 1:
        return None
    return matches[0]
