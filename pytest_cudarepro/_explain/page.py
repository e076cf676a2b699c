"""A failure as one page: for each world, a row for each set of equal ranks and their last calls."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_cudarepro._diagnosis import wait_text
from pytest_cudarepro._explain.text import explain
from pytest_cudarepro._explain.triage import Triage, WorldFacts
from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import Call, Group
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.situation import Mismatch, Situation
from pytest_cudarepro._util.pages import render_page
from pytest_cudarepro._util.privacy import credentials_in
from pytest_cudarepro._util.text import one_line, ranks_by_value

_CALLS_BEFORE, _CALLS_AFTER = 4, 2


@dataclass(frozen=True)
class _Cell:
    title: str = ""
    lines: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class _Row:
    before: tuple[_Cell, ...]
    at_difference: _Cell
    after: tuple[_Cell, ...]
    state: str
    is_blamed: bool


@dataclass(frozen=True, kw_only=True)
class _Table:
    """The ranks of one world."""

    name: str
    rows: list[tuple[str, _Row]]
    columns_before: int
    columns_after: int
    has_difference: bool
    missing: str | None


def as_html(triage: Triage) -> str:
    assert triage.capture is not None
    capture = triage.capture
    worlds = [capture.world, *(world for world in capture.worlds if world != capture.world)]
    return _page(list(triage.as_text()), worlds, triage.failure)


def of_failure(failure: Failure) -> str | None:
    """The page of a test's failure, if its processes have made any calls."""
    worlds = []
    for situation in failure.situations:
        states = situation.states
        if not any(state.calls for state in states.ranks.values()):
            continue
        names = {number: states.roster[number].world for number in (*states.ranks, *states.missing)}
        for name, numbers in ranks_by_value(names).items():
            worlds.append(WorldFacts(name=name, numbers=numbers, situation=situation))
    if not worlds:
        return None
    return _page(explain(failure).splitlines(), worlds, failure)


def _page(text: list[str], worlds: Sequence[WorldFacts], failure: Failure | None) -> str:
    title, *lines = text
    return render_page(
        "pytest_cudarepro._explain",
        "capture.html",
        title=title,
        tables=[_table(world, failure) for world in worlds],
        # A page is made to be shared, and an error's message may quote a token.
        explanation=credentials_in(os.environ).hide("\n".join(lines)),
    )


def _table(world: WorldFacts, failure: Failure | None) -> _Table:
    situation, blamed = world.situation, None
    if failure and not failure.on_all_ranks:
        blamed = failure.number
    difference = situation.first_difference(failure)
    if difference and not difference.calls.keys() <= situation.states.ranks.keys():
        difference = situation.mismatch  # the failure's is of other worlds
    known = [number for number in world.numbers if number in situation.states.ranks]
    rows = {number: _row(number, situation, difference, blamed) for number in known}
    folded = sorted(ranks_by_value(rows).items(), key=lambda pair: not pair[0].is_blamed)
    missing = set(world.numbers) - rows.keys()
    name = situation.roster.name
    return _Table(
        name=world.name,
        rows=[(one_line(name(numbers), 300), row) for row, numbers in folded],
        columns_before=max((len(row.before) for row in rows.values()), default=0),
        columns_after=max((len(row.after) for row in rows.values()), default=0),
        has_difference=any(row.at_difference.title for row in rows.values()),
        missing=one_line(name(missing), 300) if missing else None,
    )


def _row(rank: int, situation: Situation, difference: Mismatch | None, blamed: int | None) -> _Row:
    calls = list(situation.states.ranks[rank].calls)
    names = _names_of({call.group for call in calls})
    before, at_difference, after = calls, _Cell(), []
    if difference and rank in difference.calls:
        position = calls.index(difference.calls[rank])
        before, after = calls[:position], calls[position + 1 :]
        at_difference = _of_call(calls[position], rank, names)
    elif difference and any(rank in absent for absent in difference.absent.values()):
        at_difference = _Cell("no call")
    return _Row(
        before=tuple(_of_call(call, rank, names) for call in before[-_CALLS_BEFORE:]),
        at_difference=at_difference,
        after=tuple(_of_call(call, rank, names) for call in after[:_CALLS_AFTER]),
        state=wait_text.state_of(rank, situation),
        is_blamed=rank == blamed,
    )


def _of_call(call: Call, rank: int, names: Mapping[Group, str]) -> _Cell:
    """It leaves out what differs between ranks that do the same, such as each one's own group."""
    lines = [call_text.layouts(call)]
    if call.reduction not in (None, "unknown"):
        lines.append(f"by {call.reduction}")
    if call.peer is not None and call.is_between_two:
        direction = "to" if call.name == "send" else "from"
        lines.append(f"{direction} own rank {call.peer - rank:+}")
    lines += [names[call.group], call.where or ""]
    return _Cell(f"{call.name} #{call.number}", tuple(one_line(line) for line in lines if line))


def _names_of(groups: set[Group]) -> dict[Group, str]:
    """A group with no name is known by its size, unless the rank has another of that size."""
    sizes = Counter(len(group.members) for group in groups if not group.name)
    names = {}
    for group in groups:
        size = len(group.members)
        if group.name:
            names[group] = f"{group.name} group"
        elif sizes[size] > 1:
            names[group] = f"group {group.id}, of {size}"
        else:
            names[group] = f"group of {size}"
    return names
