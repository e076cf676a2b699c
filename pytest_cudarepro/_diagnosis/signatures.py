"""The one classifier: which kind of error a line of text reports."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from pytest_cudarepro._diagnosis.patterns import (
    c10d,
    cuda,
    driver,
    engines,
    launchers,
    libraries,
    nccl,
    processes,
    schedulers,
)
from pytest_cudarepro._diagnosis.patterns.row import MessagePattern, Source
from pytest_cudarepro._facts.kinds import Kind

MAX_LINE = 4096
"""Longer lines are read in pieces, which bounds the work of every pattern."""

_SPEAKERS = (cuda, libraries, driver, nccl, c10d, schedulers, launchers, engines, processes)
PATTERNS = [row for speaker in _SPEAKERS for row in speaker.TABLE]
_PRECEDENCE = (
    *(Kind.SANITIZER_FINDING, Kind.HARDWARE_FAULT, Kind.ILLEGAL_MEMORY_ACCESS),
    *(Kind.MISALIGNED_ADDRESS, Kind.ILLEGAL_INSTRUCTION, Kind.LAUNCH_FAILURE),
    *(Kind.DEVICE_SIDE_ASSERT, Kind.CONTEXT_LOST, Kind.INVALID_CONFIGURATION),
    *(Kind.HOST_OUT_OF_MEMORY, Kind.OUT_OF_MEMORY, Kind.DEVICE_UNAVAILABLE, Kind.NO_KERNEL_IMAGE),
    *(Kind.DRIVER_MISMATCH, Kind.FORK_AFTER_INIT, Kind.INVALID_ARGUMENT),
    *(Kind.CUBLAS_ERROR, Kind.CUDNN_ERROR, Kind.STOPPED, Kind.RENDEZVOUS_ERROR, Kind.HANG),
    *(Kind.COLLECTIVE_TIMEOUT, Kind.PEER_LOST, Kind.CUDA_ERROR, Kind.NCCL_ERROR),
    *(Kind.EXCEPTION, Kind.CRASH, None),
)
"""Where one line has the wordings of several kinds. The later ones tend to wrap the earlier."""
_SIGNALS = {
    name.lower(): number.name
    for number in signal.Signals
    for name in (number.name, number.name[3:], str(number.value), signal.strsignal(number) or "")
}

# These phrases are everyday English, and count only where the line says that CUDA said them.
_SAID_BY_CUDA = re.compile(
    r"cuda[ _]?(?:runtime |driver |kernel |api )?(?:error|failure)|error \[cuda\]|cudasuccess"
    r"|\bcu(?:da[a-z]|mem|launch|ctx|module|stream|ipc).{0,200}failed|\.cuh?\b.{0,200}failed"
    r"|failed with error code"
)
_EVERYDAY = {
    "misaligned address": Kind.MISALIGNED_ADDRESS,
    "hardware stack error": Kind.CONTEXT_LOST,
    "invalid program counter": Kind.CONTEXT_LOST,
    "out of memory": Kind.OUT_OF_MEMORY,
    "invalid argument": Kind.INVALID_ARGUMENT,
    "initialization error": Kind.FORK_AFTER_INIT,
}
_OTHER_MESSAGES = re.compile(
    "invalid (?:device ordinal|device function|resource handle)|unknown error"
    "|operation not (?:permitted|supported)|previous error during capture"
    "|stub library|system not yet initialized"
)
_ANY_CUDA_ERROR = re.compile(
    r"cuda (?:runtime |driver )?error ?(?::|\(.{1,200}\):) ?(?!no error)\S"
    r"|cuda failure (?:\d{1,4} )?'|error \[cuda\]|== cudasuccess \(\d"
    # ncclUnhandledCudaError only wraps the error that a later line, or a warning, names.
    r"|(?<!ncclunhandled)cudaerror: "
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
_OF_THE_GROUP = (
    Kind.RENDEZVOUS_ERROR,
    Kind.COLLECTIVE_TIMEOUT,
    Kind.HANG,
    Kind.PEER_LOST,
    Kind.NCCL_ERROR,
    Kind.STOPPED,
)

CUES = ("error", "failure", "failed", "cudasuccess")
"""A line that no row knows has one of these, if it is to be read as an error of CUDA's."""


@dataclass(frozen=True)
class Reading:
    """What one line says."""

    kind: Kind | None
    source: Source = Source.OWN
    signal: str = ""
    ends_run: bool = False
    parts: Mapping[str, str] = field(default_factory=dict)
    """The named groups of its wording."""
    words: str = ""
    """The part of the line that has told its kind, in lower case."""
    is_vague: bool = False
    """It mentions a CUDA error, but has none of CUDA's messages, as prose may not."""


def read_line(line: str) -> Reading | None:
    text = " ".join(line[:MAX_LINE].lower().split())
    if harmless := _NOT_AN_ERROR.search(text):
        # Another process may have printed its error into the middle of the line.
        error = _CUT_IN.search(text, harmless.end())
        return error and read_line(text[error.start() :])
    found = list(_readings(text))
    best = min(found, key=_precedence, default=None)
    kind = best.kind if best else None
    if not (kind and kind.loses_context) or kind is Kind.HARDWARE_FAULT:
        for each in found:
            if each.source is Source.HARMLESS:
                return each
    if kind in _LIBRARY_KINDS and "userwarning: " in text:  # torch falls back on another kernel
        return None
    if kind and (kind.is_cuda or kind in (*_LIBRARY_KINDS, Kind.SANITIZER_FINDING)):
        closer = _said_by_cuda(text) if kind is Kind.CUDA_ERROR else None
        return closer if closer and closer.kind is not kind else best
    return _said_by_cuda(text) or best


def _precedence(reading: Reading) -> tuple[bool, bool, int]:
    return (
        reading.kind is None,
        reading.source is Source.INDIRECT,
        _PRECEDENCE.index(reading.kind),
    )


@cache
def _by_keyword() -> dict[str, list[tuple[int, MessagePattern]]]:
    table: dict[str, list[tuple[int, MessagePattern]]] = {}
    for position, row in enumerate(PATTERNS):
        table.setdefault(row.keyword, []).append((position, row))
    return table


def _readings(text: str) -> Iterator[Reading]:
    table = _by_keyword()
    for _, row in sorted(each for word in filter(text.__contains__, table) for each in table[word]):
        if found := row.regex.search(text):
            parts = {name: part for name, part in found.groupdict().items() if part}
            kind = row.codes.get(int(parts.get("code", 0)), row.kind)
            name = (
                _SIGNALS.get(parts.get("signal", "").strip(), row.signal)
                if "signal" in parts
                else row.signal
            )
            reading = Reading(kind, row.source, name, row.ends_run, parts, found[0])
            # That is how launchers end the peers of a rank that has failed.
            is_echo = kind is Kind.CRASH and name in ("SIGTERM", "SIGINT", "SIGHUP")
            yield replace(reading, kind=None) if is_echo else reading


def _said_by_cuda(text: str) -> Reading | None:
    if cue := _SAID_BY_CUDA.search(text):
        for phrase, meaning in _EVERYDAY.items():
            if phrase in text[cue.start() :]:
                return Reading(meaning, words=phrase)
        if other := _OTHER_MESSAGES.search(text, cue.start()):
            return Reading(Kind.CUDA_ERROR, words=other[0])
        squeezed = text[cue.start() :].replace(" ", "")  # as some pastes are
        for phrase, meaning in _WHOLE_MESSAGES.items():
            if phrase.replace(" ", "") in squeezed:
                return Reading(meaning)
    if not _ANY_CUDA_ERROR.search(text):
        return None
    start = text.rpartition("error: ")[2]
    fitting = [kind for whole, kind in _WHOLE_MESSAGES.items() if whole.startswith(start)]
    if len(fitting) == 1 and len(start) >= 10:
        return Reading(fitting[0])
    return Reading(Kind.CUDA_ERROR, is_vague=True)


def classify(text: str) -> tuple[Kind, str] | None:
    """The cause among the errors in an exception's message or a rank's output, and its line.

    How the process has ended is known already, so only what it says of the reason counts.
    """
    found = [
        (reading.kind, line.strip())
        for line in dict.fromkeys(text.splitlines())
        if (reading := read_line(line))
        and reading.source is not Source.INDIRECT
        and reading.kind
        and reading.kind not in (Kind.CRASH, Kind.EXCEPTION)
    ]
    return found[cause_among([kind for kind, _ in found])] if found else None


def reports_a_wait(line: str) -> bool:
    """Whether the line says that its process has waited in vain, although its kind does not."""
    reading = read_line(line)
    return reading is not None and reading.source is Source.WAITING


def cause_among(kinds: list[Kind]) -> int:
    """The position of the cause among the errors of one process, given in order."""
    context_lost = any(kind.loses_context for kind in kinds)

    def distance_from_cause(kind: Kind) -> int:
        if kind in (Kind.SANITIZER_FINDING, Kind.HARDWARE_FAULT):
            return 0
        if kind in _LIBRARY_KINDS:  # the library is only the first to meet a lost context
            return 2 if context_lost else 1
        if kind.is_cuda or kind is Kind.HOST_OUT_OF_MEMORY:
            return 1
        # Within one process, an NCCL error wraps the timeout or lost peer that it names.
        return 3 + [*_OF_THE_GROUP, kind].index(kind)

    return min(range(len(kinds)), key=lambda position: distance_from_cause(kinds[position]))
