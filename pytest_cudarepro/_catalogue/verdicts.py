"""Judging a known bug."""

from __future__ import annotations

import re
from collections.abc import Callable
from enum import Enum

from pytest_cudarepro._diagnosis.failure import Failure
from pytest_cudarepro._hardware.versions import holds, release
from pytest_cudarepro._markers import Bug

UNFINISHED = "unfinished scaffold"
"""How the NotImplementedError of a scaffold begins."""


class Verdict(Enum):
    REGRESSED = "regressed"
    DIFFERENT_FAILURE = "different-failure"
    REPRODUCED = "reproduced"
    NOT_REPRODUCED = "not-reproduced"
    FIXED = "fixed"
    NOT_RUN = "not-run"


def is_expected(bug: Bug, failure: Failure) -> bool:
    if failure.message.startswith(f"NotImplementedError: {UNFINISHED}"):
        return False
    text = f"{failure.headline}\n{failure.text}"
    return failure.kind in bug.expect and (bug.match is None or bool(re.search(bug.match, text)))


def is_fixed_here(bug: Bug, version_of: Callable[[str], str | None]) -> bool:
    """Each entry of `fixed_in` names a version that has the fix, so one is enough."""
    if isinstance(bug.fixed_in, bool):
        return bug.fixed_in
    return any(holds(version_of(name), f">={release(first)}") for name, first in bug.fixed_in)


def judge(
    bug: Bug, when: str, outcome: str, failure: Failure | None, fixed: bool
) -> Verdict | None:
    """The verdict that one phase gives, if it gives one."""
    if outcome == "skipped":
        return None if when == "teardown" else Verdict.NOT_RUN
    if outcome == "passed":
        return (Verdict.FIXED if fixed else Verdict.NOT_REPRODUCED) if when == "call" else None
    if when == "call" and failure and is_expected(bug, failure):
        return Verdict.REGRESSED if fixed else Verdict.REPRODUCED
    return Verdict.DIFFERENT_FAILURE


def describe_expectation(bug: Bug) -> str:
    return " or ".join(map(str, bug.expect)) + (f" matching {bug.match!r}" if bug.match else "")


def short_name(url: str) -> str:
    """`pytorch#192920` for a GitHub address."""
    parts = re.search(r"github\.com/[^/]+/([^/]+)/(?:issues|pull)/(\d+)", url)
    return f"{parts[1]}#{parts[2]}" if parts else url
