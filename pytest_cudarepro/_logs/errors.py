"""The errors of one job, from all of its logs."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_cudarepro._logs import reader
from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._logs.labels import SeenRanks
from pytest_cudarepro._logs.scan import LogScanner
from pytest_cudarepro._logs.seen_setup import SeenSetup
from pytest_cudarepro._logs.topology import Topology


@dataclass
class LogErrors:
    events: list[Event] = field(default_factory=list)
    facts: SeenSetup = field(default_factory=SeenSetup)
    seen_ranks: SeenRanks = field(default_factory=SeenRanks)
    hides_ranks: bool = False
    earlier_failures: int = 0
    """Of runs before the one that is kept."""
    is_a_folder: bool = False
    """Then the launcher's own output may well be missing."""

    def add(self, log: LogScanner, name: str) -> None:
        facts = SeenSetup()
        run, failures = reader.read(log, name, facts)
        earlier = max(failures - 1, 0)
        self.merge(
            LogErrors([*run.events.values()], facts, run.seen_ranks, run.hides_ranks, earlier)
        )

    def merge(self, other: LogErrors) -> None:
        self.events += other.events
        self.facts.merge(other.facts)
        self.seen_ranks.merge(other.seen_ranks)
        self.hides_ranks |= other.hides_ranks
        self.earlier_failures = max(self.earlier_failures, other.earlier_failures)

    def settle(self) -> Topology:
        """Give each event its rank."""
        job = Topology(self.seen_ranks)
        for event in self.events:
            event.rank = job.rank_of(event.label)
        return job
