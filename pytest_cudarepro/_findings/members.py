"""The records that the members of a group have written of one moment, and what to call them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from pytest_cudarepro._facts.roster import Roster, Who
from pytest_cudarepro._findings.records import Writer
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util.text import one_line

_Record = TypeVar("_Record")


@dataclass(frozen=True)
class Member(Generic[_Record]):
    writer: Writer
    record: _Record


def who_is(writer: Writer) -> Who:
    process = writer.process
    label = one_line(process.label, 80)
    if process.test_rank is not None:
        return Who(rank=process.test_rank)
    if process.rank is None:
        return Who(words=f"{label or 'a process'} (pid {one_line(names.pid_in(writer.name), 20)})")
    return Who(rank=process.rank, world=label if process.is_an_actor else "")


def name_all(writers: Sequence[Writer]) -> str:
    """Such as `ranks 0, 1`."""
    everyone = dict(enumerate(dict.fromkeys(map(who_is, writers))))
    return Roster(everyone).briefly(everyone)


def in_words(members: Sequence[Member[_Record]]) -> str:
    return name_all([member.writer for member in members])


def outvoted(
    members: Sequence[Member[_Record]], sides: Sequence[Sequence[int]]
) -> Member[_Record] | None:
    """The first that is not of the majority, if there is one. A side has places in `members`."""
    majority = max(sides, key=len)
    if 2 * len(majority) <= len(members):
        return None
    return members[min(set(range(len(members))) - set(majority))]
