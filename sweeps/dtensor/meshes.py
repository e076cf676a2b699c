"""The meshes on which DTensor is swept, and putting any tensor on one."""

import functools
import math
from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import init_device_mesh

from pytest_cudarepro.strategies import TensorSpec

from ..ranks import in_ranks


def on_mesh(shape):
    return in_ranks(math.prod(shape))


def name_of_sweep(op, shape):
    return f"test_{op}_on_{'x'.join(map(str, shape))}"


def mesh_of(process_group, shape):
    return _mesh(process_group.group, process_group.device.type, shape)


@functools.cache
def _mesh(_world, device_type, shape):
    """Each new mesh of two dimensions would make new groups."""
    return init_device_mesh(device_type, shape)


@dataclass(frozen=True)
class _WithValues(TensorSpec):
    values: torch.Tensor = None

    def build(self, device="cpu", rank=0):
        return self.values.to(device)


def distribute(tensor, mesh, placements):
    spec = _WithValues(tuple(tensor.shape), tensor.dtype, tensor.stride(), values=tensor.detach())
    return spec.distribute(mesh, placements).requires_grad_(tensor.requires_grad)
