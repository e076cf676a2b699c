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
    """What a run of a repro says about its bug."""

    REGRESSED = "regressed"
    DIFFERENT_FAILURE = "different-failure"
    REPRODUCED = "reproduced"
    DEMONSTRATED = "demonstrated"
    NOT_REPRODUCED = "not-reproduced"
    FIXED = "fixed"
    NOT_RUN = "not-run"


EXPECTED_FAILURES = (Verdict.REPRODUCED, Verdict.DEMONSTRATED)
_FAILURES_BY_WEIGHT = (*EXPECTED_FAILURES, Verdict.REGRESSED, Verdict.DIFFERENT_FAILURE)


def is_expected(bug: Bug, failure: Failure) -> bool:
    return first_unexpected(bug, failure) is None


def first_unexpected(bug: Bug, failure: Failure) -> Failure | None:
    """The first of a test's failures that is not the bug.

    The bug is reproduced only if every failure of the test, echoes aside, is the bug.
    """
    for candidate in failure.with_others():
        if not _fits(bug, candidate, cause=failure):
            return candidate
    return None


def _fits(bug: Bug, failure: Failure, cause: Failure) -> bool:
    if failure.message.startswith(f"NotImplementedError: {UNFINISHED}"):
        return False
    if failure.kind not in bug.expect:
        return False
    # A missing name is the repro's own fault, unless its `match` asks for just that.
    if bug.match is None:
        return not failure.missing_name
    if failure.missing_name:
        return re.search(bug.match, failure.missing_name) is not None
    # A `match` that names the cause's rank, or all ranks, holds for the same failure on the others.
    # Of all ranks the cause is rank 0, which is the headline if the others are ended too early.
    as_the_cause = replace(failure, rank=cause.rank, process=cause.process, on_all_ranks=False)
    headlines = [failure.headline, as_the_cause.headline]
    if cause.on_all_ranks:
        headlines.append(replace(failure, on_all_ranks=True).headline)
    return any(re.search(bug.match, f"{headline}\n{failure.text}") for headline in headlines)


def is_fixed_here(bug: Bug, version_of: Callable[[str], str | None]) -> bool:
    """Whether the fix is installed. Each entry of `fixed_in` has it, so one is enough."""
    if isinstance(bug.fixed_in, bool):
        return bug.fixed_in
    return any(is_at_least(version_of(name), first) for name, first in bug.fixed_in)


def is_too_old(bug: Bug, version_of: Callable[[str], str | None]) -> bool:
    """Whether all that `introduced_in` names, and that is installed, is from before the bug."""
    any_is_installed = False
    for name, first in bug.introduced_in:
        version = version_of(name)
        if not version:
            continue
        if is_at_least(version, first):
            return False
        any_is_installed = True
    return any_is_installed


def judge(
    bug: Bug, when: str, outcome: str, failure: Failure | None, fixed: bool
) -> Verdict | None:
    """The verdict that one phase gives, if it gives one."""
    if outcome == "skipped":
        if when == "teardown":
            return None
        return Verdict.NOT_RUN
    if outcome == "passed":
        if when != "call":
            return None
        if fixed:
            return Verdict.FIXED
        return Verdict.NOT_REPRODUCED
    if when != "call" or failure is None or not is_expected(bug, failure):
        return Verdict.DIFFERENT_FAILURE
    if bug.rebuilt:
        return Verdict.DEMONSTRATED
    if fixed:
        return Verdict.REGRESSED
    return Verdict.REPRODUCED


def outweighs(later: Verdict, earlier: Verdict | None) -> bool:
    """Whether a later verdict replaces an earlier one. None takes back a test's failure."""
    if earlier not in _FAILURES_BY_WEIGHT:
        return True
    if later not in _FAILURES_BY_WEIGHT:
        return False
    return _FAILURES_BY_WEIGHT.index(later) >= _FAILURES_BY_WEIGHT.index(earlier)


def describe_expectation(bug: Bug) -> str:
    kinds = " or ".join(map(str, bug.expect)) or "no kind yet (fill in `expect`)"
    if bug.match:
        return f"{kinds} matching {bug.match!r}"
    return kinds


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
    if when != "call":  # No `expect` makes a bug of an error in a fixture.
        return seen
    return (
        f"{seen}. A missing name may be a slip in the repro; if this error is the bug, set"
        f' expect="{failure.kind}" and a match for its message'
    )


def short_name(url: str) -> str:
    """A name such as `pytorch#192920` for a GitHub address. Any other address is its own name."""
    parts = re.search(r"github\.com/[^/]+/([^/]+)/(?:issues|pull)/(\d+)", url)
    if not parts:
        return url
    project, number = parts.groups()
    return f"{project}#{number}"
