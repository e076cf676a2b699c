"""The next thing to try for a failure: by its evidence, or else by its kind.

Each tool or setting has a sentence of its own, which `steps.py` may replace.
"""

from __future__ import annotations

import re

from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind

ALL_WAITED = "every rank waited, so none is singled out"
"""The note on the rank of a log in which all ranks have timed out."""

_FIND_THE_KERNEL = (
    "The error may have surfaced later than its cause. Run with CUDA_LAUNCH_BLOCKING=1, set in the"
    " workers too (--cuda-locate). Then run it under compute-sanitizer (--sanitize=memcheck)."
)
_NEXT_STEPS = {
    Kind.CRASH: "Run with PYTHONFAULTHANDLER=1, which prints the stack of a process that crashes.",
    Kind.HANG: "Run it as a ranks(n) test, which shows the collective that each rank is in.",
    Kind.WRONG_RESULT: "Sweep the sizes with @given, to find where the result goes wrong. If it is"
    " wrong only at times, run it with --sanitize=streams,collectives,nan.",
    Kind.EXCEPTION: "Read this exception's traceback. Any other errors only follow from it.",
    Kind.DEVICE_SIDE_ASSERT: "Read the assertion that the kernel printed, usually an index out of"
    " range. CUDA_LAUNCH_BLOCKING=1 (--cuda-locate) shows the call that launched it.",
    Kind.INVALID_ARGUMENT: "Check for a pinned allocation over 1 GiB on Linux 6.11, expandable"
    " segments shared between processes, and on CUDA 13 a dimension over 65,535. Run cudarepro"
    " doctor.",
    Kind.INVALID_CONFIGURATION: "Look for a batch or head count over 65,535, or an empty tensor."
    " A sweep with sizes() finds the boundary.",
    Kind.OUT_OF_MEMORY: "Check for other processes on the GPU, then for a leak (--cuda-leaks).",
    Kind.DEVICE_UNAVAILABLE: "Check the compute mode with cudarepro doctor: in exclusive-process"
    " mode a GPU refuses a second process.",
    Kind.NO_KERNEL_IMAGE: "Compare the GPU's capability with torch.cuda.get_arch_list(), and"
    " rebuild any extension for it.",
    Kind.DRIVER_MISMATCH: "Run cudarepro doctor, which compares the driver with this torch.",
    Kind.FORK_AFTER_INIT: "Start processes with spawn, or fork before anything touches CUDA.",
    Kind.CUDA_ERROR: "Run with CUDA_LAUNCH_BLOCKING=1. CUDA_LOG_FILE=stderr shows the driver's"
    " reason.",
    Kind.CUBLAS_ERROR: "cuBLAS often fails only because an earlier kernel has failed, or because"
    " memory has run out. Run with CUDA_LAUNCH_BLOCKING=1 (the launch_blocking fixture).",
    Kind.CUDNN_ERROR: "Run with CUDA_LAUNCH_BLOCKING=1. Then try torch.backends.cudnn.enabled ="
    " False.",
    Kind.NCCL_ERROR: "Run with NCCL_DEBUG=WARN, and read the first NCCL WARN of any rank.",
    Kind.COLLECTIVE_TIMEOUT: "These errors are only echoes. Fetch the logs of the ranks that did"
    " not time out. As a ranks(n) test, the report shows the collective that each rank is in.",
    Kind.HARDWARE_FAULT: "The GPU or its link is at fault, and not the job. Read the Xid lines in"
    " dmesg. nvidia-smi -q -d ECC counts its memory's errors. Move the job and report the node.",
    Kind.HOST_OUT_OF_MEMORY: "The host's memory ran out, and not the GPU's. Ask for more (Slurm's"
    " --mem), or use fewer data loader workers and less offloading.",
    Kind.STOPPED: "The job was ended from outside. The scheduler's records say by whom and why.",
    Kind.RENDEZVOUS_ERROR: "Not every rank reached the store. Check that all nodes have started,"
    " agree on MASTER_ADDR, MASTER_PORT and the world's size, and can reach that port.",
    Kind.SANITIZER_FINDING: "Fix the first finding, as the others may follow from it.",
}
_SHARED_MEMORY = (
    "/dev/shm is probably too small. cudarepro doctor shows its room; in a container, raise it"
    " with --shm-size or use --ipc=host."
)
_COMPARE_THE_CALLS = (
    "Either the ranks are in different collectives, or the network has stalled. Compare SeqNum and"
    " OpType between the ranks. TORCH_DISTRIBUTED_DEBUG=DETAIL checks each collective."
)
_PROPOSAL = re.compile(
    r"(?:\b[Ss]et |Disable \w+ \(|message with |link type using )"
    r"(NCCL_(?!DEBUG)[A-Z0-9_]{1,40}(?:=[\w-]{1,20})?)"
)
_OF_NCCL = (Kind.NCCL_ERROR, Kind.INVALID_ARGUMENT, Kind.CUDA_ERROR)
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
        _OF_NCCL,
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
_LOGS_TO_FETCH = (
    (
        "actor|raylet|executing (?:a|this) task",
        "the dead worker's worker-*.err and raylet.out, in /tmp/ray/session_latest/logs on its"
        " node",
    ),
    ("engine|sigquit", "the engine's whole output, with the lines of its workers"),
    (
        "store|recvValue|should dump",
        "the log of the node that hosts the store, which is usually rank 0's",
    ),
)


def next_step(failure: Failure, proposed: str | None = None) -> str:
    """`proposed` is a setting that NCCL has named in a line of its own."""
    if failure.kind is Kind.SANITIZER_FINDING and failure.location is None:
        return f"{_NEXT_STEPS[failure.kind]} Build with -lineinfo to get its source line."
    if failure.kind in _OF_NCCL and (setting := proposed_in(failure.message) or proposed):
        advice = _by_evidence(failure) or ""
        return advice if setting in advice else f"NCCL's own advice is {setting}. {advice}".strip()
    return _by_the_failure(failure)


def proposed_in(line: str) -> str | None:
    """The setting with which NCCL says that its error can be avoided."""
    found = _PROPOSAL.search(line)
    return found[1] if found else None


def after_the_reports(failure: Failure) -> str:
    """For a wait, where the log has stacks or a report on the collectives."""
    if failure.rank is not None or failure.process:
        if failure.location:
            return f"Find out why {failure.who} does not go on at {failure.location}."
        return (
            f"Find out why {failure.who} does not go on, for which its log may give a reason. Take"
            " its stack with py-spy dump while it hangs."
        )
    return (
        "Look for the rank that does not wait. Take the stacks of all ranks with py-spy dump while"
        " they hang. The flight recorder's dumps (TORCH_NCCL_DUMP_ON_TIMEOUT=1) show their calls."
    )


def _by_the_failure(failure: Failure) -> str:
    kind, rank = failure.kind, failure.rank
    if kind is Kind.PEER_LOST:
        return _only_echoes(failure)
    if advice := _by_evidence(failure):
        return advice
    if failure.rank_note == ALL_WAITED:
        return _COMPARE_THE_CALLS
    if kind is Kind.COLLECTIVE_TIMEOUT and rank is not None:
        return f"These errors are only echoes. Fetch the log of rank {rank}, the silent one."
    if kind in _NEXT_STEPS:
        return _NEXT_STEPS[kind]
    if kind.loses_context:
        return _FIND_THE_KERNEL
    return "Read the lines before this error in its process's own output."


def _by_evidence(failure: Failure) -> str | None:
    texts = [failure.message]
    # The line that gives the reason need not be the first of its kind.
    if failure.kind in (*_OF_NCCL, Kind.STOPPED):
        texts += [echo.text for echo in failure.echoes if echo.kind is failure.kind][:100]
    lines = [f"{failure.signal or ''} {text}" for text in texts]
    for kinds, pattern, advice in _BY_EVIDENCE:
        if failure.kind in kinds and any(re.search(pattern, line, re.IGNORECASE) for line in lines):
            return advice
    return None


def _only_echoes(failure: Failure) -> str:
    return (
        f"These errors are only echoes of another process's end. Fetch {_log_to_fetch(failure)}. If"
        " a process has finished without an error, it made fewer collective calls than the others."
        " If its output breaks off, dmesg on its node shows whether it was killed."
    )


def _log_to_fetch(failure: Failure) -> str:
    if failure.rank is not None:
        return f"the log of rank {failure.rank}"
    for pattern, log in _LOGS_TO_FETCH:
        if re.search(pattern, failure.message, re.IGNORECASE):
            return log
    return "the logs of all ranks"
