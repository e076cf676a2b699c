"""Loading Gemma 4 under FSDP2 hangs in the broadcast of its buffers. With gloo a rank aborts.

Cause: fsdp2_load_full_state_dict broadcasts the buffers in each rank's own order. Gemma 4 has
rotary buffers of two sizes, and the ranks of the report list them in different orders, as these do.
"""

import pytest
import torch
from torch.testing import assert_close

# From 0.9, verl puts the model on an accelerator even where there is none.
pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(verl=">=0.7.1,<0.9")]

SIZES = {"full_attention": 256, "sliding_attention": 128}


def check_buffers_after_loading(names):
    from torch.distributed.fsdp import fully_shard
    from verl.utils.fsdp_utils import fsdp2_load_full_state_dict

    model = torch.nn.Linear(2, 2)
    for name in names:
        model.register_buffer(name, torch.arange(SIZES[name]).float(), persistent=False)
    full_state = model.state_dict()
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    fsdp2_load_full_state_dict(model, full_state)
    for name, size in SIZES.items():
        assert_close(model.get_buffer(name), torch.arange(size).float())


@pytest.mark.repro(
    "https://github.com/verl-project/verl/issues/6365",
    expect="crash",
    match="EnforceNotMet",
    fixed_in={"verl": "0.8.0"},
)
def test_opposite_orders(process_group):
    check_buffers_after_loading(sorted(SIZES, reverse=process_group.rank == 1))


@pytest.mark.control
def test_same_order(process_group):
    check_buffers_after_loading(sorted(SIZES))
