"""A prompt of random token ids now and then kills the server with a device-side assert.

Cause: one of SGLang's own tests drew the ids from a range that includes the vocabulary's size, and
without tensor parallelism nothing masks an id before the embedding. The mistake is the caller's.
The tests rebuild SGLang's lookup with torch alone.
"""

import pytest
import torch
import torch.nn.functional as F

pytestmark = [pytest.mark.cuda_isolated, pytest.mark.gpu]

VOCABULARY = 32_000


def check_embedding(last_token, device):
    weight = torch.ones(VOCABULARY, 64, dtype=torch.float16, device=device)
    prompt = torch.tensor([*range(31), last_token], device=device)
    assert F.embedding(prompt, weight).eq(1).all()


@pytest.mark.repro(
    "https://github.com/sgl-project/sglang/pull/27482",
    expect="device-side-assert",
    cause="induced",
    rebuilt=True,
)
def test_one_past_the_last_token(cuda_device):
    check_embedding(VOCABULARY, cuda_device)


@pytest.mark.control
def test_last_token(cuda_device):
    check_embedding(VOCABULARY - 1, cuda_device)
