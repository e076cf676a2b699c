"""The plugin's hooks inside a child."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import SkipTest

import pytest

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._hooks import script_exit
from pytest_cudarepro._isolation.child.running.pytest_runner import PytestRunner
from pytest_cudarepro._items import planning, usage
from pytest_cudarepro._plan.names import RANK_PLUGIN


class InRank:
    """A pytest plugin that takes the place of the parent's hooks in a collector and its ranks.

    A collector only collects. The hooks around a test's call run in a rank, which has a runner.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._child: Any = config.pluginmanager.get_plugin(RANK_PLUGIN)

    @property
    def _runner(self) -> PytestRunner:
        runner: PytestRunner = self._child.runner
        return runner

    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        for item in usage.users(config, items):
            planning.plan(item)
        if any(map(planning.is_given, items)):
            # Imported once in the collector, and not anew in each rank that is forked from it.
            import pytest_cudarepro._isolation.child.running.sweep  # noqa: F401

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None]:
        __tracebackhide__ = True
        with _checking_servers(item):
            if self._runner.rank.test.swept:
                with self._sweeping(item):
                    yield
            else:
                yield
        instance = getattr(item, "instance", None)
        if self._runner.rank.identity.backend and torch_api.skipped_its_body(instance):
            pytest.fail(
                "MultiProcessTestCase never called the test, as it had started no processes;"
                " derive the class from unittest.TestCase or PyTorch's TestCase, or drop the"
                " marker and use --adopt-ranks",
                pytrace=False,
            )

    @contextmanager
    def _sweeping(self, item: pytest.Function) -> Iterator[None]:
        __tracebackhide__ = True
        from pytest_cudarepro._compat.hypothesis_api import Given

        with Given(item.obj).called_once():
            # A unittest method does not go through pytest_pyfunc_call.
            if hasattr(item.instance, "_testMethodName"):
                with self._serving(item):
                    yield
            else:
                yield

    # As late as can be: pytest-asyncio first puts its own wrapper around the body.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if self._runner.rank.test.swept:
            with self._serving(pyfuncitem):
                return (yield)
        try:
            return (yield)
        except SystemExit as stop:
            if script_exit.completes_the_test(stop, pyfuncitem.obj):
                return True
            script_exit.advise(stop)
            raise

    def _serving(self, item: pytest.Function) -> AbstractContextManager[None]:
        from pytest_cudarepro._compat.hypothesis_api import Given
        from pytest_cudarepro._isolation.child.running.sweep import serving

        return serving(Given(item.obj), self._runner)


@contextmanager
def _checking_servers(item: pytest.Item) -> Iterator[None]:
    """A failed server of `job.start` fails the call, or after a skip the teardown."""
    __tracebackhide__ = True
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        is_a_skip = isinstance(error, SkipTest | pytest.xfail.Exception)
        if usage.OWN_JOB in item.stash and not is_a_skip:
            item.stash[usage.OWN_JOB].excuse_servers()
        raise
    if usage.OWN_JOB in item.stash:
        item.stash[usage.OWN_JOB].check_servers()
