"""A few numbers that stand for a tensor's values, whatever its strides.

They are computed where the tensor is, by ops that never wait for a GPU. Each is a sum of the values
times fixed weights that look random, since most bugs of layout only permute the values. The weights
come from arithmetic, so the job's random numbers stay as they were.
"""

from __future__ import annotations

from functools import lru_cache

import torch

from pytest_cudarepro._compat import trace_api

PROJECTIONS = 4
_COLUMNS = 1024
_ROWS_AT_ONCE = {"cpu": 128, "cuda": 4096}
"""This bounds the temporary memory: to a processor's cache, and to 32 MiB a tensor on a GPU."""
_MIXERS = (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Its real values, in the order of its indices."""
    values = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if values.is_complex():
        values = torch.view_as_real(values)
    # A contiguous tensor of one element may have any stride.
    return values.as_strided((values.numel(),), (1,))


def exact(tensor: torch.Tensor) -> torch.Tensor:
    """One integer, which is the same for the same bytes."""
    values = flat(tensor)
    if not values.numel():
        return values.new_zeros(1, dtype=torch.int64)
    if values.element_size() < 4:
        values = values.view(torch.uint8)
        if values.numel() % 4 or values.storage_offset() % 4:
            values = torch.cat([values, values.new_zeros(-values.numel() % 4)])
    sums, _ = _sums_of_rows(values.view(torch.int32), torch.int64)
    return (sums * _weights(len(sums), sums, 1)[: len(sums)]).sum(0, keepdim=True)


def linear(tensor: torch.Tensor) -> torch.Tensor:
    """The norm, and then projections. Those of a sum are the sums of those of its parts."""
    values = flat(tensor)
    if not values.numel():
        return values.new_zeros(1 + PROJECTIONS, dtype=torch.float64)
    sums, norms = _sums_of_rows(values, torch.float64)
    count = len(sums) * PROJECTIONS
    weights = _weights(count, sums, 1)[:count].view(-1, PROJECTIONS)
    norm = torch.linalg.vector_norm(torch.stack(norms), dim=0, keepdim=True)
    return torch.cat([norm, (sums[:, None] * weights).sum(0)])


def sample(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """Evenly spaced values. A tensor with no more than `most` is kept whole."""
    values = flat(tensor)
    stride = max(-(-values.numel() // most), 1)
    if stride > 1:
        stride |= 1  # or all might come from one column
    wide = torch.float64 if values.is_floating_point() else torch.int64
    return values[::stride].to(wide, copy=True)


def forget_weights() -> None:
    """So that they do not count as a test's leak."""
    _weights_in.cache_clear()


def _sums_of_rows(
    values: torch.Tensor, wide: torch.dtype
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The weighted sum of each row of `_COLUMNS` values, and for floats the norm of each chunk."""
    whole = values.numel() - values.numel() % _COLUMNS
    chunks: list[torch.Tensor] = []
    if whole:
        rows = values[:whole].view(-1, _COLUMNS)
        chunks += torch.split(rows, _ROWS_AT_ONCE[values.device.type])
    if whole < values.numel():
        chunks.append(values[whole:].view(1, -1))
    sums, norms = [], []
    for chunk in chunks:
        widened = chunk.to(wide, copy=True)
        if wide.is_floating_point:
            norms.append(torch.linalg.vector_norm(widened))
        columns = widened.shape[1]
        sums.append(widened.mul_(_weights(_COLUMNS, widened, 0)[:columns]).sum(1))
    return torch.cat(sums), norms


def _weights(count: int, like: torch.Tensor, series: int) -> torch.Tensor:
    """At least so many. Each stream makes its own, so that none need wait for another."""
    stream = trace_api.current_stream(like.get_device()) if like.is_cuda else 0
    return _weights_in(
        max(1 << (count - 1).bit_length(), _COLUMNS), series, like.dtype, like.device, stream
    )


@lru_cache(maxsize=256)
def _weights_in(
    count: int, series: int, dtype: torch.dtype, device: torch.device, stream: int
) -> torch.Tensor:
    """Odd integers, or floats of either sign whose size is between 0.5 and 1.5."""
    first = 1 + (series << 40)
    bits = torch.arange(first, first + count, dtype=torch.int64, device=device)
    for mixer in _MIXERS:
        bits = bits * mixer
        bits = bits ^ ((bits >> 32) & 0xFFFFFFFF)
    if not dtype.is_floating_point:
        return bits | 1
    signs = (bits & 1) * 2 - 1
    return (((bits >> 8) & 0xFFFFF).to(dtype) / 0x100000 + 0.5) * signs
