"""The closing table of verdicts, and what did not run."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import pytest

from pytest_cudarepro._catalogue.verdicts import Verdict, short_name
from pytest_cudarepro._names import REPORT_ATTRIBUTE
from pytest_cudarepro._text import counted, one_line

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

_COLOURS = {
    "regressed": "red",
    "different-failure": "red",
    "fixed": "green",
    "reproduced": "yellow",
}


class Summary:
    def __init__(self) -> None:
        self._facts: dict[str, dict[str, Any]] = {}

    def add(self, report: pytest.TestReport) -> None:
        self._facts[report.nodeid] = getattr(report, REPORT_ATTRIBUTE)

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        lines = [*self._table(), *((line, None) for line in self._remarks())]
        if lines:
            terminalreporter.write_sep("=", "cudarepro")
        for line, colour in lines:
            terminalreporter.write_line(line, **({colour: True} if colour else {}))

    def _table(self) -> list[tuple[str, str | None]]:
        order = [verdict.value for verdict in Verdict]
        judged = [(nodeid, facts) for nodeid, facts in self._facts.items() if "verdict" in facts]
        judged.sort(key=lambda entry: (order.index(entry[1]["verdict"]), entry[0]))
        rows = [
            (
                one_line(f"{short_name(facts['url'])} {nodeid.partition('::')[2]}"),
                facts["verdict"],
                one_line(facts["reason"], 400),
            )
            for nodeid, facts in judged
        ]
        if not rows:
            return []
        rows.insert(0, ("bug", "verdict", "reason"))
        bug_width, verdict_width = (
            min(max(len(row[column]) for row in rows), 60) for column in (0, 1)
        )
        totals = Counter(facts["verdict"] for _, facts in judged)
        return [
            *(
                (f"{bug:{bug_width}}  {verdict:{verdict_width}}  {reason}", _COLOURS.get(verdict))
                for bug, verdict, reason in rows
            ),
            (", ".join(f"{count} {verdict}" for verdict, count in totals.items()), None),
        ]

    def _remarks(self) -> list[str]:
        every = list(self._facts.values())
        lines = []
        repros = [facts for facts in every if "verdict" in facts]
        if not_run := sum(facts["verdict"] == Verdict.NOT_RUN.value for facts in repros):
            lines.append(f"{not_run} of {counted(len(repros), 'repro')} did not run.")
        if controls := [
            nodeid
            for nodeid, facts in self._facts.items()
            if facts.get("control") and facts.get("failed")
        ]:
            lines.append(f"A verdict means little beside a failed control: {', '.join(controls)}")
        missing = Counter(
            facts["missing_hardware"] for facts in every if "missing_hardware" in facts
        )
        if missing:
            lines.append(f"{counted(missing.total(), 'test')} did not run for lack of hardware:")
            lines += [
                f"{count:5} {'needs' if count == 1 else 'need'} {needs}"
                for needs, count in missing.most_common()
            ]
        return lines + list(
            dict.fromkeys(line for facts in every for line in facts.get("notices", ()))
        )
