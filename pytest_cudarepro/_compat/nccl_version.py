"""The version of the NCCL that torch has loaded. As a script, it prints that. It imports torch."""

import ctypes
import os
from contextlib import suppress

import torch


def loaded() -> str | None:
    """The library's own version. torch gives the one that it was built with in any case."""
    code = ctypes.c_int()
    # A preloaded library comes before the one that torch is linked to.
    for name in (None, "libtorch_cuda.so"):
        with suppress(AttributeError, OSError):
            library = ctypes.CDLL(name, os.RTLD_NOLOAD)
            if library.ncclGetVersion(ctypes.byref(code)) == 0:
                major, rest = divmod(code.value, 10_000)
                minor, patch = divmod(rest, 100)
                return f"{major}.{minor}.{patch}"
    # A build that holds NCCL within itself exports none of it, and can use no other.
    with suppress(Exception):  # a build may have no NCCL at all
        return ".".join(map(str, torch.cuda.nccl.version()[:3]))  # type: ignore[no-untyped-call]
    return None


if __name__ == "__main__":
    print(loaded())
