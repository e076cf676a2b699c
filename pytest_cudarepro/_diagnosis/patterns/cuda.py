"""CUDA's runtime and driver. Many libraries print CUDA's message inside their own.

The messages and the names of errors are those of CUDA 13.0's `libcudart` and `cuda.h`, and of torch
2.14. Those of nvidia-smi, TensorFlow and torch_memory_saver come from public logs.
"""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Message, harmless, rows
from pytest_cudarepro._facts.kinds import Kind

_RESULTS = {
    1: Kind.INVALID_ARGUMENT,
    2: Kind.OUT_OF_MEMORY,
    209: Kind.NO_KERNEL_IMAGE,
    700: Kind.ILLEGAL_MEMORY_ACCESS,
    710: Kind.DEVICE_SIDE_ASSERT,
    715: Kind.ILLEGAL_INSTRUCTION,
    716: Kind.MISALIGNED_ADDRESS,
    719: Kind.LAUNCH_FAILURE,
    **dict.fromkeys((36, 222, 803, 804), Kind.DRIVER_MISMATCH),
    **dict.fromkeys((46, 100, 101), Kind.DEVICE_UNAVAILABLE),
    **dict.fromkeys((214, 220), Kind.HARDWARE_FAULT),
    **dict.fromkeys((226, 702, 714, 717, 718, 721, 810, 911), Kind.CONTEXT_LOST),
}
"""The values of `CUresult`."""

TABLE = [
    *rows(
        Kind.ILLEGAL_MEMORY_ACCESS,
        Message(
            r"an illegal memory access was",
            example="CUDA error: an illegal memory access was encountered",
        ),
        Message(r"memory access was encountered", example="illegal memory access was encountered"),
        Message(r"cudaerrorillegaladdress", example="cudaErrorIllegalAddress"),
        Message(r"cuda_error_illegal_address", example="CUDA_ERROR_ILLEGAL_ADDRESS"),
    ),
    *rows(
        Kind.MISALIGNED_ADDRESS,
        Message(r"cudaerrormisalignedaddress", example="cudaErrorMisalignedAddress"),
        Message(r"cuda_error_misaligned_address", example="CUDA_ERROR_MISALIGNED_ADDRESS"),
    ),
    *rows(
        Kind.ILLEGAL_INSTRUCTION,
        Message(
            r"an illegal instruction was",
            example="CUDA error: an illegal instruction was encountered",
        ),
        Message(r"cudaerrorillegalinstruction", example="cudaErrorIllegalInstruction"),
        Message(r"cuda_error_illegal_instruction", example="CUDA_ERROR_ILLEGAL_INSTRUCTION"),
    ),
    *rows(
        Kind.LAUNCH_FAILURE,
        Message(r"unspecified launch failure", example="CUDA error: unspecified launch failure"),
        Message(r"cudaerrorlaunchfailure", example="cudaErrorLaunchFailure"),
        Message(r"cuda_error_launch_failed", example="CUDA_ERROR_LAUNCH_FAILED"),
    ),
    *rows(
        Kind.DEVICE_SIDE_ASSERT,
        Message(
            r"device-side assert triggered", example="CUDA error: device-side assert triggered"
        ),
        Message(r"cudaerrorassert\b", example="cudaErrorAssert"),
        Message(r"cuda_error_assert\b", example="CUDA_ERROR_ASSERT"),
        Message(
            r"thread: ?\[[\d, ]{1,32}\],? assertion",
            example=(
                "Indexing.cu:1308: indexSelectLargeIndex: block: [3,0,0], thread:"
                " [64,0,0] Assertion `srcIndex < srcSelectDimSize` failed."
            ),
        ),
    ),
    *rows(
        Kind.CONTEXT_LOST,
        Message(
            r"invalid access of peer gpu memory",
            example="CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
        ),
        Message(
            r"the launch timed out and was terminated",
            example="CUDA error: the launch timed out and was terminated",
        ),
        Message(
            r"operation not supported on global/shared address space",
            example="CUDA error: operation not supported on global/shared address space",
        ),
        Message(
            r"tensor memory not completely freed",
            example="CUDA error: tensor memory not completely freed",
        ),
        Message(
            r"mps client has been terminated",
            example="CUDA error: the MPS client has been terminated by the server",
        ),
        Message(
            r"error has occurr?ed in external entity outside of cuda",
            example="CUDA error: an async error has occured in external entity outside of CUDA",
        ),
        Message(
            r"cuda_?error_?(?:contained|launch_?timeout|hardware_?stack_?error|invalid_?pc"
            r"|invalid_?address_?space|tensor_?memory_?leak|mps_?client_?terminated"
            r"|external_?device)\b",
            example="cudaErrorHardwareStackError",
        ),
    ),
    *rows(
        Kind.INVALID_CONFIGURATION,
        Message(
            r"invalid configuration argument", example="CUDA error: invalid configuration argument"
        ),
        Message(r"cudaerrorinvalidconfiguration", example="cudaErrorInvalidConfiguration"),
    ),
    *rows(
        Kind.OUT_OF_MEMORY,
        Message(r"cuda out of memory", example="CUDA out of memory. Tried to allocate 20.00 GiB."),
        Message(r"cudaerrormemoryallocation", example="cudaErrorMemoryAllocation"),
        Message(r"cuda_error_out_of_memory", example="CUDA_ERROR_OUT_OF_MEMORY"),
    ),
    *rows(
        Kind.DEVICE_UNAVAILABLE,
        Message(
            r"cuda-capable device(?:\(s\) is/are|s are) busy or unavailable",
            example="CUDA error: CUDA-capable device(s) is/are busy or unavailable",
        ),
        Message(r"cudaerrordevicesunavailable", example="cudaErrorDevicesUnavailable"),
        Message(
            r"no cuda-capable device is detected",
            example="CUDA error: no CUDA-capable device is detected",
        ),
        Message(r"no cuda gpus are available", example="RuntimeError: No CUDA GPUs are available"),
        Message(r"invalid device ordinal", example="CUDA error: invalid device ordinal"),
        Message(
            r"cuda_?error_?(?:no_?device|invalid_?device|device_unavailable)\b",
            example="cudaErrorNoDevice",
        ),
    ),
    *rows(
        Kind.NO_KERNEL_IMAGE,
        Message(
            r"no kernel image is available",
            example="CUDA error: no kernel image is available for execution on the device",
        ),
        Message(r"cudaerrornokernelimagefordevice", example="cudaErrorNoKernelImageForDevice"),
        Message(r"cuda_error_no_binary_for_gpu", example="CUDA_ERROR_NO_BINARY_FOR_GPU"),
    ),
    *rows(
        Kind.DRIVER_MISMATCH,
        Message(
            r"driver version is insufficient for cuda",
            example="CUDA driver version is insufficient for CUDA runtime version",
        ),
        Message(
            r"unsupported display driver / cuda driver combination",
            example="Error 803: system has unsupported display driver / cuda driver combination",
        ),
        Message(
            r"forward compatibility was attempted",
            example="Error 804: forward compatibility was attempted on non supported HW",
        ),
        Message(
            r"nvidia driver on your system is too old",
            example="The NVIDIA driver on your system is too old (found version 11040).",
        ),
        Message(
            r"ptx was compiled with an unsupported toolchain",
            example="CUDA error: the provided PTX was compiled with an unsupported toolchain.",
        ),
        Message(
            r"driver/library version mismatch",
            example="Failed to initialize NVML: Driver/library version mismatch",
        ),
        Message(
            r"api call is not supported in the installed cuda driver",
            example="Triton Error [CUDA]: API call is not supported in the installed CUDA driver",
        ),
        Message(
            r"cuda_?error_?(?:call_?requires_?newer_?driver|insufficient_?driver"
            r"|system_?driver_?mismatch|unsupported_?ptx_?version|compat_?not_?supported)",
            example="cudaErrorInsufficientDriver",
        ),
    ),
    *rows(
        Kind.FORK_AFTER_INIT,
        Message(
            r"cannot re-initialize cuda in forked subprocess",
            example="RuntimeError: Cannot re-initialize CUDA in forked subprocess.",
        ),
    ),
    *rows(
        Kind.INVALID_ARGUMENT,
        Message(r"cudaerrorinvalidvalue\b", example="cudaErrorInvalidValue"),
        Message(r"cuda_error_invalid_value\b", example="CUDA_ERROR_INVALID_VALUE"),
    ),
    *rows(
        Kind.CUDA_ERROR,
        Message(
            r"too many resources requested for launch",
            example="CUDA error: too many resources requested for launch",
        ),
        Message(
            r"found no nvidia driver on your system",
            example="RuntimeError: Found no NVIDIA driver on your system.",
        ),
        Message(
            r"torch not compiled with cuda enabled",
            example="AssertionError: Torch not compiled with CUDA enabled",
        ),
        Message(
            r"error 802: system not yet initialized",
            example="Error 802: system not yet initialized",
        ),
        Message(
            r"cuda driver initialization failed",
            example="CUDA driver initialization failed, you might not have a CUDA gpu.",
        ),
    ),
    *rows(
        Kind.HARDWARE_FAULT,
        Message(
            r"uncorrectable (?:ecc|nvlink) error",
            example="CUDA error: uncorrectable ECC error encountered",
        ),
        Message(r"cuda_?error_?(?:ecc|nvlink)_?uncorrectable", example="cudaErrorECCUncorrectable"),
    ),
    *rows(
        Kind.CUDA_ERROR,
        Message(
            r"curesult(?: error)?:? ?(?:result ?= ?|= ?)?(?P<code>[1-9]\d{0,2})\b",
            example=(
                "[torch_memory_saver.cpp] CUresult error  result=2"
                " file=csrc/core.cpp func=cu_mem_create line=104"
            ),
        ),
        Message(
            r"driver (?:api )?error(?: code)?[:=]? \(?"
            r"(?P<code>[1-9]\d{0,2})\)?(?:$| at | in |[,.] )",
            example="RuntimeError: CUDA driver error: 700",
        ),
        Message(
            r"cuda error \(?(?P<code>[1-9]\d{0,2})\)?(?:$| at | in )",
            example="CUDA error (700) at kernels.cu:31",
        ),
        codes=_RESULTS,
    ),
    *rows(
        Kind.CUDA_ERROR,
        Message(
            r"cuda unknown error - this may be due to",
            example="CUDA unknown error - this may be due to an incorrectly set up environment",
        ),
    ),
    *harmless(
        Message(
            r"failed call to cuinit",
            example=(
                "failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected"
            ),
        ),
        Message(r"curesult[ :=]{1,3}0\b", example="CUresult: 0"),
        Message(
            r"uncorrectable ecc error(?:s| count) ?: 0", example="Uncorrectable ECC errors : 0"
        ),
        Message(
            r"may not be an issue",
            example=(
                "[torch_memory_saver.cpp] cuMemCreate CUDA_ERROR_OUT_OF_MEMORY (may"
                " not be an issue e.g. torch allocator will free cache and retry)"
            ),
        ),
        Message(
            r"will (?:free (?:the )?cache and )?retry",
            example="[c10d] The server socket on [n0]:29500 has timed out, will retry.",
        ),
    ),
]
