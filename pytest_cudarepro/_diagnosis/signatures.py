"""The one classifier: which kind of error a line of text reports."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

from pytest_cudarepro._diagnosis.patterns import (
    c10d,
    core_dumps,
    cuda,
    driver,
    engines,
    launchers,
    libraries,
    nccl,
    processes,
    rocm,
    schedulers,
    xla,
)
from pytest_cudarepro._diagnosis.patterns.row import MessagePattern, Source
from pytest_cudarepro._facts.kinds import Kind

MAX_LINE = 4096
"""Longer lines are read in pieces, which bounds the work of every pattern."""

PATTERNS = [
    *cuda.TABLE,
    *libraries.TABLE,
    *driver.TABLE,
    *core_dumps.TABLE,
    *rocm.TABLE,
    *xla.TABLE,
    *nccl.TABLE,
    *c10d.TABLE,
    *schedulers.TABLE,
    *launchers.TABLE,
    *engines.TABLE,
    *processes.TABLE,
]
"""Of two rows with one kind that match a line, the earlier counts."""
CUES = ("error", "failure", "failed", "cudasuccess")
"""A line that no row knows has one of these, if it is to be read as an error of CUDA's."""

_PRECEDENCE = (*Kind, None)
_SIGNALS_OF_LAUNCHERS = ("SIGTERM", "SIGINT", "SIGHUP")
"""With these, launchers end the peers of a rank that has failed."""

# These phrases are everyday English, and count only where the line says that CUDA said them.
_SAID_BY_CUDA = re.compile(
    r"(?:cuda|\bhip)[ _]?(?:runtime |driver |kernel |api )?(?:error|failure)|error \[(?:cuda|hip)\]"
    r"|\bcu(?:da[a-z]|mem|launch|ctx|module|stream|ipc).{0,200}failed|\.cuh?\b.{0,200}failed"
    r"|failed with error code|cudasuccess|cudagetdevicecount\(\)\. did"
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
    r"(?:cuda|\bhip) (?:runtime |driver )?error ?(?::|\(.{1,200}\):|(?:in|at) \S+:\d+ ?:) ?"
    r"(?!no error)\S|cuda failure (?:\d{1,4} )?'|error \[(?:cuda|hip)\]|== cudasuccess \(\d"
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
_SHORTEST_START = 10
"""Fewer characters than these do not tell which message has been cut short."""
_NOT_AN_ERROR = re.compile(r"nccl info|search for .?(?:cuda|hip)error")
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
"""Of these errors in one process, each tends to wrap those before it."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What one line says."""

    kind: Kind | None
    source: Source = Source.OWN
    signal: str = ""
    ends_run: bool = False
    parts: Mapping[str, str] = field(default_factory=dict)
    """The named groups of the pattern that it matches."""
    words: str = ""
    """The part of the line that has told its kind, in lower case."""
    is_vague: bool = False
    """It mentions a CUDA error, but has none of CUDA's messages, as prose may not."""


def read_line(line: str) -> Reading | None:
    """What the line says, or None if it says nothing of a failure."""
    text = normalised(line)
    chatter = _NOT_AN_ERROR.search(text)
    if chatter:
        # Another process may have printed its error into the middle of the line.
        error = _CUT_IN.search(text, chatter.end())
        if error is None:
            return None
        return read_line(text[error.start() :])

    readings = [_reading_of(row, match) for row, match in matching_rows(text)]
    if not readings:
        return _said_by_cuda(text)
    best = min(readings, key=_precedence)
    if _may_be_harmless(best.kind):
        for reading in readings:
            if reading.source is Source.HARMLESS:
                return reading

    if best.kind in _LIBRARY_KINDS and "userwarning: " in text:
        # torch only warns where it can fall back on another kernel.
        return None
    if _is_precise(best.kind):
        return best
    by_cuda = _said_by_cuda(text)
    if by_cuda is None or by_cuda.kind is best.kind:
        return best
    return by_cuda


def normalised(line: str) -> str:
    """The line as patterns see it: in lower case, and with single spaces."""
    return " ".join(line[:MAX_LINE].lower().split())


def matching_rows(text: str) -> Iterator[tuple[MessagePattern, re.Match[str]]]:
    """The rows that match a normalised line, in the order of `PATTERNS`."""
    positions_by_keyword = _positions_by_keyword()
    positions = []
    for keyword in filter(text.__contains__, positions_by_keyword):
        positions += positions_by_keyword[keyword]
    for position in sorted(positions):
        row = PATTERNS[position]
        match = row.regex.search(text)
        if match:
            yield row, match


@cache
def _positions_by_keyword() -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, row in enumerate(PATTERNS):
        positions.setdefault(row.keyword, []).append(position)
    return positions


@cache
def _signal_names() -> dict[str, str]:
    """`SIGSEGV` for each of `sigsegv`, `segv`, `11` and `segmentation fault`, and so on."""
    names = {}
    for number in signal.Signals:
        spellings = [number.name, number.name.removeprefix("SIG"), str(number.value)]
        description = signal.strsignal(number)
        if description:
            spellings.append(description)
        for spelling in spellings:
            names[spelling.lower()] = number.name
    return names


def _reading_of(row: MessagePattern, match: re.Match[str]) -> Reading:
    parts = {name: part for name, part in match.groupdict().items() if part}
    kind = row.kind
    if "code" in parts:
        kind = row.codes.get(int(parts["code"]), row.kind)
    signal_name = row.signal
    if "signal" in parts:
        signal_name = _signal_names().get(parts["signal"].strip(), row.signal)
    if kind is Kind.CRASH and signal_name in _SIGNALS_OF_LAUNCHERS:
        kind = None
    return Reading(
        kind=kind,
        source=row.source,
        signal=signal_name,
        ends_run=row.ends_run,
        parts=parts,
        words=match[0],
    )


def _precedence(reading: Reading) -> tuple[bool, bool, int]:
    """The lowest wins, where one line matches several rows."""
    return (
        reading.kind is None,
        reading.source is Source.INDIRECT,
        _PRECEDENCE.index(reading.kind),
    )


def _may_be_harmless(kind: Kind | None) -> bool:
    """No program recovers from a lost context, but tools list hardware faults with a count of 0."""
    if kind is None or kind is Kind.HARDWARE_FAULT:
        return True
    return not kind.loses_context


def _is_precise(kind: Kind | None) -> bool:
    """Whether the kind stands, even if the line also quotes one of CUDA's messages."""
    if kind is None or kind is Kind.CUDA_ERROR:
        return False
    return kind.is_cuda or kind in _LIBRARY_KINDS or kind is Kind.SANITIZER_FINDING


def _said_by_cuda(text: str) -> Reading | None:
    """An error of CUDA's that no row can know, because its words are everyday ones or damaged."""
    cue = _SAID_BY_CUDA.search(text)
    if cue:
        reading = _known_message(text[cue.start() :])
        if reading:
            return reading
    if not _ANY_CUDA_ERROR.search(text):
        return None
    start = text.rpartition("error: ")[2]
    fitting = [kind for whole, kind in _WHOLE_MESSAGES.items() if whole.startswith(start)]
    if len(fitting) == 1 and len(start) >= _SHORTEST_START:
        return Reading(kind=fitting[0])
    return Reading(kind=Kind.CUDA_ERROR, is_vague=True)


def _known_message(text: str) -> Reading | None:
    for phrase, kind in _EVERYDAY.items():
        if phrase in text:
            return Reading(kind=kind, words=phrase)
    other = _OTHER_MESSAGES.search(text)
    if other:
        return Reading(kind=Kind.CUDA_ERROR, words=other[0])
    # Some pastes have lost their spaces.
    squeezed = text.replace(" ", "")
    for phrase, kind in _WHOLE_MESSAGES.items():
        if phrase.replace(" ", "") in squeezed:
            return Reading(kind=kind)
    return None


def classify(text: str) -> tuple[Kind, str] | None:
    """The cause among the errors in an exception's message or a rank's output, and its line.

    How the process has ended is known already, so only what it says of the reason counts.
    """
    kinds: list[Kind] = []
    lines = []
    for line in dict.fromkeys(text.splitlines()):
        reading = read_line(line)
        if reading is None or reading.source is Source.INDIRECT:
            continue
        if reading.kind is None or reading.kind in (Kind.CRASH, Kind.EXCEPTION):
            continue
        kinds.append(reading.kind)
        lines.append(line.strip())
    if not kinds:
        return None
    position = cause_among(kinds)
    return kinds[position], lines[position]


def reports_a_wait(line: str) -> bool:
    """Whether the line says that its process has waited in vain, although its kind does not."""
    reading = read_line(line)
    return reading is not None and reading.source is Source.WAITING


def cause_among(kinds: list[Kind]) -> int:
    """The position of the cause among the errors of one process, given in order."""
    context_lost = any(kind.loses_context for kind in kinds)
    distances = [_distance_from_cause(kind, context_lost=context_lost) for kind in kinds]
    return distances.index(min(distances))


def _distance_from_cause(kind: Kind, *, context_lost: bool) -> int:
    if kind in (Kind.SANITIZER_FINDING, Kind.HARDWARE_FAULT):
        return 0
    if kind in _LIBRARY_KINDS and context_lost:
        # The library is only the first to meet the lost context.
        return 2
    if kind in _LIBRARY_KINDS or kind.is_cuda or kind is Kind.HOST_OUT_OF_MEMORY:
        return 1
    if kind in _OF_THE_GROUP:
        return 3 + _OF_THE_GROUP.index(kind)
    return 3 + len(_OF_THE_GROUP)
