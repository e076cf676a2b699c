"""Hypothesis strategies that favour the sizes at which kernels break."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

import torch
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from pytest_cudarepro._compat.hypothesis_api import WeightedIntegers
from pytest_cudarepro._execution.sweeps.tensor_spec import TensorSpec

__all__ = ["TensorSpec", "dtypes", "placements", "shapes", "sizes", "splits", "tensor_specs"]

_T = TypeVar("_T")
_MAX_SIDE = 2**16 + 1
_MAX_NUMEL = 2**20
_MAX_BYTES = 64 * 2**20
_USUAL_MAX_DIMS = 4
_WARP = 32
_MAX_EDGES = 200
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_SORTS_OF_PARTIAL = ("sum", "avg", "max", "min", "product")
_DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.int8,
    torch.uint8,
)


def sizes(min: int = 0, max: int = _MAX_NUMEL) -> st.SearchStrategy[int]:
    """Whole numbers from `min` to `max`, both included. They shrink towards `min`."""
    if problem := _bounds_error(min=min, max=max):
        return _invalid("sizes", problem)
    if min > max:
        return _invalid("sizes", f"min={min} is above max={max}; swap them")
    return _sizes(min, max)


def shapes(
    *,
    min_dims: int = 1,
    max_dims: int | None = None,
    min_side: int = 0,
    max_side: int = _MAX_SIDE,
    max_numel: int = _MAX_NUMEL,
) -> st.SearchStrategy[tuple[int, ...]]:
    """Shapes of at most `max_numel` elements, an empty side counting as 1."""
    if max_dims is None:
        max_dims = _USUAL_MAX_DIMS
        if type(min_dims) is int:  # anything else is refused below
            max_dims = max(min_dims, _USUAL_MAX_DIMS)
    problem = _bounds_error(
        min_dims=min_dims,
        max_dims=max_dims,
        min_side=min_side,
        max_side=max_side,
        max_numel=max_numel,
    )
    if problem:
        return _invalid("shapes", problem)
    floor = max(min_side, 1)
    if min_dims > max_dims or min_side > max_side or floor**min_dims > max_numel:
        return _invalid(
            "shapes",
            f"no shape has {min_dims} to {max_dims} sides of {min_side} to {max_side} and at most"
            f" {max_numel} elements; lower a minimum or raise a maximum",
        )
    most_dims = max(dims for dims in range(min_dims, max_dims + 1) if floor**dims <= max_numel)

    @st.composite
    def shape(draw: st.DrawFn) -> tuple[int, ...]:
        dims = draw(st.integers(min_dims, most_dims))
        # The side that is drawn first has the whole budget, so each gets its turn at that.
        first = draw(st.integers(0, max(dims - 1, 0)))
        sides = [0] * dims
        budget = max_numel
        for drawn in range(dims):
            still_to_draw = dims - drawn - 1
            room = budget // floor**still_to_draw
            side = draw(_sizes(min_side, min(max_side, room)))
            sides[(first + drawn) % dims] = side
            budget //= max(side, 1)
        return tuple(sides)

    return shape()


def dtypes(*choices: torch.dtype) -> st.SearchStrategy[torch.dtype]:
    """One of `choices`; by default the common floating and integer types, float32 first."""
    if not choices:
        return st.sampled_from(_DTYPES)
    for choice in choices:
        if not isinstance(choice, torch.dtype):
            return _invalid("dtypes", f"{choice!r} is not a torch.dtype such as torch.float16")
    return st.sampled_from(choices)


def tensor_specs(
    *,
    shape: st.SearchStrategy[tuple[int, ...]] | Sequence[int] | None = None,
    dtype: st.SearchStrategy[torch.dtype] | torch.dtype | None = None,
    max_bytes: int = _MAX_BYTES,
    expanded: bool = False,
    signed: bool = False,
) -> st.SearchStrategy[TensorSpec]:
    """Tensors that are contiguous, channels-last, transposed, strided or at an offset.

    The storage takes at most `max_bytes`. No two elements share memory, unless `expanded` allows
    a stride of 0. With `signed`, the values have both signs.
    """
    if problem := _bounds_error(max_bytes=max_bytes):
        return _invalid("tensor_specs", problem)
    if isinstance(dtype, st.SearchStrategy):
        any_dtype = dtype
    elif dtype:
        any_dtype = dtypes(dtype)
    else:
        any_dtype = dtypes()
    layouts = ["contiguous", "strided", "transposed", "channels_last"]
    if expanded:
        layouts.append("expanded")

    @st.composite
    def spec(draw: st.DrawFn) -> TensorSpec:
        element = draw(any_dtype)
        room = max_bytes // element.itemsize
        if shape is None:
            sides = draw(shapes(max_numel=min(max(room, 1), _MAX_NUMEL)))
        elif isinstance(shape, st.SearchStrategy):
            sides = tuple(draw(shape))
        else:
            sides = tuple(shape)
        if math.prod(sides) > room:
            raise InvalidArgument(
                f"tensor_specs(): a {element} tensor of shape {sides} takes more than"
                f" max_bytes={max_bytes}; raise max_bytes or draw smaller shapes"
            )
        layout = draw(st.sampled_from(layouts))
        offset = draw(st.integers(0, 17))
        drawn = _lay_out(sides, element, layout, offset)
        if layout == "expanded" and sides:
            drawn = _expanded(drawn, dim=draw(st.integers(0, len(sides) - 1)))
        if drawn.storage_size > room:  # its gaps or its offset do not fit
            drawn = _lay_out(sides, element, "contiguous", 0)
        return replace(drawn, signed=signed)

    return spec()


def placements(
    ndim: int, mesh_ndim: int = 1, *, partial: Sequence[str] = _SORTS_OF_PARTIAL
) -> st.SearchStrategy[tuple[Any, ...]]:
    """A placement on each dimension of a mesh, for a tensor of `ndim` dimensions.

    They shrink towards `Replicate`. A tuple has at most one of the sorts in `partial`, since the
    whole would otherwise depend on the order of reduction.
    """
    if problem := _bounds_error(ndim=ndim, mesh_ndim=mesh_ndim):
        return _invalid("placements", problem)
    if mesh_ndim < 1:
        return _invalid("placements", "mesh_ndim must be at least 1")
    if isinstance(partial, str) or not set(partial) <= set(_SORTS_OF_PARTIAL):
        return _invalid("placements", f"partial={partial!r} must hold some of {_SORTS_OF_PARTIAL}")
    return _placements(ndim, mesh_ndim, tuple(partial))


def splits(total: int | st.SearchStrategy[int], parts: int) -> st.SearchStrategy[tuple[int, ...]]:
    """`parts` sizes that add up to `total`. Some may be 0."""
    if isinstance(total, st.SearchStrategy):
        return total.flatmap(lambda drawn: splits(drawn, parts))
    if problem := _bounds_error(total=total, parts=parts):
        return _invalid("splits", problem)
    if parts < 1:
        return _invalid("splits", "parts must be at least 1")
    whole = total

    @st.composite
    def split(draw: st.DrawFn) -> tuple[int, ...]:
        cuts = sorted(draw(_sizes(0, whole)) for _ in range(parts - 1))
        return tuple(end - start for start, end in pairwise([0, *cuts, whole]))

    return split()


@functools.cache
def _placements(
    ndim: int, mesh_ndim: int, sorts: tuple[str, ...]
) -> st.SearchStrategy[tuple[Any, ...]]:
    from torch.distributed.tensor import Partial, Replicate, Shard  # it takes a second

    @st.composite
    def on_each_dimension(draw: st.DrawFn) -> tuple[Any, ...]:
        drawn: list[Any] = []
        for _ in range(mesh_ndim):
            partials = [one for one in drawn if one.is_partial()][:1] or map(Partial, sorts)
            choices = [Replicate(), *map(Shard, range(ndim)), *partials]
            drawn.append(choices[draw(st.integers(0, len(choices) - 1))])
        return tuple(drawn)

    return on_each_dimension()


@functools.lru_cache(maxsize=1024)
def _sizes(low: int, high: int) -> st.SearchStrategy[int]:
    edges = _edges(low, high)
    if len(edges) == high - low + 1:
        return st.integers(low, high)
    # Hypothesis does not repeat an example, so it works through the edges and then goes on.
    return WeightedIntegers(low, high, dict.fromkeys(edges, 0.95 / len(edges)))


def _edges(low: int, high: int) -> list[int]:
    """The sizes at and beside the bounds, a grid's limit, whole warps and the powers of two."""
    powers = [2**exponent for exponent in range(high.bit_length() + 1)]
    first_warp = (low + _WARP - 1) // _WARP * _WARP
    last_warp = high // _WARP * _WARP
    edges = []
    for centre in (low, high, 65_535, first_warp, 3 * _WARP, last_warp, *reversed(powers)):
        for size in (centre - 1, centre, centre + 1):
            if low <= size <= high:
                edges.append(size)
    return list(dict.fromkeys(edges))[:_MAX_EDGES]


def _lay_out(shape: tuple[int, ...], dtype: torch.dtype, layout: str, offset: int) -> TensorSpec:
    outermost_first = list(range(len(shape)))
    memory_format = torch.contiguous_format
    if layout == "transposed":
        outermost_first.reverse()
    elif layout == "channels_last" and len(shape) in _CHANNELS_LAST:
        channels = outermost_first.pop(1)
        outermost_first.append(channels)
        memory_format = _CHANNELS_LAST[len(shape)]
    strides = [0] * len(shape)
    step = 1
    if layout == "strided":
        step = 2
    for dim in reversed(outermost_first):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return TensorSpec(
        shape=shape,
        dtype=dtype,
        strides=tuple(strides),
        storage_offset=offset,
        memory_format=memory_format,
    )


def _expanded(spec: TensorSpec, dim: int) -> TensorSpec:
    """The layout that `expand` gives where this dimension had a side of 1."""
    narrow = (*spec.shape[:dim], 1, *spec.shape[dim + 1 :])
    strides = list(_lay_out(narrow, spec.dtype, "contiguous", 0).strides)
    strides[dim] = 0
    return replace(spec, strides=tuple(strides))


def _bounds_error(**bounds: object) -> str | None:
    for name, value in bounds.items():
        if type(value) is not int or value < 0:
            return f"{name}={value!r} must be a whole number from 0"
    return None


def _invalid(strategy: str, problem: str) -> st.SearchStrategy[_T]:
    """A strategy that raises when it is used, so that the rest of the test's module runs."""

    def refuse() -> st.SearchStrategy[_T]:
        raise InvalidArgument(f"{strategy}(): {problem}")

    return st.deferred(refuse)
