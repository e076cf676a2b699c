"""pytest's reports for the phases that a rank goes through without an item."""

from __future__ import annotations

import pytest

from pytest_cudarepro._compat.pytest_api import Phase

Skip = tuple[str, int, str]
"""The file, the line and the message, which pytest keeps as the `longrepr` of a skip."""


def blank_report(when: Phase) -> pytest.TestReport:
    """A report of a phase that has passed. It names no test, as the parent knows which it is."""
    return pytest.TestReport(
        nodeid="", location=("", 0, ""), keywords={}, outcome="passed", longrepr=None, when=when
    )


def skip_at(file: str, line: int | None, reason: str) -> Skip:
    """A skip at the definition of a test, whose `line` is counted from 0 as in its location."""
    if line is None:
        line = 0
    return file, line + 1, f"Skipped: {reason}"
