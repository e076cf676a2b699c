"""On gloo, the all_gather of torch.distributed.nn has no backward in a group without rank 0.

Cause: the backward pass scatters from each member in turn, and names that member by its rank in the
group, where scatter expects a global rank. pytorch#120213 and pytorch#190583 are like mistakes in
other lines of that module.

No report was found in PyTorch's issues and pull requests (January 2027), searching for
"torch.distributed.nn all_gather backward subgroup Global rank 0 is not part of group",
"torch.distributed.nn.functional _AlltoAll gloo scatter group rank instead of global rank" and
"pytorch autograd collectives gather scatter all_to_all fail with subgroup on Gloo".
"""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.nn import functional as differentiable
from torch.testing import assert_close

pytestmark = pytest.mark.ranks(2, backend="gloo")


def check_gradient(rank, member):
    group = dist.new_group([member])
    if rank == member:
        values = torch.ones(2, requires_grad=True)
        [gathered] = differentiable.all_gather(values, group)
        gathered.sum().backward()
        assert_close(values.grad, torch.ones(2))


@pytest.mark.repro(
    "pytorch/autograd-subgroup-ranks",
    expect="exception",
    # The second message is that of older torch, such as 2.5.
    match="Global rank 0 is not part of group|must NOT be specified on non-source ranks",
)
def test_group_of_rank_1(process_group):
    check_gradient(process_group.rank, member=1)


@pytest.mark.control
def test_group_of_rank_0(process_group):
    check_gradient(process_group.rank, member=0)
