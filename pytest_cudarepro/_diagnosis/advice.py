"""The next thing to try for each kind of failure."""

from __future__ import annotations

from pytest_cudarepro._kinds import Kind

_FIND_THE_KERNEL = (
    "The error may have surfaced later than its cause. Run with CUDA_LAUNCH_BLOCKING=1, set in the"
    " workers too (--cuda-locate), then under compute-sanitizer (--sanitize=memcheck)."
)
_NEXT_STEPS = {
    Kind.CRASH: "Run with PYTHONFAULTHANDLER=1 for a stack. SIGKILL is often the kernel's OOM"
    " killer; an abort in gloo often means that the ranks' tensors differ in size.",
    Kind.HANG: "Run it as a ranks(n) test, which shows the collective that each rank is in.",
    Kind.WRONG_RESULT: "Sweep the sizes with @given, to find where the result goes wrong.",
    Kind.EXCEPTION: "Read this exception's traceback: the other errors only follow from it.",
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
    Kind.CUDA_ERROR: "Run with CUDA_LAUNCH_BLOCKING=1 and CUDA_LOG_FILE=stderr.",
    Kind.CUBLAS_ERROR: "cuBLAS is often only the first to notice an earlier fault, or a lack of"
    " memory. Run with CUDA_LAUNCH_BLOCKING=1 (the launch_blocking fixture).",
    Kind.CUDNN_ERROR: "Run with CUDA_LAUNCH_BLOCKING=1, then with torch.backends.cudnn.enabled ="
    " False.",
    Kind.NCCL_ERROR: "Run with NCCL_DEBUG=WARN, and read the first NCCL WARN of any rank.",
    Kind.COLLECTIVE_TIMEOUT: "Read the log of the rank that did not time out. As a ranks(n) test,"
    " the report shows the collective that each rank is in.",
    Kind.PEER_LOST: "This is an echo: another rank died first. Pass the logs of all ranks, and"
    " check the kernel's log for the OOM killer.",
    Kind.SANITIZER_FINDING: "Fix the first finding; build with -lineinfo to get its source line.",
}
_INSIDE_NCCL = (
    "NCCL met this CUDA error. Compare the NCCL_* variables of all ranks when it happens: they"
    " must agree, above all on NCCL_CUMEM_ENABLE."
)


def next_step(kind: Kind, message: str) -> str:
    if kind is Kind.INVALID_ARGUMENT and "Cuda failure" in message:
        return _INSIDE_NCCL
    return _NEXT_STEPS.get(kind, _FIND_THE_KERNEL)
