"""Under `--ranks`, the parent collects as rank 0. This adds what only other ranks would run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import pytest

from pytest_cudarepro._execution.executor import Executor
from pytest_cudarepro._isolation.protocol.convert import key_of
from pytest_cudarepro._isolation.protocol.messages import Selected, SelectedTest, TestKey
from pytest_cudarepro._isolation.protocol.outcome import HarnessError
from pytest_cudarepro._items import planning, usage
from pytest_cudarepro._plan.names import BACKENDS
from pytest_cudarepro._util.errors import BadInput


class _File(pytest.File):
    def collect(self) -> list[pytest.Item]:
        return []


class _OfOtherRanks(pytest.Item):
    """Stands in the parent for a test that it has not collected."""

    line: int | None = None
    fixturenames: tuple[str, ...] = ()

    def runtest(self) -> NoReturn:
        pytest.fail("this test exists only in its ranks", pytrace=False)

    def reportinfo(self) -> tuple[Path, int | None, str]:
        return self.path, self.line or 0, self.name


def add(session: pytest.Session, items: list[pytest.Item], executor: Executor, ranks: int) -> None:
    """Each test then runs in the ranks that select it, and the others stay out of it."""
    try:
        selections = executor.survey(ranks)
    except HarnessError as error:
        items.append(_error(session, session.config.rootpath, str(error)))
        return
    if not selections:
        return
    items += [*_errors(session, items, selections), *_extra_tests(session, items, selections)]
    cases = list(map(_cases_by_function, selections))
    for item in items:
        if "ranks" not in planning.marks_of(item):  # which gives it another world
            item.stash[planning.ABSENT_FROM] = _absent_from(key_of(item), selections, cases)
        planning.plan(item)


def _errors(
    session: pytest.Session, items: Sequence[pytest.Item], selections: Sequence[Selected]
) -> Iterator[pytest.Item]:
    """A file that has tests in the parent needs none: each of them meets the error in its rank."""
    reported = set(selections[0].errors)
    for rank, selected in enumerate(selections):
        for path, text in selected.errors.items():
            if path not in reported and not any(item.path.is_relative_to(path) for item in items):
                reported.add(path)
                yield _error(session, path, f"rank {rank} could not collect it:\n{text}")


def _extra_tests(
    session: pytest.Session, items: Sequence[pytest.Item], selections: Sequence[Selected]
) -> Iterator[pytest.Item]:
    known = {*map(key_of, items), *(test.key for test in selections[0].tests)}
    for rank, selected in enumerate(selections):
        for test in selected.tests:
            if test.key not in known:
                known.add(test.key)
                yield _stand_in(session, test, rank)


def _stand_in(session: pytest.Session, test: SelectedTest, rank: int) -> pytest.Item:
    item = _item(session, Path(test.key[0]), test.key[1])
    item.line, item.fixturenames = test.line, test.fixtures
    spellings = usage.spellings(session.config)
    ours = {spellings[name] for name in test.markers if name in spellings}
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
    return key[0], key[1].partition("[")[0]


def _cases_by_function(selected: Selected) -> defaultdict[TestKey, set[TestKey]]:
    cases: defaultdict[TestKey, set[TestKey]] = defaultdict(set)
    for test in selected.tests:
        cases[_function_of(test.key)].add(test.key)
    return cases


def _absent_from(
    key: TestKey, selections: Sequence[Selected], cases: Sequence[dict[TestKey, set[TestKey]]]
) -> frozenset[int]:
    """The ranks that only lack the test. One that has other cases in its place must complain."""
    of_ranks = [each[_function_of(key)] for each in cases]
    owners = [own for own in of_ranks if key in own]
    return frozenset(
        rank
        for rank, own in enumerate(of_ranks)
        if key not in own
        and any(own <= owner for owner in owners)
        and not any(Path(key[0]).is_relative_to(path) for path in selections[rank].errors)
    )
