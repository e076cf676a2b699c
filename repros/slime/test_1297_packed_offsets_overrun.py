"""Training with context parallelism dies in cuBLAS, then with an illegal memory access.

Cause (a hypothesis, from slime's source): in bridge mode the model is not told the context
parallel size. Attention gets one rank's share of the tokens with the offsets of all of them, and
runs off its buffers; the projection after it is only the first to notice. Expandable segments
are our addition: they leave the addresses behind a buffer unmapped, so that the overrun faults.
The error is the caller's, and the triggers make it themselves, so no release can fix them.
"""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pytest_cudarepro.strategies import dtypes, sizes

pytestmark = [
    pytest.mark.cuda_isolated(
        env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "CUDA_LAUNCH_BLOCKING": None}
    ),
    pytest.mark.gpu(capability=">=8.0", memory="4GiB"),
]

URL = "https://github.com/THUDM/slime/issues/1297"
AT_ATTENTION = r"\.py:42\b"  # the line that calls attention


def check_attention(lengths, context_parallel, dtype, device):
    torch.manual_seed(0)
    q, k, v = (torch.randn(sum(lengths), n, 128, dtype=dtype, device=device) for n in (16, 4, 4))
    weight = torch.randn(2560, 2048, dtype=dtype, device=device)
    F.linear(q.flatten(1), weight)  # cuBLAS is running before the fault, as in training

    starts = [context_parallel * start for start in accumulate(lengths, initial=0)]
    offsets = torch.tensor(starts, dtype=torch.int32, device=device)
    longest = context_parallel * max(lengths)
    attention = torch.ops.aten._flash_attention_forward
    attended = attention(q, k, v, offsets, offsets, longest, longest, 0.0, True, False)[0]
    try:
        F.linear(attended.flatten(1), weight)
    finally:
        torch.cuda.synchronize()

    # Causal attention copies each sequence's first value.
    assert_close(attended[0], v[0].repeat_interleave(4, dim=0))


@pytest.mark.repro(URL, expect="illegal-memory-access", cause="hypothesis", rebuilt=True)
@settings(max_examples=10)
@example(tokens=10_368, context_parallel=4)
# A small overrun can stay in mapped memory and raise nothing.
@given(tokens=sizes(10_368, 32_768), context_parallel=st.sampled_from([1, 4, 8]))
def test_offsets_of_all_ranks(cuda_device, tokens, context_parallel):
    check_attention([tokens], context_parallel, torch.bfloat16, cuda_device)


@pytest.mark.repro(
    URL, expect="illegal-memory-access", match=AT_ATTENTION, cause="hypothesis", rebuilt=True
)
def test_error_moves_to_attention(cuda_device, launch_blocking):
    check_attention([10_368], 4, torch.bfloat16, cuda_device)


@pytest.mark.control
@settings(max_examples=50)
@given(
    lengths=st.lists(sizes(2, 2048), min_size=1, max_size=8),
    dtype=dtypes(torch.bfloat16, torch.float16),
)
def test_offsets_end_at_the_last_row(cuda_device, lengths, dtype):
    check_attention(lengths, 1, dtype, cuda_device)
