"""Reading the errors of one log, line by line."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from itertools import islice, pairwise

from pytest_cudarepro._diagnosis.evidence import OF_PYTHON
from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._diagnosis.signatures import CUES, PATTERNS, Reading
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs import labels, lines, runs, seen_setup, tracebacks
from pytest_cudarepro._logs.events import Event, Place
from pytest_cudarepro._logs.labels import RankLabel, Scope, SeenRanks
from pytest_cudarepro._logs.lines import LogMessage
from pytest_cudarepro._logs.runs import JobRun, RunSplitter
from pytest_cudarepro._logs.scan import Keywords, LogScanner
from pytest_cudarepro._logs.seen_setup import SeenSetup
from pytest_cudarepro._logs.tracebacks import Tracebacks
from pytest_cudarepro._util.text import one_line, without_colour

_TELLING = [row for row in PATTERNS if row.source is not Source.HARMLESS]
_OF_ERRORS = {*CUES, "exception", *(row.keyword for row in _TELLING)}
_KEYWORDS = Keywords(
    {
        *_OF_ERRORS,
        *seen_setup.KEYWORDS,
        *labels.KEYWORDS,
        *runs.KEYWORDS,
        *tracebacks.KEYWORDS,
        "cause",
    },
    _OF_ERRORS,
)
_SCOPES = {"rank": Scope.WORLD, "local": Scope.NODE, "task": Scope.TASK}
_IN_SUMMARY = re.compile(r"rank +: (\d{1,6}) \(local_rank: (\d{1,6})\)")
_TITLE = re.compile(r"(?i)[#\s]*\[Bug\]|[^\[].* #\d+$|.* · (?:Issue|Pull Request) #\d")
_CALLS = re.compile(r"Rank (\d+) is running (?:inconsistent )?collective: .{0,80}?OpType=(\w+)")
_OPERATION = re.compile(r"OpType=_?([A-Z_]+)")
_NAMED_RANK = re.compile(r"(?<![\w-])[Rr]ank (\d{1,5})\b")
_LAST_WORDS_LINES = 100
_LONGEST_TEXT = 600
_STALE_LINES = 200
_MOST_SIZES_OF_A_SHAPE = 200
"""NCCL can print the size with every collective."""
_TITLE_LINES = 300
_CONTEXT = 1500


def read(log: LogScanner, name: str, known: SeenSetup) -> tuple[JobRun, int]:
    """Its last run that has failed, and how many have."""
    reader = _Reader(name, log.head, known)
    log.scan(_KEYWORDS, reader)
    reader.went_on_to(log.lines)
    run = reader.runs.last_failed()
    run.seen_ranks.add(reader.of_file)
    # Looking for prefixes in every line would take longer than all the rest.
    for text in {log.head, log.tail} if not reader.runs.are_several else ():
        run.seen_ranks.learn_prefixes(
            without_colour(text), reader.of_file, has_task_numbers=reader.has_task_numbers
        )
    for event in islice((each for each in run.events.values() if each.place), 10):
        before, found, _ = f"{log.head}{log.tail}".partition(event.text[:60])
        event.context = before[-_CONTEXT:] if found else ""
    return run, reader.runs.failures


class _Reader:
    def __init__(self, name: str, head: str, known: SeenSetup) -> None:
        self.of_file = labels.label_in_name(name)
        self.has_task_numbers = labels.begins_with_task_numbers(head)
        self.runs = RunSplitter()
        self.wants_until = 0
        self._name, self._facts = name, known
        self._titles = _titles(head)
        self._tracebacks = Tracebacks()
        self._last: Event | None = None
        """The last error, if the job may have gone on after it."""
        self._sizes_seen: Counter[str] = Counter()
        self._terminated: set[str] = set()
        """The processes that a launcher has ended, by their ids."""
        self._entry: RankLabel | None = None
        """The rank that torchrun's summary is describing."""
        self._is_root = False

    def visit(self, number: int, line: str, line_before: str) -> bool:
        is_title = number in self._titles
        matters = is_title
        text = line.lstrip("# ") if is_title else line
        for message in lines.split(text, has_task_numbers=self.has_task_numbers):
            if message.body.startswith("traceback : Traceback"):
                self._tracebacks.next_label = self._entry
            reading = None if message.is_code else lines.error_in(message)
            if self._tracebacks.follow(number, message) and not reading:
                matters, self.wants_until = True, number + tracebacks.LINES_OF_A_FRAME
            elif not message.is_code:
                matters |= self._learn(message) or reading is not None
                if reading is None and self._tracebacks.is_at_its_end(number, message):
                    message, reading = (
                        replace(message, is_raised=True),
                        Reading(kind=Kind.EXCEPTION),
                    )
                is_error = reading and reading.source is not Source.HARMLESS
                if reading and is_error and not lines.quotes_source(message, line_before):
                    self._keep(number, message, reading, is_title)
        return matters

    def went_on_to(self, line: int) -> None:
        if event := self._last:
            event.is_last_words = line - event.line <= _LAST_WORDS_LINES and event.place is not None
            event.is_stale = line - event.line > _STALE_LINES and not event.is_uncaught
        self._last = None

    def _learn(self, message: LogMessage) -> bool:
        body, sizes = message.body, SeenRanks()
        self._facts.learn(body)
        matters = sizes.learn_sizes(message.whole)
        if matters and len(self._sizes_seen) < 10_000:
            self._sizes_seen[shape := re.sub(r"\d+", "", body)] += 1
            matters = self._sizes_seen[shape] < _MOST_SIZES_OF_A_SHAPE
        matters |= self.runs.notice(body, gives_a_size=matters)
        self.runs.open.seen_ranks.merge(sizes)
        if entry := _IN_SUMMARY.match(body):
            self._entry = RankLabel(Scope.WORLD, int(entry[1]))
            self.runs.open.seen_ranks.pair(RankLabel(Scope.NODE, int(entry[2])), int(entry[1]))
        elif body.startswith("Root Cause (first"):
            self._is_root = matters = True
        return matters or bool(entry)

    def _keep(self, number: int, message: LogMessage, reading: Reading, is_title: bool) -> None:
        reading = self._unless_terminated(reading)
        event = _event_of(message, reading, self._name, number)
        event.is_quoted |= is_title
        if message.is_exception and (traceback := self._tracebacks.end(number, message)):
            if traceback.is_ignored and event.is_plain:
                return
            event.is_in_summary = event.label is None and traceback.label == self._entry is not None
            event.label, event.place = event.label or traceback.label, replace(traceback.place)
            event.is_uncaught = bool(traceback.is_uncaught)
            if (
                event.kind is None and " Caught " in event.text
            ):  # the worker's own traceback follows
                self._tracebacks.next_label = event.label
        elif message.body.startswith("Fatal Python error"):
            event.place = self._tracebacks.crash(message)
        if (operation := _OPERATION.search(message.body)) and operation[1] != "COALESCED":
            event.place = replace(event.place or Place(), call=_call(operation[1]))
        self._attribute(event, reading)
        # A rank that a launcher has seen die first of SIGTERM did not get it from that launcher.
        if event.kind is None and event.signal and (event.is_root or reading.ends_run):
            event.kind, event.source = Kind.CRASH, Source.INDIRECT
        self.went_on_to(number)
        kept = self.runs.keep(event, ends_run=reading.ends_run)
        if kept is event and (event.is_plain or event.source is Source.INDIRECT):
            self._last = event
        if event.kind and not event.is_plain:
            named = [*event.absent, *map(int, _NAMED_RANK.findall(event.text))]
            self.runs.open.seen_ranks.has_at_least(max(named, default=-1) + 1)

    def _attribute(self, event: Event, reading: Reading) -> None:
        speaker = event.label
        if event.source is Source.SUPERVISOR:
            event.label = None  # the prefix is the witness's own
        if event.is_a_death and event.place and not event.is_in_summary:
            event.place = Place()  # and so is the traceback
        for group, scope in _SCOPES.items():
            if group in reading.parts and not (event.label and event.label.scope is Scope.WORLD):
                event.label = RankLabel(scope, int(reading.parts[group]))
        if speaker and speaker.scope is Scope.ENGINE and speaker.number and "rank" in reading.parts:
            event.label = RankLabel(Scope.GRID, int(reading.parts["rank"]), replica=speaker.number)
        if self._entry and event.text.startswith(("exitcode", "traceback")):
            event.label, event.is_in_summary, event.is_root = self._entry, True, self._is_root
        elif event.text.startswith("failed (exitcode") or ":failed (exitcode" in event.text:
            event.is_root, self._entry, self._is_root = True, None, False
        if event.label is None and event.source is not Source.SUPERVISOR:
            event.label = self.of_file

    def _unless_terminated(self, reading: Reading) -> Reading:
        """A launcher kills a process that outlives its SIGTERM, and lists that as a failure."""
        if (pid := reading.parts.get("pid")) is None:
            return reading
        if reading.kind is None and len(self._terminated) < labels.MOST_RANKS:
            self._terminated.add(pid)
        is_echo = reading.signal == "SIGKILL" and pid in self._terminated
        return replace(reading, kind=None, signal="") if is_echo else reading


def _event_of(message: LogMessage, reading: Reading, file: str, number: int) -> Event:
    start = message.body.lower().find(reading.words)
    is_late = start > _LONGEST_TEXT // 2 and reading.source is Source.OWN
    text = one_line(f"...{message.body[start - 60 :]}" if is_late else message.body, _LONGEST_TEXT)
    event = Event(reading.kind, message.label, file, number, text, reading.signal)
    event.source, event.is_vague = reading.source, reading.is_vague
    event.is_plain = reading.kind in OF_PYTHON and "between collectives" not in text
    event.is_quoted = lines.only_in_a_string(message, reading)
    event.absent = tuple(map(int, re.findall(r"\d{1,6}", reading.parts.get("absent", ""))))
    event.detail = "; ".join(
        f"rank {n} called {_call(op)}" for n, op in _CALLS.findall(message.body)[:2]
    )
    return event


def _titles(head: str) -> set[int]:
    """The lines with an issue's title, which tends to quote the last error, yet comes first."""
    start = [
        without_colour(line[:400]).strip() for line in head.split("\n", _TITLE_LINES)[:_TITLE_LINES]
    ]
    texts = [(number, line) for number, line in enumerate(start, 1) if line]
    titles = {number for number, line in texts if _TITLE.match(line)}
    titles |= {n for (n, _), (_, after) in pairwise(texts) if re.fullmatch(r"#\d+", after)}
    stands_alone = start[1:2] == [""] and start[0] in head.partition("\n")[2]
    return titles | {1} if start[0].startswith("# ") or stands_alone else titles


def _call(operation: str) -> str:
    """`all_gather` for `ALLGATHER_BASE`."""
    name = operation.lower().strip("_").removesuffix("_base").removesuffix("_coalesced")
    return re.sub("^all(?!_)", "all_", name).replace("all_toall", "all_to_all")
