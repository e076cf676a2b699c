"""Ranking the errors that a log shows, from the likeliest cause to the likeliest echo.

Live ranks date their errors. A log has only the order of printing, so here the sort of error counts
for more.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from pytest_cudarepro._diagnosis.signatures import cause_among
from pytest_cudarepro._facts.kinds import Kind


@dataclass(frozen=True, kw_only=True)
class PrintedError:
    """What the ranking needs to know of one error."""

    kind: Kind
    rank: int | None
    order: int
    """Its place among the errors."""
    log: str = ""
    """Places in different logs say nothing of what came first."""
    signal: str | None = None
    follows_a_peer: bool = False
    """It is how a timeout or a lost peer has ended."""
    is_vague: bool = False
    """It mentions a CUDA error, but has none of CUDA's messages."""
    is_indirect: bool = False
    is_last_words: bool = False
    """An exception that the log soon follows with other errors, so that it was not handled."""
    is_stale: bool = False
    """An exception after which the job has gone on for long."""
    is_exit: bool = False
    """A launcher says that the process has failed, and does not say how."""
    is_own: bool = False
    """The process has printed it, and not its launcher."""
    is_a_bare_stop: bool = False
    """It names no reason, and a launcher or a scheduler also ends a job so after a failure."""
    aborts: bool = False
    """If it reports a wait, its process then aborts."""
    gives_a_reason: bool = False
    """It is NCCL's own warning, and not the error that wraps whatever NCCL has met."""


class _Level(IntEnum):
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
    AFTER_AN_ECHO = auto()


_OF_A_WAIT = {
    Kind.NCCL_ERROR: _Level.NCCL_ERROR,
    Kind.COLLECTIVE_TIMEOUT: _Level.TIMEOUT,
    Kind.PEER_LOST: _Level.LOST_PEER,
}


def position_of_the_cause(errors: Sequence[PrintedError]) -> int:
    weights = list(map(_Ranking(errors).weigh, errors))
    return weights.index(min(weights))


class _Ranking:
    """What all the errors together show, against which each is then weighed."""

    def __init__(self, errors: Sequence[PrintedError]) -> None:
        first_hand = [error for error in errors if not error.is_indirect]
        self._is_context_lost = any(error.kind.loses_context for error in first_hand)
        self._waits: dict[int | None, list[PrintedError]] = {}
        self._raised_at: dict[int | None, int] = {}
        for error in first_hand:
            if error.kind in _OF_A_WAIT:
                self._waits.setdefault(error.rank, []).append(error)
            elif error.is_last_words:
                self._raised_at.setdefault(error.rank, error.order)
        self._telling_wait = {rank: _most_telling(own) for rank, own in self._waits.items()}
        echoes = [error for error in first_hand if not error.kind.is_of_python]
        self._echoes_begin = _first_in_each_log(echoes)
        stops = [error for error in first_hand if error.kind is Kind.STOPPED]
        self._stopped_at = _first_in_each_log(stops)
        failures = [
            error
            for error in errors
            if not (error.kind.is_of_python or error.kind is Kind.STOPPED or error.is_stale)
        ]
        self._failed_at = _first_in_each_log(failures)
        self._waits_begin = _first_in_each_log(one for one in failures if one.kind in _OF_A_WAIT)
        self._aborts_at: dict[int | None, int] = {}
        for error in failures:
            if error.kind.is_collateral and error.aborts:
                self._aborts_at.setdefault(error.rank, error.order)
        self._has_exited_before_a_stop = any(
            error.is_exit and not self._is_after_a_stop(error) for error in first_hand
        )

    def weigh(self, error: PrintedError) -> tuple[_Level, int]:
        level = self._level(error)
        if level in _OF_A_WAIT.values():
            return level, self._waits[error.rank][0].order
        if level is _Level.EXCEPTION_OF_NO_RANK:  # the earlier ones have probably been handled
            return level, -error.order
        return level, error.order

    def _level(self, error: PrintedError) -> _Level:
        if error.is_indirect:
            return _Level.INDIRECT
        if error.follows_a_peer:
            return _Level.END_OF_A_WAIT
        if on_the_gpu := self._on_the_gpu(error):
            return on_the_gpu
        if error.kind is Kind.HOST_OUT_OF_MEMORY and not error.signal:
            return _Level.HOST_MEMORY
        if error.is_a_bare_stop and error.order > self._failed_at.get(error.log, math.inf):
            return _Level.AFTER_AN_ECHO
        if error.kind is Kind.STOPPED:
            return _Level.STOPPED
        if error.kind is Kind.CRASH and self._is_the_abort_of_a_wait(error):
            return _Level.AFTER_AN_ECHO
        if self._is_after_a_stop(error):
            return _Level.END_OF_A_WAIT
        if error is self._telling_wait.get(error.rank):
            return _OF_A_WAIT[error.kind]
        # A rank that reports a lost peer or a timeout dies of it, so its own end explains nothing.
        if error.kind in _OF_A_WAIT or (error.rank is not None and error.rank in self._waits):
            return _Level.END_OF_A_WAIT
        if error.is_exit or error.kind in (Kind.CRASH, Kind.HANG) or error.signal == "SIGKILL":
            return self._of_an_end(error)
        return self._of_an_exception(error)

    def _on_the_gpu(self, error: PrintedError) -> _Level | None:
        if error.kind is Kind.SANITIZER_FINDING:
            return _Level.SANITIZER_FINDING
        if error.kind is Kind.HARDWARE_FAULT:
            return _Level.HARDWARE
        is_of_a_library = error.kind in (Kind.CUBLAS_ERROR, Kind.CUDNN_ERROR)
        if is_of_a_library and self._is_context_lost:
            return _Level.LIBRARY_AFTER_A_LOST_CONTEXT
        if error.kind.is_cuda and error.is_vague:
            return _Level.VAGUELY_ON_THE_GPU
        if error.kind.is_cuda or is_of_a_library:
            return _Level.ON_THE_GPU
        return None

    def _of_an_end(self, error: PrintedError) -> _Level:
        if error.is_exit and None in self._waits:  # it may be the process that has waited
            return _Level.END_OF_A_WAIT
        if error.is_exit:
            return _Level.EXIT
        has_raised_before = self._raised_at.get(error.rank, math.inf) < error.order
        if error.kind is Kind.CRASH and error.rank is not None and has_raised_before:
            return _Level.END_OF_A_WAIT  # it was on its way out
        if error.kind is Kind.HANG or error.signal == "SIGKILL":
            return _Level.KILLED_OR_STUCK
        if error.signal == "SIGABRT":
            is_before_any_wait = error.order < self._waits_begin.get(error.log, -math.inf)
            return _Level.KILLED_OR_STUCK if error.is_own and is_before_any_wait else _Level.ABORT
        return _Level.OWN_FAULT

    def _of_an_exception(self, error: PrintedError) -> _Level:
        if (error.rank is not None and not error.is_stale) or error.kind is Kind.RENDEZVOUS_ERROR:
            return _Level.EXCEPTION_OF_A_RANK
        if error.is_last_words and error.order < self._echoes_begin.get(error.log, math.inf):
            return _Level.EXCEPTION_BEFORE_ANY_ECHO
        if self._stopped_at and not self._has_exited_before_a_stop:
            return _Level.EXCEPTION_BEFORE_A_STOP
        return _Level.EXCEPTION_OF_NO_RANK

    def _is_the_abort_of_a_wait(self, error: PrintedError) -> bool:
        if error.signal != "SIGABRT":
            return False
        ranks = list(self._aborts_at) if error.rank is None else [error.rank, None]
        return any(self._aborts_at.get(rank, math.inf) < error.order for rank in ranks)

    def _is_after_a_stop(self, error: PrintedError) -> bool:
        return error.order >= self._stopped_at.get(error.log, math.inf)


def _most_telling(waits: list[PrintedError]) -> PrintedError:
    """Of the errors with which one rank has reported its wait."""
    if waits[0].gives_a_reason:
        return waits[0]
    telling = waits[cause_among([error.kind for error in waits])]
    # torch quotes NCCL's warning below its own words.
    reasons = (error for error in waits if error.gives_a_reason and error.kind is telling.kind)
    return next(reasons, telling)


def _first_in_each_log(errors: Iterable[PrintedError]) -> dict[str, int]:
    first: dict[str, int] = {}
    for error in errors:
        first[error.log] = min(error.order, first.get(error.log, error.order))
    return first
