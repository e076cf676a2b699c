"""One line of a log: whose it is, what it says under its prefixes, and whether it is an error."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._diagnosis.signatures import Reading, read_line
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs import actors, labels
from pytest_cudarepro._logs.actors import Actor
from pytest_cudarepro._logs.labels import RankLabel
from pytest_cudarepro._util.text import without_colour

# Where a progress bar ends, or one rank cuts into another's line.
_BREAK = re.compile(r"\r|(?=\[rank ?\d{1,6}\] ?:)")
_BAR = re.compile(
    r"\d{1,3}%\|[^|]{0,400}\|[^\[\]]{0,40}\[[^\[\]]{0,300}\]|\d+\w{1,6} \[\d\d:[^\[\]]{0,300}\]"
)
_LONGEST_BAR = 1000
_PREFIX = re.compile(
    r"\s+|>|`+|E\s+|\([^()]{0,120}\bpid=\d{1,9}[^()]{0,80}\)|\[[^\[\]]{0,160}\](?:<std\w{3}>)?:?"
    r"|(?:ERROR|WARNING|INFO|CRITICAL|DEBUG)\b(?! SUMMARY):?|[IWEF]\d{4} [\d:. ]{8,40}\S{1,120}\]"
    r"|\d{2,4}[-/:]\d\d[-/:\dT.,Z+]{0,30}|\d{1,3}%\|[^|]{0,400}\|[^\[]{0,40}|[|│] "
    r"|[\w.-]{1,60}[-_]\d{1,3} {1,40}\| "  # a container of docker compose
)
_PID = re.compile(r"\bpid=(\d{1,9})")
_FRAME = re.compile(r'File "[^"]{1,400}", line \d')
_NAME_IN_C = "(?:_STATUS_|cudaError|hipError|CUDA_ERROR_)"
_CODE = re.compile(
    r"(?:#(?!\d)|raise |assert |if |elif |except |echo |grep |print\(|logger\.\w+\()"
    r"|(?:case [\w:]+:|return [\w\"(]|// )"
    r'|[rf]?"[^"]*"[,)]*$'
    # A line of a diff, or of C.
    rf"|[-+](?![-+]).*{_NAME_IN_C}(?!.*\) when calling)"
    rf"|(?!(?!cuda|hip)\w+Error)(?!what).*{_NAME_IN_C}.*(?:[;{{]| = \d+,|not handled in switch.*)$"
)
# Notebooks and rich show the numbered source around each frame.
_NUMBERED = re.compile(r"(?:-+> *|❱ *)\d{1,5} |\d{1,5} (?:  |│|raise |assert )")
_TRAILING_COMMENT = re.compile(r"\s#[\sA-Za-z]")
_ANY_STRING = re.compile(r"\"[^\"]*\"?|'[^']*'?")
_DOUBLE_QUOTED = re.compile('"[^"]*"')
_EXCEPTION = re.compile(
    r"(?:\w{1,60}\.){0,9}\w{0,60}(?:Error|Exception)(?:\(\w{1,60}\))?(?::|$)"
    r"|(?:[a-z_]\w{0,60}\.){1,9}[A-Z]\w{0,60}: |KeyboardInterrupt$"
)


@dataclass(frozen=True, kw_only=True)
class LogMessage:
    """What one process put on one line."""

    whole: str
    body: str
    """The text without its prefixes, a progress bar or a comment."""
    label: RankLabel | None
    pid: str
    """The id of the process, as Ray's and vLLM's prefixes give it."""
    actor: Actor | None
    is_raised: bool = False
    """It ends a traceback, though its class has no usual name."""

    @property
    def is_code(self) -> bool:
        return bool(_CODE.match(self.body) or _NUMBERED.match(self.body))

    @property
    def is_exception(self) -> bool:
        return self.is_raised or bool(_EXCEPTION.match(self.body))


def split(line: str, *, has_task_numbers: bool = False) -> Iterator[LogMessage]:
    """The messages on a line. There are several where processes have cut into each other."""
    # A log that was copied from a web page has no-break spaces.
    line = without_colour(line).replace("\xa0", " ")
    task = None
    if has_task_numbers:
        task, line = labels.without_task_number(line)
    # Ray puts one prefix before the whole line, so it holds for every part.
    actor = None
    if "pid=" in line:
        actor = actors.in_prefixes(line[: _past_prefixes(line, 0)])
    for part in _BREAK.split(line):
        message = _message_in(part, task, actor)
        if message:
            yield message


def _message_in(text: str, task: RankLabel | None, actor: Actor | None) -> LogMessage | None:
    start = _past_prefixes(text, 0)
    pids = _PID.findall(text, 0, start)
    bar = _BAR.search(text, start, start + _LONGEST_BAR)
    if bar and text[bar.end() :].strip():
        start = _past_prefixes(text, bar.end())
    body = _TRAILING_COMMENT.split(text[start:], 1)[0].strip()
    if not body:
        return None

    label = labels.label_of(text)
    if label is None:
        label = task
    pid = ""
    if pids:
        # An engine passes on the lines of its workers, behind a prefix of its own.
        pid = pids[-1]
    end = text.index(body, start) + len(body)
    return LogMessage(whole=text[:end], body=body, label=label, pid=pid, actor=actor)


def _past_prefixes(text: str, start: int) -> int:
    while prefix := _PREFIX.match(text, start):
        start = prefix.end()
    return start


def quotes_source(message: LogMessage, line_before: str) -> bool:
    """Whether this is the line of code that a traceback shows under a frame."""
    if not _FRAME.search(line_before) or message.is_exception:
        return False
    # Another process may have cut in between the two; code would have the message in quotes.
    if _has_kind(_ANY_STRING.sub("", message.body)):
        return False
    # NCCL's `Cuda failure 'out of memory'` has quotes of its own, but it is in no call.
    before, failure, _ = message.body.partition("failure")
    return not failure or "(" in before


def only_in_a_string(message: LogMessage, reading: Reading) -> bool:
    """Whether the error is in double quotes.

    Unlike code, such a line may be all there is of a real error, so it is kept in reserve.
    """
    if '"' not in message.body or message.is_exception or reading.source is not Source.OWN:
        return False
    return not _has_kind(_DOUBLE_QUOTED.sub("", message.body))


def error_in(message: LogMessage) -> Reading | None:
    """What the patterns make of the message, or else what sort of exception it is."""
    reading = read_line(message.whole)
    if reading is not None or not message.is_exception:
        return reading
    if message.body == "KeyboardInterrupt":
        return Reading(kind=Kind.STOPPED, signal="SIGINT")
    if message.body.startswith("AssertionError"):
        return Reading(kind=Kind.WRONG_RESULT)
    return Reading(kind=Kind.EXCEPTION)


def _has_kind(text: str) -> bool:
    reading = read_line(text)
    return reading is not None and reading.kind is not None
