"""One report for each subtest, from the subtests of all ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pytest

from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._isolation.parent.outcome import Step
from pytest_cudarepro._isolation.protocol import convert
from pytest_cudarepro._util.text import name_ranks


@dataclass
class _Ending:
    """One way in which a subtest has ended, with the first rank's report of it."""

    data: dict[str, Any]
    ranks: list[int] = field(default_factory=list)


def merged(item: pytest.Item, step: Step, *, name_the_ranks: bool) -> Iterator[pytest.TestReport]:
    """The reports of a step's subtests. One that has failed gets one for each line that failed."""
    for endings in _endings_of_subtests(step):
        shown = [ending for ending in endings if ending.data["outcome"] == "failed"]
        if not shown:
            shown = endings
        for ending in shown:
            label = None
            if name_the_ranks:
                label = name_ranks(ending.ranks)
            report = convert.to_report(item, ending.data)
            pytest_api.label_subtest(report, ending.data, label)
            yield report


def _endings_of_subtests(step: Step) -> list[list[_Ending]]:
    """For each subtest, the different ways in which the ranks have ended it."""
    subtests: dict[tuple[str, int], dict[object, _Ending]] = {}
    for outcome in step.ranks:
        if outcome.report is None:
            continue
        # Subtests may share a context, so the second of one rank goes with the second of another.
        seen: Counter[str] = Counter()
        for data in outcome.report.subtests:
            context = repr(data.get(pytest_api.SUBTEST_CONTEXT))
            seen[context] += 1
            endings = subtests.setdefault((context, seen[context]), {})
            ending = endings.setdefault(_outcome_and_line(data), _Ending(data))
            ending.ranks.append(outcome.rank)
    return [list(endings.values()) for endings in subtests.values()]


def _outcome_and_line(data: dict[str, Any]) -> tuple[str, str | None, int | None]:
    longrepr = data["longrepr"]
    if not isinstance(longrepr, dict) or not longrepr.get("reprcrash"):
        return data["outcome"], None, None
    crash = longrepr["reprcrash"]
    return data["outcome"], crash.get("path"), crash.get("lineno")
