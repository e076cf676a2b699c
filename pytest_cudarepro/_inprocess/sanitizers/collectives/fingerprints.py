"""A few numbers that stand for a tensor's values, whatever its strides.

They are computed where the tensor is, by ops that never wait for a GPU. Most bugs of layout only
permute the values, so each place has a fixed weight that looks random. The weights come from
arithmetic, which leaves the job's random numbers as they were.
"""

from __future__ import annotations

from functools import lru_cache

import torch

from pytest_cudarepro._compat import trace_api

PROJECTIONS = 4
_COLUMNS = 1024
_WORDS_IN_A_ROW = 509
"""A prime, so that a tensor's own rows do not line up, and equal changes of sign do not cancel."""
_OF_COLUMNS, _OF_ROWS = range(2)
_ROWS_AT_ONCE = {"cpu": 128, "cuda": 8192}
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
    """One integer, which is the same for the same bytes.

    The words are laid out in rows, and only the sums of the rows and the columns are hashed. That
    reads each word twice, and writes next to nothing.
    """
    values = flat(tensor)
    if not values.numel():
        return values.new_zeros(1, dtype=torch.int64)
    data = values.view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % (8 * _WORDS_IN_A_ROW)
    parts = []
    if whole:
        rows = data[:whole].view(torch.int64).view(-1, _WORDS_IN_A_ROW)
        parts += [rows.sum(0), rows.sum(1)]
    if whole < len(data):
        rest = data[whole:]
        if len(rest) % 8:
            rest = torch.cat([rest, rest.new_zeros(-len(rest) % 8)])
        parts.append(rest.view(torch.int64))
    words = torch.cat(parts)
    weights = _weights(len(words), words, _OF_ROWS)[: len(words)]
    return (_mixed(words * weights) * weights).sum(0, keepdim=True)


def linear(tensor: torch.Tensor) -> torch.Tensor:
    """The norm, and then projections. Those of a sum are the sums of those of its parts."""
    values = flat(tensor)
    if not values.numel():
        return values.new_zeros(1 + PROJECTIONS, dtype=torch.float64)
    wide = torch.float64 if values.dtype is torch.float64 else torch.float32
    sums, norms = [], []
    for chunk in _chunks_of_rows(values):
        widened = chunk.to(wide)
        norms.append(torch.linalg.vector_norm(widened))
        weights = _weights(_COLUMNS, widened, _OF_COLUMNS)[: widened.shape[1]]
        sums.append((widened * weights).sum(1, keepdim=True))
    of_rows = torch.cat(sums).double()
    count = len(of_rows) * PROJECTIONS
    weights = _weights(count, of_rows, _OF_ROWS)[:count].view(-1, PROJECTIONS)
    norm = torch.linalg.vector_norm(torch.stack(norms).double(), dim=0, keepdim=True)
    return torch.cat([norm, (of_rows * weights).sum(0)])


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


def _chunks_of_rows(values: torch.Tensor) -> list[torch.Tensor]:
    """Each row has `_COLUMNS` values, but for the last."""
    whole = values.numel() - values.numel() % _COLUMNS
    chunks: list[torch.Tensor] = []
    if whole:
        chunks += torch.split(values[:whole].view(-1, _COLUMNS), _ROWS_AT_ONCE[values.device.type])
    if whole < values.numel():
        chunks.append(values[whole:].view(1, -1))
    return chunks


def _mixed(bits: torch.Tensor) -> torch.Tensor:
    """A product carries each bit only upwards, and this brings the upper half down again."""
    return bits ^ ((bits >> 32) & 0xFFFFFFFF)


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
        bits = _mixed(bits * mixer)
    if not dtype.is_floating_point:
        return bits | 1
    signs = (bits & 1) * 2 - 1
    return (((bits >> 8) & 0xFFFFF).to(dtype) / 0x100000 + 0.5) * signs
