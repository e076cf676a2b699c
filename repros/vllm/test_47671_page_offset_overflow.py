"""Decode attention makes an illegal memory access once a request gets a high page of the cache.

Cause: the kernel loads a page number as int32 and multiplies it by the page stride, which wraps
from page 7,768 on. This file rebuilds that read with Triton alone, so no release can fix it.
"""

import pytest
import torch
from torch.testing import assert_close

pytestmark = [
    pytest.mark.cuda_isolated(),
    pytest.mark.gpu(memory="6GiB"),
    pytest.mark.versions(triton=">=3"),
]

PAGE_SHAPE = (480, 576)
PAGE = 7800


def check_page(device, widen):
    global tl  # Triton looks for it among a kernel's globals
    import triton
    import triton.language as tl

    @triton.jit
    def read_page(pool, table, out, page_stride, WIDEN: tl.constexpr):
        page = tl.load(table)
        if WIDEN:
            page = page.to(tl.int64)
        columns = tl.arange(0, 512)
        tl.store(out + columns, tl.load(pool + page * page_stride + columns))

    pool = torch.empty(PAGE + 1, *PAGE_SHAPE, dtype=torch.float16, device=device)
    expected = torch.arange(512, dtype=pool.dtype, device=device)
    pool[PAGE, 0, :512] = expected
    table = torch.tensor([PAGE], dtype=torch.int32, device=device)
    out = torch.zeros_like(expected)
    read_page[(1,)](pool, table, out, pool.stride(0), widen)
    assert_close(out, expected)


@pytest.mark.repro(
    "https://github.com/vllm-project/vllm/pull/47671",
    expect=("illegal-memory-access", "wrong-result"),
    cause="induced",
    rebuilt=True,
)
def test_32_bit_page_number(cuda_device):
    check_page(cuda_device, widen=False)


@pytest.mark.control
def test_64_bit_page_number(cuda_device):
    check_page(cuda_device, widen=True)
