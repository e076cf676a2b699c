"""A pytest plugin that prints when the first test's result came in."""

import time

import pytest

_TIMES: list[float] = []


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call":
        _TIMES.append(time.time())


def pytest_unconfigure() -> None:
    if _TIMES:
        print(f"first result at {_TIMES[0]}")
