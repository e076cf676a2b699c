"""Starting pytest in a child with the parent's options, to collect just the tests it may run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_cudarepro._compat import pytest_api, torch_api
from pytest_cudarepro._isolation.child import fork_safety, fork_server
from pytest_cudarepro._isolation.child.ending.shutdown import WholeShutdown
from pytest_cudarepro._isolation.child.inherited import exit_handlers, randomness
from pytest_cudarepro._isolation.child.inherited.device_queries import DeviceQueries
from pytest_cudarepro._isolation.child.pytest_rank import PytestRank, Troubles
from pytest_cudarepro._isolation.protocol.channel import Channel
from pytest_cudarepro._isolation.protocol.convert import key_of
from pytest_cudarepro._isolation.protocol.messages import PytestInvocation, Ready, TestKey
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
    "xmlpath": None,
}
_PARENT_ONLY_PLUGINS = ("rerunfailures", "timeout")


def run_rank(descriptors: list[int], inheritance: fork_safety.Inheritance) -> NoReturn:
    """The plain path: a rank that collects for itself."""
    rank = PytestRank(descriptors, inheritance)
    assert rank.identity.session is not None
    watches = ExitStack()
    watches.enter_context(randomness.seeding_new_generators(rank.identity.seed))

    def stop_watching(_: bool) -> PytestRank:
        watches.close()
        return rank

    _Child(rank.identity.session, stop_watching).run()


def run_collector(descriptor: int, inheritance: fork_safety.Inheritance) -> NoReturn:
    """The fast path: collect once, and fork ranks from the result."""
    channel = Channel(descriptor)
    session, _ = channel.receive()
    assert isinstance(session, PytestInvocation)
    fitness, watches = fork_safety.Fitness(), ExitStack()
    queries = DeviceQueries(lambda: not fitness.has_new_threads())

    def give_up(problem: str, remedy: str | None) -> NoReturn:
        watches.close()
        channel.send(Ready(os.getpid(), problem, remedy, inheritance.temporaries.latest))
        os._exit(0)

    def fork_rank(had_trouble: bool) -> PytestRank:
        watches.close()
        # Each rank gets to meet an import error itself, and to report it.
        if unfit := ("fails", None) if had_trouble else fitness.problem():
            give_up(*unfit)
        exit_handlers.drop_idle_finalizers()
        inheritance.shutdown.note_imports()
        doomed = filter(exit_handlers.will_be_finalized, inheritance.temporaries.latest)
        channel.send(Ready(os.getpid(), temporary=tuple(doomed), variables_read=frozenset(read)))
        _, descriptors = fork_server.serve(channel)
        queries.catch_up()
        return PytestRank(descriptors, inheritance)

    watches.enter_context(inheritance.importing(session.seed, Path(f"{session.basetemp}-imports")))
    read = watches.enter_context(fork_safety.noting_variables())
    watches.enter_context(queries.answered_by_forks())
    watches.enter_context(
        torch_api.on_rendezvous(lambda: give_up("makes a process group", "make it in a fixture"))
    )
    _Child(session, fork_rank).run()


class _Child:
    """The plugin that replaces collection and the main loop in a child."""

    def __init__(
        self, session: PytestInvocation, become_rank: Callable[[bool], PytestRank]
    ) -> None:
        self.__name__ = RANK_PLUGIN
        self._session = session
        self._become_rank = become_rank
        self._items: dict[TestKey, pytest.Item] = {}
        self._troubles: Troubles = []
        self._status: int | str | None = None
        """Set once the rank is on its way to the interpreter's shutdown."""
        self.rank: PytestRank | None = None

    def run(self) -> NoReturn:
        session = self._session
        fork_safety.set_variables(session.variables)
        os.chdir(session.directory)
        sys.path[:], sys.argv[:] = session.sys_path, session.argv
        config = pytest_api.prepare_config(session.args, [*session.plugins, self])
        vars(config.option).update(_PARENT_ONLY, **session.options, basetemp=str(session.basetemp))
        for name in _PARENT_ONLY_PLUGINS:
            if config.pluginmanager.has_plugin(name):
                config.pluginmanager.unregister(name=name)
        if session.workerinput is not None:
            vars(config).update(workerinput=session.workerinput, workeroutput={})
        status = config.hook.pytest_cmdline_main(config=config)
        raise RuntimeError(f"pytest ended with {status!r} before it ran the test")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        vars(early_config.known_args_namespace).update(_PARENT_ONLY)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        pytest_api.redirect_terminal(config, open(os.devnull, "w"))  # noqa: SIM115
        for line in set(self._session.markers).difference(config.getini("markers")):
            config.addinivalue_line("markers", line)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        # Relative, as pytest would take brackets in the folders above for a parameter.
        directory = self._session.directory
        session.perform_collect([os.path.relpath(file, directory) for file in self._session.files])
        return True

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        # Not `session.items`: a sharding plugin would deselect from this shorter list anew.
        self._items[key_of(item)] = item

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

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        self.rank = self._become_rank(bool(self._troubles))
        try:
            self.rank.serve(session, self._items, self._troubles)
        except WholeShutdown as shutdown:
            self._status = shutdown.code
        raise session.Failed  # the one way out of pytest's loop that it does not report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        """Report writers must not run in a child."""
        if self._status is not None:
            raise WholeShutdown(self._status)
        print(sys.exc_info()[1] or "pytest stopped before it ran the test", file=sys.stderr)
        os._exit(1)
        yield

    # Registering a plugin in each fork would cost milliseconds, so the rank's hooks are here.

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        assert self.rank is not None
        self.rank.run_phases(item)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        __tracebackhide__ = True
        assert self.rank is not None
        with self.rank.checks():
            return (yield)

    pytest_runtest_teardown = pytest_runtest_setup

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        assert self.rank is not None
        with self.rank.checks(of_body=True):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        with torch_api.brief_storages() if call.excinfo else nullcontext():
            report = yield
        if self.rank:
            self.rank.log.note(call, report)
        return report

    @pytest.hookimpl(specname="pytest_runtest_makereport")
    def pytest_runtest_makereport_date(self, call: pytest.CallInfo[None]) -> None:
        # unittest's errors and a subtest's pass no wrapper, and making their report takes long.
        if self.rank and call.excinfo:
            self.rank.log.date_trouble(self.rank.test.pids)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.rank:  # only subtests log their own reports here
            self.rank.log.subtests.append(report)

    def pytest_warning_recorded(self, warning_message: Any, when: str) -> None:
        if self.rank and when == "runtest":
            self.rank.log.warnings.append(warning_message)
