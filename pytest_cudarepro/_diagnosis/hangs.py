"""Which rank is to blame for a hang, and at which line."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from pytest_cudarepro._diagnosis import evidence, waits
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._isolation.protocol import excuses, stacks
from pytest_cudarepro._isolation.protocol.messages import WATCHDOG_ALARM
from pytest_cudarepro._isolation.protocol.outcome import RankOutcome, Step


def of_step(step: Step, test_file: Path) -> Failure:
    stuck = [each for each in step.ranks if each.stuck]
    blamed = culprit(_suspects(step.ranks))
    shown = blamed or _furthest_behind(stuck, test_file)
    if not shown.stuck and stacks.is_finishing_gpu_work(stuck[0].stacks):
        location = waits.location(stuck[0], test_file)  # no stack has a line to show
    else:
        location = waits.location(shown, test_file)
    everywhere = (
        len(stuck) == len(step.ranks) > 1
        and not any(map(stacks.is_waiting, stuck))
        and {waits.location(each, test_file) for each in stuck} == {location or ""}
    )
    alarms = (line for each in stuck for line in each.output.splitlines() if WATCHDOG_ALARM in line)
    # The watchdog can be slow to abort after its alarm, which must not change the kind.
    alarm = next(alarms, "")
    return Failure(
        Kind.COLLECTIVE_TIMEOUT if alarm else Kind.HANG,
        shown.rank if blamed or everywhere else None,
        location or test_file.name,
        alarm if shown.stuck else "it finished, and left the others waiting for it",
        timeout=step.timed_out_after,
        on_all_ranks=everywhere,
    )


def culprit(outcomes: Sequence[RankOutcome]) -> RankOutcome | None:
    """The only rank that is not waiting in a collective.

    If none waits, it is the only one that has not finished. If all wait, it is the only one that
    waits in another call.
    """
    ranks = {each.rank: each for each in outcomes}
    waiting = {each.rank for each in outcomes if stacks.is_waiting(each) and len(outcomes) > 1}
    if waiting == ranks.keys():
        rank = _odd_caller(outcomes)
    else:
        finished = {each.rank for each in outcomes if not each.stuck}
        rank = evidence.absent_rank(ranks, waiting or finished)
    return None if rank is None else ranks[rank]


def _suspects(outcomes: Sequence[RankOutcome]) -> Sequence[RankOutcome]:
    """A rank that has skipped or failed is not what keeps the others."""
    if not any(outcome.left_early for outcome in outcomes):
        return outcomes
    stuck = [outcome for outcome in outcomes if outcome.stuck]
    suspects = {outcome.rank for outcome in stuck}
    if all(map(stacks.is_waiting, stuck)):
        for outcome in stuck:
            suspects |= excuses.awaited_ranks(outcome) or set()
    return [
        outcome
        for outcome in outcomes
        if outcome.stuck or (outcome.rank in suspects and not outcome.left_early)
    ]


def _odd_caller(outcomes: Sequence[RankOutcome]) -> int | None:
    calls = {each.rank: call for each in outcomes if (call := waits.awaited(each))}
    if len(calls) < len(outcomes):
        names = {each.rank: stacks.collective_on_stack(each.stacks) for each in outcomes}
        return evidence.odd_rank(names) if all(names.values()) else None
    # The groups of one dimension of a mesh share a name. A send has its peer's number in its own.
    sorts = {rank: (each.group.name, re.sub(r"\d", "", each.name)) for rank, each in calls.items()}
    if len(set(sorts.values())) > 1:
        return evidence.odd_rank(sorts)
    return evidence.odd_rank({rank: each.inputs for rank, each in calls.items()})


def _furthest_behind(stuck: Sequence[RankOutcome], test_file: Path) -> RankOutcome:
    """With no single culprit, the line to show is that of a rank for which others wait."""
    absent = {
        rank for wait in waits.find_waits(stuck, test_file).groups[:1] for rank in wait.absent
    }
    return next((each for each in stuck if each.rank in absent), stuck[0])
