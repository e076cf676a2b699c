"""The standard library as it was before any test ran.

The plugin's code runs between a test's phases, while the test's patches are still on. So it takes
its modules from here. They are copies, which a patch of the real module does not reach.
"""

from __future__ import annotations

import builtins
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = [
    "BUILTINS",
    "atexit",
    "copy_of",
    "ctypes",
    "faulthandler",
    "fcntl",
    "gc",
    "os",
    "pickle",
    "raw_socket",
    "select",
    "signal",
    "socket",
    "subprocess",
    "thread",
    "threading",
    "time",
    "traceback",
]

BUILTINS = dict(vars(builtins))
_REAL_NAMES = {"raw_socket": "_socket", "thread": "_thread"}


def copy_of(module: ModuleType) -> Any:
    """A new module that has the names which this one has now."""
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module))
    return copy


if TYPE_CHECKING:
    import _socket as raw_socket
    import _thread as thread
    import atexit
    import ctypes
    import faulthandler
    import fcntl
    import gc
    import os
    import pickle
    import select
    import signal
    import socket
    import subprocess
    import threading
    import time
    import traceback
else:
    for _name in set(__all__) - {"BUILTINS", "copy_of"}:
        _module = _REAL_NAMES.get(_name, _name)
        try:
            globals()[_name] = copy_of(importlib.import_module(_module))
        except ImportError:  # not Linux, where no test is isolated
            globals()[_name] = None
