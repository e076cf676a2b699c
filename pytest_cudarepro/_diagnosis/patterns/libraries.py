"""Kernel libraries, other frameworks' allocators, and sanitizers."""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Source, harmless, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.SANITIZER_FINDING,
        r"========= (?:(?:invalid|uninitialized) _{0,2}(?:global|shared|local)|host api uninit"
        r"|barrier error|leaked \d"
        r"|(?:\w{1,9}: )?(?:race reported|potential \w{3} hazard)|warpgroup mma)",
        r"csan detected a possible data race",
        r"cudasanitizererrors?: ",
    ),
    *rows(Kind.CUBLAS_ERROR, r"cublas_?status_?(?!success)[a-z]{4}", r"cublas(?:lt)? error:"),
    *rows(Kind.CUBLAS_ERROR, r"cublas_status_not_"),
    *rows(Kind.CUDNN_ERROR, r"cudnn_?status_?(?!success)[a-z]{3}", r"cudnn (?:frontend )?error:"),
    *rows(
        Kind.INVALID_CONFIGURATION,
        r"out of resource: (?:shared memory|threads|tensor memory|registers)",
    ),
    *rows(
        Kind.OUT_OF_MEMORY,
        r"resource_?exhausted\b.{0,200}(?:out of memory|failed to allocate|attempting to "
        r"(?:allocate|reserve))",
        r"out of memory while trying to allocate \d",
        r"oom when allocating tensor with shape",
        r"failed to allocate memory for requested buffer of size",
        r"available memory of \d+ is smaller than requested bytes",
        r"out of memory allocating [\d,]+ bytes \(allocated so far",
        r"bad_alloc: out_of_memory",
        r"out of memory error on gpu",
        r"error code \d: (?:outofmemory|cuda runtime \(out of memory)",
        r"hip (?:error: )?out of memory",
        r"torch\.(?:cuda\.)?outofmemoryerror: ",
        r"cu(?:solver_status|sparse_status|fft|rand_status)_alloc(?:ation)?_failed",
        r"cutlass.{0,80}error memory allocation failed",
    ),
    *rows(Kind.OUT_OF_MEMORY, r"ran out of memory trying to allocate", source=Source.INDIRECT),
    *rows(Kind.MISALIGNED_ADDRESS, r"cutlass.{0,80}error ?misaligned ?operand"),
    *rows(
        Kind.NO_KERNEL_IMAGE,
        r"cutlass.{0,80}error ?arch(?:itecture)? ?mismatch",
        r"cu(?:solver|sparse|rand)_status_arch_mismatch",
    ),
    *rows(Kind.DRIVER_MISMATCH, r"cutlass.{0,80}error ?insufficient ?driver"),
    *rows(
        Kind.CUDA_ERROR,
        r"cutlass.{0,80}error ?(?:internal|invalid ?(?:data ?type|layout|problem)|not ?supported"
        r"|workspace ?null)",
        r"cutlass cannot (?:implement|initialize|run)",
        r"cutlass (?:\w+ ){0,2}(?:error:|failed)",
        r"(?:runtimeerror: |what\(\): )error internal$",
        r"cu(?:solver|sparse|rand)_status_(?!success)[a-z]{3}",
        r"cufft_(?:internal_error|exec_failed|invalid_|setup_failed)",
        r"nvrtc_error_[a-z]",
        r"ptxas error: ",
    ),
    *harmless(
        r"indicates that this is not a failure",
        r"failed to allocate .{1,60} from device: cuda_error_out_of_memory",
        r"memory (?:allocation|mapping) failed with oom on device",
        r"(?:out of resource|no valid triton configs).{0,400}ignoring this choice",
        r"out of resource.{0,400}for benchmark choice",
        r"autotuning failed with out of resource",
        r"out of memory.{0,400}\b(?:retrying|skipping (?:the |this )?batch)",
        r"attempting to recover from oom",
        r"out of memory.{0,400}\b(?:trying|reducing) (?:the |a smaller )?batch size",
        r"\bif you (?:see|get|encounter|run into) .{0,20}out of memory",
    ),
]
