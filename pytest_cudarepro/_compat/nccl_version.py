"""The version of the NCCL that torch has loaded. As a script, it prints that. It imports torch."""

import ctypes
import os
from contextlib import suppress

import torch


def loaded() -> str | None:
    """torch itself gives the version that it was built with, whichever library it has found."""
    number = ctypes.c_int()
    # A preloaded library comes before the one that torch is linked to.
    for library in (None, "libtorch_cuda.so"):
        with suppress(AttributeError, OSError):
            if ctypes.CDLL(library, os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(number)) == 0:
                return f"{number.value // 10_000}.{number.value // 100 % 100}.{number.value % 100}"
    # A build that holds NCCL within itself exports none of it, and can use no other.
    with suppress(Exception):  # a build may have no NCCL at all
        return ".".join(map(str, torch.cuda.nccl.version()[:3]))  # type: ignore[no-untyped-call]
    return None


if __name__ == "__main__":
    print(loaded())
