"""The hooks that take a test from its plan to its reports."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

import pytest

from pytest_cudarepro._adopt.adoption import Adoption
from pytest_cudarepro._adopt.repeats import AdoptedRepeats
from pytest_cudarepro._compat import pytest_api, torch_api
from pytest_cudarepro._execution.executor import Executor
from pytest_cudarepro._execution.repeats import Repeats, repeated
from pytest_cudarepro._execution.result import RunResult, Section
from pytest_cudarepro._execution.series import Series
from pytest_cudarepro._hardware import torchrun
from pytest_cudarepro._hardware.allocation import GpuAllocation
from pytest_cudarepro._inprocess.checks import cuda_checks
from pytest_cudarepro._isolation.parent.environment import shares_gpus
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.protocol.convert import key_of
from pytest_cudarepro._items import admission, other_ranks, planning
from pytest_cudarepro._items.admission import NO_PLAN, Admitted, NotRunnable
from pytest_cudarepro._plan import options
from pytest_cudarepro._plan.plan import Plan, RankSpec
from pytest_cudarepro._pytest_reports import merge, publish
from pytest_cudarepro._pytest_reports.facts import Adopted, ReportFacts
from pytest_cudarepro._pytest_reports.judge import ReportJudge
from pytest_cudarepro._runner import lost_context
from pytest_cudarepro._util.unpatched import os, time

if TYPE_CHECKING:
    from pytest_cudarepro._hosts.session import HostSession

_SHARING = (
    "NCCL ranks shared GPUs and talked over sockets: P2P, NVLink, shared memory and NVLS were"
    " not tested"
)
_ONLY_ONCE = "--repro-repeat ran {} only once, because it has a hazard"
_SURVIVOR = (
    "a process of {} has outlived SIGKILL, so it is probably stuck in the driver and still holds"
    " its GPUs. No other test will get those GPUs until it is gone"
)


@dataclass
class _Current:
    admitted: Admitted
    judge: ReportJudge
    first_facts: ReportFacts
    """What was known before the test ran, and so holds for each of its reruns."""
    repeats: AdoptedRepeats | None = None


class Runner:
    def __init__(
        self, config: pytest.Config, allocation: GpuAllocation, environ: dict[str, str]
    ) -> None:
        self._config = config
        self._allocation = allocation
        self._executor = Executor(config, allocation, environ)
        self._adoption = Adoption(self._executor, allocation, environ)
        self._repeats = options.repeats(config)
        self._isolate_all = options.flag(config, "--cuda-isolate") or bool(self._repeats)
        self._context_lost = False
        self._gpu_work = cuda_checks.GpuWork()
        self._current: _Current | None = None
        self._torchrun = torchrun.find(environ)
        self._member = self._join_other_hosts()

    @property
    def _may_start_ranks_early(self) -> bool:
        # Several hosts first agree on a seed, and only the first pytest on a host starts ranks.
        return not (self._member or (self._torchrun and self._torchrun.local_rank))

    def warm_up(self, ranks: int) -> None:
        if self._may_start_ranks_early:
            self._executor.warm_up(ranks)

    def plan(self, items: list[pytest.Item]) -> None:
        for item in items:
            planning.plan(item)

    def add_tests_of_other_ranks(
        self, session: pytest.Session, items: list[pytest.Item], ranks: int
    ) -> None:
        if self._may_start_ranks_early:
            other_ranks.add(session, items, self._executor, ranks)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        planned = ((item, item.stash.get(planning.PLAN, None)) for item in session.items)
        self._executor.series = Series(planned)
        self._adoption.environ_after_imports = dict(os.environ)
        torch_api.remember()

    # Outermost, so that pytest-timeout does not count the wait for GPUs.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_protocol")
    def pytest_runtest_protocol_lease(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        executor, adoption = self._executor, self._adoption
        try:
            admitted = self._admit(item).admitted
            if admitted.adapter is None:
                return (yield)
            with adoption.running(admitted.adapter, item, admitted.plan, nextitem):
                return (yield)
        finally:
            self._current, self._gpu_work.failures = None, []
            if executor.ahead is None and not adoption.keeps_ranks:
                executor.end_series()
            if executor.has_survivors:
                item.session.shouldfail = _SURVIVOR.format(item.nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        current = self._current
        if current is None:
            return None
        bug = current.admitted.plan.bug
        if current.admitted.adapter and (repeats := Repeats.of(bug, self._repeats)):
            current.repeats = AdoptedRepeats(item, bug, self._adoption)
            current.repeats.run_and_log(repeats, current.judge, self._executor.progress, nextitem)
            return True
        if not (current.admitted.obstacle or current.admitted.spec):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        plan, member = current.admitted.plan, self._member
        if member and member.follows(item):
            request = partial(self._request, item, plan, plan.rank_spec or RankSpec())
            publish.log(item, member.follow(item, request), None, nextitem)
        else:
            if obstacle := current.admitted.obstacle:
                reports = _reports_of_obstacle(item, obstacle, current.judge)
            else:
                reports = self._run_in_ranks(item, current, nextitem)
            publish.log(item, reports, current.judge, nextitem)
            if member:
                member.end_test(item)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        if self._current and (self._current.admitted.spec or self._current.admitted.obstacle):
            pytest.fail(
                "another plugin took over this test, so it cannot be isolated", pytrace=False
            )

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_checked(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        with self._finishing_gpu_work(item):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        leaks = options.flag(self._config, "--cuda-leaks")
        with cuda_checks.no_leak(item) if leaks else nullcontext(), self._finishing_gpu_work(item):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        with self._finishing_gpu_work(item):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if current := self._current:
            if call.excinfo and (report.failed or hasattr(report, "wasxfail")):
                self._gpu_work.failures.append(call.excinfo.value)
            is_ours = report.failed and call.excinfo and current.admitted.plan != NO_PLAN
            failure = self._adoption.amend(report) if current.admitted.adapter else None
            if is_ours and not failure:
                failure = lost_context.failure_in_parent(item, call)
            if current.admitted.adapter:
                _add_notices(current.judge, self._executor.take_notices())
            if current.repeats:
                current.repeats.hold_back(report, failure)
            else:
                current.judge.apply(report, failure)
                current.judge.stamp(report)
        return report

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool | None:
        # Its limit becomes the ranks' timeout. Its own timer would end the parent instead.
        return True if self._current and self._current.admitted.spec else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        try:
            # After Ctrl-C nothing is waited for.
            if exitstatus != pytest.ExitCode.INTERRUPTED or session.shouldstop:
                self._executor.end_series()
        finally:
            self._executor.close()
        if self._executor.has_failed_late and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def probe_context(
        self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        """Blame a test that has lost this process's CUDA context, and isolate those after it."""
        if not self._context_lost and (error := self._gpu_work.context_error()):
            self._context_lost = True
            current = self._current or self._begin(item, Admitted(NO_PLAN))
            failure = lost_context.failure_in_parent(item, call, error)
            request = self._request(item, current.admitted.plan, RankSpec())
            lost_context.blame(item.config, report, failure, request, self._executor, current.judge)

    def _join_other_hosts(self) -> HostSession | None:
        config, job = self._config, self._torchrun
        is_alone = hasattr(config, "workerinput") or config.option.collectonly
        if job is None or job.hosts == 1 or not job.has_store or is_alone:
            return None
        from pytest_cudarepro._hosts.session import HostSession

        config.pluginmanager.register(
            member := HostSession(config, job, self._executor, self._allocation)
        )
        return member

    def _admit(self, item: pytest.Item) -> _Current:
        adopted = admission.adopt(item, self._allocation)
        if not (isinstance(adopted, Admitted) and adopted.adapter):
            self._adoption.end_series()
        if isinstance(adopted, Admitted):
            admitted = adopted
        elif self._member and self._member.spans(item):
            admitted = self._member.admit(item)
        else:
            isolate = self._isolate_all or self._context_lost
            admitted = admission.admit(item, self._executor, self._allocation, isolate=isolate)
        current = self._begin(item, admitted)
        judge, bug = current.judge, admitted.plan.bug
        if isinstance(adopted, str):
            _add_notices(judge, [adopted])
        if self._repeats and bug and bug.hazard and not admitted.obstacle:
            _add_notices(judge, [_ONLY_ONCE.format(item.nodeid)])
        if options.flag(self._config, "--adopt-ranks"):
            judge.facts = replace(judge.facts, adoption=_adoption_of(adopted))
        current.first_facts = judge.facts
        return current

    def _begin(self, item: pytest.Item, admitted: Admitted) -> _Current:
        judge = ReportJudge(item, admitted.plan, self._allocation.machine)
        self._current = _Current(admitted, judge, judge.facts)
        return self._current

    def _finishing_gpu_work(self, item: pytest.Item) -> AbstractContextManager[None]:
        """A test that asks nothing of the plugin is not made to wait for its kernels."""
        is_ours = self._current and self._current.admitted.plan != NO_PLAN
        return (
            self._gpu_work.finished(item) if is_ours and not self._context_lost else nullcontext()
        )

    def _run_in_ranks(
        self, item: pytest.Item, current: _Current, nextitem: pytest.Item | None
    ) -> list[pytest.TestReport]:
        executor, plan, spec = self._executor, current.admitted.plan, current.admitted.spec
        assert spec is not None
        request = executor.ahead.request if executor.ahead else self._request(item, plan, spec)
        repeats = Repeats.of(plan.bug, self._repeats)
        may_go_on = nextitem and not (repeats or self._repeats)
        next_plan = self._plan_if_next_in_series(item, nextitem) if nextitem and may_go_on else None
        for runs in count(1):
            if repeats:
                result = repeated(executor, request, repeats)
            else:
                result = executor.run(request, key_of(nextitem) if nextitem and next_plan else None)
            if result.failed_to_start and len(request.target.files) > 1:
                executor.series.split_by_file(request.target.files)  # any of them may be to blame
                return self._run_in_ranks(item, current, nextitem)
            if nextitem and next_plan:
                executor.set_up_ahead(nextitem, self._request(nextitem, next_plan, spec))
            current.judge = self._judge_of(item, current, request, result)
            item.stash[publish.EXAMPLE] = result.example
            reports = publish.reports(item, result, current.judge)
            publish.relay_warnings(item, result)
            failed = next((report for report in reports if report.failed), None)
            if failed is None or (plan.bug and plan.bug.hazard):
                break
            error = f"{result.failure.summary}\n{result.failure.text}" if result.failure else ""
            if (delay := pytest_api.rerun_delay(item, runs, error)) is None:
                break
            vars(failed).update(outcome="rerun", rerun=runs - 1)
            item.ihook.pytest_runtest_logreport(report=failed)
            time.sleep(delay)
            request = replace(request, run=runs + 1)
        return reports

    def _judge_of(
        self, item: pytest.Item, current: _Current, request: RunRequest, result: RunResult
    ) -> ReportJudge:
        notices = [*self._executor.take_notices(), *result.notices]
        if shares_gpus(request.spec, request.devices.gpus):
            notices.append(_SHARING)
            result.output.append(Section("cudarepro", _SHARING))
        judge = ReportJudge(item, current.admitted.plan, self._allocation.machine)
        judge.facts = current.first_facts
        _add_notices(judge, notices)
        if result.rate:
            judge.facts = replace(judge.facts, rate=str(result.rate))
        if result.failure and result.example is not None:
            from pytest_cudarepro._execution.sweeps.trial import as_code

            judge.facts = replace(judge.facts, example=as_code(result.example))
        return judge

    def _request(self, item: pytest.Item, plan: Plan, spec: RankSpec) -> RunRequest:
        files = self._executor.series.files_of(item)
        return planning.request_for(item, plan, spec, files, self._allocation)

    def _plan_if_next_in_series(self, item: pytest.Item, following: pytest.Item) -> Plan | None:
        plan = self._executor.series.plan_if_shared(item, following)
        continues = (
            plan is not None
            and key_of(item) != key_of(following)  # a rank has one item for both
            # A rank that lacks a test would leave the scopes that its peers keep.
            and not any(each.stash.get(planning.ABSENT_FROM, None) for each in (item, following))
            and admission.why_not_runnable(following, plan, self._allocation) is None
            and not self._allocation.is_contended()
        )
        return plan if continues else None


def _adoption_of(adopted: Admitted | str | None) -> Adopted:
    if adopted is None:
        return "no harness"
    return "left" if isinstance(adopted, str) else "adopted"


def _add_notices(judge: ReportJudge, notices: list[str]) -> None:
    if notices:
        judge.facts = replace(judge.facts, notices=(*judge.facts.notices, *notices))


def _reports_of_obstacle(
    item: pytest.Item, obstacle: NotRunnable, judge: ReportJudge
) -> list[pytest.TestReport]:
    if lack := obstacle.missing_hardware:
        judge.facts = replace(judge.facts, missing_hardware=lack.needs, found_hardware=lack.found)
    judge.facts = replace(judge.facts, to_install=obstacle.to_install)
    is_error = obstacle.outcome == "error"
    first = merge.synthetic(item, "setup", "failed" if is_error else "skipped", obstacle.reason)
    judge.apply(first, None)
    teardown = merge.synthetic(item, "teardown")
    if obstacle.outcome != "failed":
        return [first, teardown]
    call = merge.synthetic(item, "call", "failed", obstacle.reason)
    return [merge.synthetic(item, "setup"), call, teardown]
