"""Whether calls that have met agree, and whether each result follows from the inputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from pytest_cudarepro._facts.sanitizers import COLLECTIVES
from pytest_cudarepro._findings.members import Member, in_words, outvoted
from pytest_cudarepro._findings.records import Call, Finding, Piece
from pytest_cudarepro._util.text import first_few, ranks_by_value

SLACK = 4
"""A sum may be off by so many epsilons of its inputs' sizes, times the root of their number."""
_ROUNDING_OF_PROJECTIONS = {True: (1e-14, 1e-150), False: (5e-7, 1e-18)}
"""For float64 and for the other types: their own epsilon, and the least value that a norm sees."""
_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "SUM": operator.add,
    "PRODUCT": operator.mul,
    "MIN": min,
    "MAX": max,
    "BAND": operator.and_,
    "BOR": operator.or_,
    "BXOR": operator.xor,
}
_IN_WORDS = {"AVG": "average", "MIN": "minimum", "MAX": "maximum"}
_OF_EQUAL_SHAPES = (
    *("all_reduce", "reduce", "broadcast", "all_gather_into_tensor", "reduce_scatter_tensor"),
    *("send", "recv"),
)
_MOST_SIDES = 4

Calls = Sequence[Member[Call]]
"""In the order of their ranks. They are those of a whole group, or a send and its receive."""


@dataclass
class Judgement:
    findings: list[Finding] = field(default_factory=list)
    counts: list[str] = field(default_factory=list)
    """A key of `COUNTED` for each result that was seen."""


def judge(calls: Calls) -> Judgement:
    judgement = Judgement()
    disagreement = _disagreement(calls)
    if disagreement:
        judgement.findings.append(disagreement)
    wrong = []
    for member in calls:
        if member.record.got is None:
            continue
        is_right = None
        if disagreement is None or not disagreement.is_certain:
            is_right = _is_right(member.record, [other.record for other in calls])
        if is_right is None and disagreement is None:
            judgement.counts.append(_why_not_verified(calls))
        else:
            judgement.counts.append("results")
        if is_right is False:
            wrong.append(member)
    if wrong:
        judgement.findings.append(_wrong_result(wrong, calls))
    if any(member.record.is_ignored for member in calls):
        judgement.findings.clear()
    return judgement


def _why_not_verified(calls: Calls) -> str:
    if any(member.record.sent is None for member in calls):
        return "odd results"
    return "infinite results"


# Agreement.


def _disagreement(calls: Calls) -> Finding | None:
    first = calls[0].record
    aspects: dict[str, Callable[[Call], object]] = {"dtype": lambda call: call.dtype}
    if first.name not in ("send", "recv"):
        aspects = {"collective": lambda call: call.name, **aspects, "root": lambda call: call.peer}
        if all(member.record.reduction != "unknown" for member in calls):
            aspects["reduction"] = lambda call: call.reduction
    if first.name in _OF_EQUAL_SHAPES:
        aspects["shape"] = _shapes_in_words
    for aspect, value_of in aspects.items():
        values = {place: value_of(member.record) for place, member in enumerate(calls)}
        sides = ranks_by_value(values)
        if len(sides) == 1:
            continue
        odd = outvoted(calls, list(sides.values()))
        shown = (odd or calls[0]).record
        lines = []
        for value, places in sides.items():
            where = calls[places[0]].record.where or "no line of Python"
            lines.append(f"{in_words([calls[place] for place in places])}: {value}, at {where}")
        return Finding(
            at=min(member.record.at for member in calls),
            tool=COLLECTIVES,
            variety=COLLECTIVES,
            blamed=odd.writer if odd else None,
            where=shown.where,
            called=shown.name,
            message=f"the ranks differ in the {aspect} of {_title(shown)}",
            details=tuple(first_few(lines, _MOST_SIDES, "and {} more")),
            is_certain=not _may_be_meant(aspect, [member.record for member in calls]),
            topic=f"{aspect} {shown.name} {shown.where}",
        )
    return None


def _shapes(call: Call) -> Sequence[tuple[int, ...]]:
    return call.inputs or call.outputs


def _shapes_in_words(call: Call) -> str:
    return " and ".join(str(list(shape)) for shape in _shapes(call))


def _may_be_meant(aspect: str, calls: Sequence[Call]) -> bool:
    """A job may flatten a tensor on one side, or move it as bytes."""
    sizes = {tuple(math.prod(shape) * call.item_size for shape in _shapes(call)) for call in calls}
    if aspect == "dtype":
        wider = {call.dtype for call in calls if call.dtype not in ("uint8", "int8")}
        return calls[0].reduction is None and len(wider) <= 1
    if aspect != "shape" or len(sizes) > 1:
        return False
    for shapes in zip(*map(_shapes, calls), strict=True):
        squeezed = {tuple(length for length in shape if length > 1) for shape in shapes}
        if len({shape for shape in squeezed if len(shape) > 1}) > 1:
            return False
    return True


# Results.


def _is_right(call: Call, calls: Sequence[Call]) -> bool | None:
    """None if that cannot be told."""
    assert call.got is not None
    senders = list(calls)
    if call.name == "recv":
        senders = [other for other in calls if other.name == "send"]
    elif call.name in ("broadcast", "scatter"):
        senders = [other for other in calls if other.rank == call.peer]
    shares = []
    for sender in senders:
        if sender.sent is None:
            return None
        share = sender.sent
        if "scatter" in call.name or "to_all" in call.name:
            each = len(share) // call.size
            share = share[call.rank * each : (call.rank + 1) * each]
        shares.append(share)
    if call.reduction is None:
        return call.got == tuple(piece for share in shares for piece in share)
    if any(len(share) != len(call.got) for share in shares):
        return None
    answers = [_is_reduced(call, got, parts) for got, *parts in zip(call.got, *shares, strict=True)]
    if False in answers:
        return False
    return None if None in answers else True


def _is_reduced(call: Call, got: Piece, parts: Sequence[Piece]) -> bool | None:
    if any(len(part.sample) != len(got.sample) for part in parts):
        return False
    answers = []
    for value, *column in zip(got.sample, *(part.sample for part in parts), strict=True):
        answers.append(_is_element_right(call, value, column))
    if got.linear:
        answers.append(_are_projections_right(call, got, parts))
    if False in answers:
        return False
    return None if None in answers else True


def _is_element_right(call: Call, value: float | None, column: list[Any]) -> bool | None:
    if None in column or call.reduction not in (*_FOLDS, "AVG"):
        return None
    if call.reduction in ("SUM", "AVG") and call.limits:
        return _is_the_sum(call, [value], [[term] for term in column], sum(map(abs, column)))
    if call.dtype == "bool":
        return bool(value) == bool(reduce(_FOLDS[call.reduction], map(bool, column)))
    if call.limits is None:
        wanted = reduce(_FOLDS[call.reduction], map(int, column))
        return value is not None and (int(value) - wanted) % (1 << 8 * call.item_size) == 0
    if call.reduction != "PRODUCT":
        return bool(value == (min if call.reduction == "MIN" else max)(column))
    epsilon, tiny, largest = call.limits
    # In some order of its factors, a product may overflow or vanish on the way.
    if math.prod(max(abs(term), 1) for term in column) >= largest:
        return None
    if math.prod(min(abs(term), 1) for term in column if term) <= tiny:
        return None
    tolerance = SLACK * len(column) * epsilon
    return value is not None and math.isclose(value, math.prod(column), rel_tol=tolerance)


def _are_projections_right(call: Call, got: Piece, parts: Sequence[Piece]) -> bool | None:
    sketches: list[Any] = [part.linear for part in parts]
    if any(None in sketch or len(sketch) != len(got.linear) for sketch in sketches):
        return None
    norms = sum(sketch[0] for sketch in sketches)
    return _is_the_sum(call, got.linear[1:], [sketch[1:] for sketch in sketches], norms, whole=True)


def _is_the_sum(
    call: Call,
    got: Sequence[float | None],
    parts: Sequence[Sequence[float]],
    size: float,
    *,
    whole: bool = False,
) -> bool | None:
    """`size` is the sum of the parts' norms. They are projections if `whole`, or else elements."""
    if call.limits is None:
        return None
    epsilon, tiny, largest = call.limits
    if whole:
        own_epsilon, least = _ROUNDING_OF_PROJECTIONS[epsilon < 1e-10]
        epsilon, tiny, largest = (
            max(epsilon, own_epsilon),
            max(tiny, least),
            min(largest, 1 / least),
        )
    if None in got:
        return None if size >= largest else False
    ranks = len(parts)
    scale = ranks if call.reduction == "AVG" else 1
    # Rounding adds up by chance over a whole tensor, but may all go one way in one element.
    allowed = epsilon * size * (SLACK * math.sqrt(ranks) if whole else ranks)
    # A backend may flush each value that is smaller than `tiny` to zero.
    count = sum(map(math.prod, call.inputs)) if whole else 1
    allowed += tiny * ranks * scale * math.sqrt(count)
    for value, *column in zip(got, *parts, strict=True):
        if not abs(value * scale - sum(column)) <= allowed:
            return False
    return True


def _wrong_result(wrong: Calls, calls: Calls) -> Finding:
    call = wrong[0].record
    wanted = "what was sent"
    if call.reduction:
        wanted = f"the {_IN_WORDS.get(call.reduction, call.reduction.lower())} of the ranks' inputs"
    details = [f"it is wrong on {in_words(wrong)}, with {call.dtype}{_shapes_in_words(call)}"]
    strided = [member for member in calls if member.record.is_strided]
    if strided:
        details.append(f"a tensor is not contiguous on {in_words(strided)}; try a contiguous copy")
    else:
        details.append("if the job uses a tensor before its wait, streams will show that")
    return Finding(
        at=call.at,
        tool=COLLECTIVES,
        variety=COLLECTIVES,
        blamed=wrong[0].writer,
        where=call.where,
        called=call.name,
        message=f"{_title(call)} did not give {wanted}",
        details=tuple(details),
        topic=f"result {call.name} {call.where}",
    )


def _title(call: Call) -> str:
    return f"{call.name} #{call.number}"
