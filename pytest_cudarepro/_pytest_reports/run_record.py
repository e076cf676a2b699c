"""`--repro-record`: gathering a run's verdicts into a record."""

from __future__ import annotations

import os
import subprocess
from dataclasses import replace
from datetime import datetime, timezone
from typing import TYPE_CHECKING

import pytest

from pytest_cudarepro._catalogue import records
from pytest_cudarepro._catalogue.records import RecordedTest, RunRecord
from pytest_cudarepro._hardware.allocation import GpuAllocation, is_remote
from pytest_cudarepro._plan import options
from pytest_cudarepro._plan.names import STAND_IN_VARIABLE
from pytest_cudarepro._pytest_reports.facts import ReportFacts
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import secrets_in, without_credentials, without_paths
from pytest_cudarepro._util.project_words import project_words
from pytest_cudarepro._util.secrets import Secrets
from pytest_cudarepro._util.text import printable

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)


class RunRecordWriter:
    """A pytest plugin that writes the run record, in the process that sees every report.

    It is made while pytest is configured, and refuses then whatever would keep it from writing.
    A test enters the record with its last report. The file is written when the session finishes,
    also after Ctrl-C, and the terminal's summary says what has come of that.
    """

    def __init__(self, config: pytest.Config, allocation: GpuAllocation) -> None:
        self._config = config
        self._allocation = allocation
        self._given = config.getoption("cudarepro_repro_record")
        self._path = config.invocation_params.dir / self._given
        self._outcomes: dict[str, str] = {}
        self._tests: dict[str, RecordedTest] = {}
        self._libraries: dict[str, str] = {}
        self._missed_files = False
        self._remark = ""
        # A module may remove a secret from the environment once it has read it.
        self._first_environ = dict(os.environ)
        self._check_usage()

    def _check_usage(self) -> None:
        if os.environ.get(STAND_IN_VARIABLE):
            raise pytest.UsageError(
                f"--repro-record: {STAND_IN_VARIABLE} is set, and a run over a stand-in is no"
                " evidence about a GPU or a bug"
            )
        # pytest takes the next word for the option's value, and would leave that test out.
        if self._given.partition("::")[0].endswith(".py"):
            raise pytest.UsageError(
                f"--repro-record: {self._given} names Python code and is not a run record; give"
                " the record's file first, as in --repro-record=run.json"
            )
        try:
            records.FILE.check(self._path)
        except (BadInput, OSError) as error:
            raise pytest.UsageError(f"--repro-record: {error}") from None
        worker_specs = self._config.getoption("tx", None) or ()
        if any(is_remote(spec) for spec in worker_specs):
            raise pytest.UsageError(
                "--repro-record describes one machine, so it cannot be used with remote workers"
            )

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._missed_files = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        outcome = _outcome(report)
        has_passed_so_far = self._outcomes.get(report.nodeid, "passed") == "passed"
        if outcome != "rerun" and (has_passed_so_far or report.failed):
            self._outcomes[report.nodeid] = outcome
        if report.when in ("setup", "call"):
            return
        # This is the teardown's report, or xdist's word of a dead worker.
        facts = ReportFacts.of(report)
        self._tests[report.nodeid] = RecordedTest(
            id=report.nodeid,
            outcome=self._outcomes.get(report.nodeid, outcome),
            url=facts.url,
            control=facts.control,
            verdict=facts.verdict,
            kind=facts.kind,
            rank=facts.rank,
            boundary=facts.boundary,
            rate=facts.rate,
        )
        if facts.libraries:
            self._libraries.update(facts.libraries)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._allocation.machine.simulation:
            self._remark = "no run record is written for a simulated machine"
            return
        if not self._tests:
            self._remark = "no run record is written, as no test finished"
            return
        all_have_run = exitstatus in _FINISHED and len(self._tests) >= session.testscollected
        partial = self._missed_files or not all_have_run
        try:
            records.write(self._record(partial), self._path)
        except (BadInput, OSError) as error:
            self._remark = f"could not write the run record: {error}"
            if exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
            return
        if partial:
            self._remark = f"wrote a partial run record to {self._given}"
        else:
            self._remark = f"wrote a run record to {self._given}"

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        terminalreporter.write_line(f"cudarepro: {self._remark}")

    def _record(self, partial: bool) -> RunRecord:
        machine = self._allocation.machine
        # Under xdist this process has imported none of the tests' files.
        files = {self._config.rootpath / nodeid.partition("::")[0] for nodeid in self._tests}
        secrets = secrets_in({**self._first_environ, **os.environ}, project_words(files))
        return RunRecord(
            date=datetime.now(timezone.utc).date().isoformat(),
            commit=self._git("rev-parse", "HEAD"),
            modified=self._is_modified(),
            partial=partial,
            share_gpus=options.flag(self._config, "--share-gpus"),
            versions=machine.public_versions() | dict(sorted(self._libraries.items())),
            inventory=replace(machine.inventory, gpus=self._allocation.usable),
            tests=tuple(_public(self._tests[nodeid], secrets) for nodeid in sorted(self._tests)),
        )

    def _is_modified(self) -> bool | None:
        # Records are left out, as writing one says nothing about the code.
        changed_files = self._git("diff", "--name-only", "HEAD", "--", ":(top)", ":(exclude)*.json")
        if changed_files is None:
            return None
        return bool(changed_files)

    def _git(self, *arguments: str) -> str | None:
        try:
            answer = subprocess.run(
                ["git", *arguments], cwd=self._config.rootpath, capture_output=True, check=True
            )
        except (OSError, subprocess.CalledProcessError):
            return None
        return answer.stdout.decode(errors="replace").strip()


def _outcome(report: pytest.TestReport) -> str:
    if hasattr(report, "wasxfail"):
        if report.skipped:
            return "xfailed"
        return "xpassed"
    if report.failed and report.when != "call":
        return "error"
    return report.outcome


def _public(test: RecordedTest, secrets: Secrets) -> RecordedTest:
    """The test without the secrets, paths and names that its texts may hold."""

    def public(text: str) -> str:
        # Secrets go first, as one that has lost a path or a user's name would no longer be known.
        return without_paths(secrets.hide(printable(text)))

    file, separator, name = test.id.partition("::")
    test = replace(test, id=without_paths(printable(file)) + separator + public(name))
    if test.url:
        test = replace(test, url=without_credentials(test.url))
    if test.boundary:
        test = replace(test, boundary=public(test.boundary))
    return test
