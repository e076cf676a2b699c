"""The code that builds a recorded tensor.

Each function takes `gpu`, which is the test's expression for its CUDA device.
"""

from __future__ import annotations

import math
import textwrap

from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import Element, Opaque, Tensor
from pytest_cudarepro._replay.draft import CannotReplay
from pytest_cudarepro._writing.repro_file import LINE_WIDTH
from pytest_cudarepro._writing.values import as_code

IMPORT = "import torch"
"""What all of this code needs."""
MOST_ELEMENTS = 1 << 27
"""A larger call is not tried until it has been shrunk."""
_INDENT = "    "


def dense(tensor: Tensor | Opaque) -> Tensor:
    """The tensor itself, if a test can build it."""
    if isinstance(tensor, Opaque):
        raise CannotReplay(f"the call takes {tensor.what}, which is not recorded")
    if tensor.device not in ("cpu", "cuda"):
        raise CannotReplay(f"the call takes a tensor on the device {tensor.device}")
    return tensor


def elements(tensor: Tensor) -> int:
    """How many elements the tensor has, or its storage if that has more."""
    return max(math.prod(tensor.shape), _span(tensor))


def expression(tensor: Tensor, gpu: str) -> str:
    """An expression for a tensor that has this layout and fill, but none of the known values."""
    fill = _fill_of(tensor)
    shape = tensor.shape
    if tensor.strides:
        shape = (_span(tensor),)

    if fill in (0, 1):
        function = "torch.ones" if fill == 1 else "torch.zeros"
        sizes = [str(size) for size in shape]
        if not sizes:
            sizes = ["()"]
        code = _call(function, sizes, tensor, default_dtype="float32", gpu=gpu)
    else:
        arguments = [as_code(shape), _element(fill)]
        code = _call("torch.full", arguments, tensor, default_dtype=_dtype_of([fill]), gpu=gpu)

    if tensor.strides:
        code += f".as_strided({as_code(tensor.shape)}, {as_code(tensor.strides)})"
    return code


def statements(name: str, tensor: Tensor, gpu: str) -> list[str]:
    """The lines that build the tensor with all its known values, as the variable `name`."""
    known = call_text.known_elements(tensor)
    is_all_known = bool(known) and len(known) == math.prod(tensor.shape)
    # torch refuses to copy into a tensor whose elements share their memory.
    is_expanded = tensor.strides is not None and 0 in tensor.strides
    if is_all_known and not is_expanded:
        values = [value for _, value in sorted(known, key=lambda element: element[0])]
        lines = textwrap.wrap(
            f"{name} = {_of_values(values, tensor, gpu)}",
            LINE_WIDTH - len(_INDENT),
            subsequent_indent=_INDENT,
            break_long_words=False,
            break_on_hyphens=False,
        )
    else:
        lines = [f"{name} = {expression(tensor, gpu)}"]
        for place, value in known:
            index = call_text.index(place, tensor.shape)
            lines.append(f"{name}{as_code(index)} = {_element(value)}")
    if tensor.storage is not None:
        lines.append(f"{name}.untyped_storage().resize_({tensor.storage})")
    return lines


def _of_values(values: list[Element], tensor: Tensor, gpu: str) -> str:
    """An expression for the tensor that has these values, which are in row-major order."""
    dimensions = len(tensor.shape)
    listed = ", ".join(map(_element, values))
    view = ""
    if len(values) == 1:
        data = "[" * dimensions + listed + "]" * dimensions
    else:
        data = f"[{listed}]"
        if dimensions > 1:
            view = f".view{as_code(tensor.shape)}"
    code = _call("torch.tensor", [data], tensor, default_dtype=_dtype_of(values), gpu=gpu) + view
    if tensor.strides:
        return f"{expression(tensor, gpu)}.copy_({code})"
    return code


def _call(
    function: str, arguments: list[str], tensor: Tensor, *, default_dtype: str, gpu: str
) -> str:
    """A call that names the tensor's dtype and device only where torch would choose others."""
    options = []
    if tensor.dtype != default_dtype:
        options.append(f"dtype=torch.{tensor.dtype}")
    if tensor.device == "cuda":
        options.append(f"device={gpu}")
    return f"{function}({', '.join(arguments + options)})"


def _fill_of(tensor: Tensor) -> Element:
    if tensor.fill is not None:
        return tensor.fill
    # 1 is a harmless divisor, and 0 a harmless index.
    if "float" in tensor.dtype or "complex" in tensor.dtype:
        return 1
    return 0


def _dtype_of(values: list[Element]) -> str:
    """The dtype that torch gives to a tensor of these values."""
    if all(type(value) is int for value in values):
        return "int64"
    return "float32"


def _span(tensor: Tensor) -> int:
    """The elements of storage that the tensor's strides reach over."""
    span = 1
    for size, stride in zip(tensor.shape, tensor.strides or (), strict=False):
        span += max(size - 1, 0) * stride
    return span


def _element(value: Element) -> str:
    if isinstance(value, str):  # JSON has no number for a NaN or an infinity
        return as_code(float(value))
    return as_code(value)
