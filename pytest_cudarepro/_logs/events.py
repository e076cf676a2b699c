"""One error in a log."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs.actors import Actor
from pytest_cudarepro._logs.labels import RankLabel
from pytest_cudarepro._logs.reports.report import Report


@dataclass(slots=True)
class Place:
    """Where a traceback has led."""

    where: str | None = None
    """The last line of the user's own code."""
    call: str | None = None
    """The collective that it has called."""
    kernel: str | None = None
    """The kernel in which a tool has found the fault. `where` may then be a line of its source."""
    is_in_a_child: bool = False
    """multiprocessing has started the process, so an actor's prefix is only that of its parent."""


@dataclass(slots=True, eq=False, kw_only=True)
class Event:
    """An error and its repeats in one process. A mere notice of trouble has no kind."""

    kind: Kind | None
    label: RankLabel | None
    """How the log names the process that it is about."""
    actor: Actor | None = None
    """The actor of Ray's that has raised it, or else in whose output it stands."""
    file: str
    line: int
    text: str
    signal: str = ""
    source: Source = Source.OWN
    rank: int | None = None
    """It is settled once all logs are read."""
    count: int = 1
    place: Place | None = None
    report: Report | None = None
    """It is no error, but what a tool has printed of the job."""
    absent: tuple[int, ...] = ()
    """The ranks for which it says that it has waited."""
    detail: str = ""
    """What each rank has called, where it reports a mismatch."""
    context: str = ""
    """The lines before it, if it is near either end of its log."""
    is_quoted: bool = False
    """It is in a title or a string, and so counts only if nothing else does."""
    is_vague: bool = False
    """It mentions a CUDA error, but has none of CUDA's messages."""
    is_plain: bool = False
    """A Python exception that no pattern knows, which may well have been handled."""
    is_last_words: bool = False
    """Another error, or the end of its file, soon follows its traceback."""
    is_stale: bool = False
    """The log goes on for long after it, with no other error."""
    is_uncaught: bool = False
    """Its traceback begins at the top of the program."""
    ends_its_log: bool = False
    """It is an exception after which the log shows no more work."""
    is_survived: bool = False
    """The job has long gone on with its work after it."""
    gives_a_reason: bool = False
    """It is NCCL's own warning, and not the error that wraps whatever NCCL has met."""
    is_root: bool = False
    """torchrun calls it the first failure on its node."""
    agent: str = ""
    """The id of the process of torchrun that has ended an attempt with this line."""
    is_in_summary: bool = False
    """It is in the list of failures with which torchrun ends."""

    @property
    def is_waiting(self) -> bool:
        """Whether its process says that it has waited for another in vain."""
        if self.source is Source.WAITING:
            return True
        return self.source is Source.OWN and self.kind is not None and self.kind.is_collateral

    @property
    def is_a_death(self) -> bool:
        """Whether it is a launcher's word on the end of a process."""
        return self.source is Source.SUPERVISOR and self.kind is Kind.CRASH

    @property
    def is_fatal(self) -> bool:
        """Whether no process can go on after it."""
        if self.is_uncaught or self.source is Source.SUPERVISOR:
            return True
        return self.kind is not None and (self.kind is Kind.CRASH or self.kind.loses_context)
