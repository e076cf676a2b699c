"""Checks on CUDA's state around a test, in whichever process runs it."""

from __future__ import annotations

import ast
import linecache
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from os import PathLike
from types import CodeType, FunctionType
from typing import Any, NoReturn, Protocol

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
    """The check that makes each phase of a test answer for the kernels that it has launched.

    One lasts as long as the process, whose forks it leaves alone. Its owner empties `failures`
    before each test. At most one thread probes the context at a time, since it may never return.
    """

    def __init__(self) -> None:
        self.failures: list[BaseException] = []
        """The errors that have been reported for the current test."""
        self._pid = os.getpid()
        self._probing = thread.allocate_lock()
        torch_api.remember()
        cuda_driver.load()
        _pytest()

    @contextmanager
    def finished(self, test: Defined) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except (KeyboardInterrupt, _pytest().exit.Exception):
            raise
        except BaseException as error:
            self._raise_if_new(test, self.context_error(), error)
            raise
        if self.failures:
            # A collective may be under way that will never end, so the wait must be short.
            self._raise_if_new(test, self.context_error())
        else:
            self._raise_if_new(test, self._late_error())

    def context_error(self) -> Exception | None:
        """The error that CUDA's context is stuck with, if that shows within a short time."""
        answers = self._probe()
        if not answers:
            return None
        return answers[0]

    def is_lost_or_stuck(self) -> bool:
        return self._is_in_use() and self._probe() != [None]

    def _probe(self) -> list[Exception | None]:
        """The context's one answer, or none if CUDA is not in use or has not answered in time."""
        if not (self._is_in_use() and self._probing.acquire(blocking=False)):
            return []
        answers: list[Exception | None] = []

        def probe() -> None:
            try:
                error = self._late_error()
                if error is not None:
                    # An error that does not cost the context is cleared by being reported.
                    error = self._late_error()
                answers.append(error)
            finally:
                self._probing.release()

        thread.start_new_thread(probe, ())
        if self._probing.acquire(timeout=_PROBE_SECONDS):
            self._probing.release()
        return answers

    def _is_in_use(self) -> bool:
        if os.getpid() != self._pid:
            return False
        return torch_api.cuda_in_use() or cuda_driver.has_context()

    def _late_error(self) -> Exception | None:
        try:
            if not self._is_in_use():
                return None
            if torch_api.cuda_in_use():
                torch_api.synchronize()
            else:
                cuda_driver.synchronize()
        except Exception as error:
            return error
        return None

    def _raise_if_new(self, test: Defined, error: Exception | None, *known: BaseException) -> None:
        __tracebackhide__ = True
        if error is None:
            return
        message = str(error).partition("\n")[0]
        for chain in exceptions.chains([*self.failures, *known]):
            for reported, _ in chain:
                is_a_check = isinstance(reported, AssertionError | _pytest().fail.Exception)
                if not is_a_check and message in exceptions.message_of(reported):
                    return
        _raise_in(test, error)


@contextmanager
def no_leak(test: Defined) -> Iterator[None]:
    """Fail a block that succeeds but leaves GPU memory allocated."""
    __tracebackhide__ = True
    _pytest()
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
        _raise_in(test, _pytest().fail.Exception(f"{message} (--cuda-leaks)", pytrace=False))
    _warn(f"{message}, but took no more from the driver")


@cache
def _pytest() -> Any:
    """Only pytest runs these checks, so it is loaded. Nothing in this package may import it.

    It is first asked for before any test runs, as a test may take it out of `sys.modules`.
    """
    return sys.modules["pytest"]


def _warn(message: str) -> None:
    warnings.warn(_pytest().PytestWarning(message), stacklevel=1)


def _memory_held() -> tuple[int, int]:
    if torch_api.cuda_in_use():
        gc.collect()
    return torch_api.memory_held()


def _raise_in(test: Defined, error: BaseException) -> NoReturn:
    """Raise an error that no single line has caused, as if from the test's `def` line."""
    __tracebackhide__ = True
    path, lines_before, _ = test.reportinfo()
    number = _line_of_def(str(path), lines_before or 0)
    module = ast.parse("def _(): raise error")
    for node in ast.walk(module):
        vars(node).update(lineno=number, end_lineno=number, col_offset=0, end_col_offset=0)
    constants = compile(module, path, "exec").co_consts
    [code] = [constant for constant in constants if type(constant) is CodeType]
    raiser = FunctionType(code.replace(co_name=test.name), {"error": error.with_traceback(None)})
    raiser()
    raise error


def _line_of_def(path: str, lines_before: int) -> int:
    """pytest gives the place of a test's first decorator."""
    lines = linecache.getlines(path)[lines_before:]
    for number, line in enumerate(lines, start=lines_before + 1):
        if line.lstrip().startswith(("def ", "async def ")):
            return number
    return 1
