"""ROCm: its runtime, HIP, their libraries and the kernel's driver.

The messages are those of the sources of ROCr, HIP and amdgpu. Those of the libraries, and the
aborts of a queue in recent releases, come from public logs. HIP shares most of its words with CUDA.
"""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Message, Source, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.HARDWARE_FAULT,
        Message(
            r"by gpu node-\d.{0,200}reason ?: ?(?:[ds]ram )?ecc",
            example="HW Exception by GPU node-5 (Agent handle: 0x5600a0) reason :ECC",
        ),
    ),
    *rows(
        Kind.ILLEGAL_MEMORY_ACCESS,
        Message(
            r"memory access fault by gpu",
            example=(
                "Memory access fault by GPU node-5 (Agent handle: 0x5600a0) on address"
                " 0x7e1000. Reason: Write access to a read-only page."
            ),
        ),
        Message(
            r"hsa_status_error_memory_(?:aperture_violation|fault)",
            example="aborting with error : HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION",
        ),
        Message(r"hiperrorillegaladdress", example="hipErrorIllegalAddress"),
    ),
    *rows(
        Kind.ILLEGAL_MEMORY_ACCESS,
        Message(
            r"amdgpu.{0,80} page fault \(src_id",
            example="amdgpu 0000:2a:00.0: amdgpu: [gfxhub0] no-retry page fault (src_id:0 ring:8",
        ),
        source=Source.SUPERVISOR,
    ),
    *rows(
        Kind.ILLEGAL_INSTRUCTION,
        Message(
            r"hsa_status_error_illegal_instruction",
            example="aborting with error : HSA_STATUS_ERROR_ILLEGAL_INSTRUCTION",
        ),
    ),
    *rows(
        Kind.LAUNCH_FAILURE,
        Message(
            r"hsa_status_error_exception\b",
            example="aborting with error : HSA_STATUS_ERROR_EXCEPTION: An HSAIL operation",
        ),
    ),
    *rows(
        Kind.CONTEXT_LOST,
        Message(
            r"hw exception by gpu",
            example="HW Exception by GPU node-5 (Agent handle: 0x5600a0) reason :GPU Hang",
        ),
    ),
    *rows(
        Kind.OUT_OF_MEMORY,
        Message(r"hip (?:error: )?out of memory", example="HIP out of memory."),
        Message(r"hiperroroutofmemory", example="hipErrorOutOfMemory"),
        Message(
            r"hsa_status_error_out_of_resources",
            example="Aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES",
        ),
    ),
    *rows(
        Kind.DEVICE_UNAVAILABLE,
        Message(r"no hip gpus are available", example="RuntimeError: No HIP GPUs are available"),
        Message(
            r"no rocm-capable device is detected",
            example="HIP error: no ROCm-capable device is detected",
        ),
    ),
    *rows(
        Kind.NO_KERNEL_IMAGE,
        Message(
            r"hip (?:runtime )?error: invalid device function",
            example="HIP error: invalid device function",
        ),
        Message(
            r"hiperrornobinaryforgpu",
            example="hipErrorNoBinaryForGpu: Unable to find code object for all current devices!",
        ),
        Message(
            r"hsa_status_error_invalid_isa",
            example="aborting with error : HSA_STATUS_ERROR_INVALID_ISA",
        ),
        Message(
            r"rocblas error: cannot read .{1,400} for gpu arch",
            example="rocBLAS error: Cannot read Tensile.dat: Illegal seek for GPU arch : gfx1",
        ),
    ),
    *rows(
        Kind.CUBLAS_ERROR,
        Message(
            r"(?:hip|roc)blas_status_(?!success)[a-z]{3}",
            example="CUDA error: HIPBLAS_STATUS_INTERNAL_ERROR when calling `hipblasSgemm`",
        ),
    ),
    *rows(
        Kind.CUDNN_ERROR,
        Message(
            r"miopenstatus(?!success)[a-z]{3}", example="RuntimeError: miopenStatusInternalError"
        ),
    ),
    *rows(
        Kind.CUDA_ERROR,
        Message(
            r"queue (?:0x\w+ )?aborting with (?:error|status)",
            example="Device::callbackQueue aborting with status: 0x1016",
        ),
    ),
]
