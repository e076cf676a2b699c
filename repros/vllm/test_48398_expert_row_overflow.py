"""Gathering the experts' outputs makes an illegal memory access when they pass 2^31 elements.

Cause: ep_gather loads a row's number as int32 and multiplies it by the row stride. The tests run
vLLM's kernel in Triton's interpreter, where the bad address is a segmentation fault.
"""

import pytest
import torch
from torch.testing import assert_close

pytestmark = [
    # Where there is no GPU, vLLM uses Triton only if CUDA_VISIBLE_DEVICES is empty.
    pytest.mark.cuda_isolated(env={"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}),
    pytest.mark.versions(vllm=">=0.24", triton=">=3.7"),
]

HIDDEN_SIZE = 4096


def check_gather_of(row):
    from vllm.model_executor.layers.fused_moe.deep_gemm_utils import ep_gather

    # These take 4 GiB of addresses, but only one row is ever touched.
    expert_outputs = torch.empty(row + 1, HIDDEN_SIZE, dtype=torch.float16)
    expert_outputs[row] = torch.linspace(-1, 1, HIDDEN_SIZE)
    gathered = torch.zeros(1, HIDDEN_SIZE, dtype=torch.float16)
    ep_gather(
        input_tensor=expert_outputs,
        recv_topk_ids=torch.zeros(1, 1, dtype=torch.int32),
        recv_topk_weight=torch.ones(1, 1),
        input_index=torch.tensor([[row]], dtype=torch.int32),
        expert_map=None,
        output_tensor=gathered,
    )
    assert_close(gathered[0], expert_outputs[row])


@pytest.mark.repro(
    "https://github.com/vllm-project/vllm/pull/48398",
    expect=("crash", "wrong-result"),
    fixed_in={"vllm": "0.31.0"},
)
def test_first_row_past_2_31():
    check_gather_of(row=2**19)


@pytest.mark.control
def test_row_before_it():
    check_gather_of(row=2**19 - 1)
