"""What the plugin has found out about one test, for the closing table, run records and trials."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec
import pytest

from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._plan.names import REPORT_ATTRIBUTE

Adopted = Literal["adopted", "left", "no harness"]


@dataclass(frozen=True, kw_only=True)
class ReportFacts:
    """The facts about one run of a test.

    They travel on the report of its teardown as a dict of plain values, which xdist can send.
    """

    url: str | None = None
    control: bool = False
    rebuilt: bool = False
    failed: bool = False
    kind: str | None = None
    rank: int | None = None
    process: str | None = None
    lines: tuple[str, ...] = ()
    """Each line at which a rank has failed or stands, such as `test_x.py:14`."""
    error_type: str | None = None
    """The name of the exception's class, for a failure of the kind `exception`."""
    symptom: str | None = None
    """What stays the same while the test fails in the same way."""
    verdict: str | None = None
    reason: str | None = None
    """Why it has that verdict."""
    boundary: str | None = None
    example: str | None = None
    failures: int | None = None
    """The number of groups that a sweep has found under `--sweep-all`."""
    missing_hardware: str | None = None
    found_hardware: str | None = None
    to_install: tuple[str, ...] = ()
    """The packages that it lacks, if it lacks nothing else."""
    notices: tuple[str, ...] = ()
    rate: str | None = None
    """Such as `9/200`, if the test was repeated."""
    libraries: dict[str, str] | None = None
    """The version of each distribution that the test rests on, if it has run."""
    adoption: Adopted | None = None
    """What `--adopt-ranks` has done with it."""
    checked: dict[str, int] | None = None
    """What the plugin's own sanitizers have counted. Each that has run is a key too."""

    def with_failure(self, failure: Failure) -> ReportFacts:
        return replace(
            self,
            kind=failure.kind.value,
            rank=failure.rank,
            process=failure.process,
            lines=tuple(sorted(failure.lines)),
            error_type=_error_type(failure),
            symptom=failure.symptom,
        )

    def to_dict(self) -> dict[str, Any]:
        """The facts that differ from the defaults."""
        facts = {}
        # A marker's text may be of a subclass of `str`.
        for name, value in msgspec.to_builtins(self, enc_hook=str).items():
            if value != _DEFAULTS[name]:
                facts[name] = list(value) if isinstance(value, tuple) else value
        return facts

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> ReportFacts:
        return msgspec.convert(values, cls)

    @classmethod
    def of(cls, report: object) -> ReportFacts:
        return cls.from_dict(getattr(report, REPORT_ATTRIBUTE, {}))


_DEFAULTS = msgspec.to_builtins(ReportFacts())


def has_code_failed(report: pytest.TestReport) -> bool:
    """Whether the test's code has failed, whatever an xfail mark has made of that."""
    if report.skipped:
        return hasattr(report, "wasxfail")
    # A strict mark reports a pass as a failure, and so does unittest's `expectedFailure`. Their
    # words are the only sign of it that `_pytest/skipping.py` and `_pytest/unittest.py` leave.
    unexpected_pass = ("[XPASS(strict)]", "Unexpected success")
    return report.failed and not report.longreprtext.startswith(unexpected_pass)


def reason_for_skip(report: pytest.TestReport) -> str:
    if (reason := pytest_api.reason_in(report.longrepr)) is not None:
        return reason
    if not hasattr(report, "wasxfail"):
        return report.longreprtext
    return f"xfail: {report.wasxfail}"


def _error_type(failure: Failure) -> str | None:
    name = failure.message.partition(": ")[0]
    if failure.kind is Kind.EXCEPTION and name.isidentifier():
        return name
    return None
