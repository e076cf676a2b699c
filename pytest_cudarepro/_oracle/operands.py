"""The inputs of a comparison: as the ranks hold them, and as one process would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from pytest_cudarepro._compat import dtensor_api
from pytest_cudarepro._oracle.errors import CannotCompare


def mesh_of(inputs: dict[str, Any]) -> Any:
    meshes = {name: one.device_mesh for name, one in inputs.items() if isinstance(one, DTensor)}
    if not meshes:
        raise CannotCompare("no input is a DTensor, so there is nothing to compare")
    first, *others = meshes
    for other in others:
        if meshes[other] != meshes[first]:
            raise CannotCompare(
                f"{first} is on {meshes[first]}, but {other} is on {meshes[other]};"
                " distribute all inputs on one mesh"
            )
    return meshes[first]


def misfit(tensor: DTensor) -> str | None:
    """How this rank's shard contradicts the tensor's shape and placements, if it does."""
    mesh, wanted = tensor.device_mesh, list(tensor.shape)
    coordinate = mesh.get_coordinate()
    assert coordinate is not None
    described = f"has shape {tuple(tensor.shape)} and placements {tensor.placements}"
    for placement, position, ranks in zip(tensor.placements, coordinate, mesh.shape, strict=True):
        if placement.is_replicate() or placement.is_partial():
            continue
        if type(placement) is not Shard:  # it has its own rule for the sizes
            return None
        if placement.dim >= len(wanted):
            return f"{described}, but no dimension {placement.dim}"
        side = wanted[placement.dim]
        length = -(-side // ranks)
        wanted[placement.dim] = max(min(length, side - position * length), 0)
    local = dtensor_api.shard_of(tensor)
    is_rightly_empty = local.numel() == 0 and 0 in wanted
    if list(local.shape) != wanted and not is_rightly_empty:
        return f"{described}, but a shard of shape {tuple(local.shape)}, not {tuple(wanted)}"
    if local.dtype != tensor.dtype:
        return f"has dtype {tensor.dtype}, but a shard of {local.dtype}"
    return None


def gathered(value: Any) -> Any:
    """A DTensor's whole, through which gradients flow. Any other value is its own."""
    if isinstance(value, DTensor):
        return value.full_tensor()
    return value


def as_in_one_process(value: Any) -> Any:
    """A DTensor's whole with the strides that it declares, on which `view` and others depend."""
    if not isinstance(value, DTensor):
        return value
    with torch.no_grad():
        whole = value.full_tensor()
    if 0 in value.stride():
        return whole
    return whole.new_empty_strided(value.shape, value.stride()).copy_(whole)


def copy_of(value: Any) -> Any:
    """A tensor with the same layout and memory of its own. Any other value is not copied."""
    if isinstance(value, DTensor):
        return dtensor_api.with_other_shard(value, copy_of(dtensor_api.shard_of(value)))
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach()
    if value.layout != torch.strided or value.is_contiguous() or value.is_conj() or value.is_neg():
        return value.clone()
    storage = value.untyped_storage().clone()
    return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())


def is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def to_differentiate(inputs: dict[str, Any]) -> list[str]:
    """Those that require a gradient, or all that can have one if none does."""
    inexact = [name for name, value in inputs.items() if is_inexact(value)]
    return [name for name in inexact if inputs[name].requires_grad] or inexact


def checksum(values: Sequence[Any]) -> str:
    """Of the tensors' values. It tells whether the ranks were given the same inputs."""
    total = 0.0
    for value in values:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            numbers = value.detach().cpu().real.double().nan_to_num(1, 2, 3).flatten()
            total += float(numbers @ torch.arange(1, len(numbers) + 1, dtype=torch.float64))
    return f"{total:.9g}"
