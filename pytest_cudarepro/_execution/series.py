"""Which consecutive tests with `reuse=True` can share their processes."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

import pytest

from pytest_cudarepro._plan.plan import Plan


class Series:
    """All the series of one run. A series is consecutive tests that can run in the same ranks."""

    def __init__(self, planned: Iterable[tuple[pytest.Item, object]]) -> None:
        self._plans: dict[pytest.Item, Plan] = {}
        self._files: dict[pytest.Item, tuple[Path, ...]] = {}
        for settings, tests in groupby(planned, lambda test: _shared_settings(test[1])):
            if settings is None:
                continue
            plans = {item: plan for item, plan in tests if isinstance(plan, Plan)}
            files = tuple(dict.fromkeys(item.path for item in plans))
            for item, plan in plans.items():
                self._plans[item] = plan
                self._files[item] = files

    def files_of(self, item: pytest.Item) -> tuple[Path, ...]:
        """What the test's ranks collect: the files of its whole series, or else its own."""
        return self._files.get(item, (item.path,))

    def plan_if_shared(self, item: pytest.Item, following: pytest.Item) -> Plan | None:
        """The plan of the following test, if that can run in the ranks of this one."""
        if item not in self._plans or following not in self._plans:
            return None
        if _shared_settings(self._plans[item]) != _shared_settings(self._plans[following]):
            return None
        if self._files[item] != self._files[following]:
            return None
        return self._plans[following]

    def split_by_file(self, files: tuple[Path, ...]) -> None:
        """Make each file of the series over `files` a series of its own."""
        for item, own in self._files.items():
            if own == files:
                self._files[item] = (item.path,)


def _shared_settings(plan: object) -> object:
    """What the tests of a series must have in common, or `None` for a test that shares nothing."""
    if isinstance(plan, Plan) and plan.rank_spec and plan.rank_spec.reuse:
        # A test that makes its own group cannot follow one that has left the fixture's.
        return plan.rank_spec, plan.gpu, "process_group" in plan.fixtures
    return None
