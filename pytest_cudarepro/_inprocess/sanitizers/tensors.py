"""Which tensors the sanitizers can look at, and where their bytes are."""

from __future__ import annotations

from typing import Any

import torch

from pytest_cudarepro._compat.dispatch_api import TensorBase, is_plain
from pytest_cudarepro._inprocess.sanitizers.spans import Span, strided
from pytest_cudarepro._util.unpatched import BUILTINS

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

_STRIDED = torch.strided


def dense_ones(value: Any) -> list[torch.Tensor]:
    """The tensors with strides and elements that an argument or a result has."""
    if isinstance(value, TensorBase):
        if value.layout is _STRIDED and not value.is_nested and value.numel():
            return [value]
    elif type(value) in (list, tuple):
        return [tensor for part in value for tensor in dense_ones(part)]
    return []


def is_readable(tensor: Any) -> bool:
    """Whether its values exist, and reading them runs no code of the job's."""
    if not (is_plain(tensor) and (tensor.is_cpu or tensor.is_cuda)):
        return False
    if tensor.layout is not _STRIDED or tensor.is_nested or tensor.is_quantized:
        return False
    # FSDP frees a storage by resizing it to nothing, and leaves the tensor as it is.
    return not tensor.numel() or bool(address_of_storage(tensor))


def can_be_read_now(tensor: Any) -> bool:
    """While a CUDA graph is being captured, a read would only become a part of it."""
    return is_readable(tensor) and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def address_of_storage(tensor: Any) -> int:
    """It is 0 for a tensor that has no memory of its own, as a wrapper of functorch's has not."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (RuntimeError, AttributeError):
        return 0


def span_of(tensor: torch.Tensor) -> Span:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes, None
    size = tensor.element_size()
    return strided(start, tensor.shape, [size * step for step in tensor.stride()], size)
