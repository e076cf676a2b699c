"""The all_reduce of torch.distributed.nn gives every rank a gradient for MAX.

Cause: its backward pass reduces the gradients with the op of the forward pass, which is right only
for a sum or an average. For MAX, their sum belongs to the rank that held the maximum.

No report was found in PyTorch's issues and pull requests (January 2027), searching for
"torch.distributed.nn.functional all_reduce MAX backward wrong gradient", "pytorch distributed.nn
_AllReduce backward only correct for SUM, ReduceOp MIN MAX PRODUCT" and
"torch.distributed.nn.all_reduce incorrect gradient for non-sum reductions".
"""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.nn import functional as differentiable
from torch.testing import assert_close

pytestmark = pytest.mark.ranks(2, backend="gloo")


def check_gradient(rank, op, reference):
    values = torch.tensor([3.0, 4.0], requires_grad=True)
    # Both ranks use the result, so it counts twice.
    (2 * reference(values)).backward()

    own = values[rank].detach().requires_grad_()
    differentiable.all_reduce(own, op).backward()
    assert_close(own.grad, values.grad[rank])


@pytest.mark.repro("pytorch/autograd-all-reduce-max", expect="wrong-result")
def test_max(process_group):
    check_gradient(process_group.rank, dist.ReduceOp.MAX, reference=torch.max)


@pytest.mark.control
def test_sum(process_group):
    check_gradient(process_group.rank, dist.ReduceOp.SUM, reference=torch.sum)
