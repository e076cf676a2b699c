"""Kernel libraries, other frameworks' allocators, and sanitizers.

The messages are those of torch 2.14's CUDA build and of Triton 3.8. Those of XLA, TensorFlow, ONNX
Runtime, CuPy, RMM, Paddle, TensorRT and fairseq come from public logs and sources.
"""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Message, Source, harmless, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.SANITIZER_FINDING,
        Message(
            r"========= (?:(?:invalid|uninitialized) _{0,2}(?:global|shared|local)|host api uninit"
            r"|barrier error|leaked \d"
            r"|(?:\w{1,9}: )?(?:race reported|potential \w{3} hazard)|warpgroup mma)",
            example="========= Invalid __global__ write of size 4 bytes",
        ),
        Message(
            r"csan detected a possible data race",
            example=(
                "CSAN detected a possible data race on tensor with data pointer 139719969079296"
            ),
        ),
        Message(
            r"cudasanitizererrors?: ",
            example="torch.cuda._sanitizer.CUDASanitizerErrors: detected 1 errors",
        ),
    ),
    *rows(
        Kind.CUBLAS_ERROR,
        Message(
            r"cublas_?status_?(?!success)[a-z]{4}",
            example=(
                "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasCreate(handle)`"
            ),
        ),
        Message(
            r"cublas(?:lt)? error(?::| \(code)",
            example="cuBLAS Error: the function failed to launch on the GPU",
        ),
    ),
    *rows(
        Kind.CUBLAS_ERROR,
        Message(
            r"cublas_status_not_",
            example="CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        ),
    ),
    *rows(
        Kind.CUDNN_ERROR,
        Message(
            r"cudnn_?status_?(?!success)[a-z]{3}",
            example="cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
        ),
        Message(
            r"cudnn (?:frontend )?error:",
            example=(
                "cuDNN Frontend error: [cudnn_frontend] "
                "Error: No execution plans support the graph."
            ),
        ),
    ),
    *rows(
        Kind.INVALID_CONFIGURATION,
        Message(
            r"out of resource: (?:shared memory|threads|tensor memory|registers)",
            example="out of resource: shared memory, Required: 131072, Hardware limit: 101376.",
        ),
    ),
    *rows(
        Kind.OUT_OF_MEMORY,
        Message(
            r"resource_?exhausted\b.{0,200}(?:out of memory|failed to allocate|attempting to "
            r"(?:allocate|reserve))",
            example=(
                "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: "
                "Out of memory while trying to allocate 9.21GiB."
            ),
        ),
        Message(
            r"ran out of memory in memory space hbm",
            example="Ran out of memory in memory space hbm. Used 20.00G of 16.00G hbm.",
        ),
        Message(
            r"out of memory while trying to allocate \d",
            example="Out of memory while trying to allocate 49807360 bytes.",
        ),
        Message(
            r"oom when allocating tensor with shape",
            example=(
                "OOM when allocating tensor with shape[64,512] and type"
                " float on /job:localhost/replica:0/task:0/device:GPU:0"
            ),
        ),
        Message(
            r"failed to allocate memory for requested buffer of size",
            example="Failed to allocate memory for requested buffer of size 805306368",
        ),
        Message(
            r"available memory of \d+ is smaller than requested bytes",
            example="Available memory of 0 is smaller than requested bytes of 97517568",
        ),
        Message(
            r"out of memory allocating [\d,]+ bytes \(allocated so far",
            example=(
                "cupy.cuda.memory.OutOfMemoryError: Out of memory "
                "allocating 4,096 bytes (allocated so far: 9,216 bytes)."
            ),
        ),
        Message(
            r"bad_alloc: out_of_memory",
            example="MemoryError: std::bad_alloc: out_of_memory: RMM failure",
        ),
        Message(
            r"out of memory error on gpu",
            example="Out of memory error on GPU 0. Cannot allocate 120.000000MB memory on GPU 0",
        ),
        Message(
            r"error code \d: (?:outofmemory|cuda runtime \(out of memory)",
            example="Error Code 2: OutOfMemory (Requested size was 1073741824 bytes.)",
        ),
        Message(
            r"torch\.(?:cuda\.)?outofmemoryerror: ",
            example="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 GiB.",
        ),
        Message(
            r"cu(?:solver_status|sparse_status|fft|rand_status)_alloc(?:ation)?_failed",
            example="cuFFT error: CUFFT_ALLOC_FAILED",
        ),
        Message(
            r"cutlass.{0,80}error memory allocation failed",
            example="Got CUTLASS error: Error Memory Allocation failed",
        ),
    ),
    *rows(
        Kind.OUT_OF_MEMORY,
        Message(
            r"ran out of memory trying to allocate",
            example="Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.55GiB",
        ),
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.MISALIGNED_ADDRESS,
        Message(
            r"cutlass.{0,80}error ?misaligned ?operand",
            example="Got CUTLASS error: Error Misaligned Operand",
        ),
    ),
    *rows(
        Kind.NO_KERNEL_IMAGE,
        Message(
            r"cutlass.{0,80}error ?arch(?:itecture)? ?mismatch",
            example="Got CUTLASS error: Error Architecture Mismatch",
        ),
        Message(
            r"cu(?:solver|sparse|rand)_status_arch_mismatch",
            example=(
                "cusolver error: CUSOLVER_STATUS_ARCH_MISMATCH,"
                " when calling `cusolverDnCreate(handle)`"
            ),
        ),
    ),
    *rows(
        Kind.DRIVER_MISMATCH,
        Message(
            r"cutlass.{0,80}error ?insufficient ?driver",
            example="Got CUTLASS error: Error Insufficient Driver",
        ),
    ),
    *rows(
        Kind.CUDA_ERROR,
        Message(
            r"cutlass.{0,80}error ?(?:internal|invalid ?(?:data ?type|layout|problem)"
            r"|not ?supported|workspace ?null)",
            example="Got CUTLASS error: Error Internal",
        ),
        Message(
            r"cutlass cannot (?:implement|initialize|run)",
            example="RuntimeError: cutlass cannot implement",
        ),
        Message(
            r"cutlass (?:\w+ ){0,2}(?:error:|failed)", example="Got CUTLASS error: Invalid status"
        ),
        Message(
            r"(?:runtimeerror: |what\(\): )error internal(?:$| \[repeated )",
            example="RuntimeError: Error Internal",
        ),
        Message(
            r"cu(?:solver|sparse|rand)_status_(?!success)[a-z]{3}",
            example=(
                "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR,"
                " when calling `cusolverDnCreate(handle)`"
            ),
        ),
        Message(
            r"cufft_(?:internal_error|exec_failed|invalid_|setup_failed)",
            example="cuFFT error: CUFFT_INTERNAL_ERROR",
        ),
        Message(r"nvrtc_error_[a-z]", example="CUDA NVRTC error: NVRTC_ERROR_COMPILATION"),
        Message(
            r"ptxas error: ",
            example=(
                "triton.runtime.errors.PTXASError: PTXAS error: Internal Triton PTX codegen error"
            ),
        ),
    ),
    *harmless(
        Message(
            r"indicates that this is not a failure",
            example=(
                "Allocator (GPU_0_bfc) ran out of memory trying to allocate"
                " 2.59GiB. The caller indicates that this is not a failure"
            ),
        ),
        Message(
            r"failed to allocate .{1,60} from device: cuda_error_out_of_memory",
            example=(
                "failed to allocate 4.00G (4294967296 bytes) from"
                " device: CUDA_ERROR_OUT_OF_MEMORY: out of memory"
            ),
        ),
        Message(
            r"memory (?:allocation|mapping) failed with oom on device",
            example="expandable_segments: memory mapping failed with OOM on device 0",
        ),
        Message(
            r"(?:out of resource|no valid triton configs).{0,400}ignoring this choice",
            example=(
                "out of resource: shared memory, Required: 131072,"
                " Hardware limit: 101376. Ignoring this choice."
            ),
        ),
        Message(
            r"out of resource.{0,400}for benchmark choice",
            example=(
                "Exception out of resource: shared memory, Required: 131072, "
                "Hardware limit: 101376. for benchmark choice TritonTemplateCaller"
            ),
        ),
        Message(
            r"autotuning failed with out of resource",
            example=(
                "Autotuning failed with out of resource: shared "
                "memory, Required: 131072, Hardware limit: 101376."
            ),
        ),
        Message(
            r"out of memory.{0,400}\b(?:retrying|skipping (?:the |this )?batch)",
            example="| WARNING: ran out of memory, skipping batch",
        ),
        Message(
            r"attempting to recover from oom",
            example="attempting to recover from OOM in forward/backward pass",
        ),
        Message(
            r"out of memory.{0,400}\b(?:trying|reducing) (?:the |a smaller )?batch size",
            example="CUDA out of memory, reducing batch size",
        ),
        Message(
            r"\bif you (?:see|get|encounter|run into) .{0,20}out of memory",
            example="If you encounter CUDA out of memory, use a smaller model.",
        ),
    ),
]
