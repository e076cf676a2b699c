"""What each collective means: one rank's result, from the inputs of all, in one process."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from pytest_cudarepro.testing import Refusal

from .case import FACTOR

_OF_TWO = {
    "sum": torch.add,
    "avg": torch.add,
    "premul_sum": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


@dataclass(frozen=True, kw_only=True)
class Definition:
    name: str
    result: Callable
    """It takes the inputs and a `Seat`, and gives None where that rank's result is unspecified."""
    draws: tuple = ()
    """The fields of a `Case` that it depends on, beyond those that all do."""
    splits_its_input: bool = False


def _reduced(inputs, seat):
    reduction, dtype, is_inexact = seat.case.reduction, seat.case.dtype, seat.case.is_inexact
    is_undefined = (
        (reduction in ("avg", "premul_sum") and not is_inexact)
        or (reduction in ("band", "bor", "bxor") and is_inexact)
        or (reduction in ("max", "min") and dtype.is_complex)
    )
    if is_undefined:
        raise Refusal(f"{reduction} has no meaning for {dtype}")
    result = functools.reduce(_OF_TWO[reduction], inputs)
    if reduction == "avg":
        return result / len(inputs)
    if reduction == "premul_sum":
        return result * FACTOR
    return result


def _own_share(tensor, seat):
    return tensor.tensor_split(seat.size, seat.dim)[seat.position]


def _unequal_shares(inputs, seat):
    shares = [tensor.split(seat.rows_sent(source)) for source, tensor in enumerate(inputs)]
    return torch.cat([of_one[seat.position] for of_one in shares])


ALL_REDUCE = Definition(name="all_reduce", result=_reduced, draws=("reduction",))
REDUCE = Definition(
    name="reduce",
    result=lambda inputs, seat: _reduced(inputs, seat) if seat.is_root else None,
    draws=("reduction", "root"),
)
BROADCAST = Definition(
    name="broadcast", result=lambda inputs, seat: inputs[seat.root_position], draws=("root",)
)
ALL_GATHER = Definition(name="all_gather", result=lambda inputs, seat: torch.cat(inputs, seat.dim))
GATHER = Definition(
    name="gather",
    result=lambda inputs, seat: torch.cat(inputs) if seat.is_root else None,
    draws=("root",),
)
SCATTER = Definition(
    name="scatter",
    result=lambda inputs, seat: _own_share(inputs[seat.root_position], seat),
    draws=("root",),
    splits_its_input=True,
)
REDUCE_SCATTER = Definition(
    name="reduce_scatter",
    result=lambda inputs, seat: _own_share(_reduced(inputs, seat), seat),
    draws=("reduction",),
    splits_its_input=True,
)
ALL_TO_ALL = Definition(
    name="all_to_all",
    result=lambda inputs, seat: torch.cat([_own_share(tensor, seat) for tensor in inputs]),
    splits_its_input=True,
)
UNEQUAL_ALL_TO_ALL = Definition(name="all_to_all", result=_unequal_shares, splits_its_input=True)
SHIFT = Definition(name="shift", result=lambda inputs, seat: inputs[seat.position - 1])
