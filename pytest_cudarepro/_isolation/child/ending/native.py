"""C's exit handlers, which include the destructors of libraries and of their static objects."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import NoReturn

from pytest_cudarepro._util import places
from pytest_cudarepro._util.unpatched import ctypes, os, signal

_DETOUR = signal.SIGURG
"""It is ignored by default."""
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

    def onwards(self) -> Iterator[_LinkMap]:
        yield (entry := self)
        while entry.following:
            yield (entry := _LinkMap.from_address(entry.following))


class NativeExit:
    """Make this right after `import torch`. C's `exit` then skips the handlers that exist by now.

    Those take torch's tables apart, which is most of the time of a short test.
    """

    def __init__(self) -> None:
        self._libc = libc = ctypes.CDLL(None)
        # With the GIL, as DTensor's cache is freed by a destructor that drops Python's objects.
        self._exit = ctypes.PyDLL(None).exit
        self._finalize, at_exit = libc["__cxa_finalize"], libc["__cxa_atexit"]
        self._has_preloaded = bool(os.environ.get("LD_PRELOAD"))
        *_, self._last_library = _LinkMap.from_address(libc._handle).onwards()
        # `exit` runs the later handlers first, and then these from the bottom up. So it comes to
        # `_exit` and no further, and only `skip_nothing` leads to the first of them.
        at_exit(self._finalize, None, ctypes.c_void_p(_DETOUR))
        libc.on_exit(libc["_exit"], None)
        libc.on_exit(libc.fcloseall, None)
        at_exit(libc["raise"], ctypes.c_void_p(_DETOUR), None)

    def has_other_libraries(self) -> bool:
        """Whether the user's code has loaded native code, of whose shutdown nothing is known."""
        _, *later = self._last_library.onwards()
        return self._has_preloaded or not all(_is_inert(library.path) for library in later)

    def skip_nothing(self) -> None:
        """A handler cannot be taken back, so the older ones are reached by a detour.

        `__cxa_finalize` runs the handlers of the library that it is given. As the signal's handler
        it is given the signal's number, under which it finds itself with no library, and so all.
        """
        self._libc.signal(_DETOUR, self._finalize)

    def exit(self, status: int) -> NoReturn:
        self._exit(status)
        sys.exit(status)


def _is_inert(library: bytes) -> bool:
    path = os.fsdecode(library)
    return places.is_standard_library(path) or bool(
        _OF_THE_STANDARD_LIBRARY.search(path) or _OF_THE_TOOLS.search(path)
    )
