"""The errors of one job, from all of its logs."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_cudarepro._logs import reader
from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._logs.scan import LogScanner
from pytest_cudarepro._logs.seen_ranks import SeenRanks
from pytest_cudarepro._logs.seen_setup import SeenSetup
from pytest_cudarepro._logs.topology import Topology


@dataclass(kw_only=True)
class LogErrors:
    """What the logs of one job hold.

    Logs are added or merged in first. Then `settle` gives each event its rank, which is None until
    then, since any of the logs may show what a label means.
    """

    events: list[Event] = field(default_factory=list)
    reports: list[Event] = field(default_factory=list)
    """The stacks and reports of other tools, unless the job has gone on after them."""
    facts: SeenSetup = field(default_factory=SeenSetup)
    seen_ranks: SeenRanks = field(default_factory=SeenRanks)
    hides_ranks: bool = False
    """Some ranks may have reported errors that are not among the events."""
    earlier_failures: int = 0
    """How many runs have failed before the one that is kept."""
    first_failed: LogErrors | None = None
    """The errors of the first of those runs."""
    is_a_folder: bool = False
    """The logs come from a folder, so the launcher's own output may well be missing."""
    is_of_many_files: bool = False
    has_text: bool = False
    """Some log was not empty."""
    dumps: list[str] = field(default_factory=list)
    """The files of torch's flight recorder that were found among the logs. They are not read."""

    def add(self, log: LogScanner, name: str) -> None:
        setup = SeenSetup()
        run, runs = reader.read(log, name, setup)
        of_log = LogErrors(
            events=run.errors,
            reports=run.reports,
            facts=setup,
            has_text=bool(log.head.strip()),
            seen_ranks=run.seen_ranks,
            hides_ranks=run.hides_ranks,
            earlier_failures=max(runs.failures - 1, 0),
        )
        if first := runs.first_failed:
            of_log.first_failed = LogErrors(
                events=first.errors,
                reports=first.reports,
                seen_ranks=first.seen_ranks,
                hides_ranks=first.hides_ranks,
            )
        self.merge(of_log)

    def merge(self, other: LogErrors) -> None:
        self.events += other.events
        self.reports += other.reports
        self.dumps += other.dumps
        self.has_text |= other.has_text
        self.facts.merge(other.facts)
        self.seen_ranks.merge(other.seen_ranks)
        self.hides_ranks |= other.hides_ranks
        self.earlier_failures = max(self.earlier_failures, other.earlier_failures)
        self.first_failed = self.first_failed or other.first_failed

    def settle(self) -> Topology:
        """Give each event its rank."""
        topology = Topology(self.seen_ranks)
        for event in [*self.events, *self.reports]:
            event.rank = topology.rank_of(event.label)
        return topology
