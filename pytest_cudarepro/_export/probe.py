"""Asking pytest all that `cudarepro export` must know of a test."""

from __future__ import annotations

import inspect
import unittest
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from pytest_cudarepro._adapters.interface import adapter_of
from pytest_cudarepro._compat.hypothesis_api import Given
from pytest_cudarepro._export.calling import Owner
from pytest_cudarepro._export.exportable import Exportable
from pytest_cudarepro._export.needed_fixtures import NeededFixtures
from pytest_cudarepro._export.script import script
from pytest_cudarepro._items import planning, usage
from pytest_cudarepro._pytest_reports import publish
from pytest_cudarepro._trials.observer import TrialObserver
from pytest_cudarepro._trials.result import TrialResult
from pytest_cudarepro._trials.running import run_pytest_here
from pytest_cudarepro._util.errors import BadInput


def examine(nodeid: str) -> tuple[Exportable, TrialResult]:
    """Run the test for its result, and a sweep for its shrunk example too, and describe it."""
    gate = _ExportGate()
    observer = TrialObserver()
    arguments = ["-q", "-n0", "--cudarepro-cuda-isolate", "--", nodeid]
    finished = run_pytest_here(arguments, [gate, observer])
    if finished.exit_code == pytest.ExitCode.INTERRUPTED and gate.items:
        raise KeyboardInterrupt
    if not gate.items:
        raise BadInput(f"there is no such test ({_error_of_collection(finished.output)})")
    if len(gate.items) > 1:
        some = ", ".join(item.nodeid for item in gate.items[:10])
        raise BadInput(f"it names {len(gate.items)} tests; give one of: {some}")
    if gate.refusal:
        raise gate.refusal

    result = observer.result
    if result is None:
        result = TrialResult(outcome="unknown", reason="it did not run")
    test = _describe(gate.items[0], has_failed=result.outcome == "failed")
    if result.outcome in ("passed", "failed"):
        test = replace(test, outcome=result.outcome)
    return test, result


class _ExportGate:
    """A pytest plugin that lets the test run only if it is the only one, and can be exported."""

    def __init__(self) -> None:
        self.items: list[pytest.Item] = []
        self.refusal: BadInput | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        self.items = session.items
        if len(self.items) != 1:
            return True
        try:
            script(_describe(self.items[0], has_failed=False), Path())
        except BadInput as error:
            self.refusal = error
            return True
        return None


def _error_of_collection(output: str) -> str:
    for line in output.splitlines():
        if line.startswith(("E ", "ERROR")):
            return line
    return "none was collected"


def _describe(item: pytest.Item, *, has_failed: bool) -> Exportable:
    plan = planning.plan(item)
    if isinstance(plan, BadInput):
        raise plan
    if not isinstance(item, pytest.Function) or inspect.iscoroutinefunction(item.obj):
        raise BadInput("it is not a plain function or method")
    if "job" in plan.fixtures:
        raise BadInput(
            "it runs a command through the fixture job, which needs no script; send that command"
            " and its files as they are"
        )
    adapter = adapter_of(item)
    if adapter:
        raise BadInput(
            f"it is written for {adapter.name}, which starts its own processes; send its file as"
            " it is, or move its body into a test that has the marker ranks"
        )

    parameters = _parameters_of(item)
    is_swept = planning.is_given(item)
    cases = [parameters]
    if is_swept:
        cases = [parameters | example for example in _examples(item, has_failed=has_failed)]

    signature = _arguments_of(item)
    fixtures = NeededFixtures(item, signature, plan.fixtures)
    # Hypothesis takes the arguments that it draws out of the signature.
    drawn = [name for name in cases[0] if name not in parameters]
    available = {*cases[0], *fixtures.stand_ins, *fixtures.steps}
    arguments = [name for name in dict.fromkeys(signature + drawn) if name in available]

    owner = None
    if item.cls:
        owner = Owner(item.cls.__qualname__, issubclass(item.cls, unittest.TestCase))
    return Exportable(
        file=item.path,
        module=vars(item.module),
        function=item.originalname,
        arguments=arguments,
        owner=owner,
        steps=list(fixtures.steps.values()),
        plan=plan,
        fixtures=fixtures.stand_ins,
        cases=cases,
        timeout=planning.timeout(item, plan.rank_spec, swept=is_swept),
    )


def _parameters_of(item: pytest.Function) -> dict[str, object]:
    """The test's parameters, without those that the marker `ranks` has added."""
    if not hasattr(item, "callspec"):
        return {}
    parameters = dict(item.callspec.params)
    parameters.pop(usage.BACKEND_PARAMETER, None)
    parameters.pop(usage.SIZE_PARAMETER, None)
    return parameters


def _arguments_of(item: pytest.Function) -> list[str]:
    # unittest passes none, and a harness may bind the method to a wrapper that has no signature.
    if item.cls and issubclass(item.cls, unittest.TestCase):
        return []
    return list(inspect.signature(item.obj).parameters)


def _examples(item: pytest.Function, *, has_failed: bool) -> list[dict[str, Any]]:
    """The examples of a sweep that its script is to try."""
    last_example = item.stash.get(publish.EXAMPLE, None)
    if has_failed:
        if last_example is None:
            raise BadInput("its sweep failed without giving an example; run it to see why")
        return [last_example]
    given = Given(item.obj)
    if given.pinned:
        return given.pinned
    if last_example:
        return [last_example]
    return [given.simplest()]
