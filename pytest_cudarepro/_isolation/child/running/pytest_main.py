"""Starting pytest in a child with the parent's options, to collect just the tests it may run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Sequence
from typing import Any, NoReturn

import pytest

from pytest_cudarepro._compat import pytest_api, torch_api
from pytest_cudarepro._isolation.child.ending.shutdown import WholeShutdown
from pytest_cudarepro._isolation.child.rank import Rank
from pytest_cudarepro._isolation.child.running.pytest_runner import CollectionProblems, PytestRunner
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
_HOOKS_RUN_AGAIN = (
    "The conftests' pytest_configure and pytest_sessionstart run again in each rank. Guard what"
    f' must happen only once with `if not config.pluginmanager.has_plugin("{RANK_PLUGIN}")`'
)


def run(invocation: PytestInvocation, become_rank: Callable[[bool], Rank]) -> NoReturn:
    """Collect the invocation's files, call `become_rank`, and serve as the rank that it returns."""
    _RankPlugin(invocation, become_rank).run()


def survey(invocation: PytestInvocation, answer: Callable[[Selected], NoReturn]) -> NoReturn:
    """Collect what the command line selects, and give that to `answer`."""
    _SurveyPlugin(invocation, answer).run()


class _ChildPlugin:
    """A pytest plugin that starts pytest in a child, and keeps it from doing the parent's work.

    `run` starts a session with the parent's options, less those that distribute or record tests.
    A subclass takes the session over from the collection on. The session never finishes in the
    usual way: the process either exits within it, or leaves it by `WholeShutdown`.
    """

    def __init__(self, invocation: PytestInvocation) -> None:
        self.__name__ = RANK_PLUGIN  # pluggy registers a plugin under this name
        self._invocation = invocation
        self._parent_only = dict(_PARENT_ONLY)
        self._problems: CollectionProblems = []
        self._exit_status: int | str | None = None
        """Set once the rank is on its way to the interpreter's shutdown."""

    def run(self) -> NoReturn:
        invocation = self._invocation
        os.chdir(invocation.directory)
        sys.path[:] = invocation.sys_path
        sys.argv[:] = invocation.argv
        config = pytest_api.prepare_config(invocation.args, [*invocation.plugins, self])
        options = vars(config.option)
        options.update(self._parent_only)
        options.update(invocation.options)
        options["basetemp"] = str(invocation.basetemp)
        for name in _PARENT_ONLY_PLUGINS:
            if config.pluginmanager.has_plugin(name):
                config.pluginmanager.unregister(name=name)
        if invocation.workerinput is not None:
            # Conftests and plugins know an xdist worker by these attributes.
            vars(config).update(workerinput=invocation.workerinput, workeroutput={})
        status = config.hook.pytest_cmdline_main(config=config)
        raise RuntimeError(
            f"pytest ended with {status!r} before it ran the test. {_HOOKS_RUN_AGAIN}"
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        vars(early_config.known_args_namespace).update(self._parent_only)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        pytest_api.redirect_terminal(config, open(os.devnull, "w"))  # noqa: SIM115
        missing_markers = set(self._invocation.markers).difference(config.getini("markers"))
        for line in missing_markers:
            config.addinivalue_line("markers", line)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed:
            self._problems.append((collector.path, report))
        return report

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr, file=sys.stderr)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        """Leave before any other plugin's hook, as report writers must not run in a child."""
        if self._exit_status is not None:
            raise WholeShutdown(self._exit_status)
        error = sys.exc_info()[1]
        if error:
            print(error, file=sys.stderr)
        else:
            print("pytest stopped before it ran the test", file=sys.stderr)
        os._exit(1)
        yield  # a wrapper must be a generator


class _SurveyPlugin(_ChildPlugin):
    """The plugin of a survey, which collects as the command line says, answers, and ends."""

    def __init__(
        self, invocation: PytestInvocation, answer: Callable[[Selected], NoReturn]
    ) -> None:
        super().__init__(invocation)
        self._answer = answer
        # These two have a say in what the command line selects.
        del self._parent_only["deselect"]
        del self._parent_only["pyargs"]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> NoReturn:
        arguments = session.config.args
        if not _try_to_collect(session, arguments):
            # The command line names a test that this rank lacks, which must not cost it the rest.
            found = [argument for argument in arguments if _try_to_collect(session, [argument])]
            if found:
                session.items = list(session.perform_collect(found))
            else:
                session.items = []
        tests = tuple(map(_as_selected, session.items))
        errors = {path: report.longreprtext for path, report in self._problems if report.failed}
        self._answer(Selected(tests=tests, errors=errors))


def _try_to_collect(session: pytest.Session, arguments: Sequence[str]) -> bool:
    """Collect into `session.items`. Returns false if an argument names a test that is not there."""
    try:
        session.perform_collect(arguments)
    except pytest.UsageError as error:
        if not str(error.args[0]).startswith(("not found", "found no collectors")):
            raise
        return False
    return True


def _as_selected(item: pytest.Item) -> SelectedTest:
    _, line, _ = item.location
    return SelectedTest(
        key=key_of(item),
        line=line,
        fixtures=tuple(getattr(item, "fixturenames", ())),
        markers=frozenset(marker.name for marker in item.iter_markers()),
    )


class _RankPlugin(_ChildPlugin):
    """The plugin of a collector or a rank, which replaces pytest's collection and main loop.

    It collects only the invocation's files. In place of the loop it calls `become_rank`, which in
    a collector returns once in each fork. `runner` is `None` until then, and afterwards the hooks
    of each test lead to it.
    """

    def __init__(self, invocation: PytestInvocation, become_rank: Callable[[bool], Rank]) -> None:
        super().__init__(invocation)
        self._become_rank = become_rank
        self._items: dict[TestKey, pytest.Item] = {}
        self.runner: PytestRunner | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        # Relative, as pytest would take brackets in the folders above for a parameter.
        directory = self._invocation.directory
        paths = [os.path.relpath(file, directory) for file in self._invocation.files]
        session.perform_collect(paths)
        return True

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        # Not `session.items`: a sharding plugin would deselect from this shorter list anew.
        self._items[key_of(item)] = item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        rank = self._become_rank(bool(self._problems))
        self.runner = PytestRunner(rank, session, self._items, self._problems)
        try:
            rank.serve(self.runner)
        except WholeShutdown as shutdown:
            self._exit_status = shutdown.code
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
        if call.excinfo:
            with torch_api.brief_storages():
                report = yield
        else:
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
