"""A NumPy view of pinned memory that tells when it is read or written. This imports NumPy.

`tensor.numpy()` reads nothing, and the real uses come later. `numpy.asarray` strips this class, and
what is done through its result is not seen.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy

from pytest_cudarepro._inprocess.sanitizers import spans
from pytest_cudarepro._inprocess.sanitizers.extents import ALL, MAYBE
from pytest_cudarepro._inprocess.sanitizers.spans import Span

__tracebackhide__ = True

Tell = Callable[[Span, bool, int, str], object]
"""It gets the span, whether that is written, the extent, and the name of the operation."""
_Array: Any = numpy.ndarray


def watched(array: Any, tell: Tell) -> Any:
    view = array.view(ndarray)
    view._tell = tell
    return view


def _plain(value: Any, what: str, *, writes: bool = False, extent: int = ALL) -> Any:
    """Tell of a use, and give the value with plain arrays in place of watched ones."""
    if type(value) in (list, tuple):
        return type(value)(_plain(part, what, writes=writes) for part in value)
    if not isinstance(value, ndarray):
        return value
    array = value.view(_Array)
    if array.size and value._tell:
        start = array.__array_interface__["data"][0]
        span = spans.strided(start, array.shape, array.strides, array.itemsize)
        value._tell(span, writes, extent, f"NumPy's {what}")
    return array


def _reading(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(_plain(self, name.strip("_")), name)(*args, **kwargs)

    return method


class ndarray(_Array):  # type: ignore[misc]
    """It has the name of its base, and is copied, printed and pickled as one."""

    _tell: Tell | None = None

    def __array_finalize__(self, source: Any) -> None:
        self._tell = getattr(source, "_tell", None)

    def __getitem__(self, key: Any) -> Any:
        result = super().__getitem__(key)
        if isinstance(result, ndarray) and numpy.may_share_memory(result, self):
            return result
        part, extent = self._part(key)
        _plain(part, "indexing", extent=extent)
        return result.view(_Array) if isinstance(result, ndarray) else result

    def __setitem__(self, key: Any, value: Any) -> None:
        part, extent = self._part(key)
        _plain(part, "assignment", writes=True, extent=extent)
        self.view(_Array)[key] = _plain(value, "assignment")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        outputs = kwargs.get("out")
        for name, value in kwargs.items():
            kwargs[name] = _plain(value, ufunc.__name__, writes=name == "out")
        result = getattr(ufunc, method)(*_plain(inputs, ufunc.__name__), **kwargs)
        if outputs and len(outputs) == 1 and outputs[0] is not None:
            return outputs[0]  # so that a name is still watched after `+=`
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is numpy.copyto and len(args) >= 2 and "where" not in kwargs:
            _plain(args[0], "copyto", writes=True)
            _plain(args[1], "copyto")
        return super().__array_function__(function, types, args, kwargs)

    def fill(self, value: Any) -> None:
        _plain(self, "fill", writes=True).fill(value)

    def item(self, *args: Any) -> Any:
        return _plain(self, "item", extent=MAYBE if args else ALL).item(*args)

    def __repr__(self) -> str:
        return repr(self.view(_Array))

    def __str__(self) -> str:
        return str(self.view(_Array))

    tolist = _reading("tolist")
    tobytes = _reading("tobytes")
    copy = _reading("copy")
    __reduce_ex__ = _reading("__reduce_ex__")

    def _part(self, key: Any) -> tuple[Any, int]:
        """A view that has what the key selects, and how much of that view it is."""
        keys = key if type(key) is tuple else (key,)
        if all(type(part) in (int, slice) or isinstance(part, numpy.integer) for part in keys):
            return super().__getitem__((*keys, ...)), ALL
        if key is Ellipsis:
            return self, ALL
        return self, MAYBE
