"""The one classifier: which kind of error a line of text reports."""

from __future__ import annotations

import re

from pytest_cudarepro._kinds import Kind

MAX_LINE = 4096
"""Longer lines are read in pieces, which bounds the work of every pattern."""

# Many libraries print CUDA's message inside their own, so the message is what is matched.
_MESSAGES = {
    Kind.SANITIZER_FINDING: (
        r"={9} (?:(?:invalid|uninitialized) _{0,2}(?:global|shared|local)|host api uninit"
        r"|barrier error|leaked \d"
        r"|(?:\w{1,9}: )?(?:race reported|potential \w{3} hazard)|warpgroup mma)",
        r"csan detected a possible data race",
        r"cudasanitizererrors?: ",
    ),
    Kind.ILLEGAL_MEMORY_ACCESS: (
        r"an illegal memory access was",
        r"memory access was encountered",
        r"cudaerrorillegaladdress",
        r"cuda_error_illegal_address",
    ),
    Kind.MISALIGNED_ADDRESS: (r"cudaerrormisalignedaddress", r"cuda_error_misaligned_address"),
    Kind.ILLEGAL_INSTRUCTION: (
        r"an illegal instruction was",
        r"cudaerrorillegalinstruction",
        r"cuda_error_illegal_instruction",
    ),
    Kind.LAUNCH_FAILURE: (
        r"unspecified launch failure",
        r"cudaerrorlaunchfailure",
        r"cuda_error_launch_failed",
    ),
    Kind.DEVICE_SIDE_ASSERT: (
        r"device-side assert triggered",
        r"cudaerrorassert\b",
        r"cuda_error_assert\b",
        r"thread: ?\[[\d, ]{1,32}\],? assertion",
    ),
    Kind.INVALID_CONFIGURATION: (
        r"invalid configuration argument",
        r"cudaerrorinvalidconfiguration",
    ),
    Kind.OUT_OF_MEMORY: (
        r"cuda out of memory",
        r"cudaerrormemoryallocation",
        r"cuda_error_out_of_memory",
    ),
    Kind.DEVICE_UNAVAILABLE: (
        r"cuda-capable device(?:\(s\) is/are|s are) busy or unavailable",
        r"cudaerrordevicesunavailable",
    ),
    Kind.NO_KERNEL_IMAGE: (
        r"no kernel image is available",
        r"cudaerrornokernelimagefordevice",
        r"cuda_error_no_binary_for_gpu",
    ),
    Kind.DRIVER_MISMATCH: (
        r"driver version is insufficient for cuda",
        r"unsupported display driver / cuda driver combination",
        r"forward compatibility was attempted",
        r"nvidia driver on your system is too old",
        r"ptx was compiled with an unsupported toolchain",
        r"driver/library version mismatch",
    ),
    Kind.FORK_AFTER_INIT: (r"cannot re-initialize cuda in forked subprocess",),
    Kind.INVALID_ARGUMENT: (r"cudaerrorinvalidvalue\b", r"cuda_error_invalid_value\b"),
    Kind.CUBLAS_ERROR: (r"cublas_?status_?(?!success)[a-z]{4}", r"cublas(?:lt)? error:"),
    Kind.CUDNN_ERROR: (r"cudnn_?status_?(?!success)[a-z]{3}", r"cudnn (?:frontend )?error:"),
    Kind.COLLECTIVE_TIMEOUT: (
        r"watchdog caught collective operation timeout",
        r"timed out waiting \d{1,12}ms for",
        r"wait timeout after \d",
        r"error: wait timeout",
        r"timed out after \d{1,12} seconds waiting for clients",
        r"client socket has timed out after",
        r"failed to pass monitoredbarrier",
        r"nccltimeout",
    ),
    Kind.PEER_LOST: (
        r"connection closed by (?:remote )?peer",
        r"(?:read error|gloo|nccl|socket|distnetworkerror|tcpstore).{0,300}connection reset by",
        r"(?:gloo|distnetworkerror).{0,300}broken pipe",
        r"remote process exited or there was a network error",
        r"ncclremoteerror",
        r"failed to recv, got 0 bytes",
    ),
    Kind.CUDA_ERROR: (
        r"invalid access of peer gpu memory",
        r"the launch timed out and was terminated",
        r"uncorrectable (?:ecc|nvlink) error",
        r"too many resources requested for launch",
        r"no cuda-capable device is detected",
        r"no cuda gpus are available",
        r"found no nvidia driver on your system",
        r"torch not compiled with cuda enabled",
        r"cuda driver initialization failed",
    ),
    Kind.NCCL_ERROR: (
        r"nccl error(?: in\b|:| \d)",
        r"\bnccl(?:unhandledcudaerror|systemerror|internalerror|invalidargument|invalidusage)\b",
        r"duplicate gpu detected",
        r"multiple ranks (?:detected|are) using the same gpu",
        r"processgroupnccl is only supported with gpus",
    ),
}
_PATTERNS = {kind: re.compile("|".join(patterns)) for kind, patterns in _MESSAGES.items()}

# These phrases are everyday English, and count only where the line says that CUDA said them.
_SAID_BY_CUDA = re.compile(
    r"cuda[ _]?(?:runtime |driver |kernel |api )?(?:error|failure)|error \[cuda\]|cudasuccess"
    r"|\bcu(?:da[a-z]|mem|launch|ctx|module|stream|ipc).{0,200}failed|\.cuh?\b.{0,200}failed"
    r"|failed with error code"
)
_EVERYDAY = {
    "misaligned address": Kind.MISALIGNED_ADDRESS,
    "out of memory": Kind.OUT_OF_MEMORY,
    "invalid argument": Kind.INVALID_ARGUMENT,
    "initialization error": Kind.FORK_AFTER_INIT,
}
_OTHER_MESSAGES = re.compile(
    "invalid (?:device ordinal|device function|resource handle|program counter)|unknown error"
    "|operation not (?:permitted|supported)|previous error during capture|hardware stack error"
    "|stub library|system not yet initialized|mps client has been terminated|not completely freed"
)
_ANY_CUDA_ERROR = re.compile(
    r"cuda (?:runtime |driver )?error ?(?::|\(.{1,200}\):) ?(?!no error)\S"
    r"|cuda failure (?:\d{1,4} )?'|error \[cuda\]|== cudasuccess \(\d|cudaerror: "
)
# For a message that the end of a paste, or another rank's output, has cut short.
_WHOLE_MESSAGES = {
    "an illegal memory access was encountered": Kind.ILLEGAL_MEMORY_ACCESS,
    "an illegal instruction was encountered": Kind.ILLEGAL_INSTRUCTION,
    "device-side assert triggered": Kind.DEVICE_SIDE_ASSERT,
    "unspecified launch failure": Kind.LAUNCH_FAILURE,
    "invalid configuration argument": Kind.INVALID_CONFIGURATION,
    "cuda-capable device(s) is/are busy or unavailable": Kind.DEVICE_UNAVAILABLE,
    "no kernel image is available": Kind.NO_KERNEL_IMAGE,
    **_EVERYDAY,
}
_NOT_AN_ERROR = re.compile(r"nccl info|search for .?cudaerror")
_CUT_IN = re.compile(r"(?:runtime|accelerator|backend|memory)error: |cuda error: |nccl warn ")
_LIBRARY_KINDS = (Kind.CUBLAS_ERROR, Kind.CUDNN_ERROR)


def classify_line(line: str) -> Kind | None:
    text = " ".join(line[:MAX_LINE].lower().split())
    if harmless := _NOT_AN_ERROR.search(text):
        # Another process may have printed its error into the middle of the line.
        error = _CUT_IN.search(text, harmless.end())
        return classify_line(text[error.start() :]) if error else None
    kind = next((kind for kind, pattern in _PATTERNS.items() if pattern.search(text)), None)
    if kind in _LIBRARY_KINDS and "userwarning: " in text:  # torch falls back on another kernel
        return None
    if kind and (kind.is_cuda or kind in _LIBRARY_KINDS or kind is Kind.SANITIZER_FINDING):
        return kind
    if cue := _SAID_BY_CUDA.search(text):
        for phrase, meaning in _EVERYDAY.items():
            if phrase in text[cue.start() :]:
                return meaning
        if _OTHER_MESSAGES.search(text, cue.start()):
            return Kind.CUDA_ERROR
        squeezed = text[cue.start() :].replace(" ", "")  # as some pastes are
        for phrase, meaning in _WHOLE_MESSAGES.items():
            if phrase.replace(" ", "") in squeezed:
                return meaning
    if not _ANY_CUDA_ERROR.search(text):
        return kind
    start = text.rpartition("error: ")[2]
    fitting = [kind for whole, kind in _WHOLE_MESSAGES.items() if whole.startswith(start)]
    return fitting[0] if len(fitting) == 1 and len(start) >= 10 else Kind.CUDA_ERROR


def is_vague(line: str) -> bool:
    """Whether a line that reads as `cuda-error` has none of CUDA's messages, as prose may not."""
    text = line.lower()
    return not (_PATTERNS[Kind.CUDA_ERROR].search(text) or _OTHER_MESSAGES.search(text))


def classify(text: str) -> tuple[Kind, str] | None:
    """The cause among the errors in an exception's message or a rank's output, and its line."""
    lines = dict.fromkeys(text.splitlines())
    found = [(kind, line.strip()) for line in lines if (kind := classify_line(line))]
    if not found:
        return None
    return found[cause_among([kind for kind, _ in found])]


def cause_among(kinds: list[Kind]) -> int:
    """The position of the cause among the errors of one process, given in order."""
    context_lost = any(kind.loses_context for kind in kinds)

    def distance_from_cause(kind: Kind) -> int:
        if kind is Kind.SANITIZER_FINDING:
            return 0
        if kind in _LIBRARY_KINDS:  # the library is only the first to meet a lost context
            return 2 if context_lost else 1
        if kind.is_cuda:
            return 1
        # Within one process, an NCCL error wraps the timeout or lost peer that it names.
        return {Kind.COLLECTIVE_TIMEOUT: 3, Kind.PEER_LOST: 4, Kind.NCCL_ERROR: 5}.get(kind, 6)

    return min(range(len(kinds)), key=lambda position: distance_from_cause(kinds[position]))
