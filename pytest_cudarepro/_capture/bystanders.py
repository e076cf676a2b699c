"""What a report shows beside its cause: the other failures, and all who are still at work."""

from __future__ import annotations

from dataclasses import replace

from pytest_cudarepro._capture.family import Family
from pytest_cudarepro._capture.leads import Lead
from pytest_cudarepro._capture.trail import Trail
from pytest_cudarepro._diagnosis import echoes
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.situation import Situation

_MOST_BYSTANDERS, _MOST_OTHER_FAILURES = 16, 5


def with_the_rest(cause: Failure, trail: Trail, *, has_hung: bool) -> Failure:
    """`trail` is the one that has led to the cause."""
    situations = _situations_to_show(cause, trail.family, has_hung=has_hung)
    cause = _with_other_failures(cause, trail)
    return replace(cause, situations=situations, roster=trail.family.roster)


def _with_other_failures(cause: Failure, trail: Trail) -> Failure:
    listed = {cause.rank, *(related.rank for related in cause.related)}
    others = [lead for lead in trail.leads if trail.visited.isdisjoint(lead.numbers)]
    others = [lead for lead in others if not trail.only_passes_a_status_on(lead.failure)]
    others = [lead for lead in others if lead.failure.rank not in listed]
    others.sort(key=lambda lead: (trail.leads.is_handled(lead), *trail.weight(lead)))
    if cause.rank not in trail.family.test_ranks:  # a repro's bug must then be all of them
        faults = [lead.failure for lead in others if _is_a_fault_of_its_own(lead, trail)]
        cause = replace(cause, others=(*cause.others, *faults))
    for lead in others[:_MOST_OTHER_FAILURES]:
        cause = cause.listing("then" if trail.distance(lead.failure) else "also", lead.failure)
    if more := len(others[_MOST_OTHER_FAILURES:]):
        cause = cause.noting(f"At least {more} more processes have failed.")
    return cause


def _is_a_fault_of_its_own(lead: Lead, trail: Trail) -> bool:
    failure = lead.failure
    if failure.line is None or echoes.is_a_bare_exit(failure) or trail.weight(lead)[0] > 0:
        return False
    is_open = not (trail.leads.is_handled(lead) or trail.leads.is_passed_over(lead))
    return is_open and not echoes.is_a_carrier(failure.text)


def _situations_to_show(cause: Failure, family: Family, *, has_hung: bool) -> tuple[Situation, ...]:
    situations: list[Situation] = []
    shown: set[int] = set()
    candidates = list(cause.situations)
    if has_hung:
        for circle in family.current_circles:
            if circle.situation.states.at_work:
                candidates.append(_without_passing_waits(circle.situation))
    for situation in candidates:
        if situation.states.ranks.keys() - shown:
            shown.update(situation.states.ranks)
            states = replace(situation.states, roster=family.roster)
            situations.append(replace(situation, states=states))
    if has_hung:
        stacks = {n: family.states[n].stacks for n in family.loners if family.is_running(n)}
        in_user_code = [n for n, own in stacks.items() if own.where or own.has_no_source]
        rest = {n: family.states[n] for n in in_user_code[:_MOST_BYSTANDERS] if n not in shown}
        if rest:
            situations.append(family.situation_of(rest))
    return tuple(situations)


def _without_passing_waits(situation: Situation) -> Situation:
    if situation.states.all_go_on:
        return replace(situation, waits={})
    return situation
