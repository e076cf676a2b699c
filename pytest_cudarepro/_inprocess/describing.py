"""Tensors, arguments and places in the job's code, as plain data.

A job may patch or override the methods of its tensors, so they are taken from the native class.
"""

from __future__ import annotations

from functools import cache, lru_cache
from math import isfinite
from sys import _getframe
from types import FrameType
from typing import Any

import torch

from pytest_cudarepro._compat.dispatch_api import StorageBase, TensorBase
from pytest_cudarepro._inprocess import ring
from pytest_cudarepro._inprocess.ring import Record
from pytest_cudarepro._util import places, privacy
from pytest_cudarepro._util.unpatched import BUILTINS, os

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

_LONGEST_LIST = 256
_LONGEST_SECRET = 4096
_MOST_KNOWN = 4096
_OWN_FRAMES = 4
"""`users_line_as_json` has at least so many callers of ours, and in a native thread no others.
Looking at a frame takes time."""
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_WORDS = {None: "null", True: "true", False: "false"}

_dtype_of = TensorBase.dtype.__get__
_device_of = TensorBase.device.__get__
_layout_of = TensorBase.layout.__get__
_is_nested = TensorBase.is_nested.__get__
_is_quantized = TensorBase.is_quantized.__get__
_STRIDED = torch.strided

_distance = cache(places.distance_from_user)
_encode_text = lru_cache(maxsize=_MOST_KNOWN)(ring.encode)
_known_layouts: dict[object, str] = {}


def users_line(frame: FrameType | None) -> str | None:
    """What `places.location` gives for this frame and its callers, but fast enough for each op."""
    found = None
    while frame is not None:
        distance = _distance(frame.f_code.co_filename)
        if distance == places.PROJECT:
            found = frame
            break
        if distance == places.PACKAGE and found is None:
            found = frame
        frame = frame.f_back
    if found is None:
        return None
    return f"{found.f_code.co_filename.rpartition('/')[2]}:{found.f_lineno}"


def users_line_as_json() -> str:
    """The line that has made the call of which a listener is being told."""
    return _encode_text(users_line(_getframe(_OWN_FRAMES)))


@cache
def _name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


@lru_cache(maxsize=256)
def text(value: str, limit: int) -> str:
    """The start of a text that the job may never print, without what its variables keep secret."""
    # A secret that is cut in two would no longer be known.
    with_margin = value[: limit + _LONGEST_SECRET]
    return privacy.credentials_in(os.environ).hide_known(with_margin)[:limit]


def bytes_of(value: torch.Tensor) -> int:
    size: int = TensorBase.numel(value) * TensorBase.element_size(value)
    return size


def tensor(value: torch.Tensor) -> Record:
    """Its layout. This reads no element, and asks nothing of a GPU."""
    if _layout_of(value) is not _STRIDED or _is_nested(value) or _is_quantized(value):
        return {"is": "opaque", "what": "a tensor that is not dense"}
    shape = TensorBase.size(value)
    record: Record = {"is": "tensor", "dtype": _name(_dtype_of(value)), "shape": shape}
    device = _device_of(value).type
    if device != "cpu":
        record["device"] = device
    if TensorBase.is_contiguous(value):
        span = TensorBase.numel(value)
    else:
        strides = TensorBase.stride(value)
        record["strides"] = strides
        span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    try:
        held = StorageBase.nbytes(TensorBase.untyped_storage(value))
    except RuntimeError:
        return {"is": "opaque", "what": "a tensor without storage"}
    needed = (TensorBase.storage_offset(value) + span) * TensorBase.element_size(value)
    if span and held < needed:
        record["storage"] = held
    return record


def tensor_as_json(value: torch.Tensor) -> str:
    """What `tensor` gives, as JSON. This runs for each call, and a job repeats a few layouts."""
    try:
        key = (
            _dtype_of(value),
            _device_of(value),
            TensorBase.size(value),
            TensorBase.stride(value),
            TensorBase.storage_offset(value),
            StorageBase.nbytes(TensorBase.untyped_storage(value)),
        )
    except RuntimeError:  # it is not dense
        return ring.encode(tensor(value))
    layout = _known_layouts.get(key)
    if layout is None:
        if len(_known_layouts) >= _MOST_KNOWN:
            _known_layouts.clear()
        layout = ring.encode(tensor(value))
        _known_layouts[key] = layout
    return layout


def argument(value: Any) -> Any:
    """An argument of an op, in the form of `Argument` in `_facts/calls.py`."""
    if isinstance(value, TensorBase):
        return tensor(value)
    if value is None or type(value) in (int, bool):
        return value
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        return [argument(element) for element in value]
    if isinstance(value, float):
        if isfinite(value):
            return value
        return {"is": "float", "text": str(value)}
    if isinstance(value, str):
        return text(value, 100)
    if isinstance(value, _CONSTANTS):
        return {"is": "constant", "name": _name(value)}
    if isinstance(value, torch.device):
        return {"is": "device", "type": value.type}
    if isinstance(value, torch.Generator):
        return None
    return {"is": "opaque", "what": f"an argument of type {type(value).__name__}"}


def as_json(value: Any) -> str:
    """What `argument` gives, as JSON, with short cuts for the usual types."""
    kind = type(value)
    if kind is int or (kind is float and isfinite(value)):
        return repr(value)
    if value is None or kind is bool:
        return _WORDS[value]
    if kind is list and len(value) <= _LONGEST_LIST:
        return f"[{','.join(map(as_json, value))}]"
    if isinstance(value, TensorBase):
        return tensor_as_json(value)
    return ring.encode(argument(value))


def values(value: torch.Tensor, most: int) -> Record:
    """All its elements, or else the least and the greatest, of which NaN counts as both."""
    flat = value.detach().reshape(-1)
    if flat.numel() > most:
        positions = sorted({int(flat.argmin()), int(flat.argmax())})
        return {"extremes": [(position, _element(flat[position].item())) for position in positions]}
    elements = flat.tolist()
    if value.is_floating_point():
        elements = [_element(number) for number in elements]
    return {"values": elements}


def _element(number: float) -> float | str:
    """JSON has no NaN and no infinity."""
    if isfinite(number):
        return number
    return str(number)
