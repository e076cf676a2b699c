"""PyTorch's `MultiProcessTestCase`, and all that derive from it."""

from __future__ import annotations

import inspect
import sys
import tempfile
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from pytest_cudarepro._adapters.interface import (
    HarnessCall,
    Launcher,
    Process,
    Surroundings,
)
from pytest_cudarepro._adapters.pytorch_common import (
    NOT_RUN,
    Harness,
    as_in_its_own_process,
    calling_the_body,
    launch,
)


class _ProcessForEachTest(Harness):
    name = "MultiProcessTestCase"

    def __init__(self) -> None:
        self.methods = {
            "_start_processes": "self proc",
            "_join_processes": "self fn",
            "_run": "rank test_name file_name",
            "join_or_run": "self fn",
        }
        self.replaced = "_start_processes", "_join_processes", "_check_return_codes", "join_or_run"

    @contextmanager
    def adopting(self, item: Any, launcher: Launcher) -> Iterator[None]:
        base = self.base_of(item.cls)
        join_its_own, started = base._join_processes, []

        def start(case: Any, proc: object) -> None:
            started.append((int(case.world_size), Surroundings()))

        def join(case: Any, fn: object) -> None:
            __tracebackhide__ = True
            if started:
                _run_and_check(case, fn, base, launcher, *started.pop())
            elif getattr(case, "processes", None):
                join_its_own(case, fn)
            else:
                pytest.fail(NOT_RUN.format("its setUp started no processes"), pytrace=False)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(base, "_start_processes", start)
            patch.setattr(base, "_join_processes", join)
            yield


def _run_and_check(
    case: Any, fn: object, base: type, launcher: Launcher, ranks: int, surroundings: Surroundings
) -> None:
    __tracebackhide__ = True
    if ranks < 1:
        raise unittest.SkipTest(f"its world_size is {ranks}, so no process would run it")
    expected = getattr(case, "special_return_code_checks", {}).get(fn)
    may_end_anyhow = fn in getattr(case, "skip_return_code_checks", ())
    name, options = case.id().rpartition(".")[2], _options_of(case, base)
    skips = _skips_by_exit_code(base)
    with tempfile.TemporaryDirectory() as folder:
        marks = Path(folder)
        work = HarnessCall(
            function=partial(_in_a_fresh_rank, type(case), name, case.file_name, options, marks),
            module=type(case).__module__,
            ranks=ranks,
            gpus=ranks,
            timeout=sys.modules[base.__module__].get_timeout(case.id()),
            surroundings=surroundings,
            process=Process(name="process {}", is_daemon=False, start_method="spawn"),
            may_exit_with=frozenset({0, *skips}),
            may_die=may_end_anyhow or expected is not None,
            reset=_restorer(Path(case.file_name)),
        )
        ended = launch(launcher, work)
        called = {int(mark.name) for mark in marks.iterdir()}
    skipped = {rank: skips[code] for rank, code in ended.exit_codes.items() if code in skips}
    skip = ended.skip
    if skip is None and skipped and not may_end_anyhow:
        skip = skipped[min(skipped)]
    if early := ended.exit_codes.keys() - called - skipped.keys():
        pytest.fail(NOT_RUN.format(f"rank {min(early)} ended before it"), pytrace=False)
    found = ended.exit_codes.get(0, 0 if skip is None else expected)
    if expected is not None and not may_end_anyhow and found != expected and 0 not in skipped:
        pytest.fail(
            f"expected rank 0 to exit with {expected}; it exited with {found}", pytrace=False
        )
    if skip is not None:
        raise unittest.SkipTest(skip)


def _skips_by_exit_code(base: type) -> dict[int, str]:
    skips = sys.modules[base.__module__].TEST_SKIPS.values()
    return {skip.exit_code: skip.message for skip in skips}


def _options_of(case: Any, base: Any) -> dict[str, object]:
    """What the harness passes to `_run` by name. That of torch 2.4 passes nothing."""
    takes_any = inspect.getfullargspec(base._run).varkw
    return {"fake_pg": getattr(case, "fake_pg", False)} if takes_any else {}


def _restorer(file: Path) -> Callable[[], object]:
    if file.exists():
        return partial(file.write_bytes, file.read_bytes())
    return partial(file.unlink, missing_ok=True)


def _in_a_fresh_rank(
    cls: Any,
    name: str,
    file_name: str,
    options: dict[str, object],
    marks: Path,
    ranks: int,
    rank: int,
    *_: object,
) -> str | None:
    __tracebackhide__ = True
    base = _ProcessForEachTest().base_of(cls)
    # The plugin takes the stacks, and the exception is in the report.
    base._event_listener = staticmethod(lambda *_: None)
    sys.modules["torch"]._C._set_print_stack_traces_on_fatal_signal = lambda _: None
    sys.modules[base.__module__].logger.addFilter(_is_news)
    pipe = SimpleNamespace(send=lambda _: None, close=lambda: None)
    run = partial(
        _reading_its_exit, partial(cls._run, rank, name, file_name, pipe, **options), base
    )
    checked = partial(calling_the_body, run, base, "join_or_run", (marks / str(rank)).touch)
    return as_in_its_own_process(checked, ranks, lambda: int(cls(name).world_size))


def _reading_its_exit(run: Callable[[], object], base: Any) -> str | None:
    """Turns the exit codes, through which the harness reports, back into what they stand for."""
    __tracebackhide__ = True
    try:
        run()
    except SystemExit as stop:
        skips, cause = _skips_by_exit_code(base), stop.__context__
        if isinstance(stop.code, int) and stop.code in skips:
            return str(cause) if isinstance(cause, unittest.SkipTest) else skips[stop.code]
        if not stop.code:
            return None
        error = cause if cause and stop.code == base.TEST_ERROR_EXIT_CODE else stop
    else:
        return None
    raise error  # out here, so that the exit is not shown as what led to it


def _is_news(record: Any) -> bool:
    return not str(record.msg).startswith("Caught exception")


ADAPTERS = (_ProcessForEachTest(),)
