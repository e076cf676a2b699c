"""Running an adopted test in a rank that is what its own harness would have spawned.

Such a process has imported the test's module by its name, and has neither a pytest session nor a
conftest.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import pytest

from pytest_cudarepro._compat import pytest_api, python_api, spawn_api, torch_api
from pytest_cudarepro._isolation.child.rank import Rank
from pytest_cudarepro._isolation.protocol import convert
from pytest_cudarepro._isolation.protocol.messages import Call, SpawnInvocation, TearDown
from pytest_cudarepro._util.unpatched import pickle


def run(session: SpawnInvocation, become_rank: Callable[[bool], Rank]) -> NoReturn:
    spawn, import_error = session.spawn, None
    if session.coverage is not None:
        importlib.import_module("coverage").Coverage(**session.coverage).start()
    try:
        with spawn_api.being_spawned(
            session.preparation, spawn.name, spawn.start_method, spawn.folder, spawn.import_path
        ):
            importlib.import_module(spawn.module)
    except BaseException as error:
        import_error = error
    rank = become_rank(import_error is not None)
    spawn_api.become_child(spawn.name, spawn.start_method, is_daemon=spawn.is_daemon)
    rank.serve(_AdoptedRunner(rank, session, import_error))


class _Test(NamedTuple):
    name: str
    file: Path
    line: int | None

    def reportinfo(self) -> tuple[Path, int | None, str]:
        return self.file, self.line, self.name


class _AdoptedRunner:
    """The test's fixtures and hooks run in the parent, so only its call has anything to do."""

    def __init__(
        self, rank: Rank, session: SpawnInvocation, import_error: BaseException | None
    ) -> None:
        self._rank = rank
        self._session = session
        self._import_error = import_error
        self._test: _Test | None = None

    def run_test(self) -> None:
        rank = self._rank
        self._test = test = _Test(rank.test.name, Path(rank.test.test[0]), rank.test.line)
        self._report(test, pytest.CallInfo.from_call(lambda: None, "setup"))
        order = rank.receive()
        if isinstance(order, Call):
            call = pytest.CallInfo.from_call(lambda: self._call(test), "call", KeyboardInterrupt)
            self._report(test, call)
            order = rank.receive()
        assert isinstance(order, TearDown)
        self._report(test, pytest.CallInfo.from_call(lambda: None, "teardown"))

    def tear_down(self) -> None:
        pass

    def join_threads(self) -> None:
        spawn_api.end_as_child()
        python_api.join_threads()

    def wind_up(self) -> None:
        self.join_threads()
        if self._test and (call := self._rank.finish_late_work(self._test)).excinfo:
            self._report(self._test, call)

    def _call(self, test: _Test) -> str | None:
        """Returns the reason for a skip."""
        __tracebackhide__ = True
        rank, topology = self._rank, self._rank.identity.topology
        assert rank.test.harness_call is not None
        with rank.checks(test, of_body=True):
            if self._import_error:
                raise self._import_error
            harness_call: Callable[..., str | None] = pickle.loads(rank.test.harness_call)
            return harness_call(rank.identity.rank, topology.store, topology.port)

    def _report(self, test: _Test, call: pytest.CallInfo[Any]) -> None:
        assert call.when != "collect"
        report = pytest.TestReport("", ("", 0, ""), {}, "passed", None, call.when)
        if call.excinfo:
            style, shows_locals = self._session.traceback_style, self._session.shows_locals
            report.outcome = "failed"
            with torch_api.brief_storages():
                report.longrepr = pytest_api.traceback_of(
                    call.excinfo, test.file, style, shows_locals=shows_locals
                )
        elif call.result is not None:
            report.outcome = "skipped"
            report.longrepr = str(test.file), (test.line or 0) + 1, f"Skipped: {call.result}"
        self._rank.log.note(call, report)
        self._rank.report(report, lambda log: log.to_report(report, _serialize, test.file))


def _serialize(report: pytest.TestReport) -> dict[str, Any]:
    return convert.of_serialized(pytest_api.serialized(report))
