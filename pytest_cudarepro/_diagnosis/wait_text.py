"""Waits, mismatches and the state of each rank, in words.

They are worded here, and not with the reports, because a repro's `match` searches the words.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import Call, Group
from pytest_cudarepro._facts.rank_state import Progress, RankState
from pytest_cudarepro._facts.roster import Roster
from pytest_cudarepro._facts.situation import Mismatch, Situation, Wait
from pytest_cudarepro._util.text import first_few, one_line, ranks_by_value


def describe(situation: Situation, blamed: int | None = None, most: int | None = None) -> list[str]:
    """The lines of a report on how the ranks stand. Each list in it has `most` items."""
    lines = []
    if situation.mismatch:
        lines.append("first difference:")
        lines += [f"  {line}" for line in of_mismatch(situation.mismatch, situation.roster, most)]
    lines += of_groups(situation, blamed, most)
    by_state = ranks_by_value(_states_worth_telling(situation))
    blamed_first = sorted(by_state, key=lambda state: blamed not in by_state[state])
    states = [f"{_few(by_state[state], situation.roster)}: {state}" for state in blamed_first]
    return lines + first_few(states, most, "the other ranks are in {} more places")


def of_mismatch(mismatch: Mismatch, roster: Roster, most: int | None) -> list[str]:
    """A line for each call that some ranks have made, the culprit's first."""
    texts = {}
    for rank, call in mismatch.calls.items():
        place = f"in {call_text.group(call.group, roster)} at {call.where or 'an unknown line'}"
        texts[rank] = f"{call_text.call(call, roster)} {place}"
    by_text = ranks_by_value(texts)
    culprit_first = sorted(by_text, key=lambda text: mismatch.culprit not in by_text[text])
    lines = [f"{_few(by_text[text], roster)} called {text}" for text in culprit_first]
    return first_few(lines, most, "and {} more")


def of_groups(situation: Situation, blamed: int | None, most: int | None) -> list[str]:
    """A line for each group in which ranks wait, with what its other members have done."""
    if situation.states.size == 1:
        return []
    waiters: dict[Group, dict[int, Call]] = {}
    for rank, wait in situation.waits.items():
        if wait.call:
            waiters.setdefault(wait.call.group, {})[rank] = wait.call
    # Where only the default group is at play, naming it would tell nothing.
    names_groups = not all(group.is_default for group in waiters)
    lines = []
    for group in sorted(waiters, key=lambda group: blamed not in group.members):
        clauses = _waiting_clauses(waiters[group], situation)
        clauses += _other_clauses(waiters[group], situation)
        line = "; ".join(first_few(clauses, most, "and {} more"))
        if names_groups:
            line = f"{call_text.group(group, situation.roster)}: {line}"
        lines.append(line)
    return first_few(lines, most, "ranks wait in {} more groups")


def who_waits_for_whom(waits: Mapping[int, Wait], roster: Roster) -> list[str]:
    """Such as `ranks 0, 2 wait for rank 1`."""
    lines = []
    awaited = {rank: wait.absent for rank, wait in waits.items() if wait.absent}
    for absent, ranks in ranks_by_value(awaited).items():
        verb = "waits" if len(ranks) == 1 else "wait"
        lines.append(f"{roster.briefly(ranks)} {verb} for {roster.briefly(absent)}")
    return lines


def state_of(rank: int, situation: Situation) -> str:
    """How a rank has ended, or what it is doing and at which line."""
    state, wait = situation.states.ranks[rank], situation.waits.get(rank)
    line = situation.line_of(rank)
    failure = situation.failures.get(rank)
    if failure and not state.is_at_work:
        how = str(failure.kind)
        if failure.signal:
            how += f" ({failure.signal})"
        return f"{how} at {line}" if line else how
    if not state.is_at_work:
        return state.progress.value
    if wait and wait.call:
        return _called(wait.call, line)
    if state.stacks.is_finishing_gpu_work:
        return "its code has returned, but its GPU work has not finished"
    if state.stacks.awaits_a_task:
        return "waiting for the next task"
    doing = state.progress.value
    if wait:
        doing = f"waiting in {wait.name}" if wait.name else "waiting"
    return f"{doing} at {line or 'an unknown place'}"


def _called(call: Call, line: str | None) -> str:
    text = f"called {call.name} at {line or 'an unknown place'}"
    if tensors := call_text.layouts(call):
        text += f", on {one_line(tensors)}"
    return text


def _states_worth_telling(situation: Situation) -> dict[int, str]:
    """A failure is told with the errors, and a lone rank's line is in the headline."""
    states = {}
    for rank, state in situation.states.ranks.items():
        if situation.states.size == 1 and not state.stacks.is_finishing_gpu_work:
            continue
        wait = situation.waits.get(rank)
        if state.is_at_work or (state.has_finished and situation.waits):
            states[rank] = state_of(rank, situation)
        elif wait and wait.call and state.death:
            states[rank] = _called(wait.call, wait.call.where)
    return states


def _waiting_clauses(calls: dict[int, Call], situation: Situation) -> list[str]:
    """Such as `ranks 0, 2 wait in all_reduce #1`."""
    do_tensors_differ = len(set(map(call_text.layouts, calls.values()))) > 1
    texts = {}
    for rank, call in calls.items():
        if call.is_between_two:
            texts[rank] = call_text.call(call, situation.roster)
        elif do_tensors_differ and call_text.layouts(call):
            texts[rank] = f"{call.name} #{call.number} of {call_text.layouts(call)}"
        else:
            texts[rank] = f"{call.name} #{call.number}"
    clauses = []
    for text, ranks in ranks_by_value(texts).items():
        verb = "waits" if len(ranks) == 1 else "wait"
        clauses.append(f"{_few(ranks, situation.roster)} {verb} in {text}")
    return clauses


def _other_clauses(calls: dict[int, Call], situation: Situation) -> list[str]:
    """Such as `rank 1 never called it`, for the members that do not wait in this group."""
    # A send or a receive is no business of the other members.
    collectives = [
        call
        for rank, call in calls.items()
        if situation.waits[rank].is_lined_up and not call.is_between_two
    ]
    if not collectives:
        return []
    first = min(collectives, key=lambda call: call.number)
    deeds, elsewhere = {}, {}
    for rank in first.group.members:
        if rank in calls:
            continue
        wait = situation.waits.get(rank)
        if wait and wait.call:
            elsewhere[rank] = wait.call.group
        elif rank in situation.states.departed:
            deeds[rank] = Progress.ENDED.value
        else:
            deeds[rank] = _done_about(first, situation.states.ranks.get(rank))
    clauses = [
        f"{_few(ranks, situation.roster)} {deed}" for deed, ranks in ranks_by_value(deeds).items()
    ]
    for group, ranks in ranks_by_value(elsewhere).items():
        verb = "is" if len(ranks) == 1 else "are"
        clauses.append(
            f"{_few(ranks, situation.roster)} {verb} in {call_text.group(group, situation.roster)}"
        )
    return clauses


def _done_about(call: Call, state: RankState | None) -> str:
    if state is None or not state.has_all_calls:
        return "went unrecorded"
    for own in reversed(state.calls):
        if own.channel != call.group:
            continue
        if own.number < call.number:
            break
        if own.number == call.number and own.name != call.name:
            return f"called {own.name} in its place"
        if own.number == call.number:
            return "called it"
    return "never called it"


def _few(ranks: Collection[int], roster: Roster) -> str:
    return one_line(roster.name(ranks), 120)
