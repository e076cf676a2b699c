"""From the errors in a log to the one that is the cause."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_cudarepro._diagnosis import evidence
from pytest_cudarepro._diagnosis.evidence import Evidence
from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs import culprit
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._logs.events import Event, Place
from pytest_cudarepro._logs.topology import Topology

_NEARBY_LINES = 20


@dataclass(frozen=True)
class Triage:
    kind: Kind
    cause: Event
    rank: int | None
    rank_note: str | None
    """Why the rank is unknown, or how it was inferred."""
    echoes: tuple[Event, ...]
    place: Place
    """The blamed rank's own."""


def triage(errors: LogErrors, *, any_exception: bool = False) -> Triage | None:
    """A Python exception counts only where it has ended a job's rank, or if `any_exception`."""
    job = errors.settle()
    # An agent of torchrun logs that its port is taken, and may well go on.
    every = [e for e in errors.events if not (e.is_stale and e.kind is Kind.RENDEZVOUS_ERROR)]
    for events in ([event for event in every if not event.is_quoted], every):
        all_count = any_exception or not all(each.is_plain for each in events)
        suspects = [
            each
            for each in events
            if each.kind and (all_count or _has_ended_a_rank(each, errors, job))
        ]
        if suspects and (cause := _cause(suspects)).kind:
            rank, note = culprit.find(cause, events, job, hides_ranks=errors.hides_ranks)
            echoes = tuple(event for event in events if event is not cause)
            return Triage(cause.kind, cause, rank, note, echoes, _place(cause, rank, events))
    return None


def _has_ended_a_rank(event: Event, errors: LogErrors, job: Topology) -> bool:
    if not (event.is_last_words and (errors.is_a_folder or job.least_size > 1)):
        return False
    is_one_of_many = len(errors.events) > 2 and errors.events[-3].is_last_words
    return errors.is_a_folder or event.is_uncaught or event.rank is not None or is_one_of_many


def _cause(suspects: Sequence[Event]) -> Event:
    first_hand = [each for each in suspects if each.source is not Source.INDIRECT]
    roots = [each for each in first_hand if each.is_root]
    if roots and all(each.is_a_death for each in first_hand):
        suspects = roots
    # A job that has got as far as a collective has had its store, so the clash was another's.
    if any(each.is_waiting and "Watchdog caught" in each.text for each in suspects):
        suspects = [each for each in suspects if each.kind is not Kind.RENDEZVOUS_ERROR]
    # DeepEP's kernels trap after their timeout, which CUDA reports as a failed launch.
    trapped_at = next(
        (n for n, each in enumerate(suspects) if each.is_waiting and "DeepEP" in each.text),
        len(suspects),
    )
    weighed = [
        _as_evidence(each, position, position > trapped_at and each.kind is Kind.LAUNCH_FAILURE)
        for position, each in enumerate(suspects)
    ]
    cause = suspects[evidence.cause(weighed, is_dated=False)]
    if cause.kind is Kind.COLLECTIVE_TIMEOUT:
        return next((each for each in suspects if each.absent), cause)
    return cause


def _as_evidence(event: Event, position: int, is_an_echo: bool) -> Evidence:
    assert event.kind is not None
    return Evidence(
        Kind.COLLECTIVE_TIMEOUT if event.source is Source.WAITING else event.kind,
        event.rank,
        position,
        event.signal,
        follows_a_peer=is_an_echo,
        is_vague=event.is_vague,
        log=event.file,
        is_indirect=event.source is Source.INDIRECT,
        is_stale=event.is_stale,
        is_last_words=event.is_last_words,
        is_exit=event.is_a_death and not event.signal,
        gives_a_reason=event.kind is Kind.NCCL_ERROR and "NCCL WARN" in event.text,
    )


def _place(cause: Event, rank: int | None, events: Sequence[Event]) -> Place:
    """A library may print the cause before, or after, the traceback that leads to it."""
    if cause.is_waiting and rank is not None:
        return Place()

    def is_alike(event: Event) -> bool:
        is_near = event.file == cause.file and 0 <= cause.line - event.line <= _NEARBY_LINES
        return event.kind is cause.kind or (is_near and event.label == cause.label)

    own = [
        each
        for each in [cause, *events]
        if each.kind
        and each.place
        and (each.place.where or each.place.call)
        and (each.rank in (rank, None) or each is cause)
    ]
    fitting = [
        *filter(is_alike, own),
        *(e for e in own if rank is not None and e.rank == rank and not e.is_plain),
    ]
    places = [each.place for each in fitting if each.place]
    if not places:
        return cause.place or Place()
    where = next((each.where for each in places if each.where), None)
    return Place(where, places[0].call)
