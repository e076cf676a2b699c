"""The failures and the closing table, on the page that GitHub Actions shows for a run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

import pytest

from pytest_cudarepro._plan.names import ARTIFACTS_PROPERTY
from pytest_cudarepro._util.privacy import credentials_in
from pytest_cudarepro._util.text import first_few, one_line, printable

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

IS_OFF: pytest.StashKey[bool] = pytest.StashKey()
"""Set for a run that is only one of a command's many trials."""
_VARIABLE = "GITHUB_STEP_SUMMARY"
# GitHub drops a step's summary that is larger than 1 MiB.
_MOST_FAILURES = 50
_MOST_LINES = 300
_LONGEST_TEXT = 400


def add(reporter: TerminalReporter, closing_lines: Sequence[str]) -> None:
    """Add to the step's summary, if there is one. Other programs may have written in it before."""
    path = os.environ.get(_VARIABLE)
    if not path or reporter.config.stash.get(IS_OFF, False):
        return
    failed = [*reporter.stats.get("failed", ()), *reporter.stats.get("error", ())]
    if not failed and not closing_lines:
        return
    try:
        with open(path, "a", encoding="utf-8") as file:
            file.write(_as_markdown(failed, closing_lines))
    except OSError as error:
        reporter.write_line(f"cudarepro: could not add to {_VARIABLE}: {error.strerror}")


def _as_markdown(failed: Sequence[pytest.TestReport], closing_lines: Sequence[str]) -> str:
    secrets = credentials_in(os.environ)

    def as_code(text: str) -> str:
        return f"<code>{escape(one_line(secrets.hide(text), _LONGEST_TEXT))}</code>"

    # Markdown means nothing inside a block of HTML, which a blank line would end.
    blocks = ["### cudarepro"]
    if failed:
        rows = []
        for report in failed:
            details = "<br>".join(map(as_code, _details(report)))
            rows.append(f"<tr><td>{as_code(report.nodeid)}</td><td>{details}</td></tr>")
        rows = first_few(rows, _MOST_FAILURES, '<tr><td colspan="2">and {} more</td></tr>')
        heading = "<tr><th>Test</th><th>Failure</th></tr>"
        blocks.append("\n".join(["<table>", heading, *rows, "</table>"]))
    if closing_lines:
        lines = first_few(closing_lines, _MOST_LINES, "and {} more lines")
        text = printable(secrets.hide("\n".join(lines)))
        blocks.append(f"<pre>\n{escape(text)}\n</pre>")
    return "\n" + "\n\n".join(blocks) + "\n\n"


def _details(report: pytest.TestReport) -> list[str]:
    """The first line of the failure, which has its headline, and the folder of its artifacts."""
    message = str(report.longrepr)
    if crash := getattr(report.longrepr, "reprcrash", None):
        message = crash.message
    details = [message.partition("\n")[0]]
    for name, value in getattr(report, "user_properties", ()):  # a collector's report has none
        if name == ARTIFACTS_PROPERTY:
            details.append(str(value))
    return details
