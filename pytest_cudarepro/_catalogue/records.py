"""Run records: which verdicts a machine and a torch gave."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from pytest_cudarepro._diagnosis.verdicts import Verdict
from pytest_cudarepro._hardware import inventory
from pytest_cudarepro._hardware.inventory import Inventory
from pytest_cudarepro._util import json_files
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.own_files import OwnFile

FORMAT = 1

_VERDICTS = [verdict.value for verdict in Verdict]


@dataclass(frozen=True, kw_only=True)
class RecordedTest:
    """What came of one test. All but `id` and `outcome` is taken from its `ReportFacts`."""

    id: str
    outcome: str
    url: str | None = None
    control: bool = False
    verdict: str | None = None
    kind: str | None = None
    rank: int | None = None
    boundary: str | None = None
    rate: str | None = None

    def __post_init__(self) -> None:
        if self.verdict is not None and self.verdict not in _VERDICTS:
            # msgspec adds the place in the file.
            raise ValueError(f"Unknown verdict {self.verdict!r:.60}")


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """One run of pytest, as `--repro-record` stores it."""

    date: str
    commit: str | None = None
    modified: bool | None = None
    """Whether tracked files differed from the commit, if that is known."""
    partial: bool
    """Whether some of the selected tests are missing, as after Ctrl-C."""
    share_gpus: bool = False
    versions: dict[str, str | None]
    inventory: Inventory
    tests: tuple[RecordedTest, ...]

    @property
    def gpu(self) -> str | None:
        """The distinct names of the machine's GPUs, if it has any."""
        if not self.inventory.gpus:
            return None
        names = [gpu.name or "unknown GPU" for gpu in self.inventory.gpus]
        return ", ".join(dict.fromkeys(names))


def write(record: RunRecord, path: Path) -> None:
    document = {"format": FORMAT, **asdict(record)}
    document["inventory"] = inventory.to_json(record.inventory)
    FILE.write(path, json.dumps(document, indent=1) + "\n")


def read(path: Path) -> RunRecord:
    try:
        document = json_files.read_versioned(path, FORMAT, max_mib=64)
        return json_files.convert(document, RunRecord)
    except BadInput as error:
        raise type(error)(f"the run record {path.name} {error}") from None


def read_all(paths: Iterable[Path]) -> tuple[list[RunRecord], list[str]]:
    """The records that can be read, and what is wrong with the others."""
    records, problems = [], []
    for path in sorted(paths):
        try:
            records.append(read(path))
        except BadInput as error:
            problems.append(str(error))
    return records, problems


def _is_a_record(path: Path) -> bool:
    try:
        read(path)
    except BadInput:
        return False
    return True


FILE = OwnFile("a run record that this release can read", _is_a_record)
