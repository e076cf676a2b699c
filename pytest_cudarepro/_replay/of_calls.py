"""Replaying the collectives at the first difference, with as few ranks and elements as will do.

Any lone collective hangs, so deleting calls one by one would lose the bug. Each rank keeps its one
call at the difference, and only ranks that repeat another are dropped.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from msgspec.structs import replace

from pytest_cudarepro._capture import matching
from pytest_cudarepro._capture.matching import Mismatch
from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import Call, Group, Opaque, Tensor
from pytest_cudarepro._replay import tensors
from pytest_cudarepro._replay.draft import CannotReplay, Draft
from pytest_cudarepro._util.text import name_ranks, ranks_by_value

_Calls = Mapping[int, Call | None]
"""What each rank of a test calls."""
_Runs = tuple[tuple[Tensor | Opaque, int], ...]
_MOST_RANKS = 8
_SECONDS = {"gloo": 5, "nccl": 30}
_GPU = "process_group.device"
_REDUCTIONS = ("AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
"""Those that a name is enough for. A pre-multiplied sum also has a factor."""
# For each side, input and output: one piece, a list with one for each member, or those joined.
_ONE, _LIST, _JOINED = "one", "list", "joined"
_SIDES: dict[str, tuple[str | None, str | None]] = {
    **dict.fromkeys(("all_reduce", "broadcast", "reduce", "send"), (_ONE, None)),
    **dict.fromkeys(("barrier", "monitored_barrier"), (None, None)),
    "recv": (None, _ONE),
    "all_gather": (_ONE, _LIST),
    "gather": (_ONE, _LIST),
    "all_gather_into_tensor": (_ONE, _JOINED),
    "gather_into_tensor": (_ONE, _JOINED),
    "reduce_scatter": (_LIST, _ONE),
    "scatter": (_LIST, _ONE),
    "reduce_scatter_tensor": (_JOINED, _ONE),
    "all_to_all": (_LIST, _LIST),
    "all_to_all_single": (_JOINED, _JOINED),
}


def of_difference(difference: Mismatch, backend: str, *, is_a_hang: bool) -> Iterator[Draft]:
    """The smallest first."""
    calls = difference.calls
    chosen = _unlike(difference) if difference.is_a_mismatch else _waiting_in_turn(difference)
    others = (rank for rank in sorted({*calls, *chain(*difference.absent.values())}))
    wider = list(dict.fromkeys([*chosen, *others]))[:_MOST_RANKS]
    # A ring of sends or of receives is as stuck with two ranks as with many.
    is_a_ring = {calls[rank].name if rank in calls else "" for rank in chosen} in (
        {"send"},
        {"recv"},
    )
    for ranks in (chosen[:2] if is_a_ring else chosen, wider):
        few = _renumbered({rank: calls.get(rank) for rank in sorted(ranks)})
        for is_small in (True, False):
            yield _draft(_flattened(few, is_small), backend, is_a_hang, has_control=True)
    if len(wider) == max(wider) + 1 == max(max(c.group.members) for c in calls.values()) + 1:
        exact = {rank: calls.get(rank) for rank in sorted(wider)}
        yield _draft(exact, backend, is_a_hang, has_control=True)


def of_one_call(call: Call, made: Mapping[int, Call], backend: str) -> Iterator[Draft]:
    """A collective that has raised or crashed. A rank that had not got there makes it too."""
    members = call.group.members
    if not 0 < len(members) <= 64 or (call.is_between_two and len(members) > _MOST_RANKS):
        raise CannotReplay(f"its group has {len(members) or 'an unknown number of'} ranks")
    fallback = None if call.is_between_two else call
    exact = _renumbered({rank: made.get(rank, fallback) for rank in sorted(members)})
    pair = _renumbered({rank: exact[rank] for rank in list(exact)[:2]})
    for calls in (_flattened(pair, True), _flattened(pair, False), exact):
        yield _draft(calls, backend, False, has_control=False)


def describe(calls: _Calls) -> str:
    def text(call: Call | None) -> str:
        if call is None:
            return "no call"
        group = (
            "" if call.group.name == "default" else f" in group {call.group.name or call.group.id}"
        )
        return call_text.call(call).replace(f" #{call.number}", "") + group

    folded = ranks_by_value({rank: text(call) for rank, call in calls.items()})
    return "; ".join(f"{name_ranks(ranks)}: {said}" for said, ranks in folded.items())


def _unlike(difference: Mismatch) -> list[int]:
    sorts = ranks_by_value({rank: matching.signature(c) for rank, c in difference.calls.items()})
    return [ranks[0] for ranks in sorts.values()][:2]


def _waiting_in_turn(difference: Mismatch) -> list[int]:
    """A rank and one that it waits for, or else the ranks of a short cycle."""
    absent, culprit = difference.absent, difference.culprit
    core = matching.cycle(absent)
    if not core or (culprit is not None and culprit not in core):
        free = (
            [rank, other]
            for rank, others in absent.items()
            for other in sorted(others - absent.keys())
            if culprit in (None, rank, other)
        )
        return next(free, [*absent][:1])
    path = [min(core) if culprit is None else culprit]
    while not (back := absent[path[-1]].intersection(path)):
        if not (onward := absent[path[-1]] & core):
            return path
        path.append(min(onward))
    return path[max(map(path.index, back)) :][:_MOST_RANKS]


def _renumbered(calls: _Calls) -> _Calls:
    """As ranks from 0. A peer that is left out gives its place to the next rank."""
    numbers = {rank: number for number, rank in enumerate(calls)}

    def renumber(rank: int, call: Call) -> Call:
        members = tuple(numbers[each] for each in calls if each in call.group.members)
        peer = None if call.peer is None else numbers.get(call.peer)
        if call.peer is not None and peer is None:
            peer = (
                (numbers[rank] + 1) % len(numbers)
                if call.is_between_two
                else min(members, default=0)
            )
        return replace(call, group=replace(call.group, span=None, listed=members), peer=peer)

    return {numbers[rank]: call and renumber(rank, call) for rank, call in calls.items()}


def _sides(call: Call) -> tuple[str | None, str | None]:
    if call.name not in _SIDES:
        raise CannotReplay(f"the collective {call.name} is not known")
    return _SIDES[call.name]


def _flattened(calls: _Calls, is_small: bool) -> _Calls:
    """With flat tensors for the group's new size. Small ones keep the order of their sizes."""

    def piece_of(call: Call) -> Tensor | None:
        runs = call.outputs if _sides(call)[1] == _ONE else call.inputs
        return tensors.dense(runs[0][0]) if runs else None

    pieces = {rank: piece_of(call) for rank, call in calls.items() if call}
    sizes = sorted({math.prod(piece.shape) for piece in pieces.values() if piece})

    def flatten(call: Call, piece: Tensor | None) -> Call:
        if piece is None:
            return call
        size, members = math.prod(piece.shape), len(call.group.members)
        size = sizes.index(size) + 1 if is_small else size
        flat = Tensor(piece.dtype, (size,), piece.device)
        forms: dict[str | None, _Runs] = {
            None: (),
            _ONE: ((flat, 1),),
            _LIST: ((flat, members),),
            _JOINED: ((replace(flat, shape=(size * members,)), 1),),
        }
        inputs, outputs = (forms[side] for side in _sides(call))
        return replace(call, inputs=inputs, outputs=outputs, input_splits=(), output_splits=())

    return {rank: call and flatten(call, pieces[rank]) for rank, call in calls.items()}


def _draft(calls: _Calls, backend: str, is_a_hang: bool, *, has_control: bool) -> Draft:
    body, lines = _statements(calls)
    made = [call for call in calls.values() if call]
    model = next((each for each in made if not each.is_between_two), None)
    agreed = _agreed(calls, model) if has_control else {}
    return Draft(
        "ranks",
        (str(len(calls)), f'backend="{backend}"', f"timeout={_SECONDS[backend] * (2 - is_a_hang)}"),
        "process_group",
        body,
        lines,
        describe(calls),
        _statements(agreed)[0] if agreed else (),
        "calls_that_agree",
        caveat=" ".join(_caveats(calls)),
    )


def _caveats(calls: _Calls) -> Iterator[str]:
    if None in calls.values():
        yield "It shows only the symptom, and not why a rank made no call."
    if any(call and call.reduction not in (None, *_REDUCTIONS) for call in calls.values()):
        yield "The capture could not read the job's reduction, and a sum stands in for it."


def _agreed(calls: _Calls, model: Call | None) -> _Calls:
    """Each member makes the first collective, or the first send or receive gets its answer."""
    if model:
        return {rank: model if rank in model.group.members else None for rank in calls}
    rank, call = next((rank, call) for rank, call in calls.items() if call)
    name = "recv" if call.name == "send" else "send"
    answer = replace(call, name=name, peer=rank, inputs=call.outputs, outputs=call.inputs)
    return {each: {rank: call, call.peer: answer}.get(each) for each in calls}


def _statements(calls: _Calls) -> tuple[tuple[str, ...], tuple[int, ...]]:
    used = dict.fromkeys(c.group for c in calls.values() if c and c.group.name != "default")
    names = {group: "group" if len(used) == 1 else f"group{n}" for n, group in enumerate(used, 1)}
    lines = [
        f"{name} = dist.new_group({list(group.members) if len(group.members) < len(calls) else ''})"
        for group, name in names.items()
    ]
    codes = {rank: _code(rank, call, names) for rank, call in calls.items() if call}
    branches, places = ranks_by_value(codes), []
    for number, (code, ranks) in enumerate(branches.items()):
        is_last = number == len(branches) - 1 and len(codes) == len(calls)
        test = f"== {ranks[0]}" if len(ranks) == 1 else f"in {tuple(ranks)}"
        if not is_last:
            lines.append(f"{'elif' if number else 'if'} process_group.rank {test}:")
        elif number:
            lines.append("else:")
        places.append(len(lines))
        lines.append("    " * bool(number or not is_last) + code)
    return tuple(lines), tuple(places)


def _code(rank: int, call: Call, groups: Mapping[Group, str]) -> str:
    given, gotten = (
        _side(runs, form)
        for runs, form in zip((call.inputs, call.outputs), _sides(call), strict=True)
    )
    is_root = rank == call.peer
    arguments: Sequence[str | None] = {
        "gather": [given, gotten if is_root else None],
        "gather_into_tensor": [given, gotten if is_root else None],
        "scatter": [gotten, given if is_root else None],
    }.get(call.name, [gotten, given])
    options = {
        "src" if call.name in ("broadcast", "scatter", "recv") else "dst": call.peer,
        "output_split_sizes": list(call.output_splits) or None,
        "input_split_sizes": list(call.input_splits) or None,
        "op": f"dist.ReduceOp.{call.reduction}" if call.reduction in _REDUCTIONS else None,
        "tag": call.tag or None,
        "group": groups.get(call.group),
    }
    named = (f"{name}={value}" for name, value in options.items() if value is not None)
    return f"dist.{call.name}({', '.join([*filter(None, arguments), *named])})"


def _side(runs: _Runs, form: str | None) -> str | None:
    if not (runs and form):
        return None
    if sum(tensors.elements(tensors.dense(each)) * n for each, n in runs) > tensors.MOST_ELEMENTS:
        raise CannotReplay("its tensors are too large to try")
    codes = [(tensors.expression(tensors.dense(each), _GPU), count) for each, count in runs]
    if form != _LIST:
        return codes[0][0]
    return " + ".join(
        f"[{code} for _ in range({n})]" if n > 1 else f"[{code}]" for code, n in codes
    )
