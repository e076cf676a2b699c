"""A vector times a matrix, as DTensors, has the shape (1, n) in place of (n,).

Cause: matmul ends with squeeze_. If an in-place op leaves the placements as they are, DTensor
returns its argument without updating the shape. pytorch#174136 is the reverse case, in which the
shape changes and the local tensor does not.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
matmul 1D vector times matrix wrong output shape", "DTensor squeeze_ in-place local tensor shape not
updated" and "DTensor in-place view ops t_ squeeze_ stale spec wrapper size".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh

# Older DTensor, such as that of torch 2.7, refuses squeeze_.
pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def vector_and_matrix():
    mesh = init_device_mesh("cpu", (2,))
    vector = dt.distribute_tensor(torch.ones(2), mesh, [dt.Replicate()])
    return vector, dt.distribute_tensor(torch.ones(2, 3), mesh, [dt.Replicate()])


@pytest.mark.repro("pytorch/dtensor-inplace-view-shape", expect="wrong-result")
def test_vector_times_matrix(process_group):
    vector, matrix = vector_and_matrix()
    product = vector @ matrix
    assert product.shape == (3,)


@pytest.mark.control
def test_squeezed_out_of_place(process_group):
    vector, matrix = vector_and_matrix()
    product = (vector.unsqueeze(0) @ matrix).squeeze(0)
    assert product.shape == (3,)
