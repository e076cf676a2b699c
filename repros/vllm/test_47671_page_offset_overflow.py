"""Decode attention makes an illegal memory access once a request gets a high page of the cache.

Cause: the kernel loads a page number as int32 and multiplies it by the page stride, which wraps
from page 7,768 on. The tests run vLLM's kernel in Triton's interpreter, where the bad address is
a segmentation fault.
"""

import pytest
import torch
from torch.testing import assert_close

pytestmark = [
    # Where there is no GPU, vLLM uses Triton only if CUDA_VISIBLE_DEVICES is empty.
    pytest.mark.cuda_isolated(env={"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}),
    pytest.mark.versions(vllm=">=0.24", triton=">=3.7"),
]

PAGE_SIZE, HEAD_SIZE = 480, 576


def check_one_token_on(page):
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    # The cache takes 4 GiB of addresses, but only one token of it is ever touched.
    cache = torch.empty(page + 1, PAGE_SIZE, 1, HEAD_SIZE, dtype=torch.float16)
    value = torch.linspace(-1, 1, HEAD_SIZE, dtype=cache.dtype)
    cache[page, 0, 0] = value
    output = torch.zeros(1, 1, HEAD_SIZE, dtype=cache.dtype)
    decode_attention_fwd(
        q=torch.ones_like(output),
        k_buffer=cache,
        v_buffer=cache,
        o=output,
        lse=torch.zeros(1, 1),
        req_to_token=torch.tensor([[page]], dtype=torch.int32),
        b_seq_len=torch.tensor([1], dtype=torch.int32),
        attn_logits=torch.zeros(1, 1, 1, HEAD_SIZE + 1),
        num_kv_splits=1,
        sm_scale=1.0,
        page_size=PAGE_SIZE,
    )
    assert_close(output[0, 0], value)


@pytest.mark.repro(
    "https://github.com/vllm-project/vllm/pull/47671",
    expect=("crash", "wrong-result"),
    fixed_in={"vllm": "0.25.0"},
)
def test_first_page_past_2_31():
    check_one_token_on(page=7768)


@pytest.mark.control
def test_page_before_it():
    check_one_token_on(page=7767)
