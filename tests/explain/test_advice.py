import pytest
from logs import ILLEGAL, PEER, errors_in, summary, timeouts, traceback
from messages import HINTS

from pytest_cudarepro._logs.cause import find_cause
from pytest_cudarepro._logs.triaging import triage

ON_ROCM = "RuntimeError: HIP error: unspecified launch failure"
REPLAY = ("/v/site-packages/torch/cuda/graphs.py", 141, "replay")
NVLS = "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 8 : CUDA error 1"
SPIED = 'Thread 7 (idle): "MainThread"\n    wait (fit.py:3)\n'
FINDING = "========= Invalid __global__ read of size 4 bytes\n=========     at scan+0x10"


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
        (f"{ILLEGAL}\n{HINTS}\nROCM used to build PyTorch: N/A", "Run with CUDA_LAUNCH_BLOCKING=1", "AMD"),
        (ON_ROCM, "AMD_SERIALIZE_KERNEL=3", "CUDA_"),
        (ON_ROCM, "debug agent", "compute-sanitizer"),
        (f"PyTorch version: 2.9.0+rocm6.4\n{ILLEGAL}", "HIP_LAUNCH_BLOCKING=1", "CUDA_"),
        (f"export AMD_SERIALIZE_KERNEL=3\n{ON_ROCM}", "debug agent", "SERIALIZE"),
        (f"{ON_ROCM}\nFor debugging consider passing AMD_SERIALIZE_KERNEL=3", "SERIALIZE", "already"),
        ("HIP error: invalid device function", "PYTORCH_ROCM_ARCH", "capability"),
        ("RuntimeError: No HIP GPUs are available", "HIP_VISIBLE_DEVICES", "CUDA_"),
        ("HW Exception by GPU node-2 reason :ECC", "rocm-smi", "Xid"),
        (traceback(ILLEGAL, REPLAY), "CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1", "BLOCKING"),
        (f"Graph capturing finished in 9 secs\n{ILLEGAL}", "--enforce-eager", "BLOCKING"),
        ("Graph capturing finished in 9 secs\nCUDA Exception: Warp Illegal Address", "kernel's arguments", "COREDUMP"),
        (f"CUDA_LAUNCH_BLOCKING=1 python a.py\n{ILLEGAL}", "compute-sanitizer", "BLOCKING"),
        (f"{ILLEGAL}\n========= ERROR SUMMARY: 0 errors", "COREDUMP", "compute-sanitizer"),
        (f"#!/bin/sh\n# export CUDA_LAUNCH_BLOCKING=1\n{ILLEGAL}", "Run with CUDA_LAUNCH_BLOCKING=1", "already"),
        (f"CUDA_LAUNCH_BLOCKING=1\nCUDA_LAUNCH_BLOCKING=0\n{ILLEGAL}", "Run with CUDA_LAUNCH", "already"),
        ("CUDA_LAUNCH_BLOCKING=1\n" + traceback(ILLEGAL, REPLAY), "core dump", "the traceback has"),
        ("CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1\n" + traceback(ILLEGAL, REPLAY), "every rank gets it", "Set CUDA"),
        (traceback(ON_ROCM, REPLAY), "AMD_SERIALIZE_KERNEL=3", "CUDA"),
        (f"amdgpu 0000:0b:00.0: default mode set\n{ILLEGAL}", "compute-sanitizer", "AMD"),
        ("Not all ranks joining collective, sequence number: 4", "the dumps that were analysed", "TIMEOUT"),
        (FINDING, "-lineinfo", "BLOCKING"),
        (f"{FINDING} in scan.cu:9", "first finding", "-lineinfo"),
        (NVLS, "Run with NCCL_NVLS_ENABLE=0", "BLOCKING"),
        (f"{NVLS}\nDo not force-enable NVLS (NCCL_NVLS_ENABLE=1) if you wish", "ENABLE=0", "ENABLE=1"),
        (f"NCCL_NVLS_ENABLE=0\n{NVLS}", "every rank gets it", "Run with"),
        ("MNNVL (cliqueSize 4) is available but not working. Set NCCL_MNNVL_ENABLE=0 to ignore", "NCCL_MNNVL_ENABLE=0", "NCCL_DEBUG"),
        ("NCCL WARN NET/IB: Got CQE with error\nNCCL INFO HINT: To confirm, set NCCL_NET_GDR_LEVEL=0; if", "NCCL_NET_GDR_LEVEL=0", "NCCL_DEBUG"),
        ("NCCL INFO To disable this notice, set NCCL_CUMEM_HOST_ENABLE=0\nncclSystemError: no", "on already", "NCCL_"),
        ("ncclSystemError: no", "NCCL_DEBUG=WARN", "already"),
        ("NCCL WARN NET/IB : collective mismatch error, local size 8", "differ in size", "ibstat"),
        ("Caught signal 11 (Segmentation fault)\n==== backtrace (tid: 7) ====", "native stack", "FAULTHANDLER"),
        ("Fatal Python error: Segmentation fault", "Read the stack", "FAULTHANDLER"),
        ("NVRM: Xid (PCI:0000:07:00): 79, GPU has fallen off the bus", "report the node", "dmesg"),
        ("TimeoutError: RPC call to sample timed out.", "py-spy", "already"),
        (f"{SPIED}TimeoutError: RPC call to sample timed out.", "all ranks", "py-spy"),
        ("Received 2 death signal, shutting down workers", "Ctrl-C", "scheduler"),
        ("ValueError: No available memory for the cache blocks.", "gpu_memory_utilization", "leak"),
        ("[n1:7] *** An error occurred in MPI_Bcast", "MPI has ended", "Only the end"),
    ],
)  # fmt: skip
def test_advice_follows_the_evidence(log, right, wrong, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    errors = errors_in(log)
    advice = triage(find_cause(errors), errors, tmp_path).next_step
    assert right in advice and wrong not in advice


@pytest.mark.parametrize(
    "hint",
    [
        "For debugging consider passing CUDA_LAUNCH_BLOCKING=1",
        "unhandled system error (run with NCCL_DEBUG=INFO for details)",
        "If much is reserved, try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True first",
        "It is not working. Set NCCL_MNNVL_ENABLE=0 to ignore it",
        "To confirm, set NCCL_NET_GDR_LEVEL=0 and look again",
    ],
)
def test_a_hint_sets_no_variable_wherever_a_terminal_wraps_it(hint):
    for width in range(1, len(hint)):
        wrapped = f"{hint[:width].rstrip()}\n{hint[width:].lstrip()}"
        assert errors_in(f"{ILLEGAL}\n{wrapped}").facts.variables == {}, wrapped


@pytest.mark.parametrize(
    "before",
    [
        "For debugging consider passing CUDA_LAUNCH_BLOCKING=1",
        "For debugging consider passing\nCUDA_LAUNCH_BLOCKING=1",
        "MASTER_PORT is not set",
    ],
)
def test_a_variable_under_a_hint_is_set(before):
    errors = errors_in(f"{ILLEGAL}\n{before}\nCUDA_LAUNCH_BLOCKING=1")
    assert errors.facts.variables == {"CUDA_LAUNCH_BLOCKING": "1"}
