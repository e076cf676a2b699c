"""A failure: one kind, one rank and one line, with all else that is known of it."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pytest_cudarepro._diagnosis.scene import Scene
from pytest_cudarepro._diagnosis.signatures import reports_a_wait
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._isolation.protocol.messages import Report
from pytest_cudarepro._util.text import one_line

Link = Literal["then", "also", "then in teardown,"]


def symptom_of(what: str, error: str) -> str:
    """The message's first words become a short checksum, as they may hold a secret."""
    name, _, message = error.partition(": ")
    words = re.findall(r"(?<!\S)[A-Za-z]+(?!\S)", message.partition("\n")[0])[:3]
    digest = f"{zlib.crc32(' '.join(words).encode()) % 4096:03x}"
    return f"{what} ({name}, message {digest})" if name.isidentifier() else what


class RelatedError(NamedTuple):
    """Another error of the test, which its report lists under the cause."""

    link: Link
    rank: int | None
    what: str
    message: str


class Boundary(NamedTuple):
    """Where a sweep begins to fail. Each part is the code of some arguments, such as `n=4097`."""

    failing: str
    passing: tuple[str, ...]
    unchanged: str = ""


@dataclass(frozen=True)
class Failure:
    kind: Kind
    rank: int | None
    location: str | None = None
    message: str = ""
    text: str = ""
    """All that a repro's `match` is searched in, besides the headline."""
    at: float = 0.0
    signal: str | None = None
    exit_code: int | None = None
    timeout: float | None = None
    variety: str | None = None
    """What sets it apart within its kind: `SystemExit`, or the sort of a sanitizer's finding."""
    seen_by: int | None = None
    """The rank that reported it, where that rank was only waiting for the culprit."""
    is_flaky: bool = False
    on_all_ranks: bool = False
    related: tuple[RelatedError, ...] = ()
    notes: tuple[str, ...] = ()
    scenes: tuple[Scene, ...] = ()
    boundary: Boundary | None = None
    report: Report | None = None
    """The report with its traceback, where there was an exception."""
    others: tuple[Failure, ...] = ()
    """Further failures of the test, which do not follow from this one."""
    origin: object = None
    """What is the same where ranks fail in the same way: a type or a signal, and a line."""
    missing_name: str = ""
    """Its message, with that of the missing name or package that lies behind it, if one does."""
    follows_a_peer: bool = False
    """It arose while the rank was handling a timeout or a lost peer."""

    # The headline is worded here, and not with the reports, because a repro's `match` searches it.

    @property
    def what(self) -> str:
        details = (
            None if self.seen_by is None else f"seen by rank {self.seen_by}",
            self.signal or self.variety,
            None if self.exit_code is None else f"exit code {self.exit_code}",
            None if self.timeout is None else f"timeout after {self.timeout:g} s",
            "flaky" if self.is_flaky else None,
        )
        detail = ", ".join(filter(None, details))
        return (
            str(self.kind)
            + (f" ({detail})" if detail else "")
            + (f" in {self.location}" if self.location else "")
        )

    @property
    def headline(self) -> str:
        if self.on_all_ranks:
            return f"all ranks: {self.what}"
        return self.what if self.rank is None else f"rank {self.rank}: {self.what}"

    @property
    def summary(self) -> str:
        return self.headline + (f": {one_line(self.message)}" if self.message else "")

    @property
    def symptom(self) -> str:
        """Its kind, line and sort of error, without the rank or any value."""
        what = replace(self, seen_by=None, is_flaky=False).what
        return symptom_of(what, self.message if self.kind is Kind.EXCEPTION else "")

    @property
    def lines(self) -> frozenset[str]:
        """Each line of the user's code at which a rank has failed or stands, as `test_x.py:14`."""
        states = " ".join(text for scene in self.scenes for text in scene.waits.states.values())
        return frozenset(re.findall(r"\S+:\d+", f"{self.location} {states}"))

    @property
    def is_collateral(self) -> bool:
        return self.is_a_wait or self.follows_a_peer

    @property
    def is_a_wait(self) -> bool:
        return (self.kind.is_collateral or self.is_a_timeout) and not self.is_a_hang

    @property
    def is_a_hang(self) -> bool:
        """Also where the watchdog's alarm has given the kind, and the test's time then ran out."""
        return self.kind is Kind.HANG or self.timeout is not None

    @property
    def is_a_timeout(self) -> bool:
        """A store that was never reached has a kind of its own, and is a timeout all the same."""
        if self.kind is Kind.RENDEZVOUS_ERROR:
            return reports_a_wait(self.message)
        return self.kind is Kind.COLLECTIVE_TIMEOUT

    def with_others(self) -> Iterator[Failure]:
        yield self
        for other in self.others:
            yield from other.with_others()

    def noting(self, *notes: str) -> Failure:
        return replace(self, notes=(*self.notes, *notes))

    def listing(self, link: Link, *failures: Failure) -> Failure:
        listed = (
            RelatedError(link, None, each.headline, each.message)
            if each.on_all_ranks
            else RelatedError(link, each.rank, each.what, each.message)
            for each in failures
        )
        return replace(self, related=(*self.related, *listed))

    def outweighing(self, other: Failure) -> Failure:
        return replace(
            self,
            text=f"{self.text}\n{other.text}",
            related=(*self.listing("then", other).related, *other.related),
            notes=(*self.notes, *other.notes),
            scenes=(*self.scenes, *other.scenes),
            others=(*self.others, *(each for each in other.with_others() if each.missing_name)),
        )
