"""How one trial of a test has ended, and whether two trials have ended alike."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal

import msgspec

from pytest_cudarepro._diagnosis.verdicts import EXPECTED_FAILURES, Verdict
from pytest_cudarepro._facts.kinds import Kind

Outcome = Literal["passed", "failed", "skipped", "unknown"]
"""An expected failure counts as `failed`, and an unexpected pass as `passed`.

The outcome is `unknown` where the test could not be run, as when its module cannot be imported.
"""


class TrialResult(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The result of running one test once, with all its ranks and repeats."""

    outcome: Outcome
    verdict: Verdict | None = None
    """It is given only to a repro."""
    kind: Kind | None = None
    rank: int | None = None
    lines: frozenset[str] = frozenset()
    """Each line at which a rank has failed or stands, such as `test_x.py:14`."""
    error_type: str | None = None
    """The name of the exception's class, for a failure of the kind `exception`."""
    symptom: str | None = None
    """The kind, line and sort of error in words. It has only a checksum of the error's message."""
    reason: str = ""
    """Why it has its verdict, was skipped or could not be run. This may quote any value."""
    rate: str | None = None
    """Such as `9/200`, if the test was repeated."""

    @property
    def has_run(self) -> bool:
        return self.outcome in ("passed", "failed")

    @property
    def shows_the_bug(self) -> bool:
        """Whether a repro has failed as its marker says."""
        return self.verdict in EXPECTED_FAILURES or self.verdict is Verdict.REGRESSED

    def is_like(self, other: TrialResult) -> bool:
        """Whether both have the same outcome and, if they have failed, the same failure.

        The rank does not count, as a race may strike any of them.
        """
        if self.outcome != other.outcome:
            return False
        if self.outcome != "failed":
            return True
        # A repro's marker says which failures are its bug, and may allow several kinds.
        are_both_judged = self.verdict and other.verdict
        if are_both_judged and (self.shows_the_bug or other.shows_the_bug):
            return self.shows_the_bug == other.shows_the_bug
        if self.kind is not other.kind:
            return False
        # An exported script has other lines than its test, so it has no symptom to compare.
        if self.symptom and other.symptom:
            return self.symptom == other.symptom
        return self.error_type == other.error_type

    def is_at(self, lines: Collection[str]) -> bool:
        """Whether it has failed at one of these lines."""
        if self.kind and self.kind.loses_context:
            return True  # CUDA reports such an error late, at any line.
        return not self.lines.isdisjoint(lines)
