"""Run records: which verdicts a machine and a torch gave."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pytest_cudarepro._diagnosis.verdicts import Verdict
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.json_files import optional, read_versioned, required
from pytest_cudarepro._util.own_files import OwnFile

FORMAT = 1


@dataclass(frozen=True)
class RecordedTest:
    id: str
    outcome: str
    url: str | None = None
    control: bool = False
    verdict: str | None = None
    kind: str | None = None
    rank: int | None = None
    boundary: str | None = None
    rate: str | None = None


@dataclass(frozen=True)
class RunRecord:
    date: str
    commit: str | None
    modified: bool | None
    """Whether tracked files differed from the commit, if that is known."""
    partial: bool
    share_gpus: bool
    versions: dict[str, str | None]
    inventory: dict[str, Any]
    tests: tuple[RecordedTest, ...]

    @property
    def gpu(self) -> str | None:
        names = dict.fromkeys(gpu.get("name") or "unknown GPU" for gpu in self.inventory["gpus"])
        return ", ".join(names) or None


def write(record: RunRecord, path: Path) -> None:
    FILE.write(path, json.dumps({"format": FORMAT, **asdict(record)}, indent=1) + "\n")


def read(path: Path) -> RunRecord:
    try:
        document = read_versioned(path, FORMAT, max_mib=64)
        versions, inventory = (required(document, key, dict) for key in ("versions", "inventory"))
        for gpu in required(inventory, "gpus", list):
            optional(gpu, "name", str)
        return RunRecord(
            required(document, "date", str),
            optional(document, "commit", str),
            optional(document, "modified", bool),
            required(document, "partial", bool),
            bool(optional(document, "share_gpus", bool)),
            {name: optional(versions, name, str) for name in versions},
            inventory,
            tuple(map(_test, required(document, "tests", list))),
        )
    except BadInput as error:
        raise BadInput(f"the run record {path.name} {error}") from None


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


def _test(entry: object) -> RecordedTest:
    verdict = optional(entry, "verdict", str)
    if verdict not in (None, *(each.value for each in Verdict)):
        raise BadInput(f"has the unknown verdict {verdict!r:.60}")
    return RecordedTest(
        required(entry, "id", str),
        required(entry, "outcome", str),
        optional(entry, "url", str),
        bool(optional(entry, "control", bool)),
        verdict,
        optional(entry, "kind", str),
        optional(entry, "rank", int),
        optional(entry, "boundary", str),
        optional(entry, "rate", str),
    )
