"""Whether two results differ by more than rounding, and by how much."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from pytest_cudarepro._oracle.operands import is_inexact
from pytest_cudarepro._util.text import one_line

_ROUNDINGS = {torch.bfloat16: 2, torch.float16: 4}
"""The error that an element may have, in units of its dtype's epsilon."""
_ROUNDINGS_OF_THE_REST = 64
_TIMES_THE_DRIFT = 8


def coarsest_dtype(values: Iterable[Any]) -> torch.dtype:
    dtypes = [value.dtype for value in values if is_inexact(value)]
    return max([torch.float64, *dtypes], key=lambda dtype: torch.finfo(dtype).eps)


def of_form(got: Any, wanted: Any) -> str | None:
    """How two values differ in their type, shape or dtype."""
    if not (isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor)):
        if isinstance(got, torch.Tensor) or type(got) is not type(wanted):
            return f"is a {type(got).__name__}, but in one process a {type(wanted).__name__}"
        return None
    if got.shape != wanted.shape:
        return f"has shape {tuple(got.shape)}, but in one process {tuple(wanted.shape)}"
    if got.dtype != wanted.dtype:
        return f"has dtype {got.dtype}, but in one process {wanted.dtype}"
    return None


def of_values(
    got: Any, wanted: Any, inputs: Iterable[Any], nearby: Callable[[], list[Any]]
) -> str | None:
    """How two values of the same form differ.

    An element may be off by a few roundings of itself. Where terms cancel, that is too strict. So
    `nearby` gives the results for inputs that are one rounding away, and their drift is allowed.
    """
    if isinstance(wanted, torch.Tensor | float | complex):
        got, wanted = _as_tensor(got), _as_tensor(wanted)
    elif got == wanted:
        return None
    else:
        return f"is {one_line(repr(got), 100)}, but in one process {one_line(repr(wanted), 100)}"
    if not is_inexact(wanted):
        return _describe(got, wanted, got != wanted, "")

    inputs = [value for value in inputs if is_inexact(value)]
    dtype = coarsest_dtype([wanted, *inputs])
    epsilon = torch.finfo(dtype).eps
    relative = epsilon * _ROUNDINGS.get(dtype, _ROUNDINGS_OF_THE_REST)
    got, wanted = _widened(got), _widened(wanted)
    if torch.allclose(got, wanted, relative, 0, equal_nan=True):
        return None
    largest = _largest(wanted)
    drifts = [0.0]
    for other in map(_as_tensor, nearby()):
        if other.shape == wanted.shape:
            drifts.append(_largest(_widened(other) - wanted))
    # Across a step of the function, such as that of `floor`, the drift is no matter of rounding.
    most_drift = epsilon**0.5 * max([largest, *map(_largest, inputs)])
    absolute = min(_TIMES_THE_DRIFT * max(drifts), most_drift) + epsilon * (largest or 1)
    is_wrong = ~torch.isclose(got, wanted, relative, absolute, equal_nan=True)
    allowance = f"; rounding in {dtype} explains {absolute + relative * largest:.2g}"
    return _describe(got, wanted, is_wrong, allowance)


def _describe(
    got: torch.Tensor, wanted: torch.Tensor, is_wrong: torch.Tensor, allowance: str
) -> str | None:
    count = int(is_wrong.sum())
    if not count:
        return None
    gaps = (_widened(got) - _widened(wanted)).abs().nan_to_num(torch.inf, torch.inf)
    worst = torch.where(is_wrong, gaps, -1).argmax()
    index = tuple(int(position) for position in torch.unravel_index(worst, got.shape or (1,)))
    index = index[: got.ndim]
    values = f"{_number(got[index])}, but in one process {_number(wanted[index])}"
    if got.ndim == 0:
        return f"is {values}{allowance}"
    return (
        f"differs in {count} of {got.numel()} elements, by up to {float(gaps[index]):.6g}:"
        f" at {list(index)} it is {values}{allowance}"
    )


def _number(element: torch.Tensor) -> str:
    if is_inexact(element):
        return f"{element.item():.9g}"
    return str(element.item())


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().cpu()
    return torch.tensor(value, dtype=torch.cdouble if isinstance(value, complex) else torch.double)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _largest(tensor: torch.Tensor) -> float:
    """The greatest finite magnitude."""
    if tensor.numel() == 0:
        return 0.0
    return float(_widened(_as_tensor(tensor)).abs().nan_to_num(0, 0).max())
