"""Who waits in what: from torch's flight recorder where it has one, else from stacks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_cudarepro._isolation.protocol import stacks
from pytest_cudarepro._isolation.protocol.messages import Collective, Group
from pytest_cudarepro._isolation.protocol.outcome import RankOutcome
from pytest_cudarepro._util import places
from pytest_cudarepro._util.text import as_ranges, name_ranks, one_line, ranks_by_value


@dataclass(frozen=True)
class GroupWait:
    """One process group in which some ranks wait. Each mapping is by rank."""

    group: Group
    waiting: Mapping[int, Collective]
    absent: Mapping[int, str]
    """What each other member has done about the call."""
    elsewhere: Mapping[int, Group]
    """The absent members that wait in another group."""


@dataclass(frozen=True)
class Waits:
    groups: tuple[GroupWait, ...]
    states: Mapping[int, str]
    """What each rank that has not finished is doing, and at which line."""


def find_waits(outcomes: Sequence[RankOutcome], test_file: Path) -> Waits:
    if len(outcomes) == 1 and not stacks.is_finishing_gpu_work(outcomes[0].stacks):
        return Waits((), {})
    unfinished = (each for each in outcomes if each.stuck or each.status is not None)
    calls = {each.rank: call for each in unfinished if (call := awaited(each))}
    groups = dict.fromkeys(call.group for call in calls.values())
    states = {each.rank: _state(each, calls.get(each.rank), test_file) for each in outcomes}
    return Waits(
        tuple(_wait_in(group, calls, outcomes) for group in groups),
        {rank: state for rank, state in states.items() if state},
    )


def awaited(outcome: RankOutcome) -> Collective | None:
    return next((collective for collective in _recorded(outcome) if collective.pending), None)


def location(outcome: RankOutcome, test_file: Path) -> str | None:
    """NCCL only enqueues a call and blocks later, so the recorder's line comes first."""
    call = awaited(outcome)
    recorded = places.location(call.frames, test_file) if call else None
    return recorded or stacks.location(outcome.stacks, test_file)


def _clauses_on_calls(wait: GroupWait, absent: Mapping[int, str]) -> list[str]:
    """Such as `ranks 0, 2 wait in all_reduce #1`, and then `rank 1 never called it`."""
    inputs_differ = len({each.inputs for each in wait.waiting.values()}) > 1
    calls = {
        rank: each.name
        + ("" if each.number is None else f" #{each.number}")
        + (f" of {each.inputs}" if inputs_differ else "")
        for rank, each in wait.waiting.items()
    }
    return [
        *(
            f"{name_ranks(ranks)} {'waits' if len(ranks) == 1 else 'wait'} in {call}"
            for call, ranks in ranks_by_value(calls).items()
        ),
        *(f"{name_ranks(ranks)} {did}" for did, ranks in ranks_by_value(absent).items()),
    ]


# Waits are worded here, and not with the reports, because a repro's `match` searches the words.


def describe(found: Waits) -> list[str]:
    """The lines of a whole report on who waits in what."""
    of_groups = [heading(wait, found) + "; ".join(clauses(wait)) for wait in found.groups]
    return of_groups + describe_states(found)


def heading(wait: GroupWait, found: Waits) -> str:
    # Where only the default group is at play, naming it would tell nothing.
    if any(other.group.id or other.elsewhere for other in found.groups):
        return f"{_name(wait.group)}: "
    return ""


def clauses(wait: GroupWait) -> list[str]:
    """What each member of the group does, one clause for the ranks that do the same."""
    absent = {rank: did for rank, did in wait.absent.items() if rank not in wait.elsewhere}
    elsewhere = [
        f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} in {_name(group)}"
        for group, ranks in ranks_by_value(wait.elsewhere).items()
    ]
    return [*_clauses_on_calls(wait, absent), *elsewhere]


def describe_states(found: Waits, first_rank: int | None = None) -> list[str]:
    states = ranks_by_value(found.states)
    in_order = sorted(states, key=lambda state: first_rank not in states[state])
    return [f"{name_ranks(states[state])}: {state}" for state in in_order]


def _name(group: Group) -> str:
    name = one_line(group.name) or (f"group {group.id}" if group.id else "the default group")
    return f"{name} [{as_ranges(group.members)}]" if group.members else name


def _recorded(outcome: RankOutcome) -> tuple[Collective, ...]:
    return (outcome.snapshot and outcome.snapshot.collectives) or ()


def _state(outcome: RankOutcome, call: Collective | None, test_file: Path) -> str | None:
    place = location(outcome, test_file)
    if call:
        return place and f"called {call.name} at {place}"
    if not outcome.stuck:
        return None
    if stacks.is_finishing_gpu_work(outcome.stacks):
        return "its code has returned, but its GPU work has not finished"
    name = stacks.collective_on_stack(outcome.stacks)
    return f"{f'waiting in {name}' if name else 'still running'} at {place or 'an unknown place'}"


def _wait_in(
    group: Group, calls: Mapping[int, Collective], outcomes: Sequence[RankOutcome]
) -> GroupWait:
    waiting = {rank: each for rank, each in calls.items() if each.group == group}
    first = min(waiting.values(), key=lambda collective: collective.number or 0)
    absent = {
        each.rank: _relation(each, first)
        for each in outcomes
        # A send or a receive has no number, and is no business of the other members.
        if first.number is not None
        and (each.rank in group.members or not group.id)
        and each.rank not in waiting
    }
    return GroupWait(group, waiting, absent, {r: calls[r].group for r in absent if r in calls})


def _relation(outcome: RankOutcome, call: Collective) -> str:
    if outcome.snapshot is None:
        return "ended" if outcome.status is not None else "could not be asked"
    for each in _recorded(outcome):
        if (each.group.id, each.number) == (call.group.id, call.number):
            return "called it" if each.name == call.name else f"called {each.name} in its place"
    return "never called it"
