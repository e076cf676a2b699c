"""Bringing together what the processes have written of the same moments, and judging each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from pytest_cudarepro._facts.sanitizers import STREAMS
from pytest_cudarepro._findings import ledgers, not_finite, replicas, results
from pytest_cudarepro._findings.ledgers import Ledgers
from pytest_cudarepro._findings.members import Member
from pytest_cudarepro._findings.records import (
    Arrival,
    Call,
    Fault,
    Finding,
    Join,
    Origin,
    Process,
    Race,
    Replicas,
    Sent,
    Tally,
    Verdict,
    Writer,
)

_MOST_OPEN = 16384
"""Of moments that not all members have told of, and of collectives that have carried a NaN."""
_MOST_TOPICS = 32
_MOST_ALIKE = 64
_MOST_ROUNDS = 4
_MOST_FAULTS = 3


class Judge:
    """Call `look` often enough that no ledger laps its reader. Its memory is bounded.

    It keeps the first finding of each topic and process, so the first wrong call stands however
    long the job runs.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self.ledgers = Ledgers(folders)
        self.findings: list[Finding] = []
        """In the order in which they were found. It only grows."""
        self.faults: list[str] = []
        self._topics: dict[bool, dict[str, set[str]]] = {True: {}, False: {}}
        """The processes that have each, for certain findings and for possible ones."""
        self._counts: Counter[str] = Counter()
        self._tallies: dict[str, dict[str, int]] = {}
        self._worlds: dict[str, dict[int, int]] = {}
        """For each process, the number of the world that each of its joins was of."""
        self._latest_worlds: dict[Hashable, tuple[int, set[int]]] = {}
        self._worlds_seen = 0
        self._open: dict[Hashable, dict[Hashable, Member[Any]]] = {}
        self._sent: dict[Hashable, dict[str, Member[Origin]]] = {}
        self._last_arrivals: dict[str, float] = {}

    def look(self) -> None:
        news = latest = self.ledgers.news()
        # These rest on what another process has written before, perhaps after its ledger was read.
        for _ in range(_MOST_ROUNDS):
            if not any(isinstance(member.record, Join | Arrival) for member in latest):
                break
            latest = self.ledgers.news()
            news = news + latest
        self._take(news)

    def take_from_other_hosts(self, texts: Sequence[str]) -> None:
        news = []
        for text in texts:
            for writer, records in ledgers.from_another_host(text):
                news += self.ledgers.decoded(writer, records)
        self._take(news)

    def remove_finished_ledgers(self, *, of_ranks_too: bool) -> None:
        """A rank's ledger may yet meet those of a host that does not share the folder."""
        for name in self.ledgers.finished():
            if of_ranks_too or name not in self._worlds:
                self._counts.update(self._tallies.pop(name, {}))
                self._worlds.pop(name, None)
                self._last_arrivals.pop(name, None)
                self.ledgers.remove(name)

    def verdict(self, *, is_final: bool) -> Verdict:
        counts = self._counts.copy()
        for tally in self._tallies.values():
            counts.update(tally)
        counts["lost kibibytes"] = -(-self.ledgers.lost_bytes // 1024)
        if is_final:
            for members in self._open.values():
                counts.update(_counts_of_the_lone(members))
        return Verdict(
            findings=list(self.findings),
            counts=dict(+counts),
            faults=list(self.faults),
            ledgers=self.ledgers.names,
            is_final=is_final,
        )

    def _take(self, news: list[Member[Any]]) -> None:
        dated: list[Member[Any]] = []
        joins: list[Member[Any]] = []
        sent: list[Member[Any]] = []
        for member in news:
            match member.record:
                case Process() as process:
                    member.writer.process = process
                case Tally(counts):
                    self._tallies[member.writer.name] = counts
                case Fault(reason):
                    if reason not in self.faults and len(self.faults) < _MOST_FAULTS:
                        self.faults.append(reason)
                case Join():
                    joins.append(member)
                case Sent():
                    sent.append(member)
                case _:
                    dated.append(member)
        for member in sorted(joins, key=_time_of):
            self._join(member)
        for member in sent:
            self._note_sent(member)
        for member in sorted(dated, key=_time_of):
            match member.record:
                case Race():
                    self._keep(_of_race(member))
                case Call():
                    self._call(member)
                case Replicas():
                    self._replicas(member)
                case Arrival():
                    self._arrival(member)

    def _join(self, member: Member[Join]) -> None:
        """A rank that comes again at the same place begins a new world."""
        join, worlds = member.record, self._worlds.setdefault(member.writer.name, {})
        if join.index in worlds:  # it is written again in each lap
            return
        key = join.place, join.size
        if key not in self._latest_worlds or join.rank in self._latest_worlds[key][1]:
            self._worlds_seen += 1
            self._latest_worlds[key] = self._worlds_seen, set()
        worlds[join.index], ranks = self._latest_worlds[key]
        ranks.add(join.rank)

    def _moment(self, writer: Writer, join: int, channel: str, which: Hashable) -> Hashable:
        # Without its join, it can meet nobody.
        world = self._worlds.get(writer.name, {}).get(join, (writer.name, join))
        return world, channel, which

    def _meet(
        self, moment: Hashable, member: Member[Any], seat: Hashable, wanted: int
    ) -> list[Member[Any]]:
        """All members in the order of their ranks, once this has been the last to tell."""
        members = self._open.setdefault(moment, {})
        members[seat] = member
        if len(members) >= wanted:
            del self._open[moment]
            return sorted(members.values(), key=lambda one: one.record.rank)
        if len(self._open) > _MOST_OPEN:
            self._counts.update(_counts_of_the_lone(self._open.pop(next(iter(self._open)))))
        return []

    def _call(self, member: Member[Call]) -> None:
        call = member.record
        moment = self._moment(member.writer, call.join, call.channel, call.number)
        if call.name in ("send", "recv"):
            calls = self._meet(moment, member, call.name, 2)
        else:
            calls = self._meet(moment, member, call.rank, call.size)
        if calls:
            judgement = results.judge(calls)
            self._counts.update(judgement.counts)
            for finding in judgement.findings:
                self._keep(finding)

    def _replicas(self, member: Member[Replicas]) -> None:
        record = member.record
        moment = self._moment(member.writer, record.join, record.channel, record.occasion)
        if members := self._meet(moment, member, record.rank, record.size):
            self._counts["replicas"] += len(record.names) * len(members)
            self._keep(replicas.judge(members))

    def _note_sent(self, member: Member[Sent]) -> None:
        sent = member.record
        moment = self._moment(member.writer, sent.join, sent.channel, sent.number)
        self._sent.setdefault(moment, {})[member.writer.name] = Member(member.writer, sent.origin)
        if len(self._sent) > _MOST_OPEN:
            del self._sent[next(iter(self._sent))]

    def _senders_of(self, receiver: Member[Origin]) -> list[Member[Origin]]:
        if receiver.record.call is None:
            return []
        return list(
            self._sent.get(self._moment(receiver.writer, *receiver.record.call), {}).values()
        )

    def _arrival(self, member: Member[Arrival]) -> None:
        name = member.writer.name
        if member.record.at > self._last_arrivals.get(name, 0):  # or it is written again
            self._last_arrivals[name] = member.record.at
            self._keep(not_finite.judge(member, self._senders_of))

    def _keep(self, finding: Finding | None) -> None:
        if finding is None:
            return
        topics = self._topics[finding.is_certain]
        if finding.topic not in topics and len(topics) >= _MOST_TOPICS:
            return
        blamed = topics.setdefault(finding.topic, set())
        name = finding.blamed.name if finding.blamed else ""
        if name not in blamed and len(blamed) < _MOST_ALIKE:
            blamed.add(name)
            self.findings.append(finding)


def _time_of(member: Member[Any]) -> float:
    return float(member.record.at)


def _counts_of_the_lone(members: dict[Hashable, Member[Any]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for member in members.values():
        if isinstance(member.record, Replicas):
            counts["lone replicas"] += len(member.record.names)
        else:
            counts["lone calls"] += 1
    return counts


def _of_race(member: Member[Race]) -> Finding:
    race = member.record
    # The uses' lines, without their sizes and their streams, which may differ between ranks.
    lines = [line.rpartition(" at ")[2] for line in race.details if " at " in line]
    return Finding(
        at=race.at,
        tool=STREAMS,
        variety=race.sort,
        blamed=member.writer,
        where=race.where,
        message=race.problem,
        details=race.details,
        is_certain=race.is_certain,
        topic=f"{race.sort} {lines}",
    )
