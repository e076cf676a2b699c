"""The one ranking of causes, for live ranks and for logs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from pytest_cudarepro._diagnosis.signatures import cause_among
from pytest_cudarepro._facts.kinds import Kind

_OF_WAITING = (Kind.NCCL_ERROR, Kind.COLLECTIVE_TIMEOUT, Kind.PEER_LOST)
OF_PYTHON = (Kind.EXCEPTION, Kind.WRONG_RESULT)


@dataclass(frozen=True)
class Evidence:
    """One error of one rank."""

    kind: Kind
    rank: int | None
    order: float
    """When it happened, or else its place in the log."""
    signal: str | None = None
    follows_a_peer: bool = False
    """It arose while the rank was handling a timeout or a lost peer."""
    is_vague: bool = False
    """It mentions a CUDA error, but has none of CUDA's messages."""
    log: str = ""
    """Places in different logs say nothing of what came first."""
    is_indirect: bool = False
    is_last_words: bool = False
    """An exception that the log soon follows with other errors, so that it was not handled."""
    is_stale: bool = False
    """An exception after which the job has gone on for long."""
    is_exit: bool = False
    """A launcher says that the process has failed, and does not say how."""
    gives_a_reason: bool = False
    """It is NCCL's own warning, and not the error that wraps whatever NCCL has met."""


class _Suspect(IntEnum):
    """From the likeliest cause to the likeliest echo."""

    SANITIZER_FINDING = auto()
    HARDWARE = auto()
    ON_THE_GPU = auto()
    LIBRARY_AFTER_A_LOST_CONTEXT = auto()
    VAGUELY_ON_THE_GPU = auto()
    HOST_MEMORY = auto()
    OWN_FAULT = auto()
    EXCEPTION_OF_A_RANK = auto()
    EXCEPTION_BEFORE_ANY_ECHO = auto()
    KILLED_OR_STUCK = auto()
    NCCL_ERROR = auto()
    TIMEOUT = auto()
    ABORT = auto()
    EXCEPTION_OF_NO_RANK = auto()
    EXIT = auto()
    STOPPED = auto()
    EXCEPTION_BEFORE_A_STOP = auto()
    LOST_PEER = auto()
    END_OF_A_WAIT = auto()
    INDIRECT = auto()


_OF_A_WAIT = dict(
    zip(_OF_WAITING, (_Suspect.NCCL_ERROR, _Suspect.TIMEOUT, _Suspect.LOST_PEER), strict=True)
)


def cause(evidence: Sequence[Evidence], *, is_dated: bool) -> int:
    """The position of the error from which the others follow.

    Live ranks date their errors, so the first that a rank has made by itself is the cause. A log
    has only the order of printing, so there the sort of error counts for more.
    """
    weights = list(map(_weigh_dated, evidence)) if is_dated else _weigh_printed(evidence)
    return weights.index(min(weights))


def absent_rank(ranks: Iterable[int], waiting: Collection[int | None]) -> int | None:
    """The rank for which the others wait, if exactly one is not waiting itself."""
    absent = [rank for rank in ranks if rank not in waiting]
    return absent[0] if len(absent) == 1 else None


def odd_rank(states: Mapping[int, Hashable]) -> int | None:
    """The one rank that differs, where at least two others all agree."""
    counts = Counter(states.values())
    if len(counts) != 2 or len(states) < 3:
        return None
    return next((rank for rank, state in states.items() if counts[state] == 1), None)


def _weigh_dated(each: Evidence) -> tuple[_Suspect, float]:
    kind = Kind.PEER_LOST if each.follows_a_peer else each.kind
    return _OF_A_WAIT.get(kind, _Suspect.OWN_FAULT), each.order


def _weigh_printed(evidence: Sequence[Evidence]) -> list[tuple[_Suspect, float]]:
    first_hand = [each for each in evidence if not each.is_indirect]
    is_context_lost = any(each.kind.loses_context for each in first_hand)
    waits: dict[int | None, list[Evidence]] = {}
    raised_at: dict[int | None, float] = {}
    for each in first_hand:
        if each.kind in _OF_WAITING:
            waits.setdefault(each.rank, []).append(each)
        elif each.is_last_words:
            raised_at.setdefault(each.rank, each.order)
    telling = {
        rank: own[0 if own[0].gives_a_reason else cause_among([each.kind for each in own])]
        for rank, own in waits.items()
    }
    echoes_begin = _first_in_each_log(each for each in first_hand if each.kind not in OF_PYTHON)
    stopped_at = _first_in_each_log(each for each in first_hand if each.kind is Kind.STOPPED)
    has_exited = any(
        each.is_exit and each.order < stopped_at.get(each.log, math.inf) for each in first_hand
    )

    def suspect(each: Evidence) -> _Suspect:
        if each.is_indirect:
            return _Suspect.INDIRECT
        if each.follows_a_peer:
            return _Suspect.END_OF_A_WAIT
        if on_the_gpu := _on_the_gpu(each, is_context_lost):
            return on_the_gpu
        if each.kind is Kind.HOST_OUT_OF_MEMORY and not each.signal:
            return _Suspect.HOST_MEMORY
        if each.order >= stopped_at.get(each.log, math.inf):
            return _Suspect.STOPPED if each.kind is Kind.STOPPED else _Suspect.END_OF_A_WAIT
        if each is telling.get(each.rank):
            return _OF_A_WAIT[each.kind]
        # A rank that reports a lost peer or a timeout dies of it, so its own end explains nothing.
        if each.kind in _OF_WAITING or (each.rank is not None and each.rank in waits):
            return _Suspect.END_OF_A_WAIT
        if each.is_exit:
            return _Suspect.END_OF_A_WAIT if None in waits else _Suspect.EXIT
        if (
            each.kind is Kind.CRASH
            and each.rank is not None
            and raised_at.get(each.rank, math.inf) < each.order
        ):
            return _Suspect.END_OF_A_WAIT  # it was on its way out
        if each.kind is Kind.HANG or each.signal == "SIGKILL":
            return _Suspect.KILLED_OR_STUCK
        if each.kind is Kind.CRASH:
            return _Suspect.ABORT if each.signal == "SIGABRT" else _Suspect.OWN_FAULT
        if (each.rank is not None and not each.is_stale) or each.kind is Kind.RENDEZVOUS_ERROR:
            return _Suspect.EXCEPTION_OF_A_RANK
        if each.is_last_words and each.order < echoes_begin.get(each.log, math.inf):
            return _Suspect.EXCEPTION_BEFORE_ANY_ECHO
        is_stopped = stopped_at and not has_exited
        return _Suspect.EXCEPTION_BEFORE_A_STOP if is_stopped else _Suspect.EXCEPTION_OF_NO_RANK

    def weigh(each: Evidence) -> tuple[_Suspect, float]:
        level = suspect(each)
        if level in _OF_A_WAIT.values():
            return level, waits[each.rank][0].order
        # Of such exceptions, the earlier ones have probably been handled.
        return level, -each.order if level is _Suspect.EXCEPTION_OF_NO_RANK else each.order

    return list(map(weigh, evidence))


def _first_in_each_log(evidence: Iterable[Evidence]) -> dict[str, float]:
    return {each.log: each.order for each in sorted(evidence, key=lambda each: -each.order)}


def _on_the_gpu(each: Evidence, is_context_lost: bool) -> _Suspect | None:
    if each.kind is Kind.SANITIZER_FINDING:
        return _Suspect.SANITIZER_FINDING
    if each.kind is Kind.HARDWARE_FAULT:
        return _Suspect.HARDWARE
    if each.kind in (Kind.CUBLAS_ERROR, Kind.CUDNN_ERROR):
        return _Suspect.LIBRARY_AFTER_A_LOST_CONTEXT if is_context_lost else _Suspect.ON_THE_GPU
    if each.kind.is_cuda:
        return _Suspect.VAGUELY_ON_THE_GPU if each.is_vague else _Suspect.ON_THE_GPU
    return None
