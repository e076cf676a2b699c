"""One error in a log."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs.labels import RankLabel


@dataclass(slots=True)
class Place:
    """Where a traceback has led."""

    where: str | None = None
    """The last line of the user's own code."""
    call: str | None = None


@dataclass(slots=True, eq=False)
class Event:
    """An error and its repeats in one process. A mere notice of trouble has no kind."""

    kind: Kind | None
    label: RankLabel | None
    file: str
    line: int
    text: str
    signal: str = ""
    source: Source = Source.OWN
    rank: int | None = None
    """It is settled once all logs are read."""
    count: int = 1
    place: Place | None = None
    absent: tuple[int, ...] = ()
    """The ranks for which it says that it has waited."""
    detail: str = ""
    context: str = ""
    """The lines before it, if it is near either end of its log."""
    is_quoted: bool = False
    """It is in a title or a string, and so counts only if nothing else does."""
    is_vague: bool = False
    is_plain: bool = False
    """A Python exception that no pattern knows, which may well have been handled."""
    is_last_words: bool = False
    """Another error, or the end of its file, soon follows its traceback."""
    is_stale: bool = False
    """The log goes on for long after it, with no other error."""
    is_uncaught: bool = False
    is_root: bool = False
    """torchrun calls it the first failure on its node."""
    is_in_summary: bool = False
    """It is in the list of failures with which torchrun ends."""

    @property
    def is_waiting(self) -> bool:
        is_collateral = self.kind is not None and self.kind.is_collateral
        return self.source is Source.WAITING or (is_collateral and self.source is Source.OWN)

    @property
    def is_a_death(self) -> bool:
        """A launcher's word on the end of a process."""
        return self.source is Source.SUPERVISOR and self.kind is Kind.CRASH
