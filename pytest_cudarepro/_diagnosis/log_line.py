"""One line of a log: whose it is, what it says under its prefixes, and whether it is an error."""

from __future__ import annotations

import functools
import re
import signal
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from pytest_cudarepro._diagnosis.signatures import classify_line
from pytest_cudarepro._kinds import Kind
from pytest_cudarepro._text import without_colour

# Where a progress bar ends, or one rank cuts into another's line.
_BREAK = re.compile(r"\r|(?=\[rank ?\d{1,6}\] ?:)")
_PREFIX = re.compile(
    r"\s+|>|E\s+|\([^()]{0,120}\bpid=\d{1,9}[^()]{0,80}\)|\[[^\[\]]{0,160}\]:?"
    r"|(?:ERROR|WARNING|INFO|CRITICAL|DEBUG)\b(?! SUMMARY):?|[IWEF]\d{4} [\d:. ]{8,40}\S{1,120}\]"
    r"|\d{2,4}[-/:]\d\d[-/:\dT.,Z+]{0,30}|\d{1,3}%\|[^|]{0,400}\|[^\[]{0,40}"
)
_RANKS = (
    re.compile(r"\[rank ?(\d{1,6})\] ?:|\[default(\d{1,6})\]:"),
    re.compile(r"\([\w ]{0,40}rank=(\d{1,6}) pid="),
    re.compile(r"\[[^\[\]]{0,60}\b[Rr]ank[ _]?(\d{1,6})\]"),
    re.compile(r"(?<!\d )\bTP(\d{1,4})\]|\d TP(\d{1,4})\]|\(Worker_TP(\d{1,4}) pid="),
    re.compile(
        r"\blocal_rank: (\d{1,6})|\b[Pp]rocess (\d{1,3}) terminated with|^[Rr]ank (\d{1,6}): "
    ),
)
_SUBGROUP = re.compile(r"\[PG (?:ID )?[1-9]")
_FRAME = re.compile(r'File "[^"]{1,400}", line \d')
_CODE = re.compile(
    r"(?:#(?!\d)|raise |assert |if |elif |except |echo |grep |print\(|logger\.\w+\()"
    r'|[rf]?"[^"]*"[,)]*$'
)
_TRAILING_COMMENT = re.compile(r"\s#[\sA-Za-z]")
_EXCEPTION = re.compile(r"(?:\w{1,60}\.){0,9}\w{0,60}(?:Error|Exception)(?:\(\w{1,60}\))?(?::|$)")
_NOTICE = re.compile(
    r"ChildFailedError\b(?!\()|closing signal SIGTERM|death signal|SignalException|ActorDiedError"
    r"|RayActorError|RayTaskError|WorkerCrashedError|EngineDeadError|actor died unexpectedly"
    r"|Process(?:Raised|Exited)Exception|SIGTERM"
)
_DEATH = re.compile(
    r"exitcode ?: -(?P<number>\d{1,2})\b"
    r"|(?:with signal |Signal \d{1,2} \(|\*\*\* )(?P<name>SIG[A-Z]{2,6})"
    r"|(?P<SIGSEGV>Segmentation fault)|(?P<SIGBUS>Bus error)|(?P<SIGFPE>Floating point exception)"
    r"|(?P<SIGABRT>Fatal Python error: Aborted|Aborted +\(core dumped|what\(\): )"
)


@dataclass(frozen=True)
class Said:
    """What one process put on one line."""

    whole: str
    body: str
    rank: int | None

    @property
    def is_code(self) -> bool:
        return bool(_CODE.match(self.body))

    @property
    def is_exception(self) -> bool:
        return bool(_EXCEPTION.match(self.body))


def split(line: str) -> Iterator[Said]:
    for part in _BREAK.split(without_colour(line).replace("\xa0", " ")):
        start = 0
        while prefix := _PREFIX.match(part, start):
            start = prefix.end()
        if body := _TRAILING_COMMENT.split(part[start:], 1)[0].strip():
            yield Said(part, body, _rank(part))


def quotes_source(said: Said, line_before: str) -> bool:
    """Whether this is the line of code that a traceback shows under a frame."""
    if not _FRAME.search(line_before) or said.is_exception:
        return False
    # Another process may have cut in between the two; code would have the message in quotes.
    return _kind(re.sub(r"\"[^\"]*\"?|'[^']*'?", "", said.body)) is None and (
        "failure" not in said.body or "(" in said.body.partition("failure")[0]
    )


def only_in_a_string(said: Said) -> bool:
    """Unlike code, such a line may be all there is of a real error, so it is kept in reserve."""
    return (
        '"' in said.body and not said.is_exception and not _kind(re.sub('"[^"]*"', "", said.body))
    )


def error_in(said: Said) -> tuple[Kind | None, str] | None:
    """The kind of error, with the signal of a crash. A mere notice of trouble has no kind."""
    if kind := _kind(said.whole[: said.whole.index(said.body) + len(said.body)]):
        return kind, ""
    if (death := _DEATH.search(said.body)) and (name := _signal(death)) != "SIGTERM":
        return Kind.CRASH, name
    if death or _NOTICE.search(said.body):
        return None, ""
    if said.is_exception:
        return Kind.WRONG_RESULT if said.body.startswith("AssertionError") else Kind.EXCEPTION, ""
    return None


def _kind(text: str) -> Kind | None:
    return _kind_of_shape(re.sub(r"\d+", "1", text))


# A device assert prints the same line for thousands of threads.
_kind_of_shape = functools.lru_cache(maxsize=1024)(classify_line)


def _signal(death: re.Match[str]) -> str:
    if death["number"]:
        with suppress(ValueError):
            return signal.Signals(int(death["number"])).name
    return death["name"] or str(death.lastgroup)


def _rank(text: str) -> int | None:
    # Within the messages of any group but the default one, a number is a place in that group.
    text = _SUBGROUP.split(text, 1)[0]
    for pattern in _RANKS:
        if found := pattern.search(text):
            return int(next(filter(None, found.groups())))
    return None
