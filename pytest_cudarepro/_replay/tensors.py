"""The code that builds a recorded tensor."""

from __future__ import annotations

import math
import textwrap

from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import Element, Opaque, Tensor
from pytest_cudarepro._replay.draft import CannotReplay

MOST_ELEMENTS = 1 << 27
"""A larger call is not tried until it has been shrunk."""


def dense(tensor: Tensor | Opaque) -> Tensor:
    if isinstance(tensor, Opaque):
        raise CannotReplay(f"the call takes {tensor.what}, which is not recorded")
    if tensor.device not in ("cpu", "cuda"):
        raise CannotReplay(f"the call takes a tensor on the device {tensor.device}")
    return tensor


def elements(tensor: Tensor) -> int:
    return max(math.prod(tensor.shape), _span(tensor))


def expression(tensor: Tensor, gpu: str) -> str:
    """Its layout and its fill, without other values. `gpu` is the code for the device."""
    is_float = "float" in tensor.dtype or "complex" in tensor.dtype
    fill = int(is_float) if tensor.fill is None else tensor.fill
    shape = (_span(tensor),) if tensor.strides else tensor.shape
    if fill in (0, 1):
        start = f"torch.{'ones' if fill else 'zeros'}({', '.join(map(str, shape)) or '()'}"
    else:
        start = f"torch.full({shape}, {_number(fill)}"
    usual = "int64" if type(fill) is int and fill not in (0, 1) else "float32"
    view = f".as_strided({tensor.shape}, {tensor.strides})" if tensor.strides else ""
    return f"{start}{_options(tensor, usual, gpu)}){view}"


def statements(name: str, tensor: Tensor, gpu: str) -> list[str]:
    known = call_text.known_elements(tensor)
    if known and len(known) == math.prod(tensor.shape) and 0 not in (tensor.strides or ()):
        listed = ", ".join(_number(value) for _, value in sorted(known))
        usual = "int64" if all(type(value) is int for _, value in known) else "float32"
        if len(known) == 1:
            values = f"{'[' * len(tensor.shape)}{listed}{']' * len(tensor.shape)}"
            made = f"torch.tensor({values}{_options(tensor, usual, gpu)})"
        else:
            view = f".view{tensor.shape}" * (len(tensor.shape) > 1)
            made = f"torch.tensor([{listed}]{_options(tensor, usual, gpu)}){view}"
        made = f"{expression(tensor, gpu)}.copy_({made})" if tensor.strides else made
        lines = textwrap.wrap(
            f"{name} = {made}",
            96,
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    else:
        lines = [f"{name} = {expression(tensor, gpu)}"]
        lines += [
            f"{name}{call_text.index(place, tensor.shape)} = {_number(value)}"
            for place, value in known
        ]
    if tensor.storage is not None:
        lines.append(f"{name}.untyped_storage().resize_({tensor.storage})")
    return lines


def _span(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.strides or (), strict=False)
    return 1 + sum(max(size - 1, 0) * step for size, step in steps)


def _options(tensor: Tensor, usual: str, gpu: str) -> str:
    dtype = f", dtype=torch.{tensor.dtype}" * (tensor.dtype != usual)
    return dtype + f", device={gpu}" * (tensor.device == "cuda")


def _number(value: Element) -> str:
    if isinstance(value, str):
        return "-torch.inf" if value == "-inf" else f"torch.{value}"
    return repr(value)
