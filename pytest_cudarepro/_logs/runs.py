"""Telling apart the runs that have been appended to one file."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._logs.labels import RankLabel, Scope, SeenRanks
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
_LINES_OF_A_NEW_RUN = 200
"""A job that has been stopped does not print as many without an error."""
_MOST_COMMANDS = 1000
_MOST_EVENTS = 200_000
_MOST_TEXTS_OF_A_KIND = 16
_MOST_TEXTS_OF_EXCEPTIONS = 200
_MOST_OWN_TEXTS = 5000


@dataclass
class JobRun:
    events: dict[object, Event] = field(default_factory=dict)
    seen_ranks: SeenRanks = field(default_factory=SeenRanks)
    has_failed: bool = False
    has_ended: bool = False
    """Its launcher has said so."""
    is_stopped: bool = False
    is_announced: bool = False
    banners: int = 0
    last_line: int = 0
    """That of its last error."""
    hides_ranks: bool = False
    """Ray has folded the errors of several processes into one line, or there were too many."""
    deaths: dict[RankLabel, str] = field(default_factory=dict)
    """The exception that has ended each rank, without its numbers."""
    _texts: dict[object, dict[str, str]] = field(default_factory=dict)

    def keep(self, event: Event) -> Event:
        """The event, or the earlier one that it repeats."""
        self.has_failed |= not (event.is_plain or event.is_quoted) and (
            event.kind is not None or bool(self.events)
        )
        self.is_stopped |= event.kind is Kind.STOPPED
        self.seen_ranks.add(event.label)
        is_full = len(self.events) >= _MOST_EVENTS
        self.hides_ranks |= is_full or (event.is_waiting and "across cluster]" in event.text)
        sort = (event.file, event.kind, event.signal, event.source, event.is_quoted)
        texts, shape = self._texts.setdefault(sort, {}), re.sub(r"\d+", "", event.text)
        # Exceptions are many, and the last may be the one that matters.
        if len(texts) < (_MOST_TEXTS_OF_EXCEPTIONS if event.is_plain else _MOST_TEXTS_OF_A_KIND):
            texts.setdefault(shape, event.text)
        if len(self.events) > _MOST_OWN_TEXTS:
            event.text = texts.get(shape, event.text[:100])
        key = (sort, None if is_full else event.label, texts.get(shape))
        first = self.events.setdefault(key, event)
        first.count += event.count * (first is not event)
        return first

    def absorb(self, later: JobRun) -> None:
        for event in later.events.values():
            self.keep(event)
        self.seen_ranks.merge(later.seen_ranks)
        self.has_failed |= later.has_failed
        self.has_ended |= later.has_ended
        self.hides_ranks |= later.hides_ranks


class RunSplitter:
    """Keeps the last run that has failed. The nodes of one run may each have an ending."""

    def __init__(self) -> None:
        self.open = JobRun()
        self.failures = 0
        self.are_several = False
        self._kept = JobRun()
        self._commands: set[str] = set()
        """Those that the shell has traced. One that comes again begins a run."""

    def notice(self, text: str, *, gives_a_size: bool) -> bool:
        """Whether the line can mark a start."""
        run, is_start = self.open, bool(_START.search(text))
        is_launch = bool(_COMMAND.search(text)) or text in self._commands
        if is_start and text.startswith("+") and len(self._commands) < _MOST_COMMANDS:
            self._commands.add(text)
        if is_banner := bool(_BANNER.search(text)):
            run.banners += 1
            is_launch = run.has_ended or run.banners > run.seen_ranks.sizes.get("nodes", 0)
        is_over = run.has_ended or run.is_stopped
        if (is_launch and run.has_failed) or (is_over and (is_start or gives_a_size)):
            self._close()
            self.open.banners = is_banner
        if not self.open.has_failed and (is_launch or (is_start and self._kept.has_failed)):
            self.open.is_announced = True
        return is_launch or is_start or is_banner

    def keep(self, event: Event, *, ends_run: bool) -> Event:
        run = self.open
        is_news = event.source in (Source.OWN, Source.WAITING) or event.is_root
        is_long_after = event.line - run.last_line > _LINES_OF_A_NEW_RUN
        if (
            event.kind
            and is_long_after
            and (run.is_stopped or (run.has_ended and event.kind is Kind.STOPPED))
        ):
            self._close()
            self.open.is_announced = True
        elif run.has_ended and event.kind and is_news and not event.is_in_summary:
            self._close()
        if event.is_uncaught and event.label and event.label.scope is Scope.WORLD:
            self._note_death(event, event.label)
        self.open.has_ended |= ends_run
        self.open.last_line = event.line
        return self.open.keep(event)

    def last_failed(self) -> JobRun:
        self._close()
        return self._kept

    def _note_death(self, event: Event, label: RankLabel) -> None:
        """No rank dies twice. The same words again may be a second copy, though."""
        shape = re.sub(r"\d+", "", event.text)
        if self.open.deaths.setdefault(label, shape) != shape and _is_own_fault(event):
            self.open.has_failed = True
            self._close()
            self.open.is_announced = self.open.has_failed = True
            self.open.deaths[label] = shape

    def _close(self) -> None:
        kept, later, self.open = self._kept, self.open, JobRun()
        if kept.has_failed and (later.is_announced or _is_another_run(kept, later)):
            self.are_several = True
            if later.has_failed:
                self._kept, self.failures = later, self.failures + 1
        elif kept.events or kept.seen_ranks != SeenRanks():
            self.failures += later.has_failed and not kept.has_failed
            kept.absorb(later)
        else:
            self._kept, self.failures = later, int(later.has_failed)


def _is_another_run(earlier: JobRun, later: JobRun) -> bool:
    """No rank dies twice, and none fails by itself after the launcher of the only node is gone."""
    if not (earlier.has_ended and later.has_failed):
        return False
    dead = {e.label for e in earlier.events.values() if e.is_in_summary}
    events = [each for each in later.events.values() if each.kind and not each.is_quoted]
    if any(e.label and e.label.scope is Scope.WORLD and e.label in dead for e in events):
        return True
    both = SeenRanks()
    both.merge(earlier.seen_ranks)
    both.merge(later.seen_ranks)
    return not Topology(both).has_several_nodes and any(map(_is_own_fault, events))


def _is_own_fault(event: Event) -> bool:
    if event.kind is Kind.CRASH:
        return event.signal not in ("", "SIGKILL", "SIGABRT")
    return bool(event.kind and (event.kind.is_cuda or (event.is_plain and event.label)))
