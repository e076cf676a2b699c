"""The rank before each line of output in JUnit XML, which leaves out the titles of sections."""

from __future__ import annotations

import re
from collections.abc import Generator

import pytest

_RANKS_IN_TITLE = re.compile(r"Captured \w+ \w+ \((ranks? [\d ,.-]+)[;)]")
"""Its group is the ranks whose text it is, in a title that `sections.py` has made."""


class JunitOutput:
    """A pytest plugin for the process that writes a JUnit file with the tests' output.

    The JUnit writer reads a report's sections while the report is logged, and the terminal at the
    end of the run. So the lines are labelled only for that moment.
    """

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        plain = report.sections
        labelled = [(title, _with_ranks(title, text)) for title, text in plain]
        if labelled == plain:
            return (yield)
        report.sections = labelled
        try:
            return (yield)
        finally:
            added_meanwhile = report.sections[len(plain) :]
            report.sections = plain + added_meanwhile


def _with_ranks(title: str, text: str) -> str:
    ranks = _RANKS_IN_TITLE.match(title)
    if ranks is None:
        return text
    labelled = "\n".join(f"[{ranks[1]}] {line}" for line in text.splitlines())
    # pytest puts a line feed between sections of logs, and nothing between the others.
    if title.startswith("Captured log"):
        return labelled
    return labelled + "\n"
