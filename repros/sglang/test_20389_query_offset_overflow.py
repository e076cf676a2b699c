"""Triton attention makes an illegal memory access on a batch of more than 262,144 tokens.

Cause: the sequences' starts are kept as int32, and the kernel multiplies them by the stride of the
queries, here 32 heads of 256. This file rebuilds that read with Triton alone, so no release can
fix it.
"""

import pytest
import torch
from torch.testing import assert_close

pytestmark = [
    pytest.mark.cuda_isolated(),
    pytest.mark.gpu(memory="6GiB"),
    pytest.mark.versions(triton=">=3"),
]

SEQUENCES, LENGTH, HEADS, HEAD_SIZE = 513, 512, 32, 256


def check_first_queries(device, index_dtype):
    global tl  # Triton looks for it among a kernel's globals
    import triton
    import triton.language as tl

    @triton.jit
    def read_first_query(queries, starts, out, token_stride, SIZE: tl.constexpr):
        sequence, columns = tl.program_id(0), tl.arange(0, SIZE)
        query = tl.load(queries + tl.load(starts + sequence) * token_stride + columns)
        tl.store(out + sequence * SIZE + columns, query)

    torch.manual_seed(0)
    queries = torch.empty(SEQUENCES * LENGTH, HEADS, HEAD_SIZE, dtype=torch.float16, device=device)
    expected = torch.randn(SEQUENCES, HEAD_SIZE, dtype=queries.dtype, device=device)
    queries[::LENGTH, 0] = expected
    starts = torch.arange(0, len(queries), LENGTH, dtype=index_dtype, device=device)
    out = torch.zeros_like(expected)
    read_first_query[(SEQUENCES,)](queries, starts, out, queries.stride(0), HEAD_SIZE)
    assert_close(out, expected)


@pytest.mark.repro(
    "https://github.com/sgl-project/sglang/issues/20389",
    expect=("illegal-memory-access", "wrong-result"),
    cause="induced",
    rebuilt=True,
)
def test_32_bit_starts(cuda_device):
    check_first_queries(cuda_device, torch.int32)


@pytest.mark.control
def test_64_bit_starts(cuda_device):
    check_first_queries(cuda_device, torch.int64)
