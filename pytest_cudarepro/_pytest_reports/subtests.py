"""One report for each subtest, from the subtests of all ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._isolation.protocol import convert
from pytest_cudarepro._isolation.protocol.outcome import Step
from pytest_cudarepro._util.text import name_ranks


def merged(item: pytest.Item, step: Step, *, name_the_ranks: bool) -> Iterator[pytest.TestReport]:
    """A subtest that has failed gets one report for each line at which ranks have failed."""
    subtests: dict[object, dict[object, dict[int, dict[str, Any]]]] = {}
    for outcome in step.ranks:
        seen: Counter[str] = Counter()
        for data in outcome.report.subtests if outcome.report else ():
            seen[label := repr(data.get(pytest_api.SUBTEST_CONTEXT))] += 1
            endings = subtests.setdefault((label, seen[label]), {})
            endings.setdefault(_ending(data), {})[outcome.rank] = data
    for endings in subtests.values():
        firsts = [(next(iter(of_ranks.values())), list(of_ranks)) for of_ranks in endings.values()]
        failed = [each for each in firsts if each[0]["outcome"] == "failed"]
        for data, ranks in failed or firsts:
            report = convert.to_report(item, data)
            pytest_api.label_subtest(report, data, name_ranks(ranks) if name_the_ranks else None)
            yield report


def _ending(data: dict[str, Any]) -> object:
    longrepr = data["longrepr"]
    crash = (longrepr.get("reprcrash") if isinstance(longrepr, dict) else None) or {}
    return data["outcome"], crash.get("path"), crash.get("lineno")
