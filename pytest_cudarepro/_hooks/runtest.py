"""The parent's hooks around each test. They only wire pytest to the `Runner`."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_cudarepro._runner.runner import Runner


class RunTestHooks:
    """A pytest plugin that is registered when a run first needs a `Runner`."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._runner.finish_collection(session.items)

    # Outermost, so that pytest-timeout does not count the wait for GPUs.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_protocol")
    def pytest_runtest_protocol_lease(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        with self._runner.admitting(item, nextitem):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, nextitem: pytest.Item | None) -> bool | None:
        if self._runner.take_over(nextitem):
            return True
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        if self._runner.must_stay_out_of_parent:
            pytest.fail(
                "another plugin took over this test, so it cannot be isolated", pytrace=False
            )

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_checked(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        with self._runner.finishing_gpu_work(item):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        with self._runner.checking_leaks(item), self._runner.finishing_gpu_work(item):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        with self._runner.finishing_gpu_work(item):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._runner.judge_in_parent(item, call, report)
        return report

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool | None:
        # Its limit becomes the ranks' timeout. Its own timer would end the parent instead.
        if self._runner.is_isolating:
            return True
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self._runner.finish_session(session, exitstatus)
