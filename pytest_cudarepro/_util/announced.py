"""Putting a notice before a built-in function, without changing what a program can do with it."""

from __future__ import annotations

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

__tracebackhide__ = True


class Announced:
    """Like the built-in, and unlike a function, it can be pickled and does not become a method."""

    def __init__(
        self, function: Callable[..., Any], tell: Callable[..., object], pickled_as: Any
    ) -> None:
        """`tell` gets the arguments of each call first. `pickled_as` is for `__reduce__`."""
        update_wrapper(self, function)
        self._function, self._tell, self._pickled_as = function, tell, pickled_as

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._tell(*args)
        return self._function(*args, **kwargs)

    def __reduce__(self) -> Any:
        return self._pickled_as
