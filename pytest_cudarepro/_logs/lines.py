"""One line of a log: whose it is, what it says under its prefixes, and whether it is an error."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._diagnosis.signatures import Reading, read_line
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs import labels
from pytest_cudarepro._logs.labels import RankLabel
from pytest_cudarepro._util.text import without_colour

# Where a progress bar ends, or one rank cuts into another's line.
_BREAK = re.compile(r"\r|(?=\[rank ?\d{1,6}\] ?:)")
_BAR = re.compile(
    r"\d{1,3}%\|[^|]{0,400}\|[^\[\]]{0,40}\[[^\[\]]{0,300}\]|\d+\w{1,6} \[\d\d:[^\[\]]{0,300}\]"
)
_PREFIX = re.compile(
    r"\s+|>|E\s+|\([^()]{0,120}\bpid=\d{1,9}[^()]{0,80}\)|\[[^\[\]]{0,160}\](?:<std\w{3}>)?:?"
    r"|(?:ERROR|WARNING|INFO|CRITICAL|DEBUG)\b(?! SUMMARY):?|[IWEF]\d{4} [\d:. ]{8,40}\S{1,120}\]"
    r"|\d{2,4}[-/:]\d\d[-/:\dT.,Z+]{0,30}|\d{1,3}%\|[^|]{0,400}\|[^\[]{0,40}|[|│] "
)
_PID = re.compile(r"\bpid=(\d{1,9})")
_FRAME = re.compile(r'File "[^"]{1,400}", line \d')
_CODE = re.compile(
    r"(?:#(?!\d)|raise |assert |if |elif |except |echo |grep |print\(|logger\.\w+\()"
    r"|(?:case [\w:]+:|return [\w\"(]|// )"
    r'|[rf]?"[^"]*"[,)]*$'
    # A line of a diff, or of C.
    r"|[-+](?![-+]).*(?:_STATUS_|cudaError|CUDA_ERROR_)(?!.*\) when calling)"
    r"|(?!\w+Error)(?!what).*(?:_STATUS_|cudaError|CUDA_ERROR_).*[;{]$"
)
# Notebooks and rich show the numbered source around each frame.
_NUMBERED = re.compile(r"(?:-+> *|❱ *)\d{1,5} |\d{1,5} (?:  |│|raise |assert )")
_TRAILING_COMMENT = re.compile(r"\s#[\sA-Za-z]")
_EXCEPTION = re.compile(
    r"(?:\w{1,60}\.){0,9}\w{0,60}(?:Error|Exception)(?:\(\w{1,60}\))?(?::|$)"
    r"|(?:[a-z_]\w{0,60}\.){1,9}[A-Z]\w{0,60}: "
)


@dataclass(frozen=True)
class LogMessage:
    """What one process put on one line."""

    whole: str
    body: str
    label: RankLabel | None
    pid: str
    """As Ray's and vLLM's prefixes give it."""
    is_raised: bool = False
    """It ends a traceback, though its class has no usual name."""

    @property
    def is_code(self) -> bool:
        return bool(_CODE.match(self.body) or _NUMBERED.match(self.body))

    @property
    def is_exception(self) -> bool:
        return self.is_raised or bool(_EXCEPTION.match(self.body))


def split(line: str, *, has_task_numbers: bool = False) -> Iterator[LogMessage]:
    # A no-break space in Latin-1 has been decoded as U+FFFD.
    spaced = re.sub("[\xa0\ufffd]", " ", without_colour(line))
    task, spaced = labels.without_task_number(spaced) if has_task_numbers else (None, spaced)
    for part in _BREAK.split(spaced):
        start = _past_prefixes(part, 0)
        pids = _PID.findall(part, 0, start)
        if bar := _BAR.search(part, start, start + 1000):
            start = _past_prefixes(part, bar.end()) if part[bar.end() :].strip() else start
        if body := _TRAILING_COMMENT.split(part[start:], 1)[0].strip():
            whole = part[: part.index(body, start) + len(body)]
            yield LogMessage(whole, body, labels.label_of(part) or task, pids[-1] if pids else "")


def _past_prefixes(text: str, start: int) -> int:
    while prefix := _PREFIX.match(text, start):
        start = prefix.end()
    return start


def quotes_source(message: LogMessage, line_before: str) -> bool:
    """Whether this is the line of code that a traceback shows under a frame."""
    if not _FRAME.search(line_before) or message.is_exception:
        return False
    # Another process may have cut in between the two; code would have the message in quotes.
    return not _has_kind(re.sub(r"\"[^\"]*\"?|'[^']*'?", "", message.body)) and (
        "failure" not in message.body or "(" in message.body.partition("failure")[0]
    )


def only_in_a_string(message: LogMessage, reading: Reading) -> bool:
    """Unlike code, such a line may be all there is of a real error, so it is kept in reserve."""
    return (
        '"' in message.body
        and not message.is_exception
        and reading.source is Source.OWN
        and not _has_kind(re.sub('"[^"]*"', "", message.body))
    )


def error_in(message: LogMessage) -> Reading | None:
    reading = read_line(message.whole)
    if reading is None and message.is_exception:
        is_assertion = message.body.startswith("AssertionError")
        return Reading(kind=Kind.WRONG_RESULT if is_assertion else Kind.EXCEPTION)
    return reading


def _has_kind(text: str) -> bool:
    return bool((reading := read_line(text)) and reading.kind)
