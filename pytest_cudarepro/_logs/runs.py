"""Telling apart the runs that have been appended to one file."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._logs.labels import RankLabel, Scope
from pytest_cudarepro._logs.seen_ranks import SeenRanks
from pytest_cudarepro._logs.shutdown import Shutdown
from pytest_cudarepro._logs.survival import Survival
from pytest_cudarepro._logs.topology import Topology

KEYWORDS = (
    "torchrun",
    "deepspeed",
    "accelerate",
    "srun",
    "python",
    "omp_num",
    "nohup",
    "version",
    "initializing",
    "started",
    "tracking",
)
_COMMAND = re.compile(
    r"^(?:\++|(?:\(\S+\) )?\S*\$) (?:\S*/)?(?:torchrun|deepspeed|accelerate launch|mpirun|srun)"
    r"|^(?:\(\S+\) )?\S*\$ \S*python|^\++ \S*python\S* -m torch|^cmd = \S*python"
    r"|^nohup: ignoring input"
)
_BANNER = re.compile(
    r"Setting OMP_NUM_THREADS environment variable for each process"
    r"|values were not passed to `accelerate launch`"
)
"""The launcher of each node prints it once."""
_START = re.compile(
    r"^NCCL version \d|^\++ \S*python|Initializing (?:distributed|a V\d LLM engine|Torch[Bb]ackend)"
    r"|Started a local Ray instance|Tracking run with wandb"
)
"""A job prints these early, but one of its nodes may do so late."""
_START_OF_A_SERVER = re.compile(r"Started server process|API server version")
_LINES_OF_A_NEW_RUN = 200
"""A job that has been stopped does not print as many without an error."""
_MOST_COMMANDS = 1000
_MOST_EVENTS = 200_000
_MOST_TEXTS_OF_A_KIND = 16
_MOST_TEXTS_OF_EXCEPTIONS = 200
_MOST_OWN_TEXTS = 5000
_SHORTENED_TEXT = 100
_DIGITS = re.compile(r"\d+")


@dataclass(kw_only=True)
class JobRun:
    """One run of a job, from its launch to its end, as one file shows it."""

    events: dict[object, Event] = field(default_factory=dict)
    """Its errors in their order, under keys that are equal for repeats."""
    seen_ranks: SeenRanks = field(default_factory=SeenRanks)
    has_failed: bool = False
    has_ended: bool = False
    """Its launcher has said that it is over."""
    is_stopped: bool = False
    is_announced: bool = False
    """The log shows its start, so it is surely not the rest of the run before."""
    banners: int = 0
    last_line: int = 0
    """The line of its last error."""
    hides_ranks: bool = False
    """Ray has folded the errors of several processes into one line, or there were too many."""
    deaths: dict[RankLabel, str] = field(default_factory=dict)
    """The exception that has ended each rank, without its numbers."""
    shutdown: Shutdown = field(default_factory=Shutdown)
    survival: Survival = field(default_factory=Survival)
    _texts: dict[object, dict[str, str]] = field(default_factory=dict)
    """For each sort of event, the first text of each shape."""

    @property
    def errors(self) -> list[Event]:
        return [event for event in self.events.values() if event.report is None]

    @property
    def reports(self) -> list[Event]:
        return [
            event
            for event in self.events.values()
            if event.report and event.report.kind and not event.is_survived
        ]

    def keep(self, event: Event) -> Event:
        """Add the event. Return it, or the earlier one that it repeats."""
        # One notice alone shows no failure.
        is_telling = event.kind is not None or bool(self.events)
        if is_telling and not (event.is_plain or event.is_quoted or event.report):
            self.has_failed = True
        if event.kind is Kind.STOPPED:
            self.is_stopped = True
        if event.is_waiting and "across cluster]" in event.text:
            self.hides_ranks = True
        self.seen_ranks.add(event.label)

        sort = (event.file, event.kind, event.signal, event.source, event.is_quoted)
        first_text = self._first_text_like(event, sort)
        # Memory stays bounded: late events share their texts, and very late ones their ranks too.
        if len(self.events) > _MOST_OWN_TEXTS:
            if first_text is None:
                event.text = event.text[:_SHORTENED_TEXT]
            else:
                event.text = first_text
        process = event.label, event.actor
        if len(self.events) >= _MOST_EVENTS:
            self.hides_ranks = True
            process = None, None
        key = sort, process, event.report or first_text
        first = self.events.get(key)
        if first and not first.is_survived:
            first.count += event.count
            return first
        if first:  # this time the job may not go on
            event.count += self.events.pop(key).count
        self.events[key] = event
        self.survival.watch(event, is_a_repeat=first is not None)
        return event

    def absorb(self, later: JobRun) -> None:
        """Add what has turned out to be the rest of this run."""
        for event in later.events.values():
            self.keep(event)
        self.seen_ranks.merge(later.seen_ranks)
        self.has_failed |= later.has_failed
        self.has_ended |= later.has_ended
        self.hides_ranks |= later.hides_ranks

    def _first_text_like(self, event: Event, sort: object) -> str | None:
        """The first text that differs only in its numbers, or None past too many shapes."""
        most = _MOST_TEXTS_OF_A_KIND
        if event.is_plain:
            # Exceptions are many, and the last may be the one that matters.
            most = _MOST_TEXTS_OF_EXCEPTIONS
        texts = self._texts.setdefault(sort, {})
        shape = shape_of(event.text)
        if len(texts) < most:
            texts.setdefault(shape, event.text)
        return texts.get(shape)


class RunSplitter:
    """Splits the lines of one file into runs, and keeps the last run that has failed.

    Lines go to the `open` run, through `notice` and `keep`. At any sign of a new start, that run is
    closed. Only then is it decided whether it was a run of its own or the rest of the kept one,
    because the nodes of one run may each print a start and an ending. `last_failed` ends the file.
    """

    def __init__(self) -> None:
        self.open = JobRun()
        self.failures = 0
        self.are_several = False
        self.first_failed: JobRun | None = None
        """It is set once a later run has failed too."""
        self._kept = JobRun()
        self._commands: set[str] = set()
        """Those that the shell has traced. One that comes again begins a run."""

    def notice(self, text: str, *, gives_a_size: bool) -> bool:
        """Take in a line, and return whether such a line can mark a start."""
        run = self.open
        is_start = bool(_START.search(text))
        is_banner = bool(_BANNER.search(text))
        if is_banner:
            run.banners += 1
            is_launch = run.has_ended or run.banners > run.seen_ranks.sizes.get("nodes", 0)
        else:
            is_launch = bool(_COMMAND.search(text)) or text in self._commands
        if is_start and text.startswith("+") and len(self._commands) < _MOST_COMMANDS:
            self._commands.add(text)

        if is_launch or is_start or _START_OF_A_SERVER.search(text):
            run.shutdown.end()
        is_over = run.has_ended or run.is_stopped
        is_relaunched = is_launch and run.has_failed
        is_restarted = is_over and (is_start or gives_a_size)
        if is_relaunched or is_restarted:
            self._close()
            if is_banner:
                self.open.banners = 1
        shows_a_start = is_launch or (is_start and self._kept.has_failed)
        if shows_a_start and not self.open.has_failed:
            self.open.is_announced = True
        return is_launch or is_start or is_banner or bool(_START_OF_A_SERVER.search(text))

    def keep(self, event: Event, *, ends_run: bool) -> Event:
        """Add an error to its run. Return it, or the earlier one that it repeats."""
        if self._is_long_after_a_stop(event):
            self._close()
            self.open.is_announced = True
        elif self.open.has_ended and _is_news(event):
            self._close()
        if event.is_uncaught and event.label and event.label.scope is Scope.WORLD:
            self._note_death(event, event.label)
        self.open.has_ended |= ends_run
        self.open.last_line = event.line
        return self.open.keep(event)

    def last_failed(self) -> JobRun:
        self._close()
        return self._kept

    def _is_long_after_a_stop(self, event: Event) -> bool:
        """Whether the job has been requeued, and has gone on without a banner."""
        run = self.open
        if event.kind is None or event.line - run.last_line <= _LINES_OF_A_NEW_RUN:
            return False
        return run.is_stopped or (run.has_ended and event.kind is Kind.STOPPED)

    def _note_death(self, event: Event, label: RankLabel) -> None:
        """No rank dies twice. The same words again may be a second copy, though."""
        shape = shape_of(event.text)
        first_shape = self.open.deaths.setdefault(label, shape)
        if first_shape == shape or not _is_own_fault(event):
            return
        self.open.has_failed = True
        self._close()
        self.open = JobRun(is_announced=True, has_failed=True, deaths={label: shape})

    def _close(self) -> None:
        kept = self._kept
        later = self.open
        self.open = JobRun()
        if all(event.is_survived and not event.is_fatal for event in later.events.values()):
            later.has_failed = False
        later.has_failed |= bool(later.reports)
        if kept.has_failed and (later.is_announced or _is_another_run(kept, later)):
            self.are_several = True
            if later.has_failed:
                self.first_failed = self.first_failed or kept
                self._kept = later
                self.failures += 1
        elif kept.events or kept.seen_ranks != SeenRanks():
            if later.has_failed and not kept.has_failed:
                self.failures += 1
            kept.absorb(later)
        else:
            self._kept = later
            self.failures = int(later.has_failed)


def shape_of(text: str) -> str:
    """The text without its numbers, in which the repeats of a message differ."""
    return _DIGITS.sub("", text)


def _is_news(event: Event) -> bool:
    """Whether a living process reports it, or a launcher as the first failure on its node."""
    if event.kind is None or event.is_in_summary:
        return False
    return event.source in (Source.OWN, Source.WAITING) or event.is_root


def _is_another_run(earlier: JobRun, later: JobRun) -> bool:
    """No rank dies twice, and none fails by itself after the launcher of the only node is gone."""
    if not (earlier.has_ended and later.has_failed):
        return False
    dead = {event.label for event in earlier.events.values() if event.is_in_summary}
    errors = [event for event in later.events.values() if event.kind and not event.is_quoted]
    for event in errors:
        if event.label and event.label.scope is Scope.WORLD and event.label in dead:
            return True
    both = SeenRanks()
    both.merge(earlier.seen_ranks)
    both.merge(later.seen_ranks)
    if Topology(both).has_several_nodes:
        return False
    # An agent that starts its ranks again lists no failures, and reports one for each attempt.
    if not dead and _agents_of(earlier) & _agents_of(later):
        return True
    return any(_is_own_fault(event) for event in errors)


def _agents_of(run: JobRun) -> set[str]:
    return {event.agent for event in run.events.values() if event.agent}


def _is_own_fault(event: Event) -> bool:
    """Whether a process can get this without another's failure."""
    if event.kind is None:
        return False
    if event.kind is Kind.CRASH:
        return event.signal not in ("", "SIGKILL", "SIGABRT")
    return event.kind.is_cuda or (event.is_plain and event.label is not None)
