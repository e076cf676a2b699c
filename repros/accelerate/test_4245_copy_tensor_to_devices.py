"""copy_tensor_to_devices fails on the ranks that are to receive the tensor.

Cause: the shape is decoded into a column tensor, which torch.zeros does not take as a size. The
buffer that carries the shape is also summed over the ranks without having been cleared.
"""

import pytest
import torch
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(accelerate=">=1.3")]


def check_copy(rank, on_receiver):
    from accelerate import PartialState
    from accelerate.utils import copy_tensor_to_devices

    PartialState(cpu=True)
    sent = torch.arange(6.0).view(2, 3)
    assert_close(copy_tensor_to_devices(sent.clone() if rank == 0 else on_receiver), sent)


@pytest.mark.repro(
    "https://github.com/huggingface/accelerate/pull/4245",
    expect="exception",
    # A KeyError comes instead if the buffer held old data.
    match=r"zeros\(\)(: argument| received an invalid combination)|KeyError",
    fixed_in={"accelerate": "1.16.0"},
)
def test_receiver_gives_none(process_group):
    check_copy(process_group.rank, on_receiver=None)


@pytest.mark.control
def test_receiver_gives_zeros(process_group):
    check_copy(process_group.rank, on_receiver=torch.zeros(2, 3))
