"""With TORCH_DISTRIBUTED_DEBUG=DETAIL, building DDP over gloo can segfault.

Cause: that level puts a ProcessGroupWrapper around the backend. DDP's logger casts the backend to
ProcessGroupGloo without a check, and reads its number of threads through a pointer that the wrapper
does not have. A rank that survives logs whatever it has read.

No report was found in PyTorch's issues and pull requests (January 2027), searching for
"TORCH_DISTRIBUTED_DEBUG=DETAIL DDP gloo segfault set_construction_data_and_log",
"ProcessGroupWrapper DDP Logger static_cast ProcessGroupGloo getNumThreads segmentation fault" and
"DistributedDataParallel constructor SIGSEGV on CPU with debug level DETAIL".
"""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel


def check_construction():
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    assert model._get_ddp_logging_data()["gloo_num_threads"] == 2  # This is gloo's default.


@pytest.mark.repro("pytorch/ddp-debug-detail", expect=("crash", "wrong-result"))
@pytest.mark.ranks(2, backend="gloo", env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})
def test_detail(process_group):
    check_construction()


@pytest.mark.control
@pytest.mark.ranks(2, backend="gloo", env={"TORCH_DISTRIBUTED_DEBUG": "INFO"})
def test_info(process_group):
    check_construction()
