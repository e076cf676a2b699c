"""Which consecutive tests with `reuse=True` can share their processes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import pytest

from pytest_cudarepro._plan import Plan
from pytest_cudarepro._wiring import planning


@dataclass(frozen=True)
class Member:
    plan: Plan
    files: tuple[Path, ...]
    """Those of the whole series, all of which its ranks collect."""

    def can_share_with(self, other: Member) -> bool:
        return self.files == other.files and _settings(self.plan) == _settings(other.plan)


def find(items: Iterable[pytest.Item]) -> dict[pytest.Item, Member]:
    members: dict[pytest.Item, Member] = {}
    planned = ((item, item.stash.get(planning.PLAN, None)) for item in items)
    for settings, group in groupby(planned, lambda each: _settings(each[1])):
        if settings:
            plans = {item: plan for item, plan in group if isinstance(plan, Plan)}
            files = tuple(dict.fromkeys(item.path for item in plans))
            members |= {item: Member(plan, files) for item, plan in plans.items()}
    return members


def split_by_file(members: dict[pytest.Item, Member], files: tuple[Path, ...]) -> None:
    """Make each file of the series over `files` a series of its own."""
    for item, member in members.items():
        if member.files == files:
            members[item] = replace(member, files=(item.path,))


def _settings(plan: object) -> object:
    if isinstance(plan, Plan) and plan.launch and plan.launch.reuse:
        # A test that makes its own group cannot follow one that has left the fixture's.
        return plan.launch, plan.gpu, "process_group" in plan.fixtures
    return None
