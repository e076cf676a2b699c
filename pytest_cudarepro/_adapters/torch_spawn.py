"""`torch.multiprocessing.start_processes`, through which `spawn` goes too."""

from __future__ import annotations

import ast
import inspect
import multiprocessing
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import pytest

from pytest_cudarepro._adapters import plain_processes
from pytest_cudarepro._adapters.interface import Launcher
from pytest_cudarepro._adapters.plain_processes import CannotAdopt, FailedProcess
from pytest_cudarepro._util import functions, processes
from pytest_cudarepro._util.unpatched import os

_MODULE = "torch.multiprocessing.spawn"
_PARAMETERS = ["fn", "args", "nprocs", "join", "daemon", "start_method"]
_ADOPTED_WITH = {"join": True, "start_method": "spawn"}
"""Without `join`, the test goes on beside its processes. The other methods fork already."""


class TorchSpawn:
    """The adapter. Any test may spawn, so it goes around each that runs in the pytest process.

    That is why it is not among the `ADAPTERS`. It decides at each call whether to adopt the
    processes, and leaves them to torch if they would not behave in our ranks as spawned ones do.
    """

    name = "torch.multiprocessing.spawn"

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._first_settings: list[str] | None = None

    def recognises(self, item: pytest.Item) -> bool:
        if not isinstance(item, pytest.Function) or plain_processes.obstacle_of(item):
            return False
        return spawns_adoptably(item.function)

    def misfit(self, item: pytest.Item) -> str | None:
        return None

    @contextmanager
    def adopting(self, item: pytest.Item, launcher: Launcher) -> Iterator[None]:
        if self._first_settings is None:
            self._first_settings = processes.inherited_settings()
        start_processes = getattr(sys.modules.get(_MODULE), "start_processes", None)
        with ExitStack() as patches:
            if functions.can_be_diverted(start_processes):
                instead = partial(self._start, item, launcher)
                patches.enter_context(functions.diverted(start_processes, instead))
            yield

    def _start(
        self, item: pytest.Item, launcher: Launcher, real: FunctionType, /, *args: Any, **named: Any
    ) -> object:
        __tracebackhide__ = True
        if os.getpid() != self._pid:  # a fork of the test, which must not use the parent's ranks
            return real(*args, **named)
        call = inspect.signature(real).bind(*args, **named)
        call.apply_defaults()
        try:
            self._check(call.arguments)
            _run(item, launcher, call.arguments)
            return None
        except CannotAdopt as reason:
            launcher.leave(
                f"--adopt-ranks left some processes of {self.name} to torch, because {reason}"
            )
        return real(*args, **named)

    def _check(self, arguments: dict[str, Any]) -> None:
        if list(arguments) != _PARAMETERS:
            raise CannotAdopt("its parameters are not as expected")
        for name, value in _ADOPTED_WITH.items():
            if arguments[name] != value:
                raise CannotAdopt(f"{name} is not {value!r}")
        if processes.inherited_settings() != self._first_settings:
            raise CannotAdopt("a test has changed the umask, limits, cores or ignored signals")


def _run(item: pytest.Item, launcher: Launcher, arguments: dict[str, Any]) -> None:
    """Do what `start_processes` does, in our ranks."""
    __tracebackhide__ = True
    function = arguments["fn"]
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        error_files = [Path(folder, str(rank)) for rank in range(arguments["nprocs"])]
        workers = []
        for rank, error_file in enumerate(error_files):
            args = function, rank, arguments["args"], error_file
            workers.append(context.Process(target=_worker, args=args, daemon=arguments["daemon"]))
        failed = plain_processes.run(
            workers, function=function, item=item, launcher=launcher, gpus=0
        )
        if failed is None:
            return
        try:
            _join(failed, error_files)
        except sys.modules[_MODULE].ProcessException as error:
            launcher.pass_on(error)
            raise


def _join(failed: FailedProcess, error_files: list[Path]) -> None:
    """Have torch raise its own exception for this process, with the fields of its release."""
    __tracebackhide__ = True
    with open(os.devnull) as always_ready:
        ended = SimpleNamespace(
            sentinel=always_ready.fileno(),
            pid=failed.pid,
            exitcode=failed.exit_code,
            join=lambda *_: None,
            is_alive=lambda: False,
        )
        # torch finds a process by its sentinel, and of equal sentinels it keeps the last.
        up_to_the_failed = [ended] * (failed.rank + 1)
        sys.modules[_MODULE].ProcessContext(up_to_the_failed, error_files).join()


def _worker(function: Callable[..., object], rank: int, args: object, error_file: Path) -> None:
    """Call the function through torch's own wrapper, and raise the error behind its exit."""
    __tracebackhide__ = True
    error: BaseException
    try:
        sys.modules[_MODULE]._wrap(function, rank, args, error_file)
    except SystemExit as stop:
        if stop.__context__ is None or not error_file.exists():
            raise
        error = stop.__context__
    else:
        return
    raise error  # out here, so that the exit is not shown as what led to it


def spawns_adoptably(test_function: Callable[..., object]) -> bool:
    """Whether the test's own source spawns, and only with options that can be adopted."""
    calls = _calls_that_spawn(inspect.unwrap(test_function))
    return bool(calls) and all(map(_looks_adoptable, calls))


def _calls_that_spawn(function: Any) -> list[ast.Call]:
    module = sys.modules.get(_MODULE)
    if module is None:
        return []
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError, TypeError):
        return []
    calls = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            called = _value_of(node.func, getattr(function, "__globals__", {}))
            if called is module.spawn or called is module.start_processes:
                calls.append(node)
    return calls


def _value_of(node: ast.expr, names: dict[str, object]) -> object:
    """What a name such as `mp.spawn` stands for. Looking it up runs no code."""
    if isinstance(node, ast.Name):
        return names.get(node.id)
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value_of(node.value, names), node.attr, None)
    return None


def _looks_adoptable(call: ast.Call) -> bool:
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return False
    given: dict[str | None, ast.expr] = dict(zip(_PARAMETERS, call.args, strict=False))
    given.update((keyword.arg, keyword.value) for keyword in call.keywords)
    if None in given:  # `**options`
        return False
    for name, value in _ADOPTED_WITH.items():
        if name in given and ast.unparse(given[name]) != repr(value):
            return False
    return True
