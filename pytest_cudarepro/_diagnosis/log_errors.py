"""Gathering the errors of one or more logs, with their repeats folded."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from pytest_cudarepro._diagnosis import log_line
from pytest_cudarepro._diagnosis.log_facts import Facts
from pytest_cudarepro._diagnosis.log_line import Said
from pytest_cudarepro._diagnosis.log_scan import Keywords, Log
from pytest_cudarepro._kinds import Kind
from pytest_cudarepro._text import one_line

_OF_ERRORS = (
    b"error,fail,cublas,cudnn,timed out,timeout,assert,=========,peer,illegal,access was,csan"
    b",kernel image,driver,broken pipe,too many res,toolchain,compatibility,abort,traceback"
    b",exception,what():,exitcode,died,"
)
# Every line that `log_line` or `log_facts` can read has one of these.
_KEYWORDS = Keywords(
    (_OF_ERRORS + b"cuda,nccl,gpu,sig,fault,torch,nvidia,tesla,linux,world,nproc,local_rank").split(
        b","
    ),
    (
        _OF_ERRORS + b"out of memory,busy or,invalid conf,forked sub,cuda-capable,cuda gpus"
        b",with cuda,ncclinvalid,duplicate gpu,same gpu,only supported,signal,sigsegv,tion fault"
    ).split(b","),
)
_RANK_IN_NAME = re.compile(
    r"rank[-_.=]?(\d{1,6})[^/]*$|(?:^|/)(\d{1,6})/std(?:err|out)\.log$", re.I
)
_RANK_PREFIX = re.compile(r"\[rank ?(\d{1,6})\]", re.IGNORECASE)
_TITLE = re.compile(r"# |\[Bug\]|.* #\d+\s*$", re.IGNORECASE)
# On any node but the first, only torchrun's summary tells which rank its local rank was.
_SEAT = re.compile(r"\brank +: (\d{1,6}) \(local_rank: (\d{1,6})\)")
_MAX_EVENTS = 20_000
_MAX_TEXTS_OF_A_KIND = 4


@dataclass
class Event:
    """An error and its repeats on one rank. A mere notice of trouble has no kind."""

    kind: Kind | None
    rank: int | None
    file: str
    line: int
    text: str
    signal: str = ""
    count: int = 1
    is_quoted: bool = False
    """It is in a title or a string, and so counts only if nothing else does."""


@dataclass
class Errors:
    events: dict[object, Event] = field(default_factory=dict)
    facts: Facts = field(default_factory=Facts)
    ranks_seen: set[int] = field(default_factory=set)
    ranks_hidden: bool = False
    """Ray has folded the errors of several processes into one line."""

    def add(self, log: Log, name: str) -> None:
        reader = _Reader(self, name, log.head)
        self.ranks_seen.update(map(int, _RANK_PREFIX.findall(log.head)))
        if reader.rank_of_file is not None:
            self.ranks_seen.add(reader.rank_of_file)
        log.scan(_KEYWORDS, reader.visit)


class _Reader:
    def __init__(self, errors: Errors, name: str, head: str) -> None:
        in_name = _RANK_IN_NAME.search(name)
        self.rank_of_file = int(in_name[1] or in_name[2]) if in_name else None
        self._errors = errors
        self._name = name
        self._open_tracebacks: set[int | None] = set()
        self._texts: dict[object, set[str]] = {}
        # An issue's title tends to quote the last error, yet comes first.
        first, _, rest = head.partition("\n")
        stands_alone = not rest.partition("\n")[0].strip() and first.strip() in rest
        self._has_title = bool(_TITLE.match(first[:400])) or stands_alone

    def visit(self, number: int, line: str, line_before: str) -> bool:
        is_title = number == 1 and self._has_title
        matters = is_title
        if seat := _SEAT.search(line):
            matters = True
            for event in self._errors.events.values():
                if event.file == self._name and f") local_rank: {seat[2]} " in event.text:
                    event.rank = int(seat[1])
        for said in log_line.split(line.removeprefix("# ") if is_title else line):
            if said.is_code:
                continue
            if "Traceback (most recent" in said.body:
                self._open_tracebacks.add(said.rank)
                matters = True
            self._errors.facts.learn(said.body)
            if error := log_line.error_in(said):
                matters = True
                if not log_line.quotes_source(said, line_before):
                    text = one_line(said.body, 600)
                    event = Event(error[0], self._rank_of(said), self._name, number, text, error[1])
                    event.is_quoted = is_title or log_line.only_in_a_string(said)
                    if "exitcode" in text and (seat := _SEAT.search(line_before)):
                        event.rank = int(seat[1])
                    self._keep(event)
        return matters

    def _rank_of(self, said: Said) -> int | None:
        rank = said.rank
        if said.is_exception:
            # Some loggers prefix only a traceback's first line.
            if rank is None and len(self._open_tracebacks) == 1:
                (rank,) = self._open_tracebacks
            self._open_tracebacks.discard(rank)
        return self.rank_of_file if rank is None else rank

    def _keep(self, event: Event) -> None:
        errors = self._errors
        if event.kind and event.kind.is_collateral and "across cluster]" in event.text:
            errors.ranks_hidden = True
        # Past the limit only the first error of each kind is kept, which bounds the memory.
        rank = event.rank if len(errors.events) < _MAX_EVENTS else None
        sort = (event.kind, event.signal, rank, event.is_quoted)
        texts, shape = self._texts.setdefault(sort, set()), re.sub(r"\d+", "", event.text)
        if len(texts) < _MAX_TEXTS_OF_A_KIND:
            texts.add(shape)
        first = errors.events.setdefault((self._name, sort, shape in texts and shape), event)
        first.count += first is not event
