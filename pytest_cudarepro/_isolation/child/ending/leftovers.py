"""Finding the objects whose destruction can show: in an exit status, a file or a hang.

Freeing any other object only gives its memory back, which the end of the process does as well.
"""

from __future__ import annotations

import io
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing.connection import Connection
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from pytest_cudarepro._compat import python_api, torch_api
from pytest_cudarepro._util import places
from pytest_cudarepro._util.namespaces import namespace_of
from pytest_cudarepro._util.unpatched import gc, os, raw_socket, socket

_FRAME_ATTRIBUTES = {
    GeneratorType: "gi_frame",
    CoroutineType: "cr_frame",
    AsyncGeneratorType: "ag_frame",
}
_ONLY_CLOSING = (
    io.BufferedReader,
    io.BytesIO,
    io.FileIO,
    io.StringIO,
    raw_socket.socket,
    socket.socket,
    Connection,
)
"""Their destructors do no more than the end of the process does."""
_BUFFERED_WRITERS = (io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_DEPTH_IN_MODULES = 3
_NOT_FILES = (os.devnull, "<stdout>", "<stderr>")


def find(older: Iterable[object] = ()) -> list[object]:
    """The leftovers among all objects that are not frozen, and among what `older` holds."""
    tracked = gc.get_objects()
    # The garbage collector does not list an object that can be in no cycle, as most native ones.
    candidates = [*tracked, *gc.get_referents(*tracked), *_held_by(older)]
    # There are far fewer types than objects, and most types are ruled out as a whole.
    checks: dict[type, Callable[[Any], bool]] = {}
    for cls in set(map(type, candidates)):
        if check := _check_for(cls):
            checks[cls] = check
    suspects = {id(value): value for value in candidates if type(value) in checks}
    leftovers = []
    for suspect in suspects.values():
        is_leftover = checks[type(suspect)]
        if is_leftover(suspect):
            leftovers.append(suspect)
    return leftovers


def _held_by(holders: Iterable[object]) -> list[object]:
    """What these objects refer to, directly or through a few levels of their own data."""
    held: list[object] = []
    for _ in range(_DEPTH_IN_MODULES):
        level = gc.get_referents(*holders)
        held += level
        holders = [value for value in level if _is_data(value)]
    return held


def _is_data(value: Any) -> bool:
    """Whether it belongs to the module that holds it, unlike another module or its functions."""
    cls = type(value)
    if issubclass(cls, dict):
        is_namespace_of_a_module = dict.__contains__(value, "__spec__")
        return not is_namespace_of_a_module
    if issubclass(cls, type):
        return not _is_of_a_framework(value)
    if cls in (list, set, tuple):
        return True
    return not _is_of_a_framework(cls)


def _check_for(cls: type) -> Callable[[Any], bool] | None:
    """The function that tells whether an object of this type is a leftover. `None` if none is."""
    if cls in _FRAME_ATTRIBUTES:
        return _is_suspended
    if issubclass(cls, weakref.ref):
        return _has_a_callback
    if cls in _BUFFERED_WRITERS:
        return _may_hold_output
    if cls in _ONLY_CLOSING:
        return None
    for base in type.mro(cls):
        if "__del__" in vars(base):
            return _always
    if issubclass(cls, (python_api.C_FUNCTION, *torch_api.owners_of_resources())):
        return _always
    return None


def _always(_: object) -> bool:
    return True


def _is_suspended(generator: Any) -> bool:
    """Whether closing a generator or a coroutine may run the user's `finally` blocks."""
    frame = getattr(generator, _FRAME_ATTRIBUTES[type(generator)])
    if frame is None:
        return False
    return places.distance_from_user(frame.f_code.co_filename) != places.FRAMEWORK


def _has_a_callback(reference: Any) -> bool:
    """Whether a weak reference may call the user's code when its object is freed."""
    callback = reference.__callback__
    if callback is None:
        return False
    if isinstance(callback, weakref.finalize):  # it is an exit handler too, and has run as one
        return False
    if type(callback) is partial:  # its module does not tell whose function it calls
        return True
    return not _is_of_a_framework(callback)


def _may_hold_output(file: Any) -> bool:
    try:
        if not file.writable():
            return False
        return getattr(file, "name", None) not in _NOT_FILES
    except ValueError:  # it is closed
        return False


def _is_of_a_framework(definition: object) -> bool:
    """Whether a class or a function is defined by Python, torch, pytest or the like."""
    module_name = getattr(definition, "__module__", None)
    if not module_name:
        module_name = "builtins"
    file = namespace_of(sys.modules.get(module_name)).get("__file__")
    if not file:  # the module is built in
        return True
    return places.distance_from_user(file) == places.FRAMEWORK
