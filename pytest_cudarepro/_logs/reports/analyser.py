"""The output of `torchfrtrace`, torch's analyser of flight records. Its ranks are the world's."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from pytest_cudarepro._logs.reports.report import ReportOnCollectives, Suspect
from pytest_cudarepro._util.text import name_ranks_briefly

KEYWORDS = ("joining", "collective")
_HEADING = re.compile(
    r"Not all ranks joining collective|Input/output mismatch in the collective"
    r"|Collective (?:sequence number: \d+ has errors|\d+ (?:at entry \d+ )?errors)"
)
_FIELD = re.compile(
    r"(?:internal record id|group info|collective|collective state|collective stack traces?"
    r"|(?:missing|expected) ranks|(?:in|out)put sizes|total \w+ numel|world size|error m\w+"
    r"|found errors):|[\w<>.]+ at \S+:\d+$",
    re.IGNORECASE,
)
_GROUP = re.compile(r"(?:group info:|for group) (\S+)")
_CALL = re.compile(r"\bcollective:? \w+:(\w+)")
_MISSING = re.compile(r"(?i)missing ranks(?::| are) [{\[]([\d, ]*)[}\]]")
_EXPECTED = re.compile(r"expected ranks: [{\[]([\d, ]*)[}\]]")
_SIZE = re.compile(r"(?:world size|expected ranks): (\d{1,6})")
_DIFFERS = re.compile(r"(?:Culprit|Error) rank (\d{1,6})")
_MOST_GROUPS = 10_000


@dataclass
class _Collective:
    name: str = "a collective"
    members: set[int] = field(default_factory=set)
    size: int = 0
    missing: set[int] = field(default_factory=set)
    differing: set[int] = field(default_factory=set)
    """They differ from one rank that the analyser has picked, which may itself be the odd one."""

    @property
    def odd_ranks(self) -> set[int]:
        size = len(self.members) or self.size
        if len(self.differing) == 1 and size > 2:
            return self.differing
        if len(self.differing) == size - 1 > 1:
            return self.members - self.differing
        return set()


@dataclass(kw_only=True, eq=False)
class Analysis(ReportOnCollectives):
    _latest: _Collective = field(default_factory=_Collective)
    _first_of_groups: dict[str, _Collective] = field(default_factory=dict)
    """Once a group is out of step, its later collectives are too."""

    @classmethod
    def begun_by(cls, body: str) -> Analysis | None:
        return cls(heading=body) if _HEADING.match(body) else None

    def take(self, body: str, whole: str) -> bool:
        if _HEADING.match(body):
            self._latest = _Collective()
        elif not _FIELD.match(body):
            return False
        latest = self._latest
        if (group := _GROUP.search(body)) and len(self._first_of_groups) < _MOST_GROUPS:
            self._first_of_groups.setdefault(group[1], latest)
        if call := _CALL.search(body):
            latest.name = call[1]
        if size := _SIZE.search(body):
            latest.size = int(size[1])
            self.least_world_size = max(self.least_world_size, latest.size)
        latest.missing |= _ranks_in(_MISSING.search(body))
        latest.members |= _ranks_in(_EXPECTED.search(body))
        if "STATE_MISMATCH" not in body:  # the ranks' dumps are not of the same instant
            latest.differing.update(map(int, _DIFFERS.findall(body)))
        return True

    def suspect(self) -> Suspect:
        collectives = list(self._first_of_groups.values()) or [self._latest]
        # It lines up a send or a receive with the calls of all ranks, and blames healthy ones.
        if any(one.name in ("send", "recv") for one in collectives):
            return Suspect("torch's analyser misreads sends and receives, so give the dumps")
        odd: set[int] = set().union(*(one.odd_ranks for one in collectives))
        if len(odd) == 1:
            [rank] = odd
            return Suspect(f"by torch's analyser, the call of rank {rank} differs", rank)

        unjoined = [one for one in collectives if one.missing]
        if not unjoined:
            return Suspect("torch's analyser singles out no rank")
        missing: set[int] = set().union(*(one.missing for one in unjoined))
        waiting: set[int] = set().union(*(one.members - one.missing for one in unjoined))
        absent = missing - waiting
        if not absent:
            return Suspect(
                f"by torch's analyser, {name_ranks_briefly(missing)} wait for each other"
            )
        name = next(one.name for one in unjoined if one.missing & absent)
        note = f"by torch's analyser, {name_ranks_briefly(absent)} never joined {name}"
        return Suspect(note, absent.pop() if len(absent) == 1 else None)


def _ranks_in(found: re.Match[str] | None) -> set[int]:
    return set(map(int, re.findall(r"\d{1,6}", found[1]))) if found else set()
