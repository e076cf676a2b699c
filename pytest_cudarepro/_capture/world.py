"""Which of a capture's processes have made a world together, and what each world is called."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from pytest_cudarepro._capture.folder import Capture
from pytest_cudarepro._capture.recording import Host, Recording
from pytest_cudarepro._diagnosis import teams
from pytest_cudarepro._facts.calls import Membership
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import name_ranks_briefly

_CLOCK_ERROR_SECONDS = 600.0
"""By how much the clocks of two machines may differ."""


@dataclass(eq=False)
class World:
    """The processes that have made one default group together."""

    ranks: Mapping[int, Recording]
    size: int
    store: str = ""
    name: str = ""
    """Its actors' class, its script or its function. No two that were not restarted share one."""
    is_of_actors: bool = False
    launchers: frozenset[str] = frozenset()
    """The names of those above it. An elastic one may restart it with another size."""
    earlier_run: World | None = None
    was_restarted: bool = False

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.ranks]

    @property
    def backend(self) -> str | None:
        backends = [recording.process.backend for recording in self.ranks.values()]
        return next(filter(None, backends), None)

    @property
    def earlier_runs(self) -> list[World]:
        """The latest first."""
        runs, run = [], self.earlier_run
        while run:
            runs.append(run)
            run = run.earlier_run
        return runs

    @property
    def began(self) -> float:
        return min((recording.process.began for recording in self.ranks.values()), default=0)

    @property
    def ended(self) -> float:
        return max((recording.ended_at or math.inf for recording in self.ranks.values()), default=0)

    @property
    def has_finished(self) -> bool:
        return all(recording.has_finished for recording in self.ranks.values())


def worlds_of(recordings: Sequence[Recording]) -> list[World]:
    """All worlds, in the order in which they began."""
    by_name = {recording.name: recording for recording in recordings}
    worlds = []
    for team in teams.gather(_seats(recordings)):
        world = World(team.holders, max(team.size, max(team.seats) + 1), team.store)
        first = world.ranks[min(world.ranks)]
        lineage = [first, *(by_name[name] for name in first.process.ancestors if name in by_name)]
        actors = [recording for recording in lineage if recording.process.is_an_actor]
        world.name, world.is_of_actors = (actors or lineage)[0].label, bool(actors)
        world.launchers = frozenset(one.name for one in lineage if one.process.is_launcher)
        worlds.append(world)
    worlds.sort(key=lambda world: world.began)
    _link_restarts(worlds)
    _tell_namesakes_apart(worlds)
    return worlds


def lone_process(recordings: Sequence[Recording]) -> World:
    """A script with no group counts as one rank. A launcher whose ranks left nothing does not."""
    scripts = [recording for recording in recordings if recording.has_torch]
    own = [recording for recording in scripts if not recording.is_a_launcher]
    names = {recording.name for recording in own}
    own = [recording for recording in own if names.isdisjoint(recording.process.ancestors)]
    own = [recording for recording in own if not recording.process.is_an_actor]
    chosen = [recording for recording in own if recording.has_failed] or own
    if len(chosen) != 1:
        return World({}, 0)
    return World({0: chosen[0]}, 1)


def _seats(recordings: Sequence[Recording]) -> Iterator[teams.Seat[Recording]]:
    launched: dict[object, list[Recording]] = {}
    stores_by_launch = {}
    for recording in recordings:
        process, membership = recording.process, teams.last_world(recording.memberships)
        launched.setdefault((recording.host, process.rank, process.size), []).append(recording)
        if membership:
            stores_by_launch[process.port, membership.size] = membership.store
    for recording in recordings:
        process, membership = recording.process, teams.last_world(recording.memberships)
        # Without a membership, it has not got as far as its group, or its calls cannot be read.
        if membership is None and process.rank is not None and not recording.is_a_test:
            rivals = launched[recording.host, process.rank, process.size]
            if process.backend or not _has_only_inherited_its_rank(recording, rivals):
                size = process.size or 0
                store = stores_by_launch.get((process.port, size), process.port)
                membership = Membership(at=process.began, store=store, rank=process.rank, size=size)
        if membership:
            yield teams.Seat(
                holder=recording,
                membership=membership,
                began=process.began,
                ended=recording.ended_at or math.inf,
                site=recording.host,
            )


def _has_only_inherited_its_rank(recording: Recording, rivals: Sequence[Recording]) -> bool:
    """Whether it is a wrapper around the process that has this rank, or a helper of that one."""
    own = recording.process
    for rival in rivals:
        if rival is recording or rival.process.port != own.port:
            continue
        first, second = sorted((rival, recording), key=lambda one: one.process.began)
        overlap = second.process.began < (first.ended_at or math.inf)
        if overlap and (rival.process.backend or rival is first):
            return True
    return False


def _link_restarts(worlds: Sequence[World]) -> None:
    """A restart takes over its predecessor's store, or is like it and begins after its end."""
    current: list[World] = []
    for world in worlds:
        for earlier in reversed(current):
            if _restarts(world, earlier):
                world.earlier_run, earlier.was_restarted = earlier, True
                current.remove(earlier)
                break
        current.append(world)


def _restarts(world: World, earlier: World) -> bool:
    if world.name != earlier.name:
        return False
    if earlier.ended <= world.began:
        return world.size == earlier.size or bool(world.launchers & earlier.launchers)
    hosts = [{recording.host for recording in one.ranks.values()} for one in (world, earlier)]
    # Any number of worlds of one can do without a store. Format 1 has no stores.
    is_one_store = world.store == earlier.store and (bool(world.store) or not world.name)
    return is_one_store and world.size == earlier.size and bool(hosts[0] & hosts[1])


def _tell_namesakes_apart(worlds: Sequence[World]) -> None:
    current = [world for world in worlds if not world.was_restarted]
    totals = Counter(world.name for world in current)
    seen: Counter[str] = Counter()
    for world in current:
        if totals[world.name] > 1:
            seen[world.name] += 1
            name = f"{world.name or 'world'} #{seen[world.name]}"
            for run in (world, *world.earlier_runs):
                run.name = name


def check_that_it_is_one_job(capture: Capture) -> None:
    """Refuse folders of different jobs. Hosts that have shared a folder only get a note."""
    starts = [_Start.of(host, own) for host, own in capture.recordings_by_host().items() if own]
    for one, other in combinations(starts, 2):
        reason = one.why_not_beside(other)
        if reason is None:
            continue
        folders = one.host.folder, other.host.folder
        if folders[0].resolve().parent != folders[1].resolve().parent:
            raise BadInput(
                f"{folders[0]} and {folders[1]} are of different jobs: {reason}. Give the folders"
                " of one job at a time"
            )
        capture.problems.append(f"{folders[0]} and {folders[1]} may be of different jobs: {reason}")
        return


@dataclass(frozen=True, kw_only=True)
class _Start:
    """What one host has started first."""

    host: Host
    began: float
    ranks: frozenset[int]
    size: int | None

    @classmethod
    def of(cls, host: Host, recordings: Sequence[Recording]) -> _Start:
        worlds = worlds_of(recordings)
        # Of several worlds at once, each host may have any part.
        is_one_world = sum(world.earlier_run is None for world in worlds) == 1
        return cls(
            host=host,
            began=min(recording.process.began for recording in recordings),
            ranks=frozenset(worlds[0].ranks if is_one_world else ()),
            size=worlds[0].size if is_one_world else None,
        )

    def why_not_beside(self, other: _Start) -> str | None:
        if self.size and other.size and self.size != other.size:
            return f"one has {self.size} ranks, and the other {other.size}"
        if both := self.ranks & other.ranks:
            return f"each has {name_ranks_briefly(both)}"
        ends = self.host.state.at, other.host.state.at
        leeway = 0.0 if self.host.machine == other.host.machine else _CLOCK_ERROR_SECONDS
        have_ended = self.host.state.status is not None and other.host.state.status is not None
        if have_ended and max(self.began, other.began) > min(ends) + leeway:
            return "one had ended before the other began"
        return None
