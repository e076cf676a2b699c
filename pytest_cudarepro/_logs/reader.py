"""Reading the errors of one log, line by line."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._diagnosis.signatures import CUES, PATTERNS, Reading
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.members import MOST_RANKS
from pytest_cudarepro._logs import (
    actors,
    clues,
    labels,
    lines,
    making,
    runs,
    seen_ranks,
    seen_setup,
    tracebacks,
)
from pytest_cudarepro._logs.ending import LatestException
from pytest_cudarepro._logs.events import Event, Place
from pytest_cudarepro._logs.kernels import KernelPlaces
from pytest_cudarepro._logs.labels import RankLabel, Scope
from pytest_cudarepro._logs.lines import LogMessage
from pytest_cudarepro._logs.reports import following
from pytest_cudarepro._logs.runs import JobRun, RunSplitter, shape_of
from pytest_cudarepro._logs.scan import Keywords, LogScanner
from pytest_cudarepro._logs.seen_ranks import SeenRanks
from pytest_cudarepro._logs.seen_setup import SeenSetup
from pytest_cudarepro._logs.titles import title_lines
from pytest_cudarepro._logs.tracebacks import Traceback, Tracebacks
from pytest_cudarepro._util.text import without_colour

_OF_ROWS = {row.keyword for row in PATTERNS if row.source is not Source.HARMLESS}
_OF_ERRORS = {*_OF_ROWS, *CUES, "exception"}
_KEYWORDS = Keywords(
    of_lines={
        *_OF_ERRORS,
        *seen_setup.KEYWORDS,
        *seen_ranks.KEYWORDS,
        *actors.KEYWORDS,
        *runs.KEYWORDS,
        *tracebacks.KEYWORDS,
        *following.KEYWORDS,
        *clues.KEYWORDS,
        "cause",
        "keyboardinterrupt",
    },
    of_overlong_lines=_OF_ERRORS,
)
_SCOPES_OF_GROUPS = {"rank": Scope.WORLD, "local": Scope.NODE, "task": Scope.TASK}
_IN_SUMMARY = re.compile(r"rank +: (?P<rank>\d{1,6}) \(local_rank: (?P<local>\d{1,6})\)")
_AGENT = re.compile(r"E\d{4} [\d:.]{8,20} +(\d{1,20}) \S{1,200}\] failed \(exitcode")
_NAMED_RANK = re.compile(r"(?<![\w-])[Rr]ank (\d{1,5})\b")
_OF_A_CLOSED_PIPE = ("EOFError", "BrokenPipeError", "ConnectionResetError")
_LAST_WORDS_LINES = 100
_STALE_LINES = 200
_CHARACTERS_TO_FIND_AGAIN = 60
_CHARACTERS_OF_CONTEXT = 1500
_MOST_CONTEXTS = 10
_MOST_COUNTED_SHAPES = 10_000
_MOST_LINES_OF_A_SHAPE = 200


def read(log: LogScanner, name: str, setup: SeenSetup) -> tuple[JobRun, RunSplitter]:
    """The log's last run that has failed, and what is known of the others.

    It adds to `setup` what it sees.
    """
    reader = _Reader(name, log.head, setup)
    log.scan(_KEYWORDS, reader)
    reader.finish(log.lines)
    run = reader.runs.last_failed()
    run.seen_ranks.add(reader.of_file)
    # Looking for prefixes in every line would take longer than all the rest. With several runs,
    # the two ends of the file may belong to others.
    if not reader.runs.are_several:
        for text in {log.head, log.tail}:
            plain_text = without_colour(text)
            run.seen_ranks.learn_prefixes(
                plain_text, reader.of_file, has_task_numbers=reader.has_task_numbers
            )
            run.seen_ranks.learn_actors(plain_text, reader.actor_of_file)
    _add_contexts(run, log)
    return run, reader.runs


def _add_contexts(run: JobRun, log: LogScanner) -> None:
    with_places = [event for event in run.events.values() if event.place]
    for event in with_places[:_MOST_CONTEXTS]:
        ends = log.head + log.tail
        before, found, _ = ends.partition(event.text[:_CHARACTERS_TO_FIND_AGAIN])
        if found:
            event.context = before[-_CHARACTERS_OF_CONTEXT:]


class _Reader:
    """The visitor that turns the lines of one log into events.

    The scanner gives it the lines that may matter, in their order. It follows their tracebacks and
    torchrun's summary, and hands each error to `runs`. After the last line, `finish` must be
    called.
    """

    def __init__(self, name: str, head: str, setup: SeenSetup) -> None:
        self.of_file = labels.label_in_name(name)
        self.actor_of_file = actors.of_file(name, head)
        self.has_task_numbers = labels.begins_with_task_numbers(head)
        self.runs = RunSplitter()
        self.wants_until = 0
        self._name = name
        self._setup = setup
        self._titles = title_lines(head)
        self._tracebacks = Tracebacks()
        self._reports = following.Reports()
        self._kernels = KernelPlaces()
        self._last: Event | None = None
        """The last error, if the job may have gone on after it."""
        self._latest: LatestException | None = None
        self._shapes_seen: Counter[str] = Counter()
        """How often a line of each shape has stated a size or a variable."""
        self._terminated: set[str] = set()
        """The processes that a launcher has ended, by their ids."""
        self._summary_rank: RankLabel | None = None
        """The rank that torchrun's summary is describing."""
        self._is_at_root_cause = False
        """The summary has reached the failure that torchrun saw first."""

    def visit(self, number: int, line: str, line_before: str) -> bool:
        self._setup.clues.update(clues.clues_in(line))
        is_title = number in self._titles
        if is_title:
            line = line.lstrip("# ")
        matters = is_title
        for message in lines.split(line, has_task_numbers=self.has_task_numbers):
            if self._visit_message(number, message, line_before):
                matters = True
            if actor := actors.called_in(message.body):
                self._tracebacks.announce(number, message, actor)
                matters = True
        return matters

    @property
    def wants_the_rest(self) -> bool:
        return self.runs.open.survival.is_counting

    def skim(self, text: str) -> None:
        self.runs.open.survival.count_in(text)

    def finish(self, lines: int) -> None:
        """Only the lines after an exception show whether it was handled."""
        self._went_on_to(lines)
        run = self.runs.open
        if self._latest and self._latest.ends_a_log_of(lines, run):
            self._latest.event.ends_its_log = True
            run.has_failed = True

    def _went_on_to(self, line: int) -> None:
        """Note that the last error was followed by no other up to this line."""
        event = self._last
        if event is None:
            return
        distance = line - event.line
        event.is_last_words = distance <= _LAST_WORDS_LINES and event.place is not None
        event.is_stale = distance > _STALE_LINES and not event.is_uncaught
        self._last = None

    def _visit_message(self, number: int, message: LogMessage, line_before: str) -> bool:
        if message.body.startswith("traceback : Traceback"):
            self._tracebacks.next_label = self._summary_rank
        self._kernels.follow(number, message.body)
        if self._is_of_a_report(number, message, line_before):
            self._want(number + following.LINES_WITHIN_A_REPORT)
            return True
        is_code = message.is_code
        reading = None
        if not is_code:
            reading = lines.error_in(message)
        is_in_a_traceback = self._tracebacks.follow(number, message)
        if is_in_a_traceback and reading is None:
            self._want(number + tracebacks.LINES_OF_A_FRAME)
            return True
        if is_code:
            return False

        matters = self._learn(message, line_before) or reading is not None
        if reading is None and self._tracebacks.is_at_its_end(number, message):
            message = replace(message, is_raised=True)
            reading = Reading(kind=Kind.EXCEPTION)
        if reading is None or reading.source is Source.HARMLESS:
            return matters
        if reading.source is Source.RECOVERY:
            self.runs.open.survival.take_back_warnings()
        elif reading.source is Source.SHUTDOWN:
            if not self.runs.open.has_failed:
                self.runs.open.shutdown.begin(number)
            self._latest = None
        elif not lines.quotes_source(message, line_before):
            self._keep(number, message, reading, line_before)
        return matters

    def _want(self, line: int) -> None:
        self.wants_until = max(self.wants_until, line)

    def _is_of_a_report(self, number: int, message: LogMessage, line_before: str) -> bool:
        if self._reports.continues(number, message):
            return True
        report = self._reports.begun_by(number, message, line_before)
        if report is None:
            return False
        event = making.event_of_a_report(report, message.label or self.of_file, self._name, number)
        self.runs.open.keep(event)
        return True

    def _learn(self, message: LogMessage, line_before: str) -> bool:
        """Note what the line says of the job, and return whether more of its shape may matter."""
        body = message.body
        has_a_variable = self._setup.learn(body, line_before) and self._is_rare(body)
        stated = SeenRanks()
        gives_a_size = stated.learn_sizes(message.whole) and self._is_rare(body)
        # The line may begin a new run, to which its sizes then belong.
        marks_a_start = self.runs.notice(body, gives_a_size=gives_a_size)
        self.runs.open.seen_ranks.merge(stated)
        is_of_the_summary = self._follow_summary(body)
        return has_a_variable or gives_a_size or marks_a_start or is_of_the_summary

    def _is_rare(self, body: str) -> bool:
        """NCCL can print the size with every collective, and a script its variables."""
        if len(self._shapes_seen) >= _MOST_COUNTED_SHAPES:
            return True
        shape = shape_of(body)
        self._shapes_seen[shape] += 1
        return self._shapes_seen[shape] < _MOST_LINES_OF_A_SHAPE

    def _follow_summary(self, body: str) -> bool:
        """Whether the line heads a part of the list of failures with which torchrun ends."""
        entry = _IN_SUMMARY.match(body)
        if entry:
            rank = int(entry["rank"])
            self._summary_rank = RankLabel(Scope.WORLD, rank)
            self.runs.open.seen_ranks.pair(RankLabel(Scope.NODE, int(entry["local"])), rank)
            return True
        if body.startswith("Root Cause (first"):
            self._is_at_root_cause = True
            return True
        return False

    def _keep(self, number: int, message: LogMessage, reading: Reading, line_before: str) -> None:
        reading = self._unless_terminated(reading)
        event = making.event_of(message, reading, self._name, number)
        event.actor = message.actor or self.actor_of_file
        if number in self._titles:
            event.is_quoted = True
        if event.kind is Kind.NCCL_ERROR:
            event.gives_a_reason = "NCCL WARN" in event.text or "Last error:" in line_before

        traceback = None
        if message.is_exception:
            traceback = self._tracebacks.end(number, message)
        if traceback:
            if traceback.is_ignored and event.is_plain:
                return
            self._add_traceback(event, traceback)
        elif message.body.startswith("Fatal Python error"):
            event.place = self._tracebacks.crash(message)
        making.add_operation(event, message)
        self._attribute(event, reading)
        if self.runs.open.shutdown.explains(event):
            return
        if "and exception:" in event.text:  # torch's test harness quotes the rank's traceback
            self._tracebacks.next_label = event.label
        if event.is_root and (agent := _AGENT.search(message.whole)):
            event.agent = agent[1]
        # A rank that a launcher has seen die first of SIGTERM did not get it from that launcher.
        if event.kind is None and event.signal and (event.is_root or reading.ends_run):
            event.kind = Kind.CRASH
            event.source = Source.INDIRECT

        self._went_on_to(number)
        kept = self.runs.keep(event, ends_run=reading.ends_run)
        if kept is event:
            self._kernels.watch(event)
            self._want(self._kernels.wants_until)
        if event.is_plain and message.is_exception:
            self._latest = LatestException.at(number, kept, traceback, self.runs.open)
        if kept is event and (event.is_plain or event.source is Source.INDIRECT):
            self._last = event
        if event.kind and not event.is_plain:
            named = [*event.absent, *map(int, _NAMED_RANK.findall(event.text))]
            self.runs.open.seen_ranks.has_at_least(max(named, default=-1) + 1)

    def _add_traceback(self, event: Event, traceback: Traceback) -> None:
        if event.label is None and traceback.label is not None:
            event.label = traceback.label
            event.is_in_summary = traceback.label == self._summary_rank
        event.actor = traceback.actor or event.actor
        event.place = replace(traceback.place)
        # If a chain has ended the process, its first traceback may have said so already.
        event.is_uncaught = bool(traceback.begins_at_the_top) and not traceback.is_chained
        if traceback.ends_in_a_pipe and event.text.startswith(_OF_A_CLOSED_PIPE):
            event.kind = Kind.PEER_LOST
            event.source = Source.INDIRECT
        # The own traceback of a data loader's worker follows, without a prefix.
        if event.kind is None and " Caught " in event.text:
            self._tracebacks.next_label = event.label

    def _attribute(self, event: Event, reading: Reading) -> None:
        """Give the event the label of the process that it is about, which may not be its writer."""
        writer = event.label
        # The prefix and the traceback of a supervisor's line are its own.
        if event.source is Source.SUPERVISOR:
            event.label = None
        if event.is_a_death and event.place and not event.is_in_summary:
            event.place = Place()

        for group, scope in _SCOPES_OF_GROUPS.items():
            has_a_rank = event.label is not None and event.label.scope is Scope.WORLD
            if group in reading.parts and not has_a_rank:
                event.label = RankLabel(scope, int(reading.parts[group]))
        # Each of vLLM's replicas counts its own workers from 0.
        if writer and writer.scope is Scope.ENGINE and writer.number and "rank" in reading.parts:
            event.label = RankLabel(Scope.GRID, int(reading.parts["rank"]), replica=writer.number)

        if self._summary_rank and event.text.startswith(("exitcode", "traceback")):
            event.label = self._summary_rank
            event.is_in_summary = True
            event.is_root = self._is_at_root_cause
        elif event.text.startswith("failed (exitcode") or ":failed (exitcode" in event.text:
            # torchrun names its first failure in this line, and a new summary follows.
            event.is_root = True
            self._summary_rank = None
            self._is_at_root_cause = False
        if event.label is None and event.source is not Source.SUPERVISOR:
            event.label = self.of_file

    def _unless_terminated(self, reading: Reading) -> Reading:
        """A launcher kills a process that outlives its SIGTERM, and lists that as a failure."""
        pid = reading.parts.get("pid")
        if pid is None:
            return reading
        if reading.kind is None and len(self._terminated) < MOST_RANKS:
            self._terminated.add(pid)
        if reading.signal == "SIGKILL" and pid in self._terminated:
            return replace(reading, kind=None, signal="")
        return reading
