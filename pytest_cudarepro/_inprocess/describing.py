"""Tensors, arguments and places in the job's code, as plain data."""

from __future__ import annotations

import math
import os
import sys
from functools import cache, lru_cache
from types import FrameType
from typing import Any

import torch

from pytest_cudarepro._inprocess import ring
from pytest_cudarepro._inprocess.journal import Record
from pytest_cudarepro._util import places, privacy

_LONGEST_LIST = 256
_LONGEST_SECRET = 4096
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_WORDS = {None: "null", True: "true", False: "false"}
_OWN_FRAMES = 5
"""At least so many lie between `users_line` and torch. Looking at a frame takes time."""
_MOST_KNOWN = 4096
_distance = cache(places.distance_from_user)
_known_layouts: dict[object, str] = {}


def users_line() -> str | None:
    """The innermost line of the project's code in this thread, or else of one of its packages."""
    frame: FrameType | None = sys._getframe(_OWN_FRAMES)
    found = None
    while frame:
        distance = _distance(frame.f_code.co_filename)
        if distance == places.PROJECT or (distance == places.PACKAGE and not found):
            found = frame
            if distance == places.PROJECT:
                break
        frame = frame.f_back
    return found and f"{found.f_code.co_filename.rpartition('/')[2]}:{found.f_lineno}"


@cache
def _name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


@lru_cache(maxsize=256)
def text(value: str, limit: int) -> str:
    """The start of a text that the job may never print, without what its variables keep secret."""
    # A secret that is cut in two would no longer be known.
    with_margin = value[: limit + _LONGEST_SECRET]
    return privacy.credentials_in(os.environ).hide_known(with_margin)[:limit]


def tensor(value: torch.Tensor) -> Record:
    """Its layout. This reads no element, and asks nothing of a GPU."""
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        return {"is": "opaque", "what": "a tensor that is not dense"}
    record: Record = {"is": "tensor", "dtype": _name(value.dtype), "shape": value.size()}
    if not value.is_cpu:
        record["device"] = value.device.type
    if value.is_contiguous():
        span = value.numel()
    else:
        record["strides"] = strides = value.stride()
        span = 1 + sum((size - 1) * step for size, step in zip(value.size(), strides, strict=True))
    try:
        held = value.untyped_storage().nbytes()
    except RuntimeError:
        return {"is": "opaque", "what": "a tensor without storage"}
    if span and held < (value.storage_offset() + span) * value.element_size():
        record["storage"] = held
    return record


def argument(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return tensor(value)
    if value is None or type(value) in (int, bool):
        return value
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        return [argument(each) for each in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else {"is": "float", "text": str(value)}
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
    """What `argument` gives, as JSON. This runs for each op, and a job repeats a few layouts."""
    kind = type(value)
    if kind is int or (kind is float and math.isfinite(value)):
        return repr(value)
    if value is None or kind is bool:
        return _WORDS[value]
    if kind is list and len(value) <= _LONGEST_LIST:
        return f"[{','.join(map(as_json, value))}]"
    if not isinstance(value, torch.Tensor):
        return ring.encode(argument(value))
    try:
        storage = value.untyped_storage().nbytes(), value.storage_offset()
        key = value.dtype, value.size(), value.stride(), value.is_cpu or value.device, storage
    except RuntimeError:  # it is not dense
        return ring.encode(tensor(value))
    if (layout := _known_layouts.get(key)) is None:
        if len(_known_layouts) >= _MOST_KNOWN:
            _known_layouts.clear()
        layout = _known_layouts[key] = ring.encode(tensor(value))
    return layout


def values(value: torch.Tensor, most: int) -> Record:
    """All its elements, or else the least and the greatest, of which NaN counts as both."""
    flat = value.detach().reshape(-1)
    if flat.numel() <= most:
        elements = flat.tolist()
        return {"values": list(map(_element, elements)) if value.is_floating_point() else elements}
    places = {int(flat.argmin()), int(flat.argmax())}
    return {"extremes": [(place, _element(flat[place].item())) for place in sorted(places)]}


def _element(number: float) -> float | str:
    return number if math.isfinite(number) else str(number)
