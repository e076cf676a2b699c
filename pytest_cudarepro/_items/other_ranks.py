"""Under `--ranks`, the parent collects as rank 0. This adds what only other ranks would run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import pytest

from pytest_cudarepro._execution.executor import Executor
from pytest_cudarepro._isolation.parent.outcome import HarnessError
from pytest_cudarepro._isolation.protocol.convert import key_of
from pytest_cudarepro._isolation.protocol.messages import Selected, SelectedTest, TestKey
from pytest_cudarepro._items import planning, usage
from pytest_cudarepro._plan.names import BACKENDS
from pytest_cudarepro._util.errors import BadInput


class _File(pytest.File):
    """The node above a stand-in. It imports nothing."""

    def collect(self) -> list[pytest.Item]:
        return []


class _OfOtherRanks(pytest.Item):
    """The parent's stand-in for a test that it has not collected."""

    line: int | None = None
    fixturenames: tuple[str, ...] = ()

    def runtest(self) -> NoReturn:
        pytest.fail("this test exists only in its ranks", pytrace=False)

    def reportinfo(self) -> tuple[Path, int | None, str]:
        return self.path, self.line or 0, self.name


def add(session: pytest.Session, items: list[pytest.Item], executor: Executor, ranks: int) -> None:
    """Add the other ranks' tests and errors to `items`, and note which ranks lack each test."""
    try:
        selections = executor.survey(ranks)
    except HarnessError as error:
        items.append(_error(session, session.config.rootpath, str(error)))
        return
    if not selections:
        return
    items += [*_errors(session, items, selections), *_extra_tests(session, items, selections)]
    cases = [_cases_by_function(selected) for selected in selections]
    for item in items:
        if "ranks" not in planning.marks_of(item):  # which gives it another world
            item.stash[planning.ABSENT_FROM] = _absent_from(key_of(item), selections, cases)
        planning.plan(item)


def _errors(
    session: pytest.Session, items: Sequence[pytest.Item], selections: Sequence[Selected]
) -> Iterator[pytest.Item]:
    """An item for each file or folder that only other ranks than 0 could not collect."""
    reported = set(selections[0].errors)
    for rank, selected in enumerate(selections):
        for path, text in selected.errors.items():
            if path in reported:
                continue
            if any(item.path.is_relative_to(path) for item in items):
                continue  # each of those tests meets the error in its rank
            reported.add(path)
            yield _error(session, path, f"rank {rank} could not collect it:\n{text}")


def _extra_tests(
    session: pytest.Session, items: Sequence[pytest.Item], selections: Sequence[Selected]
) -> Iterator[pytest.Item]:
    known = {key_of(item) for item in items}
    known |= {test.key for test in selections[0].tests}
    for rank, selected in enumerate(selections):
        for test in selected.tests:
            if test.key not in known:
                known.add(test.key)
                yield _stand_in(session, test, rank)


def _stand_in(session: pytest.Session, test: SelectedTest, rank: int) -> pytest.Item:
    file, name = test.key
    item = _item(session, Path(file), name)
    item.line = test.line
    item.fixturenames = test.fixtures
    spellings = usage.spellings(session.config)
    ours = {spellings[marker] for marker in test.markers if marker in spellings}
    if markers := sorted(ours - {*BACKENDS, "gpu"}):  # the plugin adds those itself
        item.stash[planning.PLAN] = BadInput(
            f"rank {rank} collects this test and rank 0 does not, so its {markers[0]} marker cannot"
            " be planned for; define it on every rank, and use skipif"
        )
    return item


def _error(session: pytest.Session, path: Path, text: str) -> pytest.Item:
    item = _item(session, path, "collection")
    item.stash[planning.PLAN] = BadInput(text)
    return item


def _item(session: pytest.Session, path: Path, name: str) -> _OfOtherRanks:
    file = _File.from_parent(session, path=path)
    return _OfOtherRanks.from_parent(file, name=name, nodeid=f"{file.nodeid}::{name}")


def _function_of(key: TestKey) -> TestKey:
    file, name = key
    return file, name.partition("[")[0]


def _cases_by_function(selected: Selected) -> defaultdict[TestKey, set[TestKey]]:
    cases: defaultdict[TestKey, set[TestKey]] = defaultdict(set)
    for test in selected.tests:
        cases[_function_of(test.key)].add(test.key)
    return cases


def _absent_from(
    key: TestKey, selections: Sequence[Selected], cases: Sequence[dict[TestKey, set[TestKey]]]
) -> frozenset[int]:
    """The ranks that only lack the test. One that has other cases in its place must complain."""
    cases_of_ranks = [by_function[_function_of(key)] for by_function in cases]
    cases_of_owners = [own_cases for own_cases in cases_of_ranks if key in own_cases]
    file = Path(key[0])
    absent = set()
    for rank, own_cases in enumerate(cases_of_ranks):
        if key in own_cases:
            continue
        has_only_fewer = any(own_cases <= owners_cases for owners_cases in cases_of_owners)
        has_error = any(file.is_relative_to(path) for path in selections[rank].errors)
        if has_only_fewer and not has_error:
            absent.add(rank)
    return frozenset(absent)
