"""The plugin's hooks inside a child."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import pytest

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._isolation.child.running.pytest_runner import PytestRunner
from pytest_cudarepro._items import planning, usage
from pytest_cudarepro._plan.names import RANK_PLUGIN


class InRank:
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
            import pytest_cudarepro._isolation.child.running.sweep  # noqa: F401

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None]:
        __tracebackhide__ = True
        with self._sweeping(item) if self._runner.rank.test.swept else nullcontext():
            yield
        if self._runner.rank.identity.backend and torch_api.skipped_its_body(
            getattr(item, "instance", None)
        ):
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

        # A unittest method does not go through pytest_pyfunc_call.
        is_unittest = hasattr(item.instance, "_testMethodName")
        with Given(item.obj).called_once(), self._serving(item) if is_unittest else nullcontext():
            yield

    # As late as can be: pytest-asyncio first puts its own wrapper around the body.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, object, object]:
        __tracebackhide__ = True
        with self._serving(pyfuncitem) if self._runner.rank.test.swept else nullcontext():
            return (yield)

    def _serving(self, item: pytest.Function) -> AbstractContextManager[None]:
        from pytest_cudarepro._compat.hypothesis_api import Given
        from pytest_cudarepro._isolation.child.running.sweep import serving

        return serving(Given(item.obj), self._runner)
