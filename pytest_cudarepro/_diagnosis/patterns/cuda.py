"""CUDA's runtime and driver. Many libraries print CUDA's message inside their own."""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import harmless, rows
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
    **dict.fromkeys((226, 702, 714, 717, 718, 911), Kind.CONTEXT_LOST),
}
"""The values of `CUresult`."""

TABLE = [
    *rows(
        Kind.ILLEGAL_MEMORY_ACCESS,
        r"an illegal memory access was",
        r"memory access was encountered",
        r"cudaerrorillegaladdress",
        r"cuda_error_illegal_address",
    ),
    *rows(Kind.MISALIGNED_ADDRESS, r"cudaerrormisalignedaddress", r"cuda_error_misaligned_address"),
    *rows(
        Kind.ILLEGAL_INSTRUCTION,
        r"an illegal instruction was",
        r"cudaerrorillegalinstruction",
        r"cuda_error_illegal_instruction",
    ),
    *rows(
        Kind.LAUNCH_FAILURE,
        r"unspecified launch failure",
        r"cudaerrorlaunchfailure",
        r"cuda_error_launch_failed",
    ),
    *rows(
        Kind.DEVICE_SIDE_ASSERT,
        r"device-side assert triggered",
        r"cudaerrorassert\b",
        r"cuda_error_assert\b",
        r"thread: ?\[[\d, ]{1,32}\],? assertion",
    ),
    *rows(
        Kind.CONTEXT_LOST,
        r"invalid access of peer gpu memory",
        r"the launch timed out and was terminated",
        r"operation not supported on global/shared address space",
        r"tensor memory not completely freed",
        r"mps client has been terminated",
        r"error has occurr?ed in external entity outside of cuda",
        r"cuda_?error_?(?:contained|launch_?timeout|hardware_?stack_?error|invalid_?pc"
        r"|invalid_?address_?space|tensor_?memory_?leak|mps_?client_?terminated|external_?device)\b",
    ),
    *rows(
        Kind.INVALID_CONFIGURATION,
        r"invalid configuration argument",
        r"cudaerrorinvalidconfiguration",
    ),
    *rows(
        Kind.OUT_OF_MEMORY,
        r"cuda out of memory",
        r"cudaerrormemoryallocation",
        r"cuda_error_out_of_memory",
    ),
    *rows(
        Kind.DEVICE_UNAVAILABLE,
        r"cuda-capable device(?:\(s\) is/are|s are) busy or unavailable",
        r"cudaerrordevicesunavailable",
        r"no cuda-capable device is detected",
        r"no cuda gpus are available",
        r"invalid device ordinal",
        r"cuda_?error_?(?:no_?device|invalid_?device|device_unavailable)\b",
    ),
    *rows(
        Kind.NO_KERNEL_IMAGE,
        r"no kernel image is available",
        r"cudaerrornokernelimagefordevice",
        r"cuda_error_no_binary_for_gpu",
    ),
    *rows(
        Kind.DRIVER_MISMATCH,
        r"driver version is insufficient for cuda",
        r"unsupported display driver / cuda driver combination",
        r"forward compatibility was attempted",
        r"nvidia driver on your system is too old",
        r"ptx was compiled with an unsupported toolchain",
        r"driver/library version mismatch",
        r"api call is not supported in the installed cuda driver",
        r"cuda_?error_?(?:call_?requires_?newer_?driver|insufficient_?driver|system_?driver_?mismatch"
        r"|unsupported_?ptx_?version|compat_?not_?supported)",
    ),
    *rows(
        Kind.FORK_AFTER_INIT,
        r"cannot re-initialize cuda in forked subprocess",
    ),
    *rows(Kind.INVALID_ARGUMENT, r"cudaerrorinvalidvalue\b", r"cuda_error_invalid_value\b"),
    *rows(
        Kind.CUDA_ERROR,
        r"too many resources requested for launch",
        r"found no nvidia driver on your system",
        r"torch not compiled with cuda enabled",
        r"cuda driver initialization failed",
    ),
    *rows(
        Kind.HARDWARE_FAULT,
        r"uncorrectable (?:ecc|nvlink) error",
        r"cuda_?error_?(?:ecc|nvlink)_?uncorrectable",
    ),
    *rows(
        Kind.CUDA_ERROR,
        r"curesult(?: error)?:? ?(?:result ?= ?|= ?)?(?P<code>[1-9]\d{0,2})\b",
        r"driver (?:api )?error(?: code)?[:=]? \(?(?P<code>[1-9]\d{0,2})\)?(?:$| at | in |[,.] )",
        codes=_RESULTS,
    ),
    *rows(Kind.CUDA_ERROR, r"cuda unknown error - this may be due to"),
    *harmless(
        r"failed call to cuinit",
        r"curesult[ :=]{1,3}0\b",
        r"uncorrectable ecc error(?:s| count) ?: 0",
        r"may not be an issue",
        r"will (?:free (?:the )?cache and )?retry",
    ),
]
