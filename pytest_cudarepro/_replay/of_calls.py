"""Replaying the collectives at the first difference, with as few ranks and elements as will do.

Any lone collective hangs, so deleting calls one by one would lose the bug. Each rank keeps its one
call at the difference, and only ranks that repeat another are dropped.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from pytest_cudarepro._diagnosis import matching, waits
from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import Call, Tensor
from pytest_cudarepro._facts.situation import Mismatch
from pytest_cudarepro._replay import call_code, tensors
from pytest_cudarepro._replay.call_code import Form, RankCalls, Runs
from pytest_cudarepro._replay.draft import CannotReplay, Draft
from pytest_cudarepro._util.text import name_ranks, ranks_by_value
from pytest_cudarepro._writing.repro_file import Marker

_MOST_RANKS = 8
_MOST_RANKS_OF_ONE_CALL = 64
_SECONDS_OF_A_HANG = {"gloo": 5, "nccl": 30}
"""Each trial of a hang waits this long. Any other replay ends by itself, and gets twice as long."""


def of_difference(difference: Mismatch, backend: str, *, is_a_hang: bool) -> Iterator[Draft]:
    """Drafts in which the ranks make the calls that do not fit together, the smallest first."""
    calls = difference.calls
    fewest = _fewest_ranks(difference)
    involved = set(calls).union(*difference.absent.values())
    wider = list(dict.fromkeys([*fewest, *sorted(involved)]))[:_MOST_RANKS]
    if _is_a_ring(fewest, calls):
        fewest = fewest[:2]  # it is as stuck with two ranks as with many

    for ranks in (fewest, wider):
        chosen = _renumbered({rank: calls.get(rank) for rank in sorted(ranks)})
        for is_small in (True, False):
            flat = _flattened(chosen, is_small=is_small)
            yield _draft(flat, backend, is_a_hang=is_a_hang, with_control=True)

    # The job's own calls can be tried as they are only if no rank had to be left out.
    last_member = max(max(call.group.members) for call in calls.values())
    if sorted(wider) == list(range(last_member + 1)):
        exact = {rank: calls.get(rank) for rank in sorted(wider)}
        yield _draft(exact, backend, is_a_hang=is_a_hang, with_control=True)


def of_one_call(call: Call, made: Mapping[int, Call], backend: str) -> Iterator[Draft]:
    """Drafts of a collective that has raised or crashed, the smallest first.

    `made` has each rank's own record of it. A rank that had not got there makes the call too.
    """
    members = call.group.members
    if not members:
        raise CannotReplay("its group has an unknown number of ranks")
    most_ranks = _MOST_RANKS_OF_ONE_CALL
    call_of_the_rest: Call | None = call
    if call.is_between_two:
        most_ranks = _MOST_RANKS
        call_of_the_rest = None
    if len(members) > most_ranks:
        raise CannotReplay(f"its group has {len(members)} ranks")

    exact = _renumbered({rank: made.get(rank, call_of_the_rest) for rank in sorted(members)})
    pair = _renumbered({rank: exact[rank] for rank in list(exact)[:2]})
    for calls in (_flattened(pair, is_small=True), _flattened(pair, is_small=False), exact):
        yield _draft(calls, backend, is_a_hang=False, with_control=False)


def describe(calls: RankCalls) -> str:
    """What the ranks call, in words."""
    texts = {rank: _in_words(call) for rank, call in calls.items()}
    parts = [f"{name_ranks(ranks)}: {text}" for text, ranks in ranks_by_value(texts).items()]
    return "; ".join(parts)


def _in_words(call: Call | None) -> str:
    if call is None:
        return "no call"
    text = call_text.call(call).replace(f" #{call.number}", "")
    if call.group.name != "default":
        text += f" in group {call.group.name or call.group.id}"
    return text


def _fewest_ranks(difference: Mismatch) -> list[int]:
    if difference.is_a_mismatch:
        return _two_that_differ(difference.calls)
    return _waiting_in_turn(difference)


def _two_that_differ(calls: Mapping[int, Call]) -> list[int]:
    """The first rank of each of the first two sorts of call, or one rank if all are alike."""
    for sort_of in (matching.signature, matching.meaning):
        sorts = ranks_by_value({rank: sort_of(call) for rank, call in calls.items()})
        if len(sorts) > 1:
            break
    return [ranks[0] for ranks in sorts.values()][:2]


def _waiting_in_turn(difference: Mismatch) -> list[int]:
    """A rank and one that it waits for, or else the ranks of a short cycle."""
    absent, culprit = difference.absent, difference.culprit
    core = waits.cycle(absent)
    if core and culprit is None:
        return _short_cycle(absent, core, start=min(core))
    if culprit is not None and culprit in core:
        return _short_cycle(absent, core, start=culprit)
    for rank, awaited in absent.items():
        for free_rank in sorted(awaited - absent.keys()):
            if culprit in (None, rank, free_rank):
                return [rank, free_rank]
    return list(absent)[:1]


def _short_cycle(absent: Mapping[int, frozenset[int]], core: set[int], *, start: int) -> list[int]:
    """Follow the waits through `core`, until a rank waits for one that is already on the path."""
    path = [start]
    while True:
        awaited = absent[path[-1]]
        if on_the_path := awaited.intersection(path):
            nearest = max(map(path.index, on_the_path))
            return path[nearest:][:_MOST_RANKS]
        onward = awaited & core
        if not onward:
            return path
        path.append(min(onward))


def _is_a_ring(ranks: list[int], calls: Mapping[int, Call]) -> bool:
    """Whether all these ranks send, or all of them receive."""
    if not all(rank in calls for rank in ranks):
        return False
    names = {calls[rank].name for rank in ranks}
    return names in ({"send"}, {"recv"})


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
    """The calls with flat tensors that suit their groups' new sizes.

    Small tensors have 1, 2, 3, ... elements, in the order of the sizes that they had.
    """
    pieces: dict[int, tuple[Call, Tensor]] = {}
    for rank, call in calls.items():
        if call is not None and (piece := _piece_of(call)):
            pieces[rank] = call, piece
    sizes = sorted({math.prod(piece.shape) for _, piece in pieces.values()})

    flattened = dict(calls)
    for rank, (call, piece) in pieces.items():
        size = math.prod(piece.shape)
        if is_small:
            size = sizes.index(size) + 1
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


def _draft(calls: RankCalls, backend: str, *, is_a_hang: bool, with_control: bool) -> Draft:
    timeout = _SECONDS_OF_A_HANG[backend]
    if not is_a_hang:
        timeout *= 2
    body = call_code.body(calls)
    imports = body.imports
    control_lines: tuple[str, ...] = ()
    if with_control:
        control = call_code.body(_agreed(calls))
        control_lines = control.lines
        imports |= control.imports
    return Draft(
        marker=Marker("ranks", (len(calls),), {"backend": backend, "timeout": timeout}),
        fixture=call_code.FIXTURE,
        imports=imports,
        body=body.lines,
        calls=body.calls,
        shrunk=describe(calls),
        control=control_lines,
        control_name="calls_that_agree",
        caveat=" ".join(_caveats(calls)),
    )


def _caveats(calls: RankCalls) -> Iterator[str]:
    if None in calls.values():
        yield "It shows only the symptom, and not why a rank made no call."
    reductions = {call.reduction for call in calls.values() if call}
    if reductions - {None, *call_code.REDUCTIONS}:
        yield "The capture could not read the job's reduction, and a sum stands in for it."


def _agreed(calls: RankCalls) -> RankCalls:
    """Each member makes the first collective, or else the first send or receive gets its answer."""
    made = {rank: call for rank, call in calls.items() if call}
    agreed: dict[int, Call | None] = dict.fromkeys(calls)
    collectives = [call for call in made.values() if not call.is_between_two]
    if collectives:
        for rank in calls:
            if rank in collectives[0].group.members:
                agreed[rank] = collectives[0]
        return agreed

    rank, call = next(iter(made.items()))
    agreed[rank] = call
    if call.peer is not None and call.peer in agreed:
        name = "recv" if call.name == "send" else "send"
        answer = replace(call, name=name, peer=rank, inputs=call.outputs, outputs=call.inputs)
        agreed[call.peer] = answer
    return agreed
