"""Starting pytest in a child with the parent's options, to collect just the tests it may run."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Generator
from typing import Any, NoReturn

import pytest

from pytest_cudarepro import _pytest_api
from pytest_cudarepro._isolation import forker, freshness
from pytest_cudarepro._isolation.channel import Channel
from pytest_cudarepro._isolation.messages import Ready, Session, TestKey
from pytest_cudarepro._isolation.rank import Rank, Troubles
from pytest_cudarepro._names import RANK_PLUGIN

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


def key_of(item: pytest.Item) -> TestKey:
    """Unlike the node id, this does not depend on the command line or on xdist's groups."""
    names = [node.name for node in item.listchain() if not isinstance(node, _ABOVE_TESTS)]
    return str(item.path), "::".join(names)


_ABOVE_TESTS = (pytest.Session, pytest.Directory, pytest.File)


def run_rank(descriptors: list[int]) -> NoReturn:
    """The plain path: a rank that collects for itself."""
    rank = Rank(descriptors)
    assert rank.seat.session is not None
    _Child(rank.seat.session, lambda _: rank).run()


def run_collector(descriptor: int) -> NoReturn:
    """The fast path: collect once, and fork ranks from the result."""
    channel = Channel(descriptor)
    session, _ = channel.receive()
    assert isinstance(session, Session)
    collection = freshness.Collection()

    def fork_rank(had_trouble: bool) -> Rank:
        # Each rank gets to meet an import error itself, with its own variables set.
        if unfit := ("fails", None) if had_trouble else collection.finish():
            channel.send(Ready(os.getpid(), *unfit))
            os._exit(0)
        channel.send(Ready(os.getpid()))
        _, descriptors = forker.serve(channel)
        collection.reseed_fork()
        return Rank(descriptors)

    _Child(session, fork_rank).run()


class _Child:
    """The plugin that replaces collection and the main loop in a child."""

    def __init__(self, session: Session, become_rank: Callable[[bool], Rank]) -> None:
        self.__name__ = RANK_PLUGIN
        self._session = session
        self._become_rank = become_rank
        self._items: dict[TestKey, pytest.Item] = {}
        self._troubles: Troubles = []
        self.rank: Rank | None = None

    def run(self) -> NoReturn:
        session = self._session
        freshness.set_variables(session.variables)
        os.chdir(session.directory)
        sys.path[:], sys.argv[:] = session.sys_path, session.argv
        config = _pytest_api.prepare_config(session.args, [*session.plugins, self])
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
        _pytest_api.redirect_terminal(config, open(os.devnull, "w"))  # noqa: SIM115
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
        self.rank.serve(session, self._items, self._troubles)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        # Reached only if collection was cut short. Report writers must not run in a child.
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
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        assert self.rank is not None
        with self.rank.cuda_checks():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self.rank and call.excinfo and (report.failed or hasattr(report, "wasxfail")):
            self.rank.errors.append(call.excinfo.value)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.rank:  # only subtests log their own reports here
            self.rank.subtests.append(report)

    def pytest_warning_recorded(self, warning_message: Any, when: str) -> None:
        if self.rank and when == "runtest":
            self.rank.warnings.append(warning_message)
