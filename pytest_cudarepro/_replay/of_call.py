"""Replaying one collective that has failed, with as few ranks and elements as will do."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import Call, Tensor
from pytest_cudarepro._facts.roster import Roster
from pytest_cudarepro._replay import call_code, tensors
from pytest_cudarepro._replay.call_code import Form, RankCalls, Runs
from pytest_cudarepro._replay.draft import CannotReplay, Draft
from pytest_cudarepro._util.text import name_ranks, ranks_by_value
from pytest_cudarepro._writing.repro_file import Marker

_MOST_RANKS = 64
_MOST_RANKS_AROUND_A_PAIR = 8
"""The limit for a send or a receive, in which all other ranks only stand by."""
_TIMEOUTS = {"gloo": 10, "nccl": 60}


def drafts(call: Call, made: Mapping[int, Call], backend: str) -> Iterator[Draft]:
    """Drafts of a collective that has raised or crashed, the smallest first.

    `made` has each rank's own record of it. A rank that had not got there makes the call too.
    """
    members = call.group.members
    if not members:
        raise CannotReplay("its group has an unknown number of ranks")
    most_ranks = _MOST_RANKS
    call_of_the_rest: Call | None = call
    if call.is_between_two:
        most_ranks = _MOST_RANKS_AROUND_A_PAIR
        call_of_the_rest = None
    if len(members) > most_ranks:
        raise CannotReplay(f"its group has {len(members)} ranks")

    exact = _renumbered({rank: made.get(rank, call_of_the_rest) for rank in sorted(members)})
    pair = _renumbered({rank: exact[rank] for rank in list(exact)[:2]})
    for calls in (_flattened(pair, is_small=True), _flattened(pair, is_small=False), exact):
        yield _draft(calls, backend)


def describe(calls: RankCalls) -> str:
    """What the ranks call, in words."""
    texts = {rank: _in_words(call) for rank, call in calls.items()}
    parts = [f"{name_ranks(ranks)}: {text}" for text, ranks in ranks_by_value(texts).items()]
    return "; ".join(parts)


def _in_words(call: Call | None) -> str:
    if call is None:
        return "no call"
    text = call_text.call(call, Roster()).replace(f" #{call.number}", "")
    if call.group.name != "default":
        text += f" in group {call.group.name or call.group.id}"
    return text


def _renumbered(calls: RankCalls) -> RankCalls:
    """The calls of some of a job's ranks, as those of the ranks from 0 of a smaller job."""
    numbers = {rank: number for number, rank in enumerate(calls)}
    renumbered: dict[int, Call | None] = {}
    for rank, call in calls.items():
        number = numbers[rank]
        if call is None:
            renumbered[number] = None
            continue
        members = tuple(numbers[member] for member in calls if member in call.group.members)
        # A peer that is left out gives its place to the next rank, and a root to the first.
        if call.peer is None:
            peer = None
        elif call.peer in numbers:
            peer = numbers[call.peer]
        elif call.is_between_two:
            peer = (number + 1) % len(numbers)
        else:
            peer = min(members, default=0)
        group = replace(call.group, span=None, listed=members)
        renumbered[number] = replace(call, group=group, peer=peer)
    return renumbered


def _flattened(calls: RankCalls, *, is_small: bool) -> RankCalls:
    """The calls with flat tensors that suit the group's new size. A small piece has one element."""
    flattened = dict(calls)
    for rank, call in calls.items():
        if call is None:
            continue
        piece = _piece_of(call)
        if piece is None:
            continue
        size = math.prod(piece.shape)
        if is_small:
            size = 1
        flattened[rank] = _with_piece(call, Tensor(piece.dtype, (size,), piece.device))
    return flattened


def _piece_of(call: Call) -> Tensor | None:
    """The tensor whose size stands for the call's, or None if it has no tensor."""
    _, output_form = call_code.forms_of(call)
    runs = call.inputs
    if output_form is Form.ONE:
        runs = call.outputs
    if not runs:
        return None
    first_layout, _ = runs[0]
    return tensors.dense(first_layout)


def _with_piece(call: Call, piece: Tensor) -> Call:
    """The call with inputs and outputs that are all made of this flat piece."""
    members = len(call.group.members)
    joined = replace(piece, shape=(piece.shape[0] * members,))
    runs: dict[Form, Runs] = {
        Form.NONE: (),
        Form.ONE: ((piece, 1),),
        Form.LIST: ((piece, members),),
        Form.JOINED: ((joined, 1),),
    }
    input_form, output_form = call_code.forms_of(call)
    return replace(
        call,
        inputs=runs[input_form],
        outputs=runs[output_form],
        input_splits=(),
        output_splits=(),
    )


def _draft(calls: RankCalls, backend: str) -> Draft:
    body = call_code.body(calls)
    caveat = ""
    reductions = {call.reduction for call in calls.values() if call}
    if reductions - {None, *call_code.REDUCTIONS}:
        caveat = "The capture could not read the job's reduction, and a sum stands in for it."
    return Draft(
        marker=Marker("ranks", (len(calls),), {"backend": backend, "timeout": _TIMEOUTS[backend]}),
        fixture=call_code.FIXTURE,
        imports=body.imports,
        body=body.lines,
        calls=body.calls,
        shrunk=describe(calls),
        caveat=caveat,
    )
