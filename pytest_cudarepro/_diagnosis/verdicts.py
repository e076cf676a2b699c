"""Judging a known bug."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from enum import Enum

from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._hardware.versions import is_at_least
from pytest_cudarepro._plan.markers import Bug
from pytest_cudarepro._util.text import one_line

UNFINISHED = "unfinished scaffold"
"""How the NotImplementedError of a scaffold begins."""


class Verdict(Enum):
    REGRESSED = "regressed"
    DIFFERENT_FAILURE = "different-failure"
    REPRODUCED = "reproduced"
    DEMONSTRATED = "demonstrated"
    NOT_REPRODUCED = "not-reproduced"
    FIXED = "fixed"
    NOT_RUN = "not-run"


EXPECTED_FAILURES = (Verdict.REPRODUCED, Verdict.DEMONSTRATED)


def is_expected(bug: Bug, failure: Failure) -> bool:
    return first_unexpected(bug, failure) is None


def first_unexpected(bug: Bug, failure: Failure) -> Failure | None:
    """The bug is reproduced only if every failure of the test, echoes aside, is the bug."""
    return next((each for each in failure.with_others() if not _fits(bug, each, failure)), None)


def _fits(bug: Bug, failure: Failure, cause: Failure) -> bool:
    if failure.message.startswith(f"NotImplementedError: {UNFINISHED}"):
        return False
    if failure.kind not in bug.expect:
        return False
    if failure.missing_name:  # the repro's own fault, unless it asks for just that
        return bool(bug.match and re.search(bug.match, failure.missing_name))
    # A `match` that names the cause's rank, or all ranks, holds for the same failure on the others.
    # Of all ranks the cause is rank 0, which is the headline if the others are ended too early.
    headlines = [failure.headline, replace(failure, rank=cause.rank, on_all_ranks=False).headline]
    if cause.on_all_ranks:
        headlines.append(replace(failure, on_all_ranks=True).headline)
    return bug.match is None or any(
        re.search(bug.match, f"{headline}\n{failure.text}") for headline in headlines
    )


def is_fixed_here(bug: Bug, version_of: Callable[[str], str | None]) -> bool:
    """Each entry of `fixed_in` names a version that has the fix, so one is enough."""
    if isinstance(bug.fixed_in, bool):
        return bug.fixed_in
    return any(is_at_least(version_of(name), first) for name, first in bug.fixed_in)


def is_too_old(bug: Bug, version_of: Callable[[str], str | None]) -> bool:
    """Whether all that `introduced_in` names, and that is installed, is from before the bug."""
    known = [(version_of(name), first) for name, first in bug.introduced_in if version_of(name)]
    return bool(known) and not any(is_at_least(version, first) for version, first in known)


def judge(
    bug: Bug, when: str, outcome: str, failure: Failure | None, fixed: bool
) -> Verdict | None:
    """The verdict that one phase gives, if it gives one."""
    if outcome == "skipped":
        return None if when == "teardown" else Verdict.NOT_RUN
    if outcome == "passed":
        return (Verdict.FIXED if fixed else Verdict.NOT_REPRODUCED) if when == "call" else None
    if when == "call" and failure and is_expected(bug, failure):
        if bug.rebuilt:
            return Verdict.DEMONSTRATED
        return Verdict.REGRESSED if fixed else Verdict.REPRODUCED
    return Verdict.DIFFERENT_FAILURE


def outweighs(later: Verdict, earlier: Verdict | None) -> bool:
    """No later report of a test takes back one of its failures."""
    failures = [*EXPECTED_FAILURES, Verdict.REGRESSED, Verdict.DIFFERENT_FAILURE]
    return earlier not in failures or later in failures[failures.index(earlier) :]


def describe_expectation(bug: Bug) -> str:
    return " or ".join(map(str, bug.expect)) + (f" matching {bug.match!r}" if bug.match else "")


def describe_difference(bug: Bug, failure: Failure, when: str) -> str:
    """What a repro has failed with in place of its bug."""
    odd = first_unexpected(bug, failure)
    if odd is None:
        return failure.headline
    if odd is not failure:
        return f"{failure.headline}, and also {odd.summary}"
    if not failure.missing_name:
        return failure.headline
    seen = f"{failure.headline}: {one_line(failure.missing_name)}"
    if when != "call":  # no `expect` makes a bug of an error in a fixture
        return seen
    return (
        f"{seen}. A missing name may be a slip in the repro; if this error is the bug, set"
        f' expect="{failure.kind}" and a match for its message'
    )


def short_name(url: str) -> str:
    """`pytorch#192920` for a GitHub address."""
    parts = re.search(r"github\.com/[^/]+/([^/]+)/(?:issues|pull)/(\d+)", url)
    return f"{parts[1]}#{parts[2]}" if parts else url
