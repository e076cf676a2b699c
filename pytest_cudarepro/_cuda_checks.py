"""Checks on CUDA's state around a test, in whichever process runs it."""

from __future__ import annotations

import gc
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from pytest_cudarepro import _torch_api


def context_error() -> Exception | None:
    """The error that this process's CUDA context is stuck with, if it has lost it."""
    # An error that does not cost the context is cleared by being reported.
    for last_try in (False, True):
        try:
            _torch_api.synchronize()
        except Exception as error:
            if last_try:
                return error
        else:
            break
    return None


def lost_context_behind(error: BaseException) -> Exception | None:
    """cuBLAS and cuDNN report a lost context as a failure of their own."""
    # Not after any error: with a collective under way, asking would block.
    by_library = isinstance(error, RuntimeError) and re.search("(?i)cublas|cudnn", repr(error.args))
    return context_error() if by_library else None


@contextmanager
def no_leak() -> Iterator[None]:
    """Fail a block that succeeds but leaves GPU memory allocated."""
    __tracebackhide__ = True
    tensors_before, reserved_before = _memory_held()
    yield
    tensors, reserved = _memory_held()
    if tensors <= tensors_before:
        return
    message = f"the test left {tensors - tensors_before:,} bytes of GPU memory allocated"
    if reserved > reserved_before:
        pytest.fail(f"{message} (--cuda-leaks)", pytrace=False)
    warnings.warn(
        pytest.PytestWarning(f"{message}, but took no more from the driver"), stacklevel=1
    )


def _memory_held() -> tuple[int, int]:
    if _torch_api.cuda_in_use():
        gc.collect()
    return _torch_api.memory_held()
