"""Replacing a function also for those who have imported it by its name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any, TypeGuard


def can_be_diverted(function: object) -> TypeGuard[FunctionType]:
    return isinstance(function, FunctionType) and function.__closure__ is None


@contextmanager
def diverted(function: FunctionType, instead: Callable[..., object]) -> Iterator[None]:
    """Make each call of `function` a call of `instead`, with the real function as first argument.

    A patch of the module would miss `from module import function`, so this changes the function's
    own code.
    """
    real = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    real.__kwdefaults__ = function.__kwdefaults__
    vars(function)["__signature__"] = inspect.signature(real)
    function.__kwdefaults__ = {"_instead": partial(instead, real)}
    function.__code__ = _detour.__code__
    try:
        yield
    finally:
        function.__code__ = real.__code__
        function.__kwdefaults__ = real.__kwdefaults__
        vars(function).pop("__signature__", None)


def _detour(*args: Any, _instead: Callable[..., object], **named: Any) -> object:
    __tracebackhide__ = True
    return _instead(*args, **named)
