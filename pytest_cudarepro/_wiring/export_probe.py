"""Asking pytest all that `cudarepro export` must know of a test."""

from __future__ import annotations

import inspect
import io
import sysconfig
import tokenize
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import pytest

from pytest_cudarepro import _names, _pytest_api
from pytest_cudarepro._catalogue.export import FIXTURES, Exportable
from pytest_cudarepro._errors import BadInput
from pytest_cudarepro._sweeps.hypothesis_api import Given
from pytest_cudarepro._wiring import isolated, planning, usage


def examine(nodeid: str) -> Exportable:
    probe, output = _Probe(), io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        status = pytest.main(["-q", "-n0", "--", nodeid], plugins=[probe])
    if status == pytest.ExitCode.INTERRUPTED and probe.items:
        raise KeyboardInterrupt
    if not probe.items:
        errors = [
            line for line in output.getvalue().splitlines() if line.startswith(("E ", "ERROR"))
        ]
        raise BadInput(f"there is no such test ({errors[0] if errors else 'none was collected'})")
    if len(probe.items) > 1:
        raise BadInput(
            f"it names {len(probe.items)} tests; give one of: "
            + ", ".join(item.nodeid for item in probe.items[:10])
        )
    return _describe(probe.items[0], failed=probe.failed)


class _Probe:
    def __init__(self) -> None:
        self.items: list[pytest.Item] = []
        self.failed = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """Only a sweep is run, for its shrunk example."""
        self.items = session.items
        return None if len(self.items) == 1 and planning.is_given(self.items[0]) else True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.failed |= "kind" in getattr(report, _names.REPORT_ATTRIBUTE, ()) or report.failed


def _describe(item: pytest.Item, *, failed: bool) -> Exportable:
    plan = planning.plan(item)
    if isinstance(plan, BadInput):
        raise plan
    if not isinstance(item, pytest.Function) or item.cls:
        raise BadInput("it is not a plain function at the top of its module")
    parameters = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    parameters.pop(usage.BACKEND_PARAMETER, None)
    swept = planning.is_given(item)
    with tokenize.open(item.path) as file:
        source = file.read()
    return Exportable(
        source,
        vars(item.module),
        item.originalname,
        plan,
        _fixtures(item, plan.fixtures),
        [parameters | example for example in (_examples(item, failed) if swept else [{}])],
        planning.timeout(item, plan.launch, swept=swept),
    )


def _fixtures(item: pytest.Function, ours: frozenset[str]) -> dict[str, str]:
    arguments = inspect.signature(item.obj).parameters
    fixtures = {}
    for name, function in _pytest_api.fixture_functions(item).items():
        short = name.removeprefix(_names.PREFIX)
        is_pytests = function is not None and function.__module__.startswith("_pytest.")
        if short in FIXTURES and (short in ours or is_pytests):
            fixtures[name] = short
        elif name in arguments or name.startswith("_xunit") or not _is_installed(function):
            raise BadInput(f"it uses the fixture {name}")
    return {name: short for name, short in fixtures.items() if name in arguments}


def _is_installed(function: Callable[..., object] | None) -> bool:
    """Whether a fixture is that of some plugin, rather than the project's."""
    file = inspect.getfile(function) if function else ""
    return file.startswith(sysconfig.get_path("purelib")) or "site-packages" in file


def _examples(item: pytest.Function, failed: bool) -> list[dict[str, Any]]:
    given, last = Given(item.obj), item.stash.get(isolated.EXAMPLE, None)
    if failed and last is None:
        raise BadInput("its sweep failed without giving an example; run it to see why")
    if failed and last is not None:
        return [last]
    return given.pinned or [last or given.simplest()]
