"""The line of the user's code, and the kernel, to which a log's cause belongs."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._logs.actors import Actor
from pytest_cudarepro._logs.events import Event, Place
from pytest_cudarepro._util.text import one_line

_NEARBY_LINES = 20
_OF_AN_ENGINES_PARENT = re.compile(r"(?i)engine|scheduler|sigquit")


def place_of(cause: Event, rank: int | None, actor: Actor | None, events: Sequence[Event]) -> Place:
    """A library may print the cause before, or after, the traceback that leads to it."""
    if cause.is_waiting and rank is not None:  # its traceback is of a rank that only waited
        return Place()
    of_alike_errors, of_the_rank = [], []
    for event in [cause, *events]:
        place = event.place
        if not (event.kind and place and (place.where or place.call)):
            continue
        if event is not cause and event.rank not in (rank, None):
            continue
        if actor and event.actor not in (actor, None):
            continue
        is_near = event.file == cause.file and 0 <= cause.line - event.line <= _NEARBY_LINES
        if event.kind is cause.kind or (is_near and event.label == cause.label):
            of_alike_errors.append(place)
        if rank is not None and event.rank == rank and not event.is_plain:
            of_the_rank.append(place)
    places = of_alike_errors + of_the_rank
    where = next((place.where for place in places if place.where), None)
    call = places[0].call if places else None
    return Place(where or _line_that_started_the_engine(events), call)


def kernel_of(cause: Event, place: Place, events: Sequence[Event]) -> tuple[str, ...]:
    """A tool may name it below the job's own error."""
    for event in [cause, *events]:
        if event.kind is cause.kind and event.place and event.place.kernel:
            words = f"in the kernel {one_line(event.place.kernel, 200)}"
            if event.place.where not in (None, place.where):
                words += f", at {event.place.where}"
            return (words,)
    return ()


def _line_that_started_the_engine(events: Sequence[Event]) -> str | None:
    """An engine's own process runs none of the user's code, but its parent's traceback has it."""
    for event in events:
        is_of_the_parent = event.source is not Source.OWN and _OF_AN_ENGINES_PARENT.search(
            event.text
        )
        if is_of_the_parent and event.place and event.place.where:
            return event.place.where
    return None
