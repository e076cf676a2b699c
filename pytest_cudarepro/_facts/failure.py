"""A failure: one kind, one rank and one line, with all else that is known of it.

A test, a capture and a log all end in this type.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.roster import Roster
from pytest_cudarepro._util.text import one_line

if TYPE_CHECKING:
    from pytest_cudarepro._facts.calls import Call, Op
    from pytest_cudarepro._facts.situation import Mismatch, Situation

Link = Literal["then", "also", "then in teardown,"]


def symptom_of(what: str, error: str) -> str:
    """`what`, with the error's type and a checksum of its first words, which may hold a secret."""
    name, _, message = error.partition(": ")
    if not name.isidentifier():
        return what
    first_line = message.partition("\n")[0]
    words = re.findall(r"(?<!\S)[A-Za-z]+(?!\S)", first_line)[:3]
    digest = zlib.crc32(" ".join(words).encode()) % 4096
    return f"{what} ({name}, message {digest:03x})"


class RelatedError(NamedTuple):
    """Another error of the ranks, which a report lists under the cause."""

    link: Link
    rank: int | None
    what: str
    message: str


class Boundary(NamedTuple):
    """Where a sweep begins to fail. Each part is the code of some arguments, such as `n=4097`."""

    failing: str
    passing: tuple[str, ...]
    unchanged: str = ""


@dataclass(frozen=True, kw_only=True)
class LogLine:
    """A line of a log that tells of an error, with its repeats in one process."""

    kind: Kind | None
    """None for a mere notice of trouble."""
    rank: int | None
    file: str
    number: int
    text: str
    signal: str = ""
    count: int = 1
    context: str = ""
    """The lines before it."""
    is_of_many_files: bool = False

    @property
    def place(self) -> str:
        if self.is_of_many_files:
            return f"{one_line(self.file, 4096)}:{self.number}"
        return f"line {self.number}"


@dataclass(frozen=True)
class Failure:
    kind: Kind
    rank: int | None
    """The rank to blame. None where the evidence does not single one out.

    During the diagnosis it is the process's number. `named` makes it the rank in its own world.
    """
    _: KW_ONLY

    # The headline.
    process: str | None = None
    """The blamed process in words, where a rank's number is not enough: `Trainer rank 1`."""
    location: str | None = None
    """The blamed rank's line, as `train.py:14`, or else the test's file."""
    called: str | None = None
    """The name of the collective or op that it has called there."""
    on_all_ranks: bool = False
    seen_by: int | None = None
    """The rank that has reported it or died of it, where another is to blame."""
    signal: str | None = None
    exit_code: int | None = None
    timeout: float | None = None
    variety: str | None = None
    """What sets it apart within its kind: `SystemExit`, or the sort of a sanitizer's finding."""
    is_flaky: bool = False
    printed: LogLine | None = None
    """Where it stands, if it was found in a log."""

    # The rest of a report.
    roster: Roster = field(default_factory=Roster)
    """It names the numbers in `seen_by` and `related`."""
    process_number: int | None = None
    """The number of the blamed process, once `rank` is that no longer."""
    message: str = ""
    evidence: tuple[str, ...] = ()
    """Further lines of a finding, such as the two uses in a race."""
    found_by: str | None = None
    """The one of the plugin's own sanitizers that has found it."""
    rank_note: str | None = None
    """Why the rank is unknown, or how it was inferred."""
    call: Call | None = None
    op: Op | None = None
    difference: Mismatch | None = None
    """The difference between the ranks' calls, if that is the cause."""
    related: tuple[RelatedError, ...] = ()
    echoes: tuple[LogLine, ...] = ()
    """The other errors in the log or the job's output."""
    notes: tuple[str, ...] = ()
    situations: tuple[Situation, ...] = ()
    boundary: Boundary | None = None
    report: Any = None
    """The rank's `Report` with its traceback, where a test has raised an exception."""

    # For finding the cause among several, and for judging a repro.
    text: str = ""
    """All that a repro's `match` is searched in, besides the headline."""
    at: float = 0.0
    found_dead: Sequence[int] = ()
    """The ranks that were dead already."""
    others: tuple[Failure, ...] = ()
    """Further failures of the test, which do not follow from this one."""
    origin: object = None
    """What is the same where ranks fail in the same way: a type or a signal, and a line."""
    missing_name: str = ""
    """Its message, with that of the missing name or package that lies behind it, if one does."""
    is_of_a_status: bool = False
    """It is a failed check of a process's exit status."""
    follows_a_peer: bool = False
    """It arose while the rank was handling a timeout or a lost peer."""
    waited_for_a_store: bool = False
    """A store that was never reached has a kind of its own, and is a timeout all the same."""

    # The headline is worded here, and not with the reports, because a repro's `match` searches it.

    @property
    def headline(self) -> str:
        """Such as `rank 1: hang in train.py:8, which called all_reduce`."""
        headline = self.what
        if self.called and self.line:
            headline += f", which called {self.called}"
        if self.process:
            return f"{self.process}: {headline}"
        if self.on_all_ranks:
            return f"all ranks: {headline}"
        if self.rank is None:
            return headline
        return f"rank {self.rank}: {headline}"

    @property
    def number(self) -> int | None:
        """The number by which its situations know the blamed process."""
        if self.process_number is None:
            return self.rank
        return self.process_number

    @property
    def who(self) -> str:
        return self.process or f"rank {self.rank}"

    @property
    def what(self) -> str:
        """The kind, its details and its place."""
        what = str(self.kind)
        if details := self._details:
            what += f" ({', '.join(details)})"
        places = []
        if self.printed:
            places.append(f" at {self.printed.place}")
        if self.location:
            places.append(f" in {self.location}")
        return what + ",".join(places)

    @property
    def _details(self) -> list[str]:
        details = []
        if self.seen_by is not None:
            details.append(f"seen by {self.roster.one(self.seen_by)}")
        if self.signal:
            details.append(self.signal)
        elif self.variety:
            details.append(self.variety)
        if self.exit_code is not None:
            details.append(f"exit code {self.exit_code}")
        if self.timeout is not None:
            details.append(f"timeout after {self.timeout:g} s")
        if self.is_flaky:
            details.append("flaky")
        return details

    @property
    def summary(self) -> str:
        if not self.message:
            return self.headline
        return f"{self.headline}: {one_line(self.message)}"

    @property
    def symptom(self) -> str:
        """Its kind, line and sort of error, without the rank or any value."""
        what = replace(self, seen_by=None, is_flaky=False).what
        if self.kind is Kind.EXCEPTION:
            return symptom_of(what, self.message)
        return what

    @property
    def line(self) -> str | None:
        """Its `location`, unless that is only a file."""
        if self.location and self.location.rpartition(":")[2].isdigit():
            return self.location
        return None

    @property
    def lines(self) -> frozenset[str]:
        """Each line of the user's code at which a rank has failed or stands, as `test_x.py:14`."""
        lines = {self.line}
        for situation in self.situations:
            lines.update(map(situation.line_of, situation.states.ranks))
        return frozenset(filter(None, lines))

    @property
    def is_collateral(self) -> bool:
        """Whether the rank has only suffered from what another has done."""
        return self.is_a_wait or self.follows_a_peer

    @property
    def is_a_wait(self) -> bool:
        """Whether a rank has given up waiting for a peer."""
        return (self.kind.is_collateral or self.is_a_timeout) and not self.is_a_hang

    @property
    def is_a_hang(self) -> bool:
        """True also where the watchdog's alarm has given the kind, and the time then ran out."""
        return self.kind is Kind.HANG or self.timeout is not None

    @property
    def is_a_timeout(self) -> bool:
        return self.kind is Kind.COLLECTIVE_TIMEOUT or self.waited_for_a_store

    def with_others(self) -> Iterator[Failure]:
        yield self
        for other in self.others:
            yield from other.with_others()

    def named(self, roster: Roster) -> Failure:
        """This failure with the blamed process's own rank, and its name if it needs one."""
        others = tuple(other.named(roster) for other in self.others)
        failure = replace(self, roster=roster, others=others)
        if self.rank is None:
            return failure
        who, process = roster[self.rank], None
        if who.world and self.on_all_ranks:
            process = f"all {who.world} ranks"
        elif who.world or who.words:
            process = roster.one(self.rank)
        return replace(failure, rank=who.rank, process=process, process_number=self.rank)

    def noting(self, *notes: str) -> Failure:
        return replace(self, notes=(*self.notes, *notes))

    def listing(self, link: Link, *failures: Failure) -> Failure:
        """This failure, with those listed under it."""
        related = list(self.related)
        for failure in failures:
            if failure.on_all_ranks:
                related.append(RelatedError(link, None, failure.headline, failure.message))
            else:
                related.append(RelatedError(link, failure.rank, failure.what, failure.message))
        return replace(self, related=tuple(related))

    def outweighing(self, other: Failure) -> Failure:
        """This failure as the cause of `other`, whose report it takes in."""
        slips = [failure for failure in other.with_others() if failure.missing_name]
        return replace(
            self,
            text=f"{self.text}\n{other.text}",
            related=(*self.listing("then", other).related, *other.related),
            notes=(*self.notes, *other.notes),
            situations=(*self.situations, *other.situations),
            others=(*self.others, *slips),
        )
