"""Which rank a log's cause belongs to. No rank is guessed."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_cudarepro._diagnosis import evidence
from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._logs.labels import Scope
from pytest_cudarepro._logs.topology import Topology
from pytest_cudarepro._util.text import name_ranks, one_line

ALL_WAITED = "every rank waited, so none is singled out"
_Blame = tuple[int | None, str | None]
"""The rank, and why it is unknown or how it was inferred."""


def find(cause: Event, events: Sequence[Event], job: Topology, *, hides_ranks: bool) -> _Blame:
    if cause.kind is Kind.STOPPED:
        return None, "the job was ended from outside, and not by a rank"
    if cause.source is Source.WAITING:
        return None, "this process was only waiting, and the log does not say for which rank"
    if cause.kind and cause.kind.is_collateral:
        return _absent(cause, events, job, hides_ranks)
    rank, note = _reporting(cause, events)
    if any(each.is_a_death and ": tasks " in each.text for each in events) and not any(
        each.label and each.kind is cause.kind and not each.is_a_death for each in events
    ):
        return None, "several of srun's tasks have ended, and the log does not say which was first"
    is_unsigned = all(each.label is None for each in events if each.kind is cause.kind)
    if rank is None and is_unsigned and cause.source is Source.OWN and job.size:
        silent, why = _absent(cause, events, job, hides_ranks)
        rank, note = (None, note) if silent is None or cause.is_plain else (silent, why)
    return rank, "; ".join(filter(None, [cause.detail, note])) or None


def _reporting(cause: Event, events: Sequence[Event]) -> _Blame:
    alike = [each for each in events if (each.kind, each.signal) == (cause.kind, cause.signal)]
    if cause.is_plain and cause.rank is None:
        alike = [each for each in alike if each.text == cause.text]
    alike = [each for each in alike if each.is_stale == cause.is_stale]
    ranks = {each.rank for each in alike if each.rank is not None}
    if len(ranks) == 1:
        return ranks.pop(), None
    if not ranks:
        return _named_by_a_launcher(cause, events)
    who = f"{_few(ranks)} report it"
    roots = {each.rank for each in alike if each.is_root} - {None}
    if cause.is_a_death and len(roots) == 1:
        return roots.pop(), f"{_few(ranks)} have ended so; the launcher saw this one first"
    if cause.kind is Kind.HANG:
        return None, f"{who}, so none is singled out"
    if cause.rank is None or len({each.file for each in alike}) > 1:
        return None, f"{who}, and the log does not say which was first"
    return cause.rank, f"{who}; rank {cause.rank} printed it first"


def _named_by_a_launcher(cause: Event, events: Sequence[Event]) -> _Blame:
    """The one rank that has died, unless it may have died of waiting for the culprit."""
    deaths = [each for each in events if each.is_a_death and each.label]
    if cause.kind is Kind.HOST_OUT_OF_MEMORY:
        deaths = [each for each in deaths if each.signal == "SIGKILL"]
    dead = {
        each.rank
        for each in deaths
        if each.label and (each.rank is not None or each.label.scope is not Scope.TASK)
    }
    waiting = {each.rank for each in events if each.is_waiting}
    is_of_a_process = cause.source is Source.OWN or cause.kind is Kind.HOST_OUT_OF_MEMORY
    if is_of_a_process and len(dead) == 1 and not waiting & {None, *dead} and None not in dead:
        (rank,) = dead
        return rank, f"the line has no rank, but rank {rank} is the only one that has died"
    label = cause.label
    if label and label.scope is Scope.NODE:
        return None, f"it is local rank {label.number} of one of several nodes"
    if label and label.scope is Scope.GRID:
        return None, "the log does not give the tensor-parallel size, from which the rank follows"
    return None, "the log does not say which rank this is from"


def _absent(cause: Event, events: Sequence[Event], job: Topology, hides_ranks: bool) -> _Blame:
    """A rank that reports a timeout or a lost peer was waiting; the culprit is one that was not."""
    if len(cause.absent) == 1:
        return cause.absent[0], "the rank that waited for it names it"
    if cause.absent:
        return None, f"{_few(set(cause.absent))} never arrived"
    waiting = {each.rank for each in events if each.is_waiting and each.rank is not None}
    if not waiting:
        return None, "the log does not say which ranks were waiting, or for which"
    who = f"{_few(waiting)} waited"
    culprit = evidence.absent_rank(range(job.least_size), waiting)
    is_enough = job.size or len(waiting) > 1 or culprit in job.seen
    if culprit is not None and is_enough and not (hides_ranks or job.may_be_larger):
        return culprit, f"{who}; rank {culprit} is the only one that did not report it"
    silent = set(range(job.least_size)) - waiting
    if job.size and not silent:
        return None, ALL_WAITED
    others = f", and {_few(silent)} did not report it" if len(silent) > 1 else ""
    return None, f"{who}{others}; the log does not settle for which rank"


def _few(ranks: set[int]) -> str:
    named = name_ranks(ranks)
    return named if len(named) <= 80 else f"{len(ranks)} {one_line(named, 60)}"
