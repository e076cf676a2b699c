"""PyTorch's `MultiProcessTestCase`, and all that derive from it."""

from __future__ import annotations

import inspect
import sys
import tempfile
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from pytest_cudarepro._adapters.interface import (
    Ended,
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
    """The adapter. The harness starts processes in `setUp`, and joins them in place of the test.

    The start only notes what those processes would have inherited. The join runs our ranks.
    """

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
        join_its_own = base._join_processes
        started: list[tuple[int, Surroundings]] = []

        def start(case: Any, proc: object) -> None:
            started.append((int(case.world_size), Surroundings()))

        def join(case: Any, fn: object) -> None:
            __tracebackhide__ = True
            if started:
                ranks, surroundings = started.pop()
                _run_and_check(case, fn, launcher, ranks=ranks, surroundings=surroundings)
            elif getattr(case, "processes", None):
                join_its_own(case, fn)
            else:
                pytest.fail(NOT_RUN.format("its setUp started no processes"), pytrace=False)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(base, "_start_processes", start)
            patch.setattr(base, "_join_processes", join)
            yield


@dataclass(frozen=True, kw_only=True)
class _Test:
    """What a rank needs to run one test as the harness would."""

    cls: Any
    name: str
    file_name: str
    options: dict[str, object]
    marks: Path
    """A folder in which each rank leaves a file, named after it, when it calls the test's body."""


def _run_and_check(
    case: Any, fn: object, launcher: Launcher, *, ranks: int, surroundings: Surroundings
) -> None:
    __tracebackhide__ = True
    if ranks < 1:
        raise unittest.SkipTest(f"its world_size is {ranks}, so no process would run it")
    base = _ProcessForEachTest().base_of(type(case))
    expected_code = getattr(case, "special_return_code_checks", {}).get(fn)
    may_end_anyhow = fn in getattr(case, "skip_return_code_checks", ())
    skips = _skips_by_exit_code(base)
    with tempfile.TemporaryDirectory() as folder:
        test = _Test(
            cls=type(case),
            name=case.id().rpartition(".")[2],
            file_name=case.file_name,
            options=_options_of(case, base),
            marks=Path(folder),
        )
        work = HarnessCall(
            function=partial(_in_a_fresh_rank, test),
            module=type(case).__module__,
            ranks=ranks,
            gpus=ranks,
            timeout=sys.modules[base.__module__].get_timeout(case.id()),
            surroundings=surroundings,
            process=Process(name="process {}", is_daemon=False, start_method="spawn"),
            may_exit_with=frozenset({0, *skips}),
            may_die=may_end_anyhow or expected_code is not None,
            reset=_restorer(Path(case.file_name)),
        )
        ended = launch(launcher, work)
        called = {int(mark.name) for mark in test.marks.iterdir()}

    skipped = {rank: skips[code] for rank, code in ended.exit_codes.items() if code in skips}
    ended_early = ended.exit_codes.keys() - called - skipped.keys()
    if ended_early:
        pytest.fail(NOT_RUN.format(f"rank {min(ended_early)} ended before it"), pytrace=False)
    skip = ended.skip
    if not may_end_anyhow:
        if skip is None and skipped:
            skip = skipped[min(skipped)]
        if expected_code is not None and 0 not in skipped:
            _check_exit_of_rank_zero(ended, expected_code, has_skipped=skip is not None)
    if skip is not None:
        raise unittest.SkipTest(skip)


def _check_exit_of_rank_zero(ended: Ended, expected: int, *, has_skipped: bool) -> None:
    __tracebackhide__ = True
    if has_skipped and 0 not in ended.exit_codes:
        return  # a skip excuses a rank that has not exited, but no other exit code
    found = ended.exit_codes.get(0, 0)
    if found != expected:
        pytest.fail(
            f"expected rank 0 to exit with {expected}; it exited with {found}", pytrace=False
        )


def _skips_by_exit_code(base: type) -> dict[int, str]:
    skips = sys.modules[base.__module__].TEST_SKIPS.values()
    return {skip.exit_code: skip.message for skip in skips}


def _options_of(case: Any, base: Any) -> dict[str, object]:
    """What the harness passes to `_run` by name. That of torch 2.4 passes nothing."""
    if inspect.getfullargspec(base._run).varkw is None:
        return {}
    return {"fake_pg": getattr(case, "fake_pg", False)}


def _restorer(file: Path) -> Callable[[], object]:
    """A function that puts the file of the harness's store back as it is now."""
    if file.exists():
        return partial(file.write_bytes, file.read_bytes())
    return partial(file.unlink, missing_ok=True)


def _in_a_fresh_rank(test: _Test, ranks: int, rank: int, *_: object) -> str | None:
    __tracebackhide__ = True
    base = _ProcessForEachTest().base_of(test.cls)
    # The plugin takes the stacks, and the exception is in the report.
    base._event_listener = staticmethod(lambda *_: None)
    sys.modules["torch"]._C._set_print_stack_traces_on_fatal_signal = lambda _: None
    sys.modules[base.__module__].logger.addFilter(_is_not_in_the_report)
    pipe = SimpleNamespace(send=lambda _: None, close=lambda: None)
    harness_run = partial(test.cls._run, rank, test.name, test.file_name, pipe, **test.options)
    run = partial(_reading_its_exit, harness_run, base)
    mark = test.marks / str(rank)
    checked = partial(calling_the_body, run, base, "join_or_run", on_call=mark.touch)
    return as_in_its_own_process(checked, ranks, lambda: int(test.cls(test.name).world_size))


def _reading_its_exit(run: Callable[[], object], base: Any) -> str | None:
    """Turn the exit codes, through which the harness reports, back into what they stand for."""
    __tracebackhide__ = True
    error: BaseException
    try:
        run()
    except SystemExit as stop:
        skips = _skips_by_exit_code(base)
        cause = stop.__context__
        if isinstance(stop.code, int) and stop.code in skips:
            if isinstance(cause, unittest.SkipTest):
                return str(cause)
            return skips[stop.code]
        if not stop.code:
            return None
        error = stop
        if cause and stop.code == base.TEST_ERROR_EXIT_CODE:
            error = cause
    else:
        return None
    raise error  # out here, so that the exit is not shown as what led to it


def _is_not_in_the_report(record: Any) -> bool:
    return not str(record.msg).startswith("Caught exception")


ADAPTERS = (_ProcessForEachTest(),)
