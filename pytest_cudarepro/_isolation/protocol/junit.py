"""Carrying what a test gives to pytest's JUnit writer from a rank to the parent's writer."""

from __future__ import annotations

from collections.abc import Iterable

import pytest

from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._isolation.protocol.messages import JunitEntry


def take_entries(item: pytest.Item) -> tuple[JunitEntry, ...]:
    """In a rank, take from its JUnit writer the entries that were made since the last call."""
    if not pytest_api.writes_junit(item.config):
        return ()
    of_suite = pytest_api.junit_suite_properties(item.config)
    of_test = pytest_api.junit_attributes(item.config, item.nodeid)
    entries = []
    for name, value in of_suite:
        entries.append(JunitEntry(name=name, value=value, is_of_the_suite=True))
    for name, value in of_test.items():
        entries.append(JunitEntry(name=name, value=value, is_of_the_suite=False))
    of_suite.clear()
    of_test.clear()
    return tuple(entries)


def add_entries(config: pytest.Config, nodeid: str, entries: Iterable[JunitEntry]) -> None:
    """In the parent, give a rank's entries to the JUnit writer."""
    if not pytest_api.writes_junit(config):
        return
    of_suite = pytest_api.junit_suite_properties(config)
    for entry in entries:
        if not entry.is_of_the_suite:
            pytest_api.junit_attributes(config, nodeid)[entry.name] = entry.value
        # A session's fixture records the same in every rank, and again for every test.
        elif (entry.name, entry.value) not in of_suite:
            of_suite.append((entry.name, entry.value))
