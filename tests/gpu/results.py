"""What run.py keeps in its folder: a machine's record and failures, and the last call's output."""

import re
from dataclasses import replace
from itertools import count
from pathlib import Path

from pytest_cudarepro._catalogue import records
from pytest_cudarepro._catalogue.records import RunRecord
from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._hardware.versions import release


class Failures:
    """The whole report of each test whose last run has failed, on a page of its own."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> dict[str, str]:
        pages = self.path.read_text("utf-8").split("\f\n") if self.path.exists() else []
        return {test: text for test, _, text in (page.partition("\n") for page in pages)}

    def set(self, test: str, text: str) -> None:
        """No text means that the test has not failed."""
        reports = self.read() | {test: text.replace("\f", "")}
        if pages := [f"{name}\n{report}" for name, report in reports.items() if report]:
            self.path.write_text("\f\n".join(pages), "utf-8", "backslashreplace")
        else:
            self.path.unlink(missing_ok=True)


class Results:
    def __init__(self, folder: Path, machine: Machine) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._record = _record_of(machine, folder)
        self.failures = Failures(self._path.with_suffix(".failures.log"))
        self.log = folder / "last-call.log"
        self.log.write_text("")

    def outcomes(self) -> dict[str, str]:
        return {test.id: test.outcome for test in self._record.tests} if self._record else {}

    def add(self, path: Path) -> str:
        """Take in this call's record, and say how far the run has come."""
        new = records.read(path)
        record = _joined(self._record, new) if self._record else new
        records.write(record, self._path)
        state = "run this again for the rest" if record.partial else "none is left"
        return f"{len(record.tests)} tests are on record in {self._path.name}; {state}"


def _record_of(machine: Machine, folder: Path) -> tuple[Path, RunRecord | None]:
    """A machine with the same name but another driver, say, starts a record of its own."""
    gpus = machine.visible
    hardware = f"{len(gpus)}x-{gpus[0].name or 'gpu'}" if gpus else "no-gpu"
    name = f"{hardware}-torch-{release(machine.version('torch'))}"
    stem = re.sub(r"[^a-z0-9.]+", "-", name.lower())
    for number in count(1):
        path = folder / f"{stem}{f'-{number}' * (number > 1)}.json"
        if not path.exists():
            return path, None
        record = records.read(path)
        here = {name: machine.version(name) for name in record.versions} | machine.public_versions()
        if here == record.versions:
            return path, record


def _joined(earlier: RunRecord, later: RunRecord) -> RunRecord:
    tests = {test.id: test for test in earlier.tests}
    for test in later.tests:
        if test.outcome != "skipped" or test.id not in tests:  # a skip takes no failure back
            tests[test.id] = test
    return replace(
        later,
        modified=earlier.modified or earlier.commit != later.commit or later.modified,
        share_gpus=earlier.share_gpus or later.share_gpus,
        versions=earlier.versions | later.versions,
        tests=tuple(tests[name] for name in sorted(tests)),
    )
