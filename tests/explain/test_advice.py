import pytest
from logs import PEER, read, summary, timeouts

from pytest_cudarepro._explain.advice import next_step


@pytest.mark.parametrize(
    ("log", "right", "wrong"),
    [
        ("CUDA error: uncorrectable ECC error encountered", "dmesg", "BLOCKING"),
        ("RuntimeError: CUDA driver initialization failed", "nvidia-smi", "BLOCKING"),
        ("CUDA error: system not yet initialized", "nvidia-smi", "BLOCKING"),
        (summary((0, 0, -7)), "/dev/shm", "FAULTHANDLER"),
        (summary((0, 0, 1)), "own output", "FAULTHANDLER"),
        ("transport/nvls.cc:158 NCCL WARN Cuda failure 1 'invalid argument'", "NVLS", "CUMEM"),
        ("The client socket has timed out after 9s while", "MASTER_ADDR", "did not time out"),
        ("NCCL error in: a.cpp\nCall to ibv_reg_mr failed", "ulimit -l", "NCCL_DEBUG"),
        ("CUDA error: invalid device ordinal", "visible GPUs", "compute mode"),
        (f"world_size=3\n[rank0]: {PEER}\n[rank2]: {PEER}", "only echoes of another process's end. Fetch the log of rank 1", "all ranks"),
        (f"[rank0]: {PEER}", "finished without an error", "OOM"),
        ("ActorDiedError: The actor died unexpectedly before finishing this task.", "raylet.out", "all ranks"),
        (timeouts(0, 2, of=3), "the log of rank 1", "logs"),
    ],
)  # fmt: skip
def test_advice_follows_the_evidence(log, right, wrong):
    advice = next_step(read(log))
    assert right in advice and wrong not in advice
