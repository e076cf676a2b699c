"""Which of the ranks' failures came first, and which of the others are only its echoes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pytest_cudarepro._diagnosis.matching import odd_rank
from pytest_cudarepro._facts.failure import Failure, Link
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.rank_state import RankStates

_TOO_CLOSE_TO_ORDER_SECONDS = 0.001


def choose(failures: Sequence[Failure], states: RankStates) -> Failure:
    """The failure from which the rest follow, with the rest listed under it.

    If all ranks have failed by themselves and alike, it is that of all ranks. If all have but
    one, it is that one's. Otherwise it is the earliest that is no echo.
    """
    first = earliest(failures)
    sorts = {failure.rank: _sort(failure) for failure in failures if failure.rank is not None}
    have_all_failed = len(failures) == len(sorts) == states.size > 1
    on_all_ranks, odd = False, None
    if have_all_failed and not any(map(_is_a_reaction, failures)):
        on_all_ranks = bool(first.origin) and len(set(sorts.values())) == 1
        odd = odd_rank(sorts)
    if on_all_ranks:
        first = failures[0]
    for failure in failures:
        if odd is not None and failure.rank == odd and not _is_an_echo(failure, first):
            first = failure

    rest = [failure for failure in failures if failure is not first]
    independent = [failure for failure in rest if not _is_an_echo(failure, first)]
    cause = replace(first, on_all_ranks=on_all_ranks, others=(*first.others, *independent))
    for failure in rest:
        if on_all_ranks and failure.message == first.message:
            continue
        link: Link = "then"
        is_alike = _sort(failure) == _sort(first) or odd is not None
        if is_alike and not _is_an_echo(failure, first):
            link = "also"
        cause = cause.listing(link, failure)
    is_singled_out = odd is not None and first.rank == odd
    if on_all_ranks or is_singled_out or cause.is_a_wait:
        return cause
    return cause.noting(*_doubts(first, independent, states))


def earliest(failures: Sequence[Failure]) -> Failure:
    """The first failure that a rank has made by itself, or else the most telling echo."""

    def distance_from_the_cause(failure: Failure) -> int:
        if failure.follows_a_peer or failure.kind is Kind.PEER_LOST:
            return 3
        if failure.is_a_timeout:
            return 2
        if failure.kind is Kind.NCCL_ERROR:
            return 1
        return 0

    def time(failure: Failure) -> float:
        if failure.report is not None:
            return failure.at
        # A death came before the error of any rank that found it dead.
        noticed = [other.at - 1e-9 for other in failures if failure.rank in other.found_dead]
        return min([failure.at, *noticed])

    return min(failures, key=lambda failure: (distance_from_the_cause(failure), time(failure)))


def _doubts(first: Failure, independent: Sequence[Failure], states: RankStates) -> list[str]:
    """What to say where the clocks do not settle which rank was first."""
    rivals = []
    for failure in [first, *independent]:
        is_close = abs(failure.at - first.at) < _TOO_CLOSE_TO_ORDER_SECONDS
        may_be_first = is_close or not states.has_one_clock
        if failure.rank is not None and may_be_first and not _is_a_reaction(failure):
            rivals.append(failure.rank)
    if len(rivals) < 2:
        return []
    who = states.roster.name(rivals)
    if states.has_one_clock:
        return [f"{who} failed at the same moment; any may be the cause"]
    return [f"{who} have failed; only their hosts' clocks say which was first"]


def _sort(failure: Failure) -> object:
    return failure.kind, failure.location, failure.origin


def _is_a_reaction(failure: Failure) -> bool:
    return failure.is_collateral or bool(failure.found_dead)


def _is_an_echo(failure: Failure, cause: Failure) -> bool:
    if any(part.missing_name for part in failure.with_others()):
        return False
    is_nccls_echo = failure.kind is Kind.NCCL_ERROR and cause.kind is not Kind.NCCL_ERROR
    return failure.is_collateral or is_nccls_echo
