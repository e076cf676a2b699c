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
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.protocol import convert
from pytest_cudarepro._isolation.protocol.messages import SetUp
from pytest_cudarepro._isolation.protocol.outcome import HarnessError
from pytest_cudarepro._items import admission, planning
from pytest_cudarepro._items.admission import Admitted, NotRunnable
from pytest_cudarepro._plan import options
from pytest_cudarepro._plan.plan import Plan
from pytest_cudarepro._pytest_reports import merge

_HASTY_SECONDS = 2.0
_STOP = "cudarepro: the run cannot go on without all its hosts"
_ELSEWHERE = NotRunnable("skipped", "its ranks do not run here")


class HostSession:
    def __init__(
        self,
        config: pytest.Config,
        torchrun: Torchrun,
        executor: Executor,
        allocation: GpuAllocation,
    ) -> None:
        self._config, self._executor, self._allocation = config, executor, allocation
        self._torchrun = torchrun
        self._seconds = options.seconds(config, "cudarepro_host_timeout")
        self._crew: HostGroup | None = None
        self._tests: dict[pytest.Item, Plan] = {}
        self._reports: list[dict[str, Any]] | None = None
        """Of the test that this member is leading."""
        self._loss: str | None = None
        self._is_told = False
        self._is_interrupted = False

    def spans(self, item: pytest.Item) -> bool:
        return item in self._tests

    def follows(self, item: pytest.Item) -> bool:
        return self.spans(item) and self._torchrun.member != LEADER

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        plans = ((item, item.stash.get(planning.PLAN, None)) for item in session.items)
        self._tests = {
            item: plan
            for item, plan in plans
            if isinstance(plan, Plan) and 1 < plan.hosts <= self._torchrun.hosts
        }
        mail = StoreChannel(self._torchrun, self._seconds, self._executor.progress.tick)
        crew = self._crew = self._executor.crew = HostGroup(self._torchrun, mail)
        try:
            welcome = crew.greet(tuple(item.nodeid for item in self._tests), self._executor.seed)
        except HostLost as error:
            self._is_told = True
            if self._tests or any(peer.has_spoken for peer in mail.peers.values()):
                raise pytest.UsageError(f"cudarepro: {mail.give_up(str(error))}") from None
            self._crew = None  # the hosts run suites of their own
            mail.close(0)
            return
        self._executor.seed = welcome.seed
        # A plugin that shuffles tests does so differently on each host.
        place = {test: index for index, test in enumerate(welcome.tests)}
        in_order = iter(sorted(self._tests, key=lambda item: place[item.nodeid]))
        session.items[:] = [next(in_order) if self.spans(each) else each for each in session.items]

    def admit(self, item: pytest.Item) -> Admitted:
        """A test runs only if every host can run its share. The leader's GPUs are leased first."""
        crew, plan = self._crew, self._tests[item]
        assert crew is not None
        if not crew.takes_part(plan.hosts):
            return Admitted(plan, _ELSEWHERE)
        self._executor.end_series()
        own = admission.why_not_runnable(item, plan, self._allocation)
        ours = agreement.arrival(item, plan, own, self._allocation)
        if not crew.is_leading:
            crew.mail.send(crew.mail.peers.values(), ours)
            return Admitted(plan, _ELSEWHERE)
        self._reports = []
        try:
            arrivals = [ours, *crew.gather(item.nodeid, plan.hosts)]
        except HostLost as error:
            self._loss = str(error)
            return Admitted(plan, NotRunnable("error", f"could not run the test: {error}"))
        if obstacle := agreement.obstacle(item, plan, arrivals, self._allocation):
            return Admitted(plan, obstacle)
        return admission.with_gpus(item, plan, self._executor, self._allocation)

    def follow(
        self, item: pytest.Item, request: Callable[[], RunRequest]
    ) -> list[pytest.TestReport]:
        """Serve the leader until it sends the test's reports."""
        assert self._crew is not None
        mail = self._crew.mail
        leader = mail.peers[LEADER]
        try:
            while not isinstance(letter := mail.receive(leader, object), Reported):
                if not isinstance(letter, Start):
                    raise mail.out_of_turn(leader, letter)
                follower.serve(mail, partial(self._launch, item, request, letter))
            try:
                reports = [convert.to_report(item, data) for data in letter.reports]
                assert reports[-1].when == "teardown", "its last report is not of the teardown"
            except Exception as error:
                raise mail.malformed(leader, error) from None
        except HostLost as error:
            self._stop(item.session)
            text = f"could not run the test: {error}"
            error_report = merge.synthetic(item, "setup", "failed", text)
            return [error_report, merge.synthetic(item, "teardown")]
        if letter.is_last:
            self._stop(item.session)
        return reports

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._reports is not None:
            self._reports.append(convert.of_report(self._config, report))

    def end_test(self, item: pytest.Item) -> None:
        """The leader sends its reports to all, so that each pytest gives the same outcome."""
        reports, self._reports = self._reports, None
        if self._crew and reports:
            mail = self._crew.mail
            is_last = bool(self._loss or mail.trouble)
            mail.send(mail.peers.values(), Reported(tuple(reports), is_last))
            if is_last:
                has_error = any(each["outcome"] == "failed" for each in reports)
                self._stop(item.session, is_told=has_error)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._is_interrupted = excinfo.type is KeyboardInterrupt

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (crew := self._crew) is None:
            return
        own = int(session.exitstatus)
        crew.say_done(own)
        if self._is_interrupted:
            return
        try:
            crew.mail.check()
            session.exitstatus = crew.common_exit_code(own)
        except HostLost as error:
            session.exitstatus = own or pytest.ExitCode.TESTS_FAILED
            if not self._is_told:
                self._executor.progress.say(str(error))
            return
        if session.exitstatus != own:
            code = int(session.exitstatus)
            self._executor.progress.say(
                f"the exit code is {code}, as for another pytest of this job"
            )

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        """By now the reports are written, so torchrun may end this process."""
        if self._crew:
            is_hasty = self._is_interrupted or self._crew.mail.trouble
            self._crew.mail.close(_HASTY_SECONDS if is_hasty else self._seconds)

    def _stop(self, session: pytest.Session, *, is_told: bool = True) -> None:
        session.shouldfail, self._is_told = _STOP, is_told

    def _launch(
        self, item: pytest.Item, request: Callable[[], RunRequest], start: Start
    ) -> tuple[LocalHost, RunRequest, SetUp]:
        assert self._crew is not None
        executor, allocation = self._executor, self._allocation
        has_gpus = allocation.held is not None  # from an earlier run of this test
        if not has_gpus and (
            obstacle := admission.with_gpus(item, self._tests[item], executor, allocation).obstacle
        ):
            raise HarnessError(obstacle.reason)
        return executor.launch_share(self._crew.share_of(request(), start))
