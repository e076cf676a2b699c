"""Who waits for whom: from torch's flight recorder where it has one, else from stacks."""

from __future__ import annotations

import linecache
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_cudarepro._isolation import stacks
from pytest_cudarepro._isolation.messages import Collective
from pytest_cudarepro._isolation.outcome import RankOutcome
from pytest_cudarepro._text import name_ranks


def culprit(outcomes: Sequence[RankOutcome]) -> RankOutcome | None:
    """The only rank that is not waiting in a collective; if none waits, the only one not done."""
    absent = [each for each in outcomes if not stacks.is_waiting(each) or len(outcomes) == 1]
    if len(absent) == len(outcomes):
        absent = [each for each in outcomes if each.stuck]
    return absent[0] if len(absent) == 1 else None


def explain_waits(outcomes: Sequence[RankOutcome], test_file: Path) -> list[str]:
    if len(outcomes) == 1:
        return []
    awaited = {each.rank: first for each in outcomes if each.stuck and (first := _awaited(each))}
    groups = dict.fromkeys(collective.group for collective in awaited.values())
    lines = [_explain_group(group, awaited, outcomes) for group in groups]
    unrecorded: dict[str, list[int]] = {}
    for outcome in outcomes:
        if outcome.stuck and outcome.rank not in awaited:
            place = stacks.location(outcome.stacks, test_file) or "an unknown place"
            name = stacks.collective_on_stack(outcome.stacks)
            state = f"waiting in {name} at {place}" if name else f"still running at {place}"
            unrecorded.setdefault(state, []).append(outcome.rank)
    return lines + [f"{name_ranks(ranks)}: {state}" for state, ranks in unrecorded.items()]


def show_stacks(outcomes: Sequence[RankOutcome]) -> Iterator[str]:
    for outcome in outcomes:
        threads = stacks.threads(outcome.stacks)
        if outcome.stuck and not threads:
            yield f"rank {outcome.rank} gave no stack: it is stopped, or deep in the kernel"
        for position, frames in enumerate(threads):
            if frames:
                thread = "" if position == 0 else ", another thread"
                yield f"stack of rank {outcome.rank}{thread} (innermost last):"
            for frame in reversed(frames):
                yield f'  File "{frame.file}", line {frame.line}, in {frame.function}'
                if frame.line.isdigit() and (
                    code := linecache.getline(frame.file, int(frame.line))
                ):
                    yield f"    {code.strip()}"


def _recorded(outcome: RankOutcome) -> tuple[Collective, ...]:
    return (outcome.snapshot and outcome.snapshot.collectives) or ()


def _awaited(outcome: RankOutcome) -> Collective | None:
    return next((collective for collective in _recorded(outcome) if collective.pending), None)


def _explain_group(
    group: str, awaited: dict[int, Collective], outcomes: Sequence[RankOutcome]
) -> str:
    waiting = {rank: each for rank, each in awaited.items() if each.group == group}
    first = min(waiting.values(), key=lambda collective: collective.number or 0)
    inputs_differ = len({each.inputs for each in waiting.values()}) > 1
    ranks_by_call: dict[str, list[int]] = {}
    for rank, each in waiting.items():
        call = each.name + ("" if each.number is None else f" #{each.number}")
        ranks_by_call.setdefault(call + f" of {each.inputs}" * inputs_differ, []).append(rank)
    parts = [
        f"{name_ranks(ranks)} {'waits' if len(ranks) == 1 else 'wait'} in {call}"
        for call, ranks in ranks_by_call.items()
    ]
    members = first.members if group else [outcome.rank for outcome in outcomes]
    ranks_by_state: dict[str, list[int]] = {}
    for outcome in outcomes:
        if first.number is not None and outcome.rank in members and outcome.rank not in waiting:
            ranks_by_state.setdefault(_relation(outcome, first), []).append(outcome.rank)
    parts += [f"{name_ranks(ranks)} {state}" for state, ranks in ranks_by_state.items()]
    return (f"in group {group}: " if group else "") + "; ".join(parts)


def _relation(outcome: RankOutcome, awaited: Collective) -> str:
    """What a rank that does not wait in a collective did about it."""
    if outcome.snapshot is None:
        return "ended" if outcome.status is not None else "could not be asked"
    for each in _recorded(outcome):
        if (each.group, each.number) == (awaited.group, awaited.number):
            return "called it" if each.name == awaited.name else f"called {each.name} in its place"
    return "never called it"
