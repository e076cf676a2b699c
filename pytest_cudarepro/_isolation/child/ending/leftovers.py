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

_FRAMES = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
_ONLY_CLOSING = (
    *(io.BufferedReader, io.BytesIO, io.FileIO, io.StringIO),
    *(raw_socket.socket, socket.socket, Connection),
)
"""Their destructors do no more than the end of the process does."""
_DEPTH_IN_MODULES = 3
_NOT_FILES = (os.devnull, "<stdout>", "<stderr>")


def find(older: Iterable[object] = ()) -> list[object]:
    """Among all that is not frozen, and among what `older` holds."""
    tracked = gc.get_objects()
    # The collector does not list an object that can be in no cycle, as most native ones are.
    candidates = [*tracked, *gc.get_referents(*tracked), *_held_by(older)]
    tests = {kind: test for kind in set(map(type, candidates)) if (test := _test_for(kind))}
    suspects = {id(each): each for each in candidates if type(each) in tests}
    return [each for each in suspects.values() if tests[type(each)](each)]


def _held_by(holders: Iterable[object]) -> list[object]:
    held: list[object] = []
    for _ in range(_DEPTH_IN_MODULES):
        level = gc.get_referents(*holders)
        held += level
        holders = [each for each in level if _is_data(each)]
    return held


def _is_data(value: Any) -> bool:
    """Whether it belongs to the module that holds it, unlike another module or its functions."""
    kind = type(value)
    if issubclass(kind, dict):
        return not dict.__contains__(value, "__spec__")
    if issubclass(kind, type):
        return not _is_of_a_framework(value)
    return kind in (list, set, tuple) or not _is_of_a_framework(kind)


def _test_for(kind: type) -> Callable[[Any], bool] | None:
    """What tells whether an object of this type is a leftover. `None` if none is."""
    if kind in _FRAMES:
        return _is_suspended
    if issubclass(kind, weakref.ref):
        return _has_a_callback
    if kind in (io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper):
        return _may_hold_output
    if kind in _ONLY_CLOSING:
        return None
    has_finalizer = any("__del__" in vars(base) for base in type.mro(kind))
    if has_finalizer or issubclass(kind, (python_api.C_FUNCTION, *torch_api.owners_of_resources())):
        return lambda _: True
    return None


def _is_suspended(generator: Any) -> bool:
    frame = getattr(generator, _FRAMES[type(generator)])
    return bool(frame) and places.distance_from_user(frame.f_code.co_filename) != places.FRAMEWORK


def _has_a_callback(reference: Any) -> bool:
    callback = reference.__callback__
    # `weakref.finalize` is an exit handler too, and has run as one.
    if callback is None or isinstance(callback, weakref.finalize):
        return False
    if type(callback) is partial:
        return True
    return not _is_of_a_framework(callback)


def _may_hold_output(file: Any) -> bool:
    try:
        return bool(file.writable()) and getattr(file, "name", None) not in _NOT_FILES
    except ValueError:  # it is closed
        return False


def _is_of_a_framework(definition: object) -> bool:
    module = sys.modules.get(getattr(definition, "__module__", None) or "builtins")
    file = namespace_of(module).get("__file__") or "<built-in>"
    return places.distance_from_user(file) == places.FRAMEWORK
