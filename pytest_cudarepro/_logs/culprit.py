"""Which rank, and which actor, a log's cause belongs to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._explain.advice import ALL_WAITED
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs.actors import Actor
from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._logs.labels import Scope
from pytest_cudarepro._logs.topology import Topology
from pytest_cudarepro._util.text import name_ranks, one_line

_LONGEST_LIST = 80
_Blame = tuple[int | None, str | None]
"""The rank, and why it is unknown or how it was inferred."""


class BlamedActor(NamedTuple):
    actor: Actor
    is_in_a_child: bool
    is_of_an_engine: bool
    """The rank is a place in an engine that the actor has started, and not the actor's own."""

    def in_words(self, rank: int | None) -> str:
        name, pid = self.actor
        if rank is not None and self.is_of_an_engine:
            return f"engine rank {rank} of {name} (pid {pid})"
        if rank is not None:
            return f"{name} rank {rank}"
        if self.is_in_a_child:
            return f"a subprocess of {name} (pid {pid})"
        return f"{name} (pid {pid})"


def find(cause: Event, events: Sequence[Event], topology: Topology, *, hides_ranks: bool) -> _Blame:
    """The rank that is to blame for the cause, if the log shows it, and a note for the reader."""
    if cause.kind is Kind.STOPPED:
        return None, "the job was ended from outside, and not by a rank"
    if cause.source is Source.WAITING:
        return None, "this process was only waiting, and the log does not say for which rank"
    if cause.kind and cause.kind.is_collateral:
        return _absent(cause, events, topology, hides_ranks=hides_ranks)
    if _is_one_of_several_tasks(cause, events):
        return None, "several of srun's tasks have ended, and the log does not say which was first"

    rank, note = _reporting(cause, events)
    # A watchdog also gets stuck as it aborts a wait, so it shows no more than a silent rank does.
    if cause.kind is Kind.HANG and rank is not None and any(event.is_waiting for event in events):
        return _absent(cause, events, topology, hides_ranks=hides_ranks)
    if rank is None and topology.size and _is_an_unlabelled_fault(cause, events):
        silent_rank, reason = _absent(cause, events, topology, hides_ranks=hides_ranks)
        if silent_rank is not None:
            rank, note = silent_rank, reason
    if cause.detail and note:
        return rank, f"{cause.detail}; {note}"
    if cause.detail:
        return rank, cause.detail
    return rank, note


def find_actor(cause: Event, rank: int | None, events: Sequence[Event]) -> BlamedActor | None:
    """The actor that has failed. One that reports another's failure, or a wait, is not named."""
    if cause.source is not Source.OWN or cause.is_waiting:
        return None
    alike = [event for event in [cause, *events] if _is_alike(event, cause)]
    if rank is None:
        are_ranks_tied = any(event.rank is not None for event in alike)
        are_files_tied = any(
            event.file != cause.file and event.actor not in (cause.actor, None) for event in alike
        )
        if are_ranks_tied or are_files_tied:
            return None
    # The rank may come from a later line, of another actor than the first to print the error.
    actor = next((event.actor for event in alike if event.rank == rank), cause.actor)
    if actor is None:
        return None
    own = [event for event in alike if event.actor == actor]
    return BlamedActor(
        actor,
        is_in_a_child=any(event.place and event.place.is_in_a_child for event in own),
        is_of_an_engine=any(event.label and event.label.scope is Scope.GRID for event in own),
    )


def _is_one_of_several_tasks(cause: Event, events: Sequence[Event]) -> bool:
    """Whether srun lists several dead tasks at once, and no process reports the cause itself."""
    for event in events:
        if event.label and event.kind is cause.kind and not event.is_a_death:
            return False
    return any(event.is_a_death and ": tasks " in event.text for event in events)


def _is_an_unlabelled_fault(cause: Event, events: Sequence[Event]) -> bool:
    """Whether a process has failed by itself, and no line of that kind says which."""
    if cause.source is not Source.OWN or cause.is_plain:
        return False
    return all(event.label is None for event in events if event.kind is cause.kind)


def _reporting(cause: Event, events: Sequence[Event]) -> _Blame:
    """The rank that reports the cause, or the first of those that do."""
    alike = [event for event in events if _is_alike(event, cause)]
    if cause.kind is Kind.CRASH:  # a rank that has waited in vain dies of that
        waiting = {event.rank for event in events if event.is_waiting} - {None, cause.rank}
        alike = [event for event in alike if event.rank not in waiting]
    ranks = {event.rank for event in alike if event.rank is not None}
    if len(ranks) == 1:
        return ranks.pop(), None
    if not ranks:
        return _named_by_a_launcher(cause, events)

    roots = {event.rank for event in alike if event.is_root and event.rank is not None}
    if cause.is_a_death and len(roots) == 1:
        return roots.pop(), f"{_few(ranks)} have ended so; the launcher saw this one first"
    who = f"{_few(ranks)} report it"
    if cause.kind is Kind.HANG:
        return None, f"{who}, so none is singled out"
    files = {event.file for event in alike}
    if cause.rank is None or len(files) > 1:
        return None, f"{who}, and the log does not say which was first"
    return cause.rank, f"{who}; rank {cause.rank} printed it first"


def _is_alike(event: Event, cause: Event) -> bool:
    if event.kind is not cause.kind or event.signal != cause.signal:
        return False
    # All plain exceptions have one kind, so only their words can lend the cause a rank.
    if cause.is_plain and cause.rank is None and event.text != cause.text:
        return False
    return event.is_stale == cause.is_stale


def _named_by_a_launcher(cause: Event, events: Sequence[Event]) -> _Blame:
    """The one rank that has died, unless it may have died of waiting for the culprit."""
    rank = _only_dead_rank(cause, events)
    is_of_a_process = cause.source is Source.OWN or cause.kind is Kind.HOST_OUT_OF_MEMORY
    may_have_waited = any(event.is_waiting and event.rank in (rank, None) for event in events)
    if rank is not None and is_of_a_process and not may_have_waited:
        return rank, f"the line has no rank, but rank {rank} is the only one that has died"

    label = cause.label
    if label and label.scope is Scope.NODE:
        return None, f"it is local rank {label.number} of one of several nodes"
    if label and label.scope is Scope.GRID:
        return None, "the log does not give the tensor-parallel size, from which the rank follows"
    return None, "the log does not say which rank this is from"


def _only_dead_rank(cause: Event, events: Sequence[Event]) -> int | None:
    dead: set[int | None] = set()
    for event in events:
        if not event.is_a_death or event.label is None:
            continue
        if cause.kind is Kind.HOST_OUT_OF_MEMORY and event.signal != "SIGKILL":
            continue
        is_a_launcher = event.label.scope is Scope.TASK and event.rank is None
        if not is_a_launcher:
            dead.add(event.rank)
    if len(dead) != 1:
        return None
    return dead.pop()


def _absent(
    cause: Event, events: Sequence[Event], topology: Topology, *, hides_ranks: bool
) -> _Blame:
    """A rank that reports a timeout or a lost peer was waiting; the culprit is one that was not."""
    if len(cause.absent) == 1:
        return cause.absent[0], "the rank that waited for it names it"
    if cause.absent:
        return None, f"{_few(set(cause.absent))} never arrived"
    waiting = {event.rank for event in events if event.is_waiting and event.rank is not None}
    if not waiting:
        return None, "the log does not say which ranks were waiting, or for which"

    who = f"{_few(waiting)} waited"
    silent = set(range(topology.least_size)) - waiting
    if len(silent) == 1 and topology.size and not hides_ranks:
        [culprit] = silent
        return culprit, f"{who}; rank {culprit} is the only one that did not report it"

    if topology.size and not silent:
        return None, ALL_WAITED
    if silent:
        who += f", and {_few(silent)} did not report it"
    if topology.size is None:
        return None, f"{who}; the log does not say how many ranks there are"
    return None, f"{who}; the log does not settle for which rank"


def _few(ranks: set[int]) -> str:
    """The ranks by name, or their number and the first of them where the list is long."""
    named = name_ranks(ranks)
    if len(named) <= _LONGEST_LIST:
        return named
    return f"{len(ranks)} {one_line(named, 60)}"
