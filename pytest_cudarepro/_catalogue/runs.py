"""Gathering what the run records say of one bug."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pytest_cudarepro._catalogue.records import RecordedTest, RunRecord
from pytest_cudarepro._diagnosis.verdicts import Verdict
from pytest_cudarepro._hardware.versions import release
from pytest_cudarepro._plan.markers import VERSION_KEYS
from pytest_cudarepro._util.privacy import without_credentials
from pytest_cudarepro._util.text import in_natural_order

_AS_EXPECTED = {Verdict.REPRODUCED.value, Verdict.DEMONSTRATED.value, Verdict.REGRESSED.value}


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
    earlier_form: bool = False
    """Whether the bug then showed as a kind that its repros no longer expect."""

    @property
    def machine(self) -> str:
        return f"torch {release(self.torch) or 'unknown'}, {self.gpu or 'CPU'}"

    @property
    def setting(self) -> str:
        libraries = [f"{name} {version}" for name, version in self.versions.items()]
        return ", ".join([*libraries, self.machine])

    @property
    def verdict(self) -> str:
        verdict = ", ".join(dict.fromkeys(self.verdicts.values()))
        return f"{verdict} by an earlier form" if self.earlier_form else verdict


def runs_of(
    url: str, kinds: Collection[str], libraries: Sequence[str], records: Sequence[RunRecord]
) -> list[RecordedRun]:
    """The runs of the bug that has this address and expects these kinds, sorted by their settings.

    Records of one machine and commit add up to one run, unless they hold the same test.
    """
    runs: list[tuple[object, RecordedRun]] = []
    for record in records:
        tests = _tests_that_ran(url, record)
        if not tests:
            continue
        verdicts = {test.id.partition("::")[2]: str(test.verdict) for test in tests}
        earlier_form = any(
            test.verdict in _AS_EXPECTED and test.kind and test.kind not in kinds for test in tests
        )
        versions = _library_versions(libraries, record)
        platform = [record.versions.get(name) for name in VERSION_KEYS]
        origin = (platform, versions, record.gpu, record.commit, earlier_form)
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
                earlier_form=earlier_form,
            )
            runs.append((origin, run))
    return sorted((run for _, run in runs), key=lambda run: in_natural_order(run.setting))


def _tests_that_ran(url: str, record: RunRecord) -> list[RecordedTest]:
    # A record is written with the address that has lost its credentials.
    addresses = (url, without_credentials(url))
    return [
        test
        for test in record.tests
        if test.url in addresses and test.verdict and test.verdict != Verdict.NOT_RUN.value
    ]


def _library_versions(libraries: Sequence[str], record: RunRecord) -> dict[str, str]:
    versions = {}
    for name in libraries:
        version = record.versions.get(name)
        if version:
            versions[name] = version
    return versions
