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
from pytest_cudarepro._isolation.child import rendezvous
from pytest_cudarepro._isolation.child.ending import shutdown
from pytest_cudarepro._isolation.child.rank import Rank
from pytest_cudarepro._isolation.child.running.reports import blank_report, skip_at
from pytest_cudarepro._isolation.protocol import convert
from pytest_cudarepro._isolation.protocol.messages import Call, SpawnInvocation, TearDown
from pytest_cudarepro._util.unpatched import pickle

_PATIENCE_SECONDS = 1.0
"""How long a plain process waits for its peers at its end. A new interpreter's exit is as slow."""


def run(invocation: SpawnInvocation, become_rank: Callable[[bool], Rank]) -> NoReturn:
    """Import the test's module, call `become_rank`, and serve as the rank that it returns."""
    spawn = invocation.spawn
    import_error = None
    if invocation.coverage is not None:
        importlib.import_module("coverage").Coverage(**invocation.coverage).start()
    try:
        with spawn_api.being_spawned(
            invocation.preparation,
            name=spawn.name,
            method=spawn.start_method,
            folder=spawn.folder,
            import_path=spawn.import_path,
            argv=spawn.argv,
        ):
            importlib.import_module(spawn.module)
    except BaseException as error:
        import_error = error
    rank = become_rank(import_error is not None)
    spawn_api.become_child(spawn.name, spawn.start_method, is_daemon=spawn.is_daemon)
    rank.serve(_AdoptedRunner(rank, invocation, import_error))


class _Test(NamedTuple):
    """What stands for pytest's item, where a check needs to name the test and its place."""

    name: str
    file: Path
    line: int | None

    def reportinfo(self) -> tuple[Path, int | None, str]:
        return self.file, self.line, self.name


class _AdoptedRunner:
    """The `Runner` of a rank whose test belongs to another harness.

    It answers the same orders as `PytestRunner`. But the test's fixtures and hooks run in the
    parent, so only its call has anything to do. An error of the import is raised in that call.
    """

    def __init__(
        self, rank: Rank, invocation: SpawnInvocation, import_error: BaseException | None
    ) -> None:
        self._rank = rank
        self._invocation = invocation
        self._import_error = import_error
        self._test: _Test | None = None

    def run_test(self) -> None:
        rank = self._rank
        file, _ = rank.test.test
        test = _Test(name=rank.test.name, file=Path(file), line=rank.test.line)
        self._test = test
        self._report(test, pytest.CallInfo.from_call(lambda: None, "setup"))
        order = rank.receive()
        if isinstance(order, Call):
            call = pytest.CallInfo.from_call(
                lambda: self._call(test), "call", reraise=KeyboardInterrupt
            )
            self._report(test, call)
            if self._invocation.spawn.is_plain and call.excinfo is None:
                self._end_before_slow_peers()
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
        if self._test is None:
            return
        call = self._rank.finish_late_work(self._test)
        if call.excinfo:
            self._report(self._test, call)

    def _end_before_slow_peers(self) -> None:
        """Do all that a peer could notice of this process's exit, as a peer may be waiting for it.

        The process itself stays, so that the diagnosis can see that it has finished.
        """
        rank = self._rank
        if rank.gets_an_order_within(_PATIENCE_SECONDS):
            return
        self.join_threads()
        shutdown.run_exit_handlers()
        rendezvous.hang_up(rank.identity.topology.port)

    def _call(self, test: _Test) -> str | None:
        """Call the harness's function. Returns the reason for a skip, if the test has skipped."""
        __tracebackhide__ = True
        rank = self._rank
        topology = rank.identity.topology
        assert rank.test.harness_call is not None
        with rank.checks(test, of_body=True):
            if self._import_error:
                raise self._import_error
            harness_call: Callable[..., str | None] = pickle.loads(rank.test.harness_call)
            return harness_call(rank.identity.rank, topology.store, topology.port)

    def _report(self, test: _Test, call: pytest.CallInfo[Any]) -> None:
        assert call.when != "collect"
        report = blank_report(call.when)
        if call.excinfo:
            report.outcome = "failed"
            with torch_api.brief_storages():
                report.longrepr = pytest_api.traceback_of(
                    call.excinfo,
                    test.file,
                    style=self._invocation.traceback_style,
                    shows_locals=self._invocation.shows_locals,
                )
        elif call.result is not None:
            report.outcome = "skipped"
            report.longrepr = skip_at(str(test.file), test.line, call.result)
        self._rank.log.note(call, report)
        self._rank.report(report, lambda log: log.to_report(report, _serialize, test.file))


def _serialize(report: pytest.TestReport) -> dict[str, Any]:
    return convert.of_serialized(pytest_api.serialized(report))
