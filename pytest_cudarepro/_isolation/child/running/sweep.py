"""A rank's side of a sweep: run the examples that the parent sends, until one fails."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import SkipTest

import pytest
from hypothesis.errors import UnsatisfiedAssumption

from pytest_cudarepro._compat.hypothesis_api import Given, observing
from pytest_cudarepro._facts.refusal import Refusal
from pytest_cudarepro._isolation.child.running.gloo_threads import GlooThreads
from pytest_cudarepro._isolation.child.running.pytest_runner import PytestRunner
from pytest_cudarepro._isolation.protocol.messages import Observations, Served
from pytest_cudarepro._util.unpatched import pickle


@contextmanager
def serving(given: Given, runner: PytestRunner) -> Iterator[None]:
    """While this lasts, calling the test serves examples, within all of its decorators."""
    rank = runner.rank
    gloo_threads = GlooThreads()

    def record(notes: tuple[str, ...], events: dict[str, Any], targets: dict[str, float]) -> None:
        rank.log.observations = Observations(notes=notes, events=events, targets=targets)

    def serve(arguments: inspect.BoundArguments) -> None:
        __tracebackhide__ = True
        served = Served()
        while order := runner.next_example(served):
            gloo_threads.make_patient()
            example = pickle.loads(order.pickled)
            # What then remains of the example is for the test's `**kwargs`.
            for name in arguments.arguments:
                if name in example:
                    arguments.arguments[name] = example.pop(name)
            served = Served()
            try:
                with observing(record), runner.checks(of_body=True):
                    returned = given.inner(*arguments.args, **(arguments.kwargs | example))
                    if returned is not None:
                        raise TypeError(f"a test must return None, not {returned!r:.60}")
            except UnsatisfiedAssumption:
                served = Served(rejected=True)
            except Refusal as refusal:
                served = Served(rejected=True, refusal=str(refusal) or "no reason was given")
            except (Exception, pytest.fail.Exception) as error:
                if not (order.may_survive and _can_survive(error, runner)):
                    raise
                served = Served(survived=rank.log.survive(error, Path(rank.test.test[0])))
            if any(subtest.failed for subtest in rank.log.subtests):
                pytest.fail("a subtest failed", pytrace=False)
            served = replace(served, observations=rank.log.observations or Observations())

    try:
        with given.body_replaced(serve):
            yield
    finally:
        gloo_threads.restore()


def _can_survive(error: BaseException, runner: PytestRunner) -> bool:
    """Only pytest's own protocol can judge a skip or an xfail."""
    assert runner.item is not None
    if isinstance(error, SkipTest | pytest.xfail.Exception | pytest.exit.Exception):
        return False
    if runner.item.get_closest_marker("xfail"):
        return False
    return runner.rank.gpu_work.context_error() is None
