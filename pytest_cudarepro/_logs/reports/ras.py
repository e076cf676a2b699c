"""The report of NCCL's RAS, as `ncclras` prints it.

Its ranks are those of each communicator, so a process is known by its id and its node.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs.reports.report import ReportOnCollectives, Suspect

KEYWORDS = ("comms", "incomplete", "mismatch", "error")
_TABLE = re.compile(r"Group +Comms +Nodes +Ranks")
_ROW = re.compile(r"(\d{1,6}) +\d+ +\d+ +[\d-]+ +(\d{1,6}) +(\d{1,6}) +[A-Z]+ +[A-Z,]+$")
_COMMUNICATOR = re.compile(r"#(\d{1,6})-\d+ \([0-9a-f]{16}\) (?:INCOMPLETE|ERROR|MISMATCH)")
_COUNT = re.compile(r"(?:launched up to operation (\d{1,20})|not launched any operations)")
_MEMBER = re.compile(
    r"(?:Rank (?P<rank>\d{1,6}) .{0,120}?by process|Process) (?P<pid>\d{1,9}) on node (?P<node>\S+)"
)
_OLD_MISSING = re.compile(r"The missing ranks?: ([\d,]+)")
_OTHER_LINE = re.compile(r"Communicator ranks have|\d+ ranks (?:have|reported)|Rank \d+ ")
_MOST_MEMBERS = 10_000


class _Trouble(Enum):
    """From the most telling to the least, each with the words that head its list."""

    DEAD = "is dead", "considered dead"
    SILENT = "does not answer", "Missing communicator data from"
    FAILED = "has met an error", r"(?:Initialization|Asynchronous) errors? on \d+ rank"
    BEHIND = "has launched fewer collectives than the others", r"different \w+ operation counts"
    OTHER = "differs in its status", "ranks have different status"

    def __init__(self, words: str, heading: str) -> None:
        self.words = words
        self.heading = re.compile(heading)


class _Member(NamedTuple):
    process: str
    rank: int | None
    """Its rank in the world, if the communicator spans that."""


@dataclass
class _List:
    trouble: _Trouble
    members_by_count: dict[int, list[_Member]] = field(default_factory=dict)
    """Only a list of operations has counts. A large part of a communicator is not listed."""
    count: int = 0

    @property
    def members(self) -> list[_Member]:
        return self.members_by_count.get(min(self.members_by_count, default=0), [])


@dataclass(kw_only=True, eq=False)
class RasReport(ReportOnCollectives):
    _sizes: dict[int, int] = field(default_factory=dict)
    """That of each communicator in a group of like ones."""
    _group: int | None = None
    _lists: list[_List] = field(default_factory=list)
    _members: int = 0
    _earlier_counts: list[list[int]] = field(default_factory=list)
    _is_superseded: bool = False

    @classmethod
    def begun_by(cls, body: str) -> RasReport | None:
        if _TABLE.match(body) or _COMMUNICATOR.match(body):
            return cls(heading="the report of NCCL's RAS")
        return None

    def supersede(self, earlier: RasReport | None) -> None:
        if earlier:
            earlier._is_superseded = True
            self._earlier_counts = earlier._counts

    @property
    def _counts(self) -> list[list[int]]:
        return [list(one.members_by_count) for one in self._lists if one.trouble is _Trouble.BEHIND]

    def take(self, body: str, whole: str) -> bool:
        if _TABLE.match(body):
            return not (self._sizes or self._lists)  # or it begins the next report
        if self._members > _MOST_MEMBERS:
            return False
        if row := _ROW.match(body):
            group, size, ranks = map(int, row.groups())
            self._sizes[group] = size
            self.least_world_size = max(self.least_world_size, size, ranks)
        elif communicator := _COMMUNICATOR.match(body):
            self._group = int(communicator[1])
        elif trouble := next((one for one in _Trouble if one.heading.search(body)), None):
            self._lists.append(_List(trouble))
        elif self._lists:
            return self._add_to(self._lists[-1], body)
        return bool(row or self._group is not None or self._lists)

    def _add_to(self, latest: _List, body: str) -> bool:
        if count := _COUNT.search(body):
            latest.count = int(count[1] or 0)
        members = []
        if member := _MEMBER.match(body):
            process = f"process {member['pid']} on {member['node']}"
            members.append(_Member(process, self._in_the_world(member["rank"])))
        elif missing := _OLD_MISSING.match(body):
            for rank in re.findall(r"\d{1,6}", missing[1]):
                members.append(_Member(f"rank {rank} of a communicator", self._in_the_world(rank)))
        if count or members:
            latest.members_by_count.setdefault(latest.count, []).extend(members)
            self._members += len(members) + 1
        return bool(count or members or _OTHER_LINE.match(body))

    def _in_the_world(self, rank: str | None) -> int | None:
        size = self._sizes.get(self._group) if self._group is not None else None
        if rank is None or size != self.least_world_size:
            return None
        return int(rank)

    @property
    def _trouble(self) -> _Trouble | None:
        found = {one.trouble for one in self._lists}
        return next((trouble for trouble in _Trouble if trouble in found), None)

    @property
    def kind(self) -> Kind | None:
        # The ranks of a healthy job are seldom in the very same collective.
        has_moved = self._earlier_counts not in ([], self._counts)
        if self._is_superseded or self._trouble is None:
            return None
        if self._trouble is _Trouble.BEHIND and has_moved:
            return None
        kinds = {_Trouble.DEAD: Kind.PEER_LOST, _Trouble.FAILED: Kind.NCCL_ERROR}
        return kinds.get(self._trouble, Kind.HANG)

    def suspect(self) -> Suspect:
        trouble = self._trouble
        assert trouble is not None
        lists = [one for one in self._lists if one.trouble is trouble]
        processes = {member.process for one in lists for member in one.members}
        # An old release names a process in one list, and only its rank in another.
        processes = {name for name in processes if name.startswith("process")} or processes
        is_listed_whole = trouble is not _Trouble.BEHIND or all(one.members for one in lists)
        if len(processes) != 1 or not is_listed_whole:
            return Suspect(f"NCCL's RAS names no single process that {trouble.words}")
        [process] = processes
        members = [member for one in self._lists for member in one.members]
        ranks = {member.rank for member in members if member.process == process} - {None}
        note = f"by NCCL's RAS, {process} {trouble.words}"
        if trouble is _Trouble.OTHER:  # it may only be the first to give up
            return Suspect(note)
        is_sure = trouble is not _Trouble.BEHIND or bool(self._earlier_counts)
        if not is_sure:
            note += ", which shows a hang only if a second report has the same counts"
        if len(ranks) == 1:
            return Suspect(note, rank=ranks.pop(), is_sure=is_sure)
        return Suspect(note, process=process, is_sure=is_sure)
