"""The first NCCL collective fails with "Cuda failure 'invalid argument'".

Cause: SGLang's engine sets NCCL_CUMEM_ENABLE=0 in the one rank that builds it. torch creates the
communicator only later, so that rank takes its peer's cuMem handle for a legacy IPC handle. The
tests rebuild SGLang's setting with torch alone.
"""

import os

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings

from pytest_cudarepro.strategies import sizes

pytestmark = [
    pytest.mark.ranks(
        2,
        backend="nccl",
        timeout=120,
        env={"NCCL_CUMEM_ENABLE": None, "NCCL_P2P_DISABLE": None, "NCCL_NVLS_ENABLE": "0"},
    ),
    pytest.mark.gpu(2, p2p=True),
    # With an older driver cuMem is off on every rank.
    pytest.mark.versions(driver=">=525"),
]


def check_broadcast(length, group):
    values = torch.full((length,), group.rank + 7, device=group.device)
    dist.broadcast(values, src=0)
    assert values.eq(7).all()


@pytest.mark.repro(
    "https://github.com/sgl-project/sglang/issues/6246",
    expect="invalid-argument",
    match=r"Cuda failure (1 )?'invalid argument'",
    cause="induced",
    rebuilt=True,
)
@settings(max_examples=10)
@example(length=1)
@given(length=sizes(1, 2**20))
def test_one_rank_turns_cumem_off(process_group, length):
    if process_group.rank == 0:
        os.environ["NCCL_CUMEM_ENABLE"] = "0"
    check_broadcast(length, process_group)


@pytest.mark.control
@pytest.mark.parametrize("setting", ["0", "1"])
@given(length=sizes(1, 2**20))
def test_ranks_agree(process_group, setting, length):
    os.environ["NCCL_CUMEM_ENABLE"] = setting
    check_broadcast(length, process_group)
