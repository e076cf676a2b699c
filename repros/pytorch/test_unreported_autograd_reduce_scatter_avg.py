"""With AVG, torch.distributed.nn's reduce_scatter has a gradient too large by the number of ranks.

Cause: its backward pass only gathers the gradients, whatever the reduction was. That of reduce
likewise only broadcasts them.

No report was found in PyTorch's issues and pull requests (January 2027), searching for
"torch.distributed.nn.functional reduce_scatter backward ReduceOp.AVG gradient",
"torch.distributed.nn _Reduce_Scatter _Reduce backward ignores op" and "torch.distributed.nn
collectives incorrect gradient for non-SUM reduce ops".
"""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_gradient(op, wanted):
    x = torch.ones(2, requires_grad=True)
    differentiable.reduce_scatter(torch.empty(1), x.chunk(2), op).backward()
    assert_close(x.grad, torch.full((2,), wanted))


@pytest.mark.repro("pytorch/autograd-reduce-scatter-avg", expect="wrong-result")
def test_average(process_group):
    check_gradient(dist.ReduceOp.AVG, wanted=0.5)


@pytest.mark.control
def test_sum(process_group):
    check_gradient(dist.ReduceOp.SUM, wanted=1.0)
