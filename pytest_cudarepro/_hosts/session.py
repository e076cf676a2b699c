"""The hooks of a pytest that torchrun has started on one of several hosts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest

from pytest_cudarepro._execution.executor import Executor
from pytest_cudarepro._hardware.allocation import GpuAllocation
from pytest_cudarepro._hardware.torchrun import Torchrun
from pytest_cudarepro._hosts import agreement, follower
from pytest_cudarepro._hosts.group import HostGroup
from pytest_cudarepro._hosts.host_messages import Reported, Start
from pytest_cudarepro._hosts.store_channel import LEADER, HostLost, StoreChannel
from pytest_cudarepro._isolation.parent.local_host import LocalHost
from pytest_cudarepro._isolation.parent.outcome import HarnessError
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.protocol import convert
from pytest_cudarepro._isolation.protocol.messages import SetUp
from pytest_cudarepro._items import admission, planning
from pytest_cudarepro._items.admission import Admitted, NotRunnable
from pytest_cudarepro._plan import options
from pytest_cudarepro._plan.plan import Plan
from pytest_cudarepro._pytest_reports import merge

_HASTY_SECONDS = 2.0
_STOP = "cudarepro: the run cannot go on without all its hosts"
_ELSEWHERE = NotRunnable(outcome="skipped", reason="its ranks do not run here")


class HostSession:
    """A pytest plugin that runs this process's part of the tests for several hosts.

    1. After collection it joins the `HostGroup`, and takes over the leader's order and seed.
    2. For each test that it `spans`, `admit` lets the hosts agree on whether the test can run.
       The leader then runs it like any other test, and sends its reports in `end_test`. Every
       other pytest waits for those reports in `follow`, and meanwhile runs its own ranks.
    3. At the end all take the same exit code, and leave the store together.

    So every pytest gives the same outcome for such a test. Once a host is lost, the session stops
    after the current test, and the reason is shown once.
    """

    def __init__(
        self,
        config: pytest.Config,
        torchrun: Torchrun,
        executor: Executor,
        allocation: GpuAllocation,
    ) -> None:
        self._config = config
        self._torchrun = torchrun
        self._executor = executor
        self._allocation = allocation
        self._timeout = options.seconds(config, "cudarepro_host_timeout")
        self._group: HostGroup | None = None
        self._tests: dict[pytest.Item, Plan] = {}
        self._reports: list[dict[str, Any]] | None = None
        """The reports of the test that this pytest is leading, if it is leading one."""
        self._has_lost_a_host = False
        self._has_shown_loss = False
        self._is_interrupted = False

    def spans(self, item: pytest.Item) -> bool:
        """Whether the test runs on several of this job's hosts."""
        return item in self._tests

    def follows(self, item: pytest.Item) -> bool:
        """Whether another pytest leads the test."""
        return self.spans(item) and self._torchrun.number != LEADER

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            plan = item.stash.get(planning.PLAN, None)
            if isinstance(plan, Plan) and 1 < plan.hosts <= self._torchrun.hosts:
                self._tests[item] = plan
        channel = StoreChannel(self._torchrun, self._timeout, self._executor.progress.tick)
        self._group = HostGroup(self._torchrun, channel)
        self._executor.other_hosts = self._group
        nodeids = tuple(item.nodeid for item in self._tests)
        try:
            welcome = self._group.greet(nodeids, self._executor.seed)
        except HostLost as error:
            self._has_shown_loss = True
            if self._tests or any(peer.has_spoken for peer in channel.peers.values()):
                raise pytest.UsageError(f"cudarepro: {channel.give_up(str(error))}") from None
            self._group = None  # the hosts run suites of their own
            channel.close(0)
            return
        self._executor.seed = welcome.seed
        self._put_in_order(session.items, welcome.tests)

    def admit(self, item: pytest.Item) -> Admitted:
        """Let a test run only if every host can run its share. The leader leases its GPUs first."""
        group = self._group
        assert group is not None
        plan = self._tests[item]
        if not group.takes_part(plan.hosts):
            return Admitted(plan=plan, obstacle=_ELSEWHERE)
        self._executor.end_series()
        own_obstacle = admission.why_not_runnable(item, plan, self._allocation)
        own_arrival = agreement.arrival(item, plan, own_obstacle, self._allocation)
        if not group.is_leading:
            group.channel.send_to_all(own_arrival)
            return Admitted(plan=plan, obstacle=_ELSEWHERE)
        self._reports = []
        try:
            arrivals = [own_arrival, *group.gather(item.nodeid, plan.hosts)]
        except HostLost as error:
            self._has_lost_a_host = True
            loss = NotRunnable(outcome="error", reason=f"could not run the test: {error}")
            return Admitted(plan=plan, obstacle=loss)
        if obstacle := agreement.obstacle(item, plan, arrivals, self._allocation):
            return Admitted(plan=plan, obstacle=obstacle)
        return admission.with_gpus(item, plan, self._executor, self._allocation)

    def follow(
        self, item: pytest.Item, make_request: Callable[[], RunRequest]
    ) -> list[pytest.TestReport]:
        """Serve the leader until it sends the test's reports."""
        assert self._group is not None
        channel = self._group.channel
        try:
            reported = self._serve_until_reported(channel, item, make_request)
            reports = _read_reports(channel, item, reported)
        except HostLost as error:
            self._stop(item.session, has_shown_loss=True)
            setup = merge.synthetic(item, "setup", "failed", f"could not run the test: {error}")
            return [setup, merge.synthetic(item, "teardown")]
        if reported.is_last:
            self._stop(item.session, has_shown_loss=True)
        return reports

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._reports is not None:
            self._reports.append(convert.of_report(self._config, report))

    def end_test(self, item: pytest.Item) -> None:
        """Send the reports of a test that this pytest has led to all the others."""
        reports, self._reports = self._reports, None
        if not self._group or not reports:
            return
        channel = self._group.channel
        is_last = self._has_lost_a_host or bool(channel.trouble)
        channel.send_to_all(Reported(reports=tuple(reports), is_last=is_last))
        if is_last:
            has_failed = any(report["outcome"] == "failed" for report in reports)
            self._stop(item.session, has_shown_loss=has_failed)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._is_interrupted = excinfo.type is KeyboardInterrupt

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._group is None:
            return
        own_code = int(session.exitstatus)
        self._group.say_done(own_code)
        if self._is_interrupted:
            return
        progress = self._executor.progress
        try:
            self._group.channel.check()
            common_code = self._group.common_exit_code(own_code)
        except HostLost as error:
            if own_code == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            if not self._has_shown_loss:
                progress.say(str(error))
            return
        session.exitstatus = common_code
        if common_code != own_code:
            progress.say(f"the exit code is {common_code}, as for another pytest of this job")

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        """Leave the store. By now the reports are written, so torchrun may end this process."""
        if self._group is None:
            return
        channel = self._group.channel
        if self._is_interrupted or channel.trouble:
            channel.close(_HASTY_SECONDS)
        else:
            channel.close(self._timeout)

    def _put_in_order(self, items: list[pytest.Item], nodeids: tuple[str, ...]) -> None:
        """Use the leader's order, as a plugin that shuffles tests does so anew on each host."""
        places = {nodeid: place for place, nodeid in enumerate(nodeids)}
        in_order = iter(sorted(self._tests, key=lambda item: places[item.nodeid]))
        for index, item in enumerate(items):
            if self.spans(item):
                items[index] = next(in_order)

    def _stop(self, session: pytest.Session, *, has_shown_loss: bool) -> None:
        session.shouldfail = _STOP
        self._has_shown_loss = has_shown_loss

    def _serve_until_reported(
        self, channel: StoreChannel, item: pytest.Item, make_request: Callable[[], RunRequest]
    ) -> Reported:
        """Run this host's ranks as often as the leader starts them, which may be never."""
        leader = channel.peers[LEADER]
        while True:
            message = channel.receive(leader, object)
            if isinstance(message, Reported):
                return message
            if not isinstance(message, Start):
                raise channel.out_of_turn(leader, message)
            follower.serve(channel, partial(self._launch, item, make_request, message))

    def _launch(
        self, item: pytest.Item, make_request: Callable[[], RunRequest], start: Start
    ) -> tuple[LocalHost, RunRequest, SetUp]:
        assert self._group is not None
        if self._allocation.held is None:  # else an earlier run of this test has leased them
            plan = self._tests[item]
            admitted = admission.with_gpus(item, plan, self._executor, self._allocation)
            if admitted.obstacle:
                raise HarnessError(admitted.obstacle.reason)
        return self._executor.launch_share(self._group.share_of(make_request(), start))


def _read_reports(
    channel: StoreChannel, item: pytest.Item, reported: Reported
) -> list[pytest.TestReport]:
    try:
        reports = [convert.to_report(item, data) for data in reported.reports]
        assert reports[-1].when == "teardown", "its last report is not of the teardown"
    except Exception as error:  # pytest may raise anything for data that it has not made
        raise channel.malformed(channel.peers[LEADER], error) from None
    return reports
