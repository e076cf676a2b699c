"""Advice for a failure whose own words say more than its kind does."""

from __future__ import annotations

import re

from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind

_SHARED_MEMORY = (
    "/dev/shm is probably too small. cudarepro doctor shows its room; in a container, raise it"
    " with --shm-size or use --ipc=host."
)
OF_NCCL = (Kind.NCCL_ERROR, Kind.INVALID_ARGUMENT, Kind.CUDA_ERROR)
_BY_EVIDENCE: list[tuple[tuple[Kind, ...], str, str]] = [
    ((Kind.CRASH,), "SIGBUS", _SHARED_MEMORY),
    (
        (Kind.CRASH, Kind.HOST_OUT_OF_MEMORY),
        "^SIGKILL",
        "SIGKILL most often comes from Linux, when the host's memory runs out. dmesg on that node"
        " shows whether it did.",
    ),
    (
        (Kind.CRASH,),
        "EnforceNotMet|op.preamble",
        "gloo aborts like this when the ranks' tensors differ in size.",
    ),
    (
        (Kind.CRASH,),
        "^SIGILL",
        "A library uses an instruction that this CPU lacks. Rebuild it on this machine.",
    ),
    (
        (Kind.CRASH,),
        r"error occurred in MPI_|MPI_ABORT|\bAbort\(|Fatal error in \w+: ",
        "MPI has ended the job. Its reason stands in the lines of that rank around this one.",
    ),
    (
        (Kind.CRASH,),
        "Check failed",
        "A library has found its own state wrong. Search its issues for the words of the check, and"
        " try its latest release.",
    ),
    (
        (Kind.CRASH,),
        "^ ",
        "Only the end of the process is in this log. Fetch that process's own output, which has the"
        " reason.",
    ),
    ((Kind.NCCL_ERROR,), "/dev/shm|shared memory|posix_fallocate", _SHARED_MEMORY),
    (
        OF_NCCL,
        r"nvls|NVLink SHARP",
        "NVLink SHARP has failed. Run with NCCL_NVLS_ENABLE=0. Check that the fabric manager is"
        " running.",
    ),
    (
        (Kind.NCCL_ERROR,),
        "nvshmem",
        "NVSHMEM could not start. Run with NVSHMEM_DEBUG=INFO, and check the InfiniBand devices"
        " that it picks.",
    ),
    (
        (Kind.NCCL_ERROR,),
        "truncated|collective mismatch",
        "The ranks' tensors probably differ in size, or their NCCL_* variables do."
        " TORCH_DISTRIBUTED_DEBUG=DETAIL checks each collective.",
    ),
    (
        (Kind.NCCL_ERROR,),
        "ibv_(?:reg_mr|create_[cq][qp])",
        "InfiniBand could not lock memory. Raise the limit with ulimit -l unlimited, in the"
        " container too.",
    ),
    (
        (Kind.NCCL_ERROR,),
        "NET/IB|ibv_",
        "InfiniBand has failed, or the peer that the line names has died. Read that peer's log, and"
        " check the links with ibstat. NCCL_IB_DISABLE=1 rules the network out.",
    ),
    (
        (Kind.NCCL_ERROR,),
        "Duplicate GPU|using the same GPU",
        "Two ranks have the same GPU. Call torch.cuda.set_device(local_rank) before the first"
        " collective, and start no more ranks than GPUs.",
    ),
    (
        (Kind.NCCL_ERROR,),
        r"socket\w+: |connect (?:to|failed)|no [\w ]*interface found",
        "The nodes cannot reach each other on the interface that NCCL chose. Name the right one in"
        " NCCL_SOCKET_IFNAME.",
    ),
    (
        (Kind.INVALID_ARGUMENT,),
        "Cuda failure",
        "NCCL met this CUDA error. Compare the NCCL_* variables of all ranks when it happens: they"
        " must agree, above all on NCCL_CUMEM_ENABLE.",
    ),
    (
        (Kind.INVALID_CONFIGURATION,),
        "out of resource",
        "The kernel needs more than this GPU has. Use smaller blocks, or fewer stages.",
    ),
    (
        (Kind.DEVICE_UNAVAILABLE,),
        "ordinal|invalid_?device",
        "A rank asked for a GPU that it cannot see. Start no more ranks than there are visible"
        " GPUs, and choose the GPU by the local rank.",
    ),
    (
        (Kind.DEVICE_UNAVAILABLE, Kind.EXCEPTION),
        "no (?:cuda|hip|rocm)[ -](?:gpus|capable)|error_?no_?device|infer device type",
        "This process sees no GPU. Check CUDA_VISIBLE_DEVICES, and that the job, the container or"
        " the Ray actor was given one.",
    ),
    (
        (Kind.CUDA_ERROR, Kind.FORK_AFTER_INIT),
        "CUDA unknown error|no nvidia driver|driver initialization|not yet initialized"
        "|stub library|not compiled with|CUDA initialization|cudaGetDeviceCount",
        "CUDA did not start. Run nvidia-smi and cudarepro doctor, which check the driver and this"
        " build of torch.",
    ),
    (
        (Kind.CUDA_ERROR,),
        "cutlass|_status_|cufft|nvrtc|ptxas",
        "A kernel library has refused the call. Check the shapes, types and alignment that it"
        " supports on this GPU.",
    ),
    (
        (Kind.CUDA_ERROR,),
        "captur",
        "A call is not allowed while a CUDA graph is captured. Run without graphs to confirm it.",
    ),
    (
        (Kind.CUBLAS_ERROR,),
        "NOT_INITIALIZED|ALLOC_FAILED",
        "cuBLAS could not start, most often because the GPU's memory is full. Check for other"
        " processes on the GPU.",
    ),
    (
        (Kind.CONTEXT_LOST,),
        "over nvlink",
        "Either a kernel has used a peer's memory wrongly, or NVLink has failed. The Xid lines in"
        " dmesg tell which.",
    ),
    (
        (Kind.OUT_OF_MEMORY,),
        "RESOURCE_?EXHAUSTED|xla",
        "XLA and TensorFlow reserve most of the GPU at the start. Check for other processes on it,"
        " then reduce the batch.",
    ),
    (
        (Kind.OUT_OF_MEMORY,),
        "on startup is less than",
        "Other processes hold a part of this GPU. End them, or lower gpu_memory_utilization.",
    ),
    (
        (Kind.OUT_OF_MEMORY,),
        "KV cache|cache blocks|mem-fraction",
        "The weights leave too little memory for the KV cache. Give the engine more of the GPU"
        " (gpu_memory_utilization, --mem-fraction-static), shorten the context, or use more GPUs.",
    ),
    (
        (Kind.EXCEPTION,),
        "expandable_segments",
        "Tensors in expandable segments cannot be shared here. Take expandable_segments:True out of"
        " PYTORCH_CUDA_ALLOC_CONF for the process that sends them.",
    ),
    (
        (Kind.RENDEZVOUS_ERROR,),
        "DEADLINE_EXCEEDED|GetKeyValue|Barrier timed out",
        "Not every process of JAX has got this far. Read the others' logs, and check that all run"
        " the same program and can reach the coordinator.",
    ),
    (
        (Kind.HANG, Kind.COLLECTIVE_TIMEOUT),
        "may be stuck|Termination timeout",
        "Some of XLA's devices have not reached a collective. Check that all processes run the same"
        " program on the same shapes, and look for an earlier error of one device.",
    ),
    (
        (Kind.HANG,),
        "GPU coredump",
        "A kernel was running when the dump was taken. Check what it waits for at that line.",
    ),
    (
        (Kind.STOPPED,),
        "^SIGINT",
        "Somebody has pressed Ctrl-C. If the job was hanging, its tracebacks show where.",
    ),
    (
        (Kind.RENDEZVOUS_ERROR,),
        "failed to (?:listen|bind)|already in use",
        "The store's port is taken. Choose another MASTER_PORT, or end the earlier job that holds"
        " it.",
    ),
    (
        (Kind.HANG,),
        "heartbeat monitor|watchdog got stuck",
        "A CUDA or NCCL call has blocked torch's watchdog. Take this rank's stacks with py-spy dump"
        " --native while it hangs.",
    ),
    (
        (Kind.HANG,),
        "RPC call|iteration timed|watchdog.timeout",
        "A worker of the engine is stuck. Take each worker's stack with py-spy dump while it hangs."
        " Read the workers' own logs.",
    ),
    (
        (Kind.COLLECTIVE_TIMEOUT,),
        "DeepEP",
        "A peer did not reach DeepEP's dispatch or combine. Read the logs of all nodes for an"
        " earlier error.",
    ),
    (
        (Kind.EXCEPTION,),
        "between collectives",
        "The ranks are in different collectives. Look for a branch that only some of them take.",
    ),
    (
        (Kind.STOPPED,),
        "time limit|walltime|RUNLIMIT|deadline",
        "The job reached its time limit. If it had stopped printing long before, it was hanging;"
        " otherwise ask for more time.",
    ),
    (
        (Kind.STOPPED,),
        "^SIGHUP",
        "The job's terminal was closed. torchrun does not survive that under nohup; use tmux or"
        " setsid.",
    ),
    ((Kind.STOPPED,), "node failure", "A node has failed. The scheduler's log says which."),
]
"""The kinds, what the signal or the lines of that kind must show, and the advice."""


def by_evidence(failure: Failure) -> str | None:
    texts = [failure.message]
    # The line that gives the reason need not be the first of its kind.
    if failure.kind in (*OF_NCCL, Kind.STOPPED):
        texts += [echo.text for echo in failure.echoes if echo.kind is failure.kind][:100]
    lines = [f"{failure.signal or ''} {text}" for text in texts]
    for kinds, pattern, advice in _BY_EVIDENCE:
        if failure.kind in kinds and any(re.search(pattern, line, re.IGNORECASE) for line in lines):
            return advice
    return None
