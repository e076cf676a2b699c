"""The next thing to try for a failure: by its evidence, or else by its kind.

Each tool or setting has a sentence of its own, which `steps.py` may replace.
"""

from __future__ import annotations

import re

from pytest_cudarepro._explain.evidence import OF_NCCL, by_evidence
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
_COMPARE_THE_CALLS = (
    "Either the ranks are in different collectives, or the network has stalled. Compare SeqNum and"
    " OpType between the ranks. TORCH_DISTRIBUTED_DEBUG=DETAIL checks each collective."
)
_PROPOSAL = re.compile(
    r"(?:\b[Ss]et |Disable \w+ \(|message with |link type using )"
    r"(NCCL_(?!DEBUG)[A-Z0-9_]{1,40}(?:=[\w-]{1,20})?)"
)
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
    if failure.kind in OF_NCCL and (setting := proposed_in(failure.message) or proposed):
        advice = by_evidence(failure) or ""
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
    if advice := by_evidence(failure):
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
