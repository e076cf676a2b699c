"""Starting pytest in a child with the parent's options, to collect just the tests it may run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import pytest

from pytest_cudarepro._compat import pytest_api, torch_api
from pytest_cudarepro._isolation.child.ending.shutdown import WholeShutdown
from pytest_cudarepro._isolation.child.rank import Rank
from pytest_cudarepro._isolation.child.running.pytest_runner import PytestRunner, Troubles
from pytest_cudarepro._isolation.protocol.convert import key_of
from pytest_cudarepro._isolation.protocol.messages import (
    PytestInvocation,
    Selected,
    SelectedTest,
    TestKey,
)
from pytest_cudarepro._plan.names import RANK_PLUGIN
from pytest_cudarepro._util.unpatched import os

# Distributing and recording tests are the parent's business. -k and -m stay: conftests read them.
_PARENT_ONLY: dict[str, Any] = {
    "cacheclear": False,
    "capture": "no",
    "cov_append": True,
    "deselect": None,
    "dist": "no",
    "distload": False,
    "failedfirst": False,
    "lf": False,
    "log_file": os.devnull,
    "looponfail": False,
    "maxfail": 0,
    "newfirst": False,
    "numprocesses": None,
    "pastebin": None,
    "pyargs": False,
    "report_log": None,
    "stepwise": False,
    "stepwise_reset": False,
    "stepwise_skip": False,
    "trace": False,
    "tx": [],
    "usepdb": False,
}
_PARENT_ONLY_PLUGINS = ("rerunfailures", "timeout")


def run(session: PytestInvocation, become_rank: Callable[[bool], Rank]) -> NoReturn:
    _Child(session, become_rank).run()


def survey(session: PytestInvocation, answer: Callable[[Selected], NoReturn]) -> NoReturn:
    _Survey(session, answer).run()


class _Session:
    """The plugin that keeps a child's pytest from doing the parent's work."""

    def __init__(self, session: PytestInvocation) -> None:
        self.__name__ = RANK_PLUGIN
        self._session = session
        self._parent_only = dict(_PARENT_ONLY)
        self._troubles: Troubles = []
        self._status: int | str | None = None
        """Set once the rank is on its way to the interpreter's shutdown."""

    def run(self) -> NoReturn:
        session = self._session
        os.chdir(session.directory)
        sys.path[:], sys.argv[:] = session.sys_path, session.argv
        config = pytest_api.prepare_config(session.args, [*session.plugins, self])
        vars(config.option).update(
            self._parent_only, **session.options, basetemp=str(session.basetemp)
        )
        for name in _PARENT_ONLY_PLUGINS:
            if config.pluginmanager.has_plugin(name):
                config.pluginmanager.unregister(name=name)
        if session.workerinput is not None:
            vars(config).update(workerinput=session.workerinput, workeroutput={})
        status = config.hook.pytest_cmdline_main(config=config)
        raise RuntimeError(f"pytest ended with {status!r} before it ran the test")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        vars(early_config.known_args_namespace).update(self._parent_only)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        pytest_api.redirect_terminal(config, open(os.devnull, "w"))  # noqa: SIM115
        for line in set(self._session.markers).difference(config.getini("markers")):
            config.addinivalue_line("markers", line)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed:
            self._troubles.append((collector.path, report))
        return report

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr, file=sys.stderr)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        """Report writers must not run in a child."""
        if self._status is not None:
            raise WholeShutdown(self._status)
        print(sys.exc_info()[1] or "pytest stopped before it ran the test", file=sys.stderr)
        os._exit(1)
        yield


class _Survey(_Session):
    def __init__(self, session: PytestInvocation, answer: Callable[[Selected], NoReturn]) -> None:
        super().__init__(session)
        self._answer = answer
        del self._parent_only["deselect"], self._parent_only["pyargs"]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> NoReturn:
        if not _collects(session, session.config.args):
            # The command line names a test that this rank lacks, which must not cost it the rest.
            found = [each for each in session.config.args if _collects(session, [each])]
            session.items = list(session.perform_collect(found)) if found else []
        tests = tuple(
            SelectedTest(
                key_of(item),
                item.location[1],
                tuple(getattr(item, "fixturenames", ())),
                frozenset(mark.name for mark in item.iter_markers()),
            )
            for item in session.items
        )
        errors = {path: report.longreprtext for path, report in self._troubles if report.failed}
        self._answer(Selected(tests, errors))


def _collects(session: pytest.Session, arguments: Sequence[str]) -> bool:
    try:
        session.perform_collect(arguments)
    except pytest.UsageError as error:
        if not str(error.args[0]).startswith(("not found", "found no collectors")):
            raise
        return False
    return True


class _Child(_Session):
    """It replaces collection and the main loop."""

    def __init__(self, session: PytestInvocation, become_rank: Callable[[bool], Rank]) -> None:
        super().__init__(session)
        self._become_rank = become_rank
        self._items: dict[TestKey, pytest.Item] = {}
        self.runner: PytestRunner | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        # Relative, as pytest would take brackets in the folders above for a parameter.
        directory = self._session.directory
        session.perform_collect([os.path.relpath(file, directory) for file in self._session.files])
        return True

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        # Not `session.items`: a sharding plugin would deselect from this shorter list anew.
        self._items[key_of(item)] = item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        rank = self._become_rank(bool(self._troubles))
        self.runner = PytestRunner(rank, session, self._items, self._troubles)
        try:
            rank.serve(self.runner)
        except WholeShutdown as shutdown:
            self._status = shutdown.code
        pytest_api.abandon_wrappers()
        raise session.Failed  # the one way out of pytest's loop that it does not report

    # Registering a plugin in each fork would cost milliseconds, so the rank's hooks are here.

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        assert self.runner is not None
        self.runner.run_phases(item)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        __tracebackhide__ = True
        assert self.runner is not None
        with self.runner.checks():
            return (yield)

    pytest_runtest_teardown = pytest_runtest_setup

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        assert self.runner is not None
        with self.runner.checks(of_body=True):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        with torch_api.brief_storages() if call.excinfo else nullcontext():
            report = yield
        if self.runner:
            self.runner.rank.log.note(call, report)
        return report

    @pytest.hookimpl(specname="pytest_runtest_makereport")
    def pytest_runtest_makereport_date(self, call: pytest.CallInfo[None]) -> None:
        # unittest's errors and a subtest's pass no wrapper, and making their report takes long.
        if self.runner and call.excinfo:
            self.runner.rank.log.date_trouble(self.runner.rank.test.pids)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.runner:  # only subtests log their own reports here
            self.runner.note_subtest(report)

    def pytest_warning_recorded(self, warning_message: Any, when: str) -> None:
        if self.runner and when == "runtest":
            self.runner.rank.log.warnings.append(warning_message)
