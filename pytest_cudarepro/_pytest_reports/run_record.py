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
from pytest_cudarepro._hardware import inventory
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
        self._first_environ = dict(os.environ)  # a module may remove a secret once it has read it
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
        if any(map(is_remote, config.getoption("tx", None) or ())):
            raise pytest.UsageError(
                "--repro-record describes one machine, so it cannot be used with remote workers"
            )

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._missed_files |= report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        earlier, outcome = self._outcomes.get(report.nodeid, "passed"), _outcome(report)
        if outcome != "rerun" and (earlier == "passed" or report.failed):
            self._outcomes[report.nodeid] = outcome
        if report.when not in ("setup", "call"):  # teardown, or xdist's word of a dead worker
            facts = ReportFacts.of(report)
            self._tests[report.nodeid] = RecordedTest(
                report.nodeid,
                self._outcomes.get(report.nodeid, outcome),
                facts.url,
                facts.control,
                facts.verdict,
                facts.kind,
                facts.rank,
                facts.boundary,
                facts.rate,
            )
            self._libraries |= facts.libraries or {}

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._allocation.machine.simulation:
            self._remark = "no run record is written for a simulated machine"
        elif not self._tests:
            self._remark = "no run record is written, as no test finished"
        else:
            whole = exitstatus in _FINISHED and len(self._tests) >= session.testscollected
            partial = self._missed_files or not whole
            try:
                records.write(self._record(partial), self._path)
            except (BadInput, OSError) as error:
                self._remark = f"could not write the run record: {error}"
                session.exitstatus = exitstatus or pytest.ExitCode.INTERNAL_ERROR
            else:
                self._remark = f"wrote a {'partial ' * partial}run record to {self._given}"

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        terminalreporter.write_line(f"cudarepro: {self._remark}")

    def _record(self, partial: bool) -> RunRecord:
        machine = self._allocation.machine
        # Under xdist this process has imported none of the tests' files.
        files = {self._config.rootpath / nodeid.partition("::")[0] for nodeid in self._tests}
        secrets = secrets_in({**self._first_environ, **os.environ}, project_words(files))
        changes = self._git("diff", "--name-only", "HEAD", "--", ":(top)", ":(exclude)*.json")
        return RunRecord(
            datetime.now(timezone.utc).date().isoformat(),
            self._git("rev-parse", "HEAD"),
            None if changes is None else bool(changes),
            partial,
            options.flag(self._config, "--share-gpus"),
            machine.public_versions() | dict(sorted(self._libraries.items())),
            inventory.to_json(replace(machine.inventory, gpus=self._allocation.usable)),
            tuple(_public(test, secrets) for _, test in sorted(self._tests.items())),
        )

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
        return "xfailed" if report.skipped else "xpassed"
    return "error" if report.failed and report.when != "call" else report.outcome


def _public(test: RecordedTest, secrets: Secrets) -> RecordedTest:
    # Secrets go first, as one that has lost a path or a user's name would no longer be known.
    def public(text: str) -> str:
        return without_paths(secrets.hide(printable(text)))

    file, separator, name = test.id.partition("::")
    return replace(
        test,
        id=without_paths(printable(file)) + separator + public(name),
        url=test.url and without_credentials(test.url),
        boundary=test.boundary and public(test.boundary),
    )
