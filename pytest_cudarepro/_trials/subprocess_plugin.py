"""The plugin through which a pytest in a subprocess hands back the result of its trial."""

from __future__ import annotations

import os
import threading
from collections.abc import Generator
from pathlib import Path

import msgspec
import pytest

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._plan import options
from pytest_cudarepro._plan.names import RANK_PLUGIN
from pytest_cudarepro._trials.observer import TrialObserver
from pytest_cudarepro._trials.result import TrialResult

RESULT_OPTION = "--cudarepro-trial-result"
_TIMEOUT_WITHOUT_THE_PLUGIN = 300.0


class SessionResult(msgspec.Struct, frozen=True, kw_only=True):
    """What a run of pytest hands back."""

    trial: TrialResult
    nodeids: list[str] | None = None
    """The tests that were selected, if collection has worked. Only a single one is run."""


def pytest_addoption(parser: pytest.Parser) -> None:
    # Unlike a variable, an option does not reach a pytest that the test itself starts.
    parser.addoption(RESULT_OPTION, type=Path, help="where one trial writes its result.")


def pytest_configure(config: pytest.Config) -> None:
    if config.pluginmanager.has_plugin(RANK_PLUGIN):
        return
    observer = TrialObserver()
    config.pluginmanager.register(observer)
    config.pluginmanager.register(_ResultWriter(config.getoption(RESULT_OPTION), observer))


class _ResultWriter:
    """A plugin that keeps the file of the result up to date.

    A test that is not isolated can take pytest down with it. So before each step, the file is
    given the result that holds if this process dies during that step.
    """

    def __init__(self, path: Path, observer: TrialObserver) -> None:
        self._path = path
        self._observer = observer
        self._trial = TrialResult(outcome="unknown", reason="pytest could not collect it")
        self._nodeids: list[str] | None = None
        self._is_module_broken = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed:
            return
        self._is_module_broken = True
        if report.skipped:
            self._write(TrialResult(outcome="unknown", reason="its module skips"))
        else:
            self._write(TrialResult(outcome="unknown", reason="its module cannot be imported"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if len(session.items) != 1:
            return True
        if not self._is_module_broken:
            crash = TrialResult(outcome="failed", kind=Kind.CRASH, symptom="crash of pytest itself")
            self._write(crash)
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """This is called only for a test in this process, where nothing else would end a hang."""
        try:
            seconds = options.seconds(item.config, "cudarepro_timeout")
        except pytest.UsageError:
            seconds = _TIMEOUT_WITHOUT_THE_PLUGIN
        timer = threading.Timer(seconds, self._give_up)
        timer.daemon = True
        timer.start()
        item.config.add_cleanup(timer.cancel)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self) -> Generator[None]:
        yield
        if self._observer.result:
            self._write(self._observer.result)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self._is_module_broken:
            self._nodeids = [item.nodeid for item in getattr(session, "items", [])]
        if exitstatus == pytest.ExitCode.INTERNAL_ERROR:
            self._write(TrialResult(outcome="unknown", reason="pytest has met an internal error"))
        else:
            self._write(self._trial)

    def _give_up(self) -> None:
        self._write(TrialResult(outcome="failed", kind=Kind.HANG, symptom="hang"))
        os._exit(1)

    def _write(self, trial: TrialResult) -> None:
        self._trial = trial
        # A reason may quote a lone surrogate, which JSON in UTF-8 cannot hold.
        reason = trial.reason.encode(errors="replace").decode()
        session = SessionResult(
            trial=msgspec.structs.replace(trial, reason=reason), nodeids=self._nodeids
        )
        self._path.write_bytes(msgspec.json.encode(session))
