"""Which processes have made a group together, and their calls in one numbering.

Each process records its calls by the ranks of its own world. To compare calls across worlds, every
process gets a number, and each call is rewritten to name its group's members by those.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

import msgspec

from pytest_cudarepro._facts.calls import Call, Group, Membership
from pytest_cudarepro._facts.rank_state import RankState

_P = TypeVar("_P")


@dataclass(frozen=True, kw_only=True)
class Seat(Generic[_P]):
    """One process's place in a world or in a shared group."""

    holder: _P
    membership: Membership
    began: float = -math.inf
    ended: float = math.inf
    site: Hashable = None
    """Seats of different sites were dated by different clocks."""


@dataclass(eq=False)
class Team(Generic[_P]):
    """The processes that have made one world or one shared group together."""

    store: str
    size: int
    seats: dict[int, Seat[_P]] = field(default_factory=dict)
    """By rank."""

    @property
    def holders(self) -> dict[int, _P]:
        return {rank: self.seats[rank].holder for rank in sorted(self.seats)}

    def has_room_for(self, seat: Seat[_P]) -> bool:
        is_over = all(other.ended < seat.began for other in self.seats.values())
        return seat.membership.rank not in self.seats and not is_over


def last_world(memberships: Sequence[Membership]) -> Membership | None:
    return next((seat for seat in reversed(memberships) if seat.group is None), None)


def shared_groups(memberships: Sequence[Membership]) -> dict[str, Membership]:
    """The last of each id. Destroying a world destroys these too."""
    groups: dict[str, Membership] = {}
    for membership in memberships:
        if membership.group is not None:
            groups[membership.group] = membership
        elif membership.world:
            groups = {}
    return groups


def gather(seats: Iterable[Seat[_P]]) -> list[Team[_P]]:
    """Seats belong together if they have one store and one size, until a rank comes again."""
    runs_by_site: dict[tuple[Hashable, ...], list[Team[_P]]] = {}
    for seat in sorted(seats, key=lambda seat: seat.membership.at):
        own = seat.membership
        runs = runs_by_site.setdefault((seat.site, own.store, own.size, own.group), [])
        if not (runs and runs[-1].has_room_for(seat)):
            runs.append(Team(own.store, own.size))
        runs[-1].seats[own.rank] = seat

    # The n-th run of each site is a part of one team, unless two of them have the same rank.
    merged: dict[tuple[Hashable, ...], list[Team[_P]]] = {}
    for (_, *identity), runs in runs_by_site.items():
        for position, run in enumerate(runs):
            teams = merged.setdefault((*identity, position), [])
            apart = [team for team in teams if not team.seats.keys() & run.seats.keys()]
            if apart:
                apart[0].seats.update(run.seats)
            else:
                teams.append(run)
    return [team for teams in merged.values() for team in teams]


@dataclass(frozen=True)
class Numbering:
    """The numbers of the members of one process's groups, by their ranks in those.

    A sequence is empty where some members are not known, and calls are then not compared.
    """

    world: Sequence[int]
    shared: Mapping[str, Sequence[int]]


def numbers_of(team: Team[int]) -> list[int]:
    if len(team.seats) < team.size:
        return []
    return list(team.holders.values())


def shared_teams(states: Mapping[int, RankState]) -> list[Team[int]]:
    seats = []
    for number, state in states.items():
        for membership in shared_groups(state.memberships).values():
            seats.append(Seat(holder=number, membership=membership))
    return gather(seats)


def shared_numbers(teams: Iterable[Team[int]]) -> dict[int, dict[str, list[int]]]:
    """For each process, its `Numbering.shared`."""
    by_process: dict[int, dict[str, list[int]]] = {}
    for team in teams:
        numbers = numbers_of(team)
        for seat in team.seats.values():
            by_process.setdefault(seat.holder, {})[seat.membership.group or ""] = numbers
    return by_process


def are_numbered_by_rank(states: Iterable[RankState]) -> bool:
    """Whether their calls need no rewriting, as in any job with one world."""
    for state in states:
        for membership in state.memberships:
            if membership.group is not None or membership.rank != state.rank:
                return False
    return True


def lined_up(states: dict[int, RankState]) -> dict[int, RankState]:
    """The ranks of a test, which may have split into worlds, with calls in the test's numbers."""
    if are_numbered_by_rank(states.values()):
        return states
    seats = []
    for number, state in states.items():
        if membership := last_world(state.memberships):
            seats.append(Seat(holder=number, membership=membership))
    worlds = {
        number: numbers_of(team) for team in gather(seats) for number in team.holders.values()
    }
    shared = shared_numbers(shared_teams(states))
    return {
        number: renumbered(state, Numbering(worlds.get(number, ()), shared.get(number, {})))
        for number, state in states.items()
    }


def renumbered(state: RankState, numbering: Numbering) -> RankState:
    """Calls of its earlier worlds are left out, as those may have had other members."""
    world, shared = last_world(state.memberships), shared_groups(state.memberships)
    of_world = dict(enumerate(numbering.world))
    groups: dict[Group, Group] = {}

    def rewritten(calls: Sequence[Call]) -> list[Call]:
        kept = []
        for call in calls:
            old = call.group
            if old.id in shared:
                is_current, table = call.at >= shared[old.id].at, numbering.shared.get(old.id, ())
                numbers = dict(zip(old.members, table, strict=False))
            else:
                is_current, numbers = world is None or old.world == world.world, of_world
            if not is_current:
                continue
            if old not in groups:
                groups[old] = _with_members(old, numbers)
            peer = numbers.get(call.peer) if call.peer is not None else None
            kept.append(msgspec.structs.replace(call, group=groups[old], peer=peer))
        return kept

    return replace(
        state,
        calls=rewritten(state.calls),
        refused_calls=rewritten(state.refused_calls),
        pending_calls=None,  # the flight recorder does not say of which world they are
    )


def _with_members(group: Group, numbers: Mapping[int, int]) -> Group:
    members: tuple[int, ...] = ()
    if all(rank in numbers for rank in group.members):
        members = tuple(numbers[rank] for rank in group.members)
    return Group(id=group.id, name=group.name, listed=members)
