"""What all reports share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs.labels import RankLabel


class Suspect(NamedTuple):
    """Whom a report blames. It has neither a rank nor a process where it does not tell."""

    note: str
    rank: int | None = None
    process: str | None = None
    is_sure: bool = True


@dataclass(kw_only=True, eq=False)
class Report:
    """One report, which is filled in as its lines come."""

    heading: str
    label: RankLabel | None = None
    """The process that it is about, where its own words name one."""

    def take(self, body: str, whole: str) -> bool:
        """Read a line, without and with its prefixes, and return whether it is of this report."""
        raise NotImplementedError

    @property
    def kind(self) -> Kind | None:
        """None if it shows no trouble."""
        return Kind.HANG


@dataclass(kw_only=True, eq=False)
class ReportOnCollectives(Report):
    """It is about all ranks at once."""

    least_world_size: int = 0

    def suspect(self) -> Suspect:
        raise NotImplementedError
