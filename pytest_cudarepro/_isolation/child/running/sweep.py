"""A rank's side of a sweep: run the examples that the parent sends, until one fails."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest
from hypothesis.errors import UnsatisfiedAssumption

from pytest_cudarepro._compat.hypothesis_api import Given, observing
from pytest_cudarepro._isolation.child.running.pytest_runner import PytestRunner
from pytest_cudarepro._isolation.protocol.messages import Observations, Served
from pytest_cudarepro._util.unpatched import pickle


@contextmanager
def serving(given: Given, runner: PytestRunner) -> Iterator[None]:
    """While this lasts, calling the test serves examples, within all of its decorators."""
    rank = runner.rank

    def record(notes: tuple[str, ...], events: dict[str, Any], targets: dict[str, float]) -> None:
        rank.log.observations = Observations(notes=notes, events=events, targets=targets)

    def serve(arguments: inspect.BoundArguments) -> None:
        __tracebackhide__ = True
        served = Served()
        while True:
            pickled = runner.next_example(served)
            if pickled is None:
                return
            example = pickle.loads(pickled)
            # What then remains of the example is for the test's `**kwargs`.
            for name in arguments.arguments:
                if name in example:
                    arguments.arguments[name] = example.pop(name)
            rejected = False
            try:
                with observing(record), runner.checks(of_body=True):
                    returned = given.inner(*arguments.args, **(arguments.kwargs | example))
                    if returned is not None:
                        raise TypeError(f"a test must return None, not {returned!r:.60}")
            except UnsatisfiedAssumption:
                rejected = True
            if any(subtest.failed for subtest in rank.log.subtests):
                pytest.fail("a subtest failed", pytrace=False)
            observations = rank.log.observations
            if observations is None:
                observations = Observations()
            served = Served(observations=observations, rejected=rejected)

    with given.body_replaced(serve):
        yield
