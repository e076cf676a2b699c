"""What the plugin has found out about one test, for the closing table and for run records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pytest_cudarepro._plan.names import REPORT_ATTRIBUTE

Adopted = Literal["adopted", "left", "no harness"]


@dataclass(frozen=True)
class ReportFacts:
    """It travels on the teardown's report as a dict, which xdist can send."""

    url: str | None = None
    control: bool = False
    rebuilt: bool = False
    failed: bool = False
    kind: str | None = None
    rank: int | None = None
    verdict: str | None = None
    reason: str | None = None
    """Why it has that verdict."""
    boundary: str | None = None
    example: str | None = None
    missing_hardware: str | None = None
    found_hardware: str | None = None
    to_install: tuple[str, ...] = ()
    """The packages that it lacks, if it lacks nothing else."""
    notices: tuple[str, ...] = ()
    duration: float | None = None
    log_folder: str | None = None
    rate: str | None = None
    """Such as `9/200`, if the test was repeated."""
    libraries: dict[str, str] | None = None
    """The version of each distribution that the test rests on, if it has run."""
    symptom: str | None = None
    """What stays the same while the test fails in the same way."""
    adoption: Adopted | None = None
    """What `--adopt-ranks` has done with it."""

    def to_dict(self) -> dict[str, Any]:
        """Only what differs from the defaults."""
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(self).items()
            if value != getattr(ReportFacts, name)
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> ReportFacts:
        known: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values.items()
        }
        return cls(**known)

    @classmethod
    def of(cls, report: object) -> ReportFacts:
        return cls.from_dict(getattr(report, REPORT_ATTRIBUTE, {}))
