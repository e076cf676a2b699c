"""Putting a wrapper around a method of torch's or Triton's, whatever sort of class has it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from pytest_cudarepro._compat.dispatch_api import hidden_from_dynamo
from pytest_cudarepro._util.unpatched import ctypes, gc

__tracebackhide__ = True

Wrapper = Callable[..., Any]
"""It gets the original, and then the arguments of the call."""


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Do nothing where this release lacks the method."""
    original = getattr(owner, name, None)
    if original is not None:
        _set(owner, name, _wrapped(original, wrapper))


def wrap_virtual(owner: Any, name: str, wrapper: Wrapper) -> None:
    """For a method of a pybind11 class that Python's subclasses may override."""
    if name in vars(owner):
        wrapped = _wrapped(getattr(owner, name), wrapper)
        _set(owner, name, _NotInherited(owner, vars(owner)[name], wrapped))


class _NotInherited:
    """A wrapper that subclasses do not get.

    pybind11 would take it for a Python subclass's override, which the original then calls.
    """

    def __init__(self, owner: type, original: Any, wrapped: Any) -> None:
        self._owner = owner
        self._original = original
        self._wrapped = wrapped
        self.__doc__ = wrapped.__doc__

    def __get__(self, instance: object, owner: type) -> Any:
        if owner is self._owner:
            return self._wrapped.__get__(instance, owner)
        return self._original.__get__(instance, owner)


def _wrapped(original: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
    return update_wrapper(hidden_from_dynamo(partial(wrapper, original)), original)


def _set(owner: Any, name: str, value: object) -> None:
    try:
        setattr(owner, name, value)
    except TypeError:  # `torch.Event` is a static type, whose dictionary only C may change
        gc.get_referents(owner.__dict__)[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
