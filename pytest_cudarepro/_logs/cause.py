"""From the errors in a log to the one that is the cause."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._facts.failure import Failure, LogLine
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs import culprit, ranking, standstill, whereabouts
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._logs.topology import Topology
from pytest_cudarepro._util.text import one_line

_OF_A_BARE_STOP = re.compile(
    r"(?i)cancelled at \S+(?: due to (?:task failure|signal.*))? \*\*\*|sigterm"
    r"|(?:signal:|received) 15|^KeyboardInterrupt"
)
_BEFORE_AN_ABORT = re.compile(r"what\(\):|Terminating process because")


def find_cause(errors: LogErrors, *, any_exception: bool = False) -> Failure | None:
    """A Python exception counts only where it has ended a process, or if `any_exception`."""
    failure = _among_the_errors(errors, errors.settle(), any_exception=any_exception)
    if not errors.reports:
        return failure
    if failure is None or _has_ended_a_hang(failure, errors.reports[0]):
        return _of_the_reports(errors, stop=failure)
    if failure.kind.is_of_waiting:
        failure, _ = standstill.with_the_culprit(failure, errors.reports)
    return failure


def _has_ended_a_hang(failure: Failure, first_report: Event) -> bool:
    """A job is often stopped once its stacks have been taken. Some print them as they stop."""
    stop = failure.printed
    if failure.kind is not Kind.STOPPED or stop is None or "PREEMPTION" in stop.text:
        return False
    return stop.file != first_report.file or stop.number > first_report.line


def _of_the_reports(errors: LogErrors, stop: Failure | None) -> Failure:
    kinds = [event.report.kind for event in errors.reports if event.report]
    kind = kinds[-1] or Kind.HANG
    failure, telling = standstill.with_the_culprit(Failure(kind, None), errors.reports)
    [line] = log_lines([telling], errors)
    return replace(
        failure,
        message=telling.text,
        printed=replace(line, kind=kind),
        echoes=(stop.printed, *stop.echoes) if stop and stop.printed else (),
    )


def _among_the_errors(errors: LogErrors, job: Topology, *, any_exception: bool) -> Failure | None:
    # An agent of torchrun logs that its port is taken, and may well go on.
    every = [
        event
        for event in errors.events
        if not (event.is_stale and event.kind is Kind.RENDEZVOUS_ERROR)
    ]
    recent = [event for event in every if not event.is_survived]
    unquoted = [event for event in recent if not event.is_quoted]
    # The steps after a fatal error may be those of another process in the same log.
    with_fatal = [event for event in every if event.is_fatal or not event.is_survived]
    for events in (unquoted, recent, with_fatal):
        suspects = [event for event in events if event.kind]
        if not any_exception and all(event.is_plain for event in events):
            suspects = _fatal_exceptions(suspects, errors, job)
        if suspects:
            failure = _as_failure(_likeliest(suspects), events, errors, job)
            return _noting_the_survived(failure, set(every) - set(events), errors)
    return None


def log_lines(events: Iterable[Event], errors: LogErrors) -> tuple[LogLine, ...]:
    return tuple(
        LogLine(
            kind=event.kind,
            rank=event.rank,
            file=event.file,
            number=event.line,
            text=event.text,
            signal=event.signal,
            count=event.count,
            context=event.context,
            is_of_many_files=errors.is_a_folder or errors.is_of_many_files,
        )
        for event in events
    )


def _as_failure(cause: Event, events: list[Event], errors: LogErrors, job: Topology) -> Failure:
    assert cause.kind is not None
    rank, note = culprit.find(cause, events, job, hides_ranks=errors.hides_ranks)
    actor, process = None, None
    if blamed := culprit.find_actor(cause, rank, events):
        actor = blamed.actor
        if rank is None and not (blamed.is_in_a_child or blamed.is_of_an_engine):
            rank = errors.seen_ranks.rank_of(actor)
            if rank is not None:
                note = f"the line has no rank, but other lines of pid {actor.pid} have this one"
        process = blamed.in_words(rank)
    place = whereabouts.place_of(cause, rank, actor, events)
    return Failure(
        cause.kind,
        rank,
        process=process,
        rank_note=note,
        location=one_line(place.where or "") or None,
        called=one_line(place.call or "") or None,
        signal=cause.signal or None,
        message=cause.text,
        evidence=whereabouts.kernel_of(cause, place, events),
        printed=log_lines([cause], errors)[0],
        echoes=log_lines([event for event in events if event is not cause], errors),
    )


def _noting_the_survived(failure: Failure, left_out: set[Event], errors: LogErrors) -> Failure:
    survived = [event for event in errors.events if event in left_out and event.is_survived]
    for line in log_lines([event for event in survived if event.kind][:1], errors):
        return failure.noting(
            f"the job had gone on after an error at {line.place}: {one_line(line.text, 120)}"
        )
    return failure


def _fatal_exceptions(exceptions: list[Event], errors: LogErrors, job: Topology) -> list[Event]:
    of_ranks = [event for event in exceptions if _has_ended_a_rank(event, errors, job)]
    return of_ranks or [event for event in exceptions if event.ends_its_log]


def _has_ended_a_rank(event: Event, errors: LogErrors, job: Topology) -> bool:
    if not (event.is_last_words and (errors.is_a_folder or job.least_size > 1)):
        return False
    is_one_of_many = len(errors.events) > 2 and errors.events[-3].is_last_words
    return errors.is_a_folder or event.is_uncaught or event.rank is not None or is_one_of_many


def _likeliest(suspects: list[Event]) -> Event:
    first_hand = [event for event in suspects if event.source is not Source.INDIRECT]
    roots = [event for event in first_hand if event.is_root]
    if roots and all(event.is_a_death for event in first_hand):
        suspects = [event for event in suspects if event.is_root or event.source is Source.INDIRECT]
    # A job that has got as far as a collective has had its store, so the clash was another's.
    if any(event.is_waiting and "Watchdog caught" in event.text for event in suspects):
        suspects = [event for event in suspects if event.kind is not Kind.RENDEZVOUS_ERROR]

    weighed, has_deep_ep_timed_out = [], False
    for position, event in enumerate(suspects):
        # DeepEP's kernels trap after their timeout, which CUDA reports as a failed launch.
        is_a_trap = has_deep_ep_timed_out and event.kind is Kind.LAUNCH_FAILURE
        weighed.append(_as_printed_error(event, position, follows_a_peer=is_a_trap))
        if event.is_waiting and "DeepEP" in event.text:
            has_deep_ep_timed_out = True
    cause = suspects[ranking.position_of_the_cause(weighed)]
    if cause.kind is Kind.COLLECTIVE_TIMEOUT:  # one that names the absent ranks tells more
        return next((event for event in suspects if event.absent), cause)
    return cause


def _as_printed_error(event: Event, position: int, *, follows_a_peer: bool) -> ranking.PrintedError:
    kind = event.kind
    assert kind is not None
    if event.source is Source.WAITING:
        kind = Kind.COLLECTIVE_TIMEOUT
    return ranking.PrintedError(
        kind=kind,
        rank=event.rank,
        order=position,
        log=event.file,
        signal=event.signal,
        follows_a_peer=follows_a_peer,
        is_vague=event.is_vague,
        is_indirect=event.source is Source.INDIRECT,
        is_stale=event.is_stale,
        is_last_words=event.is_last_words,
        is_exit=event.is_a_death and not event.signal,
        is_own=event.source is Source.OWN,
        is_a_bare_stop=kind is Kind.STOPPED and bool(_OF_A_BARE_STOP.search(event.text)),
        aborts=kind is Kind.COLLECTIVE_TIMEOUT or bool(_BEFORE_AN_ABORT.search(event.text)),
        gives_a_reason=event.gives_a_reason,
    )
