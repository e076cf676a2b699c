"""Real error messages, by the kind that each must be read as."""

MESSAGES = {
    "illegal-memory-access": [
        "CUDA error: an illegal memory access was encountered",
        "Triton Error [CUDA]: an illegal memory access was encountered",
        "CUDA error (flash_fwd.cu:201): an illegal memory access was encountered",
        "an illegal memory access was encountered (700)",
    ],
    "misaligned-address": ["CUDA error: misaligned address"],
    "illegal-instruction": ["CUDA Error: an illegal instruction was encountered at gemm.cpp:56"],
    "launch-failure": ["CUDA error: unspecified launch failure"],
    "device-side-assert": [
        "CUDA error: device-side assert triggered",
        "Indexing.cu:975: indexSelect: block: [3,0,0], thread: [64,0,0] Assertion `i < n` failed.",
    ],
    "invalid-argument": [
        "CUDA error: invalid argument",
        "CUDA driver error: invalid argument",
        "transport/p2p.cc:275 NCCL WARN Cuda failure 'invalid argument'",
        "Cuda failure 1 'invalid argument'",
        "BatchPrefill failed with error code invalid argument",
    ],
    "invalid-configuration": [
        "CUDA error: invalid configuration argument",
        "Check failed: error == cudaSuccess (9 vs. 0)  invalid configuration argument",
    ],
    "out-of-memory": [
        "CUDA out of memory. Tried to allocate 20.00 GiB",
        "CUDA error: out of memory",
        "Cuda failure 2 'out of memory'",
    ],
    "device-unavailable": [
        "CUDA error: CUDA-capable device(s) is/are busy or unavailable",
        "CUDA Runtime Error(46): all CUDA-capable devices are busy or unavailable",
    ],
    "no-kernel-image": ["CUDA error: no kernel image is available for execution on the device"],
    "driver-mismatch": [
        "CUDA driver version is insufficient for CUDA runtime version",
        "Error 803: system has unsupported display driver / cuda driver combination",
        "Error 804: forward compatibility was attempted on non supported HW",
        "The NVIDIA driver on your system is too old (found version 11040).",
        "CUDA error: the provided PTX was compiled with an unsupported toolchain.",
    ],
    "fork-after-init": [
        "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, ...",
        "CUDA error: initialization error",
    ],
    "cuda-error": [
        "CUDA error: invalid device ordinal",
        "CUDA error: uncorrectable ECC error encountered",
        "CUDA error: operation not permitted when stream is capturing",
        "BatchPrefill failed with error code invalid resource handle",
        "No CUDA GPUs are available",
    ],
    "cublas-error": [
        "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx(handle)`",
        "cuBLAS Error: the function failed to launch on the GPU",
    ],
    "cudnn-error": ["cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"],
    "nccl-error": [
        "NCCL error in: NCCLUtils.hpp:268, invalid usage, NCCL version 2.21.5",
        "ncclInvalidArgument: Invalid value for an argument.",
        "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",
        "Multiple Ranks are using the same GPU/Partition.",
    ],
    "collective-timeout": [
        "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=47, OpType=ALLREDUCE)",
        "[unbound_buffer.cc:78] Timed out waiting 2000ms for recv operation to complete",
        "wait timeout after 2000ms, keys: /k",
    ],
    "peer-lost": [
        "[pair.cc:534] Connection closed by peer [127.0.0.1]:5001",
        "[pair.cc:525] Read error [127.0.0.1]:5001: Connection reset by peer",
        "NCCL error: remote process exited or there was a network error, NCCL version 2.21.5",
    ],
    "sanitizer-finding": [
        "========= Invalid __global__ write of size 4 bytes",
        "CSAN detected a possible data race on tensor with data pointer 1397",
    ],
}
HINTS = """\
CUDA kernel errors might be asynchronously reported at some other API call.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."""
