"""Looking at a tensor's values, and marking memory that nothing has written."""

from __future__ import annotations

from math import isfinite

import torch

_MARKS = {
    torch.float16: (torch.int16, 0x7E5A),
    torch.bfloat16: (torch.int16, 0x7FDA),
    torch.float32: (torch.int32, 0x7FDA5A5A),
    torch.float64: (torch.int64, 0x7FFA5A5A5A5A5A5A),
}
"""For each type, a NaN whose bits no arithmetic makes of numbers."""
FLOATING = {*_MARKS, torch.complex64, torch.complex128}


def is_finite(tensor: torch.Tensor) -> bool:
    """On a GPU this waits for the current stream."""
    if tensor.is_complex():
        return bool(tensor.isfinite().all())
    # A sum is the fastest way to find out, but may itself overflow.
    return isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def has_a_nan(tensor: torch.Tensor) -> bool:
    return bool(tensor.isnan().any())


def can_be_marked(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _MARKS


def mark_as_unwritten(tensor: torch.Tensor) -> None:
    """Fill its whole storage. The job may next write it on any stream, so this waits for a GPU."""
    as_integers, mark = _MARKS[tensor.dtype]
    tensor.new_empty(0, dtype=as_integers).set_(tensor.untyped_storage()).fill_(mark)
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def has_the_mark(tensor: torch.Tensor) -> bool:
    if tensor.dtype not in _MARKS or tensor.is_neg():
        return True  # which cannot be told
    as_integers, mark = _MARKS[tensor.dtype]
    return bool((tensor.view(as_integers) == mark).any())


def has_more_than_the_mark(tensor: torch.Tensor) -> bool:
    """Whether some value that is not finite has been written."""
    if tensor.dtype not in _MARKS or tensor.is_neg():
        return True
    as_integers, mark = _MARKS[tensor.dtype]
    return bool(((tensor.view(as_integers) != mark) & ~tensor.isfinite()).any())
