"""From the errors in a log to the one that is the cause."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_cudarepro._diagnosis.log_errors import Errors, Event
from pytest_cudarepro._diagnosis.signatures import cause_among, is_vague
from pytest_cudarepro._kinds import Kind
from pytest_cudarepro._text import name_ranks

_PYTHON = (Kind.EXCEPTION, Kind.WRONG_RESULT)
_BELOW_CUDA = (Kind.SANITIZER_FINDING, Kind.CUBLAS_ERROR, Kind.CUDNN_ERROR)
_DISTRIBUTED = (Kind.NCCL_ERROR, Kind.COLLECTIVE_TIMEOUT, Kind.PEER_LOST)


@dataclass(frozen=True)
class Triage:
    kind: Kind
    cause: Event
    rank: int | None
    rank_note: str | None
    """Why the rank is unknown, or how it was inferred."""
    echoes: tuple[Event, ...]


def triage(errors: Errors, *, any_exception: bool = False) -> Triage | None:
    """A Python exception counts only where other errors follow from it, or if `any_exception`."""
    every = list(errors.events.values())
    for events in ([event for event in every if not event.is_quoted], every):
        if (cause := _cause(events, any_exception)) and cause.kind:
            echoes = tuple(event for event in events if event is not cause)
            find_rank = _absent_rank if cause.kind.is_collateral else _reporting_rank
            return Triage(cause.kind, cause, *find_rank(cause, events, errors), echoes)
    return None


def _cause(events: Sequence[Event], any_exception: bool) -> Event | None:
    on_gpu = [
        each for each in events if each.kind and (each.kind.is_cuda or each.kind in _BELOW_CUDA)
    ]
    if on_gpu:
        clear = [
            each for each in on_gpu if each.kind is not Kind.CUDA_ERROR or not is_vague(each.text)
        ]
        return _first_cause(clear or on_gpu)

    by_rank: dict[int | None, list[Event]] = {}
    for event in events:
        if event.kind in _DISTRIBUTED:
            by_rank.setdefault(event.rank, []).append(event)
    waits = [_first_cause(of_rank) for of_rank in by_rank.values()]
    # A rank that reports a lost peer or a timeout dies of it, so its own end explains nothing.
    others = [each for each in events if each.rank is None or each.rank not in by_rank]
    crashes = [each for each in others if each.kind is Kind.CRASH]
    exceptions_count = any_exception or waits or any(each.kind is None for each in events)
    raised = [each for each in others if each.kind in _PYTHON and exceptions_count]
    candidates = [
        *(each for each in crashes if each.signal not in ("SIGABRT", "SIGKILL")),
        *(each for each in raised if each.rank is not None),
        *(each for each in crashes if each.signal == "SIGKILL"),
        *(each for each in waits if each.kind is Kind.NCCL_ERROR),
        *(each for each in waits if each.kind is Kind.COLLECTIVE_TIMEOUT),
        *crashes,
        *reversed(raised),
        *waits,
    ]
    return candidates[0] if candidates else None


def _first_cause(events: Sequence[Event]) -> Event:
    return events[cause_among([event.kind for event in events if event.kind])]


def _reporting_rank(
    cause: Event, events: Sequence[Event], errors: Errors
) -> tuple[int | None, str | None]:
    alike = [each for each in events if (each.kind, each.signal) == (cause.kind, cause.signal)]
    ranks = {each.rank for each in alike if each.rank is not None}
    if len(ranks) == 1:
        return ranks.pop(), None
    if not ranks:
        return None, "the log does not say which rank this is from"
    if cause.rank is None or len({each.file for each in alike}) > 1:
        return None, f"{name_ranks(ranks)} report it, and the log does not say which was first"
    return cause.rank, f"{name_ranks(ranks)} report it; rank {cause.rank} printed it first"


def _absent_rank(
    cause: Event, events: Sequence[Event], errors: Errors
) -> tuple[int | None, str | None]:
    """A rank that reports a timeout or a lost peer was waiting; the culprit is one that was not."""
    reporters = {each.rank for each in events if each.kind and each.kind.is_collateral}
    waiting = {rank for rank in reporters if rank is not None}
    if not waiting:
        return None, "the log does not say which ranks were waiting, or for which"
    seen = errors.ranks_seen | {each.rank for each in events if each.rank is not None}
    world_size = max(errors.facts.world_size or 0, max(seen) + 1)
    silent = set(range(world_size)) - waiting
    who = f"{name_ranks(waiting)} waited"
    enough = errors.facts.world_size or len(waiting) > 1 or silent <= seen
    if len(silent) == 1 and enough and not errors.ranks_hidden:
        culprit = silent.pop()
        return culprit, f"{who}; rank {culprit} is the only one that did not report it"
    return (
        None,
        f"{who}; the log does not settle for which rank",
    )
