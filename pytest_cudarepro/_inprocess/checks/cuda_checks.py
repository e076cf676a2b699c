"""Checks on CUDA's state around a test, in whichever process runs it."""

from __future__ import annotations

import ast
import linecache
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from types import CodeType, FunctionType
from typing import NoReturn, Protocol

import pytest

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._inprocess.checks import cuda_driver
from pytest_cudarepro._util import exceptions
from pytest_cudarepro._util.unpatched import gc, os, thread

_PROBE_SECONDS = 2.0


class Defined(Protocol):
    """A test's name and place, as pytest's items give them."""

    @property
    def name(self) -> str: ...

    def reportinfo(self) -> tuple[PathLike[str] | str, int | None, str]: ...


class GpuWork:
    """Makes each phase of a test answer for the kernels that it has launched."""

    def __init__(self) -> None:
        self.failures: list[BaseException] = []
        """The errors that have been reported for the current test."""
        self._pid = os.getpid()
        self._probing = thread.allocate_lock()
        torch_api.remember()
        cuda_driver.load()

    @contextmanager
    def finished(self, test: Defined) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException as error:
            self._raise_if_news(test, self.context_error(), error)
            raise
        # After a failure, a collective may be under way that will never end.
        self._raise_if_news(test, self.context_error() if self.failures else self._late_error())

    def context_error(self) -> Exception | None:
        """The error that CUDA's context is stuck with, if that shows within a short time."""
        found = self._probe()
        return found[0] if found else None

    def is_lost_or_stuck(self) -> bool:
        return self._is_in_use() and self._probe() != [None]

    def _probe(self) -> list[Exception | None]:
        """Empty if CUDA is not in use, or has not answered."""
        if not (self._is_in_use() and self._probing.acquire(blocking=False)):
            return []
        found: list[Exception | None] = []

        def probe() -> None:
            try:
                # An error that does not cost the context is cleared by being reported.
                found.append(self._late_error() and self._late_error())
            finally:
                self._probing.release()

        thread.start_new_thread(probe, ())
        if self._probing.acquire(timeout=_PROBE_SECONDS):
            self._probing.release()
        return found

    def _is_in_use(self) -> bool:
        return os.getpid() == self._pid and (torch_api.cuda_in_use() or cuda_driver.has_context())

    def _late_error(self) -> Exception | None:
        try:
            if self._is_in_use():
                (torch_api if torch_api.cuda_in_use() else cuda_driver).synchronize()
        except Exception as error:
            return error
        return None

    def _raise_if_news(self, test: Defined, error: Exception | None, *known: BaseException) -> None:
        __tracebackhide__ = True
        if error is None:
            return
        message = str(error).partition("\n")[0]
        reported = (
            exceptions.message_of(each)
            for chain in exceptions.chains([*self.failures, *known])
            for each, _ in chain
            if not isinstance(each, AssertionError | pytest.fail.Exception)
        )
        if not any(message in each for each in reported):
            _raise_in(test, error)


@contextmanager
def no_leak(test: Defined) -> Iterator[None]:
    """Fail a block that succeeds but leaves GPU memory allocated."""
    __tracebackhide__ = True
    tensors_before, reserved_before = _memory_held()
    yield
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
        _warn(
            "--cuda-leaks checked nothing, because torch counts no memory while its caching"
            " allocator is off, as it is under memcheck and initcheck; use sanitize(caching=True)"
        )
    tensors, reserved = _memory_held()
    if tensors <= tensors_before:
        return
    message = f"the test left {tensors - tensors_before:,} bytes of GPU memory allocated"
    if reserved > reserved_before:
        _raise_in(test, pytest.fail.Exception(f"{message} (--cuda-leaks)", pytrace=False))
    _warn(f"{message}, but took no more from the driver")


def _warn(message: str) -> None:
    warnings.warn(pytest.PytestWarning(message), stacklevel=1)


def _memory_held() -> tuple[int, int]:
    if torch_api.cuda_in_use():
        gc.collect()
    return torch_api.memory_held()


def _raise_in(test: Defined, error: BaseException) -> NoReturn:
    """Raise an error that no single line has caused, as if from the test's `def` line."""
    __tracebackhide__ = True
    path, first, _ = test.reportinfo()
    lines = enumerate(linecache.getlines(str(path))[first or 0 :], start=(first or 0) + 1)
    number = next((n for n, line in lines if line.lstrip().startswith(("def ", "async def "))), 1)
    module = ast.parse("def _(): raise error")
    for node in ast.walk(module):
        vars(node).update(lineno=number, end_lineno=number, col_offset=0, end_col_offset=0)
    [code] = [each for each in compile(module, path, "exec").co_consts if type(each) is CodeType]
    FunctionType(code.replace(co_name=test.name), {"error": error.with_traceback(None)})()
    raise error
