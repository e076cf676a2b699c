"""The plugin with which one trial's pytest writes down how the test has ended."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Generator
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import pytest

from pytest_cudarepro._bisect.packages.misfits import modules_of
from pytest_cudarepro._bisect.trials import FOLDER_OPTION, ORDER, RESULT, SEEN, Order, digest
from pytest_cudarepro._diagnosis.verdicts import Verdict
from pytest_cudarepro._facts.failure import symptom_of
from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._hardware.versions import of_distribution
from pytest_cudarepro._isolation.parent import environment
from pytest_cudarepro._isolation.protocol.topology import Topology
from pytest_cudarepro._plan import options
from pytest_cudarepro._plan.names import RANK_PLUGIN
from pytest_cudarepro._plan.plan import RankSpec
from pytest_cudarepro._pytest_reports.facts import ReportFacts
from pytest_cudarepro._util import places
from pytest_cudarepro._util.exceptions import message_of

_WITHOUT_THE_PLUGIN_SECONDS = 300.0
_OUTCOMES = {
    Verdict.REPRODUCED.value: "failed",
    Verdict.DEMONSTRATED.value: "failed",
    Verdict.REGRESSED.value: "failed",
    Verdict.DIFFERENT_FAILURE.value: "other",
    Verdict.NOT_RUN.value: "other",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    # Unlike a variable, an option reaches the ranks and does not reach a pytest that a test starts.
    parser.addoption(FOLDER_OPTION, type=Path, help="the folder of one trial of cudarepro bisect.")


def pytest_configure(config: pytest.Config) -> None:
    folder: Path = config.getoption(FOLDER_OPTION)
    order = msgspec.json.decode((folder / ORDER).read_bytes(), type=Order)
    config.pluginmanager.register(_Witness(folder, order.watched))
    if not config.pluginmanager.has_plugin(RANK_PLUGIN):
        config.pluginmanager.register(_Probe(folder / RESULT, order.package))


class _Witness:
    """It writes down the variables with which the test begins, in each process that runs it."""

    def __init__(self, folder: Path, watched: list[str]) -> None:
        self._folder, self._watched = folder, watched

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        environ = dict(os.environ)
        with suppress(ValueError):  # without the plugin, there is no such option
            if options.flag(item.config, "--adopt-ranks"):
                environ |= _of_adopted_ranks(item.config)
        seen = {name: digest(environ.get(name)) for name in self._watched}
        # Repeats have the same content and so share a file, which a crash must not leave half done.
        draft = self._folder / f"draft-{os.getpid()}"
        draft.write_text(json.dumps(seen))
        draft.replace(self._folder / SEEN.format(digest(seen)))


def _of_adopted_ranks(config: pytest.Config) -> dict[str, str]:
    """The variables that the plugin may set in ranks in which no hook of ours can look."""
    backend = "nccl" if options.flag(config, "--share-gpus") else None
    spec = RankSpec(envs=((), ()), backend=backend, is_adopted=True)
    topology = Topology.on_this_host(ranks=2, places=1, port=0, store=Path())
    names = {
        *environment.of_rank(spec, 0, [Gpu(index=0, uuid="")], topology, {}),
        *environment.flight_recorder(Path(), of_distribution("torch") or ""),
    }
    return dict.fromkeys(names, "set by the plugin")


class _Probe:
    def __init__(self, path: Path, package: str | None) -> None:
        self._path, self._package = path, package
        self._result: dict[str, Any] = {"outcome": "other", "text": "pytest could not collect it"}
        self._trouble: tuple[str, str] | None = None
        self._symptom: str | None = None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write(text=f"its module {'skips' if report.skipped else 'cannot be imported'}")
            self._result["is_broken"] = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        self._write(shadow=_shadow(self._package))
        if len(session.items) != 1:
            return True
        self._write(outcome="failed", text="crash of pytest itself")  # until it has reported
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Only for a test that runs in this process, where nothing else would end a hang."""

        def give_up() -> None:
            self._write(outcome="failed", text="hang")
            os._exit(1)

        seconds = _WITHOUT_THE_PLUGIN_SECONDS
        with suppress(pytest.UsageError):
            seconds = options.seconds(item.config, "cudarepro_timeout")
        timer = threading.Timer(seconds, give_up)
        timer.daemon = True
        timer.start()
        item.config.add_cleanup(timer.cancel)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (raised := call.excinfo) and not self._symptom:
            frames = [(str(each.path), each.lineno + 1) for each in reversed(raised.traceback)]
            line = places.location(frames, item.path) or item.path.name
            if raised.errisinstance((AssertionError, pytest.fail.Exception)):
                self._symptom = f"wrong-result in {line}"
            else:
                error = f"{raised.typename}: {message_of(raised.value)}"
                self._symptom = symptom_of(f"exception in {line}", error)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_strict_xpass = report.longreprtext.startswith("[XPASS(strict)]")
        has_failed = (report.failed and not is_strict_xpass) or (
            report.skipped and hasattr(report, "wasxfail")
        )
        if not self._trouble and (has_failed or report.skipped):
            self._trouble = ("failed", report.when) if has_failed else ("other", "it is skipped")
        if report.when != "teardown":
            return
        facts = ReportFacts.of(report)
        symptom, (outcome, text) = facts.symptom or self._symptom, self._trouble or ("passed", "")
        if outcome == "failed":
            outcome, text = ("failed", symptom) if symptom else ("other", f"an error in {text}")
        if facts.verdict:
            outcome = _OUTCOMES.get(facts.verdict, "passed")
            is_skipped = facts.verdict == Verdict.NOT_RUN.value
            text = f"it is skipped: {facts.reason}" if is_skipped else symptom or text
        self._write(outcome=outcome, text=text, is_repro=bool(facts.verdict), rate=facts.rate)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if exitstatus == pytest.ExitCode.INTERNAL_ERROR:
            self._write(outcome="other", text="pytest has met an internal error")
        if not self._result.get("is_broken"):
            self._write(tests=[item.nodeid for item in getattr(session, "items", [])])

    def _write(self, **news: object) -> None:
        self._result |= news
        self._path.write_text(json.dumps(self._result))


def _shadow(package: str | None) -> str | None:
    """The file that Python would import in place of the release that is on trial."""
    if package is None:
        return None
    distribution = metadata.distribution(package)
    root = Path(str(distribution.locate_file(""))).resolve()
    for spec in map(find_spec, modules_of(distribution)):
        if spec and spec.origin and not Path(spec.origin).resolve().is_relative_to(root):
            return spec.origin
    return None
