"""C's exit handlers, which include the destructors of libraries and of their static objects."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import NoReturn

from pytest_cudarepro._util import places
from pytest_cudarepro._util.unpatched import ctypes, os, signal

_DETOUR = signal.SIGURG
"""The signal that `exit` raises on its way. It is ignored until `skip_nothing` handles it."""
_OF_THE_STANDARD_LIBRARY = re.compile(
    r"/lib(bz2|crypto|edit|expat|ffi|gcc_s|lzma|mpdec|ncurses|nss_\w+|readline|resolv|sqlite3|ssl"
    r"|tinfo|uuid|z|zstd)w?\.so"
)
_OF_THE_TOOLS = re.compile(r"-packages/(coverage|hypothesis|msgspec|numpy)/")


class _LinkMap(ctypes.Structure):
    """An entry in the loader's list of libraries, as `<link.h>` has it. New ones come last."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("path", ctypes.c_char_p),
        ("dynamic_section", ctypes.c_void_p),
        ("following", ctypes.c_void_p),
    )

    def later_entries(self) -> Iterator[_LinkMap]:
        entry = self
        while entry.following:
            entry = _LinkMap.from_address(entry.following)
            yield entry


class NativeExit:
    """A way to call C's `exit` that skips the handlers which `import torch` has registered.

    Those take torch's tables apart, which is most of the time of a short test.

    Make this right after `import torch`. From then on, any `exit` of this process or of a fork runs
    only the handlers that were registered later, unless `skip_nothing` has been called.
    """

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        self._libc = libc
        # With the GIL, as DTensor's cache is freed by a destructor that drops Python's objects.
        self._exit = ctypes.PyDLL(None).exit
        self._finalize = libc["__cxa_finalize"]
        at_exit = libc["__cxa_atexit"]
        self._has_preloaded = bool(os.environ.get("LD_PRELOAD"))
        # In glibc, the handle that `dlopen` gives is the address of the list's entry.
        program = _LinkMap.from_address(libc._handle)
        loaded = [program, *program.later_entries()]
        self._last_library = loaded[-1]
        # `exit` runs the later handlers first, and then these from the bottom up. So it comes to
        # `_exit` and no further, and only `skip_nothing` leads to the first of them.
        at_exit(self._finalize, None, ctypes.c_void_p(_DETOUR))
        libc.on_exit(libc["_exit"], None)
        libc.on_exit(libc.fcloseall, None)
        at_exit(libc["raise"], ctypes.c_void_p(_DETOUR), None)

    def has_other_libraries(self) -> bool:
        """Whether the user's code has loaded native code, of whose shutdown nothing is known."""
        if self._has_preloaded:
            return True
        return not all(_is_inert(library.path) for library in self._last_library.later_entries())

    def skip_nothing(self) -> None:
        """Make `exit` run the handlers of `import torch` after all.

        A handler cannot be taken back, so the older ones are reached by a detour.
        `__cxa_finalize` runs the handlers of the library that it is given. As the signal's handler
        it is given the signal's number, under which it finds itself with no library, and so all.
        """
        self._libc.signal(_DETOUR, self._finalize)

    def exit(self, status: int) -> NoReturn:
        """Call C's `exit`, without the interpreter's shutdown."""
        self._exit(status)
        sys.exit(status)  # never reached


def _is_inert(library: bytes) -> bool:
    """Whether the library is one whose shutdown cannot show a fault of the test."""
    path = os.fsdecode(library)
    if places.is_standard_library(path):
        return True
    if _OF_THE_STANDARD_LIBRARY.search(path):
        return True
    return _OF_THE_TOOLS.search(path) is not None
