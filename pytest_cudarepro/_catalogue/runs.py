"""Gathering what the run records say of one bug."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_cudarepro._catalogue.records import RunRecord
from pytest_cudarepro._diagnosis.verdicts import Verdict
from pytest_cudarepro._hardware.versions import release
from pytest_cudarepro._plan.markers import VERSION_KEYS
from pytest_cudarepro._util.privacy import without_credentials
from pytest_cudarepro._util.text import in_natural_order


@dataclass(frozen=True, kw_only=True)
class RecordedRun:
    """The verdicts that one bug has got on one machine. `list --json` prints these fields."""

    torch: str | None
    gpu: str | None
    date: str
    verdicts: dict[str, str]
    """The verdict of each test, by the test's name."""
    versions: dict[str, str]
    """The versions of the other libraries that the bug rests on."""

    @property
    def machine(self) -> str:
        return f"torch {release(self.torch) or 'unknown'}, {self.gpu or 'CPU'}"

    @property
    def setting(self) -> str:
        libraries = [f"{name} {version}" for name, version in self.versions.items()]
        return ", ".join([*libraries, self.machine])

    @property
    def verdict(self) -> str:
        return ", ".join(dict.fromkeys(self.verdicts.values()))


def runs_of(url: str, libraries: Sequence[str], records: Sequence[RunRecord]) -> list[RecordedRun]:
    """The runs of the bug that has this address, sorted by their settings.

    Records of one machine and commit add up to one run, unless they hold the same test.
    """
    runs: list[tuple[object, RecordedRun]] = []
    for record in records:
        verdicts = _verdicts(url, record)
        if not verdicts:
            continue
        versions = _library_versions(libraries, record)
        platform = [record.versions.get(name) for name in VERSION_KEYS]
        origin = (platform, versions, record.gpu, record.commit)
        for earlier_origin, earlier in runs:
            if earlier_origin == origin and verdicts.keys().isdisjoint(earlier.verdicts):
                earlier.verdicts.update(verdicts)
                break
        else:
            run = RecordedRun(
                torch=record.versions.get("torch"),
                gpu=record.gpu,
                date=record.date,
                verdicts=verdicts,
                versions=versions,
            )
            runs.append((origin, run))
    return sorted((run for _, run in runs), key=lambda run: in_natural_order(run.setting))


def _verdicts(url: str, record: RunRecord) -> dict[str, str]:
    # A record is written with the address that has lost its credentials.
    addresses = (url, without_credentials(url))
    verdicts = {}
    for test in record.tests:
        if test.url in addresses and test.verdict and test.verdict != Verdict.NOT_RUN.value:
            name = test.id.partition("::")[2]
            verdicts[name] = test.verdict
    return verdicts


def _library_versions(libraries: Sequence[str], record: RunRecord) -> dict[str, str]:
    versions = {}
    for name in libraries:
        version = record.versions.get(name)
        if version:
            versions[name] = version
    return versions
