"""Asking pytest all that `cudarepro export` must know of a test."""

from __future__ import annotations

import inspect
import io
import re
import sysconfig
import unittest
from collections.abc import Callable, Container, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from pytest_cudarepro._adapters.interface import adapter_of
from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._compat.hypothesis_api import Given
from pytest_cudarepro._export import xunit
from pytest_cudarepro._export.calling import Hooks, Owner, OwnFixture
from pytest_cudarepro._export.script import FIXTURES, Exportable, script
from pytest_cudarepro._items import planning, usage
from pytest_cudarepro._plan.names import PREFIX
from pytest_cudarepro._pytest_reports import publish
from pytest_cudarepro._pytest_reports.facts import ReportFacts
from pytest_cudarepro._util.errors import BadInput


def examine(nodeid: str) -> tuple[Exportable, Probe]:
    probe, output = Probe(), io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        status = pytest.main(
            ["-q", "-n0", "--cudarepro-cuda-isolate", "--", nodeid], plugins=[probe]
        )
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
    if probe.refusal:
        raise probe.refusal
    test = _describe(probe.items[0], failed=probe.failed)
    if not probe.not_run:
        test = replace(test, outcome="failed" if probe.failed else "passed")
    return test, probe


class Probe:
    def __init__(self) -> None:
        self.items: list[pytest.Item] = []
        self.refusal: BadInput | None = None
        self.failed = False
        self.text = ""
        self.facts = ReportFacts()
        self.not_run: str | None = "it did not run"
        """Why the test has no outcome to compare with."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """The test is run for its outcome, and a sweep for its shrunk example too."""
        self.items = session.items
        if len(self.items) != 1:
            return True
        try:
            script(_describe(self.items[0], failed=False), Path())
        except BadInput as error:
            self.refusal = error
            return True
        return None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.text += report.longreprtext
        self.facts = ReportFacts.of(report)
        is_xfail = report.skipped and hasattr(report, "wasxfail")
        self.failed |= ReportFacts.of(report).kind is not None or report.failed or is_xfail
        if report.skipped and isinstance(report.longrepr, tuple):
            self.not_run = report.longrepr[2].removeprefix("Skipped: ")
        elif report.when == "call" or report.failed:
            self.not_run = None


def _describe(item: pytest.Item, *, failed: bool) -> Exportable:
    plan = planning.plan(item)
    if isinstance(plan, BadInput):
        raise plan
    if not isinstance(item, pytest.Function) or inspect.iscoroutinefunction(item.obj):
        raise BadInput("it is not a plain function or method")
    if adapter := adapter_of(item):
        raise BadInput(
            f"it is written for {adapter.name}, which starts its own processes; send its file as"
            " it is, or move its body into a test that has the marker ranks"
        )
    parameters = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    parameters.pop(usage.BACKEND_PARAMETER, None)
    parameters.pop(usage.SIZE_PARAMETER, None)
    swept = planning.is_given(item)
    cases = [parameters | example for example in (_examples(item, failed) if swept else [{}])]
    fixtures = _Fixtures(item, plan.fixtures)
    named = [*_arguments_of(item), *(cases[0].keys() - parameters.keys())]
    return Exportable(
        item.path,
        vars(item.module),
        item.originalname,
        [name for name in dict.fromkeys(named) if name in (*cases[0], *fixtures.all)],
        _owner(item.cls) if item.cls else None,
        list(fixtures.steps.values()),
        plan,
        fixtures.given,
        cases,
        planning.timeout(item, plan.rank_spec, swept=swept),
    )


def _arguments_of(item: pytest.Function) -> list[str]:
    # unittest passes none, and a harness may bind the method to a wrapper that has no signature.
    if item.cls and issubclass(item.cls, unittest.TestCase):
        return []
    return list(inspect.signature(item.obj).parameters)


def _owner(cls: type) -> Owner:
    return Owner(cls.__qualname__, issubclass(cls, unittest.TestCase))


class _Fixtures:
    """Those that a script must stand in for, and the project's own, which it takes along."""

    def __init__(self, item: pytest.Function, ours: frozenset[str]) -> None:
        self._item, self._ours = item, ours
        self.given: dict[str, str] = {}
        self.steps: dict[str, OwnFixture | Hooks] = {}
        initial = pytest_api.fixture_functions(item)
        in_order = [name for name in item.fixturenames if name in initial]
        self._add(in_order, _arguments_of(item), ())
        self.all = [*self.given, *self.steps]

    def _add(self, names: Sequence[str], named: Container[str], chain: tuple[str, ...]) -> None:
        for name, function in pytest_api.fixture_functions(self._item, names).items():
            short = name.removeprefix(PREFIX)
            is_pytests = function is not None and function.__module__.startswith("_pytest.")
            if hooks := xunit.hooks_behind(name, self._item):
                self.steps[name] = hooks
            elif short in FIXTURES and (short in self._ours or is_pytests):
                self.given |= {name: short} if name in named else {}
            elif function and not (is_pytests or _is_installed(function) or name in chain):
                self._add_own(name, function, chain)
            elif name in named or function is None:
                raise BadInput(f"it uses the fixture {name}")

    def _add_own(self, name: str, function: Callable[..., object], chain: tuple[str, ...]) -> None:
        parameters = inspect.signature(function).parameters.values()
        arguments = tuple(p.name for p in parameters if p.default is p.empty and p.name != "self")
        source = re.sub(
            r"(?s).*?def [^(]*\(.*?\)[^:\n]*:", "", inspect.getsource(function), count=1
        )
        uses_request = "request" in arguments and re.search(r"\brequest\b(?!\.param\b)", source)
        is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        if uses_request or is_async or "<locals>" in function.__qualname__:
            raise BadInput(f"it uses the fixture {name}, which needs pytest itself")
        self._add([each for each in arguments if each != "request"], arguments, (*chain, name))
        file, is_a_generator = (
            Path(inspect.getfile(function)),
            inspect.isgeneratorfunction(function),
        )
        self.steps.setdefault(
            name, OwnFixture(name, function.__qualname__, file, arguments, is_a_generator)
        )


def _is_installed(function: Callable[..., object] | None) -> bool:
    """Whether a fixture is that of some plugin, rather than the project's."""
    file = inspect.getfile(function) if function else ""
    return file.startswith(sysconfig.get_path("purelib")) or "site-packages" in file


def _examples(item: pytest.Function, failed: bool) -> list[dict[str, Any]]:
    given, last = Given(item.obj), item.stash.get(publish.EXAMPLE, None)
    if failed and last is None:
        raise BadInput("its sweep failed without giving an example; run it to see why")
    if failed and last is not None:
        return [last]
    return given.pinned or [last or given.simplest()]
