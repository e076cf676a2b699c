"""`--cudarepro-artifacts`: a folder for each failed test, with all that CI should keep of it."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import pytest

from pytest_cudarepro._inprocess.names import OF_A_TEST
from pytest_cudarepro._plan.names import ARTIFACTS_OPTION, ARTIFACTS_PROPERTY
from pytest_cudarepro._pytest_reports.artifact_folder import ArtifactFolder
from pytest_cudarepro._util.own_files import can_write_in
from pytest_cudarepro._util.text import counted, under_titles, without_colour

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

    from pytest_cudarepro._execution.result import RunResult
    from pytest_cudarepro._facts.failure import Failure

WHOLE_REPORT = "whole-report.txt"
"""The file among the ranks' logs that has what a brief report leaves out."""
_OF_A_RANK = re.compile(r"rank\d+\.(stdout|stderr|log|stacks|sanitizer)")
_ALWAYS_TEXT = (".log", ".stacks")
_SAMPLE_BYTES = 64 * 1024
_RUNS: pytest.StashKey[WeakKeyDictionary[pytest.TestReport, list[RunResult]]] = pytest.StashKey()
"""The runs in ranks behind each report. They are not on it, as it travels to other processes."""


def note_ranks(config: pytest.Config, report: pytest.TestReport, runs: Sequence[RunResult]) -> None:
    """Say, before a report is logged, which runs it tells of. An adopted test may have several."""
    if _RUNS in config.stash:
        config.stash[_RUNS][report] = list(runs)


class ArtifactWriter:
    """A pytest plugin that fills a test's folder as its failed reports are logged.

    The process that runs a test writes its folder, so xdist's controller writes only that of a
    test whose worker has died. An attempt that is followed by a rerun gets a subfolder.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._given = config.getoption(ARTIFACTS_OPTION)
        self._parent = config.invocation_params.dir / self._given
        self._began = time.time()
        self._runs = config.stash[_RUNS] = WeakKeyDictionary()
        self._folders: dict[str, ArtifactFolder] = {}
        self._awaiting_teardown: dict[str, Path] = {}
        """The subfolder of each attempt that has failed in this very process."""
        self._kept: set[object] = set()
        """The folders of all workers."""
        if problem := self._make_parent(config):
            raise pytest.UsageError(f"{ARTIFACTS_OPTION}={self._given}: {problem}")

    def _make_parent(self, config: pytest.Config) -> str | None:
        """Make the folder of all artifacts now, or say why that cannot be done."""
        # pytest takes the next word for the option's value, and would leave that test out.
        if not self._given or self._given.partition("::")[0].endswith(".py"):
            return f"expected a folder, as in {ARTIFACTS_OPTION}=artifacts"
        basetemp = config.getoption("basetemp", None)
        if basetemp and self._parent.resolve().is_relative_to(Path(basetemp).resolve()):
            return "pytest empties --basetemp, so choose a folder outside it"
        try:
            self._parent.mkdir(parents=True, exist_ok=True)
        except FileExistsError:
            return "it exists and is not a folder"
        except OSError as error:
            return f"the folder could not be made: {error.strerror}"
        if not can_write_in(self._parent):
            return "the folder is not writable"
        return None

    # First, so that xdist and the JUnit writer get the report with its property.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_from_a_worker = hasattr(report, "worker_id")
        if not is_from_a_worker:
            try:
                self._keep(report)
            except OSError as error:  # a full disk must not change the outcome of a test
                report.sections.append(("cudarepro", f"its artifacts are incomplete: {error}"))
            if folder := self._folders.get(report.nodeid):
                shown = str(Path(self._given, folder.path.name))
                report.user_properties.append((ARTIFACTS_PROPERTY, shown))
        self._kept.update(
            value for name, value in report.user_properties if name == ARTIFACTS_PROPERTY
        )

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._kept:
            tests = counted(len(self._kept), "test")
            terminalreporter.write_sep("-", f"artifacts of {tests}: {self._parent}")

    def _keep(self, report: pytest.TestReport) -> None:
        runs = self._runs.pop(report, None)
        # pytest-rerunfailures has an outcome of its own, which pytest's types do not know.
        is_rerun = str(report.outcome) == "rerun"
        if report.failed or is_rerun:
            attempt = Path()
            if is_rerun:
                attempt = Path(f"attempt-{getattr(report, 'rerun', 0) + 1}")
            folder = self._folder_of(report.nodeid)
            folder.append(attempt / "report.txt", _in_words(report))
            if runs:
                _keep_files_of_ranks(folder, attempt, runs)
            else:
                self._awaiting_teardown[report.nodeid] = attempt
        if runs:
            self._awaiting_teardown.pop(report.nodeid, None)
        elif report.when == "teardown" and report.nodeid in self._awaiting_teardown:
            attempt = self._awaiting_teardown.pop(report.nodeid)
            _keep_own_output(self._folders[report.nodeid], attempt, report)

    def _folder_of(self, nodeid: str) -> ArtifactFolder:
        if nodeid not in self._folders:
            self._folders[nodeid] = ArtifactFolder(self._parent, nodeid, self._began)
        return self._folders[nodeid]


def _in_words(report: pytest.TestReport) -> str:
    failure = (f"{report.nodeid} failed in {report.when}", report.longreprtext)
    return without_colour(under_titles([failure, *report.sections]))


def _keep_own_output(folder: ArtifactFolder, attempt: Path, teardown: pytest.TestReport) -> None:
    """The report of a teardown has what pytest has captured in all phases."""
    texts = {"stdout": teardown.capstdout, "stderr": teardown.capstderr, "log": teardown.caplog}
    for stream, text in texts.items():
        if text:
            folder.append(attempt / f"pytest.{stream}", without_colour(text))


def _keep_files_of_ranks(folder: ArtifactFolder, attempt: Path, runs: list[RunResult]) -> None:
    for number, run in enumerate(runs, start=1):
        launch = attempt
        if number < len(runs):
            launch = attempt / f"launch-{number}"
        if run.folder:
            for file in _worth_keeping(run.folder):
                folder.copy(launch / file.relative_to(run.folder), file)
        if run.failure:
            _draw(folder, launch / "calls.html", run.failure)


def _draw(folder: ArtifactFolder, name: Path, failure: Failure) -> None:
    # Only a run that keeps a failure pays for this import.
    from pytest_cudarepro._explain import page

    if folder.has(name):  # an earlier phase of this run has failed too
        return
    if picture := page.of_failure(failure):
        folder.append(name, picture)


def _worth_keeping(source: Path) -> Iterator[Path]:
    """The ranks' folder also has their `tmp_path`, their store and the rings of calls."""
    for file in source.glob("*"):
        if (_OF_A_RANK.fullmatch(file.name) or file.name == WHOLE_REPORT) and _has_content(file):
            yield file
    for file in (source / OF_A_TEST).rglob("*"):
        if _has_content(file) and _is_text(file):
            yield file


def _has_content(file: Path) -> bool:
    return file.is_file() and not file.is_symlink() and file.stat().st_size > 0


def _is_text(file: Path) -> bool:
    if file.suffix in _ALWAYS_TEXT:  # whatever a process has printed into it
        return True
    with file.open("rb") as opened:
        return b"\0" not in opened.read(_SAMPLE_BYTES)
