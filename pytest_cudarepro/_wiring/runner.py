"""The hooks that take a test from its plan to its reports."""

from __future__ import annotations

import os
import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from itertools import count

import pytest

from pytest_cudarepro import _cuda_checks, _options, _pytest_api, _raised
from pytest_cudarepro._diagnosis.failure import Failure, from_exceptions
from pytest_cudarepro._errors import BadInput
from pytest_cudarepro._hardware import requirements, visibility
from pytest_cudarepro._hardware.machine import LEASE_VARIABLE
from pytest_cudarepro._hardware.placement import Placement, place
from pytest_cudarepro._isolation.child_session import key_of
from pytest_cudarepro._isolation.environment import shares_gpus
from pytest_cudarepro._isolation.launcher import Assignment
from pytest_cudarepro._plan import Launch, Plan
from pytest_cudarepro._text import counted
from pytest_cudarepro._wiring import isolated, merged_reports, planning, series, usage
from pytest_cudarepro._wiring.attempt import Result
from pytest_cudarepro._wiring.children import Children, Job
from pytest_cudarepro._wiring.hardware import Hardware
from pytest_cudarepro._wiring.planning import Obstacle
from pytest_cudarepro._wiring.ruling import Ruling
from pytest_cudarepro._wiring.terminal import Terminal

_NO_PLAN = Plan()
_ANNOUNCE_WAIT_SECONDS = 1.0
_SHARING = (
    "NCCL ranks shared GPUs and talked over sockets: P2P, NVLink, shared memory and NVLS were"
    " not tested. --share-gpus has not yet been tried on a GPU"
)


@dataclass
class _Current:
    """What is decided about the test that is running."""

    item: pytest.Item
    plan: Plan
    ruling: Ruling
    obstacle: Obstacle | None = None
    launch: Launch | None = None


class Runner:
    def __init__(self, config: pytest.Config, hardware: Hardware, environ: dict[str, str]) -> None:
        self._config = config
        self._hardware = hardware
        self._terminal = Terminal(config)
        self._children = Children(config, hardware, environ, self._terminal)
        self._isolate_all = _options.flag(config, "--cuda-isolate")
        self._context_lost = False
        self._current: _Current | None = None
        self._series: dict[pytest.Item, series.Member] = {}

    def warm_up(self) -> None:
        self._children.pool.warm_up()

    def plan(self, items: list[pytest.Item]) -> None:
        for item in items:
            planning.plan(item)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._series = series.find(session.items)

    # Outermost, so that pytest-timeout does not count the wait for GPUs.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_protocol")
    def pytest_runtest_protocol_lease(self, item: pytest.Item) -> Generator[None, object, object]:
        try:
            self._current = self._admit(item)
            return (yield)
        finally:
            self._current = None
            if self._children.next_job is None:
                self._end_series()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        current = self._current
        if current is None or not (current.obstacle or current.launch):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if current.obstacle:
            reports = self._report_obstacle(current, current.obstacle)
        else:
            reports = self._run_isolated(current, nextitem)
        isolated.log(item, reports, current.ruling, nextitem)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        if self._current and (self._current.launch or self._current.obstacle):
            pytest.fail(
                "another plugin took over this test, so it cannot be isolated", pytrace=False
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        if not _options.flag(self._config, "--cuda-leaks"):
            return (yield)
        with _cuda_checks.no_leak():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if current := self._current:
            is_ours = current.plan != _NO_PLAN and report.failed and call.excinfo
            current.ruling.apply(report, self._diagnose(item, call) if is_ours else None)
            current.ruling.stamp(report)
        return report

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool | None:
        # Its limit becomes the ranks' timeout. Its own timer would end the parent instead.
        return True if self._current and self._current.launch else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        try:
            # After Ctrl-C nothing is waited for.
            if exitstatus != pytest.ExitCode.INTERRUPTED or session.shouldstop:
                self._children.wind_down()
        finally:
            self._children.close()
            self._hardware.release()

    def probe_context(
        self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        """Blame a test that has lost this process's CUDA context, and isolate those after it."""
        error = None if self._context_lost else _cuda_checks.context_error()
        if error is None:
            return
        self._context_lost = self._isolate_all = True
        current = self._current = self._current or self._unplanned(item)
        failure = replace(self._diagnose(item, call, error), echoes=())
        notes = isolated.locate(
            replace(self._job(item, current.plan, Launch()), swept=False),
            current.plan.bug,
            self._children,
            failure,
        )
        notice = (
            f"{item.nodeid} lost the CUDA context of its process; later tests there ran isolated"
        )
        if not report.failed and not hasattr(report, "wasxfail"):
            report.outcome, report.longrepr = "failed", None
        merged_reports.add_explanation(
            report, failure.noting(*notes, notice).explain(), failure.headline
        )
        current.ruling.facts |= {"kind": failure.kind.value, "notices": [notice]}
        current.ruling.stamp(report)

    def _diagnose(
        self, item: pytest.Item, call: pytest.CallInfo[None], *later: Exception
    ) -> Failure:
        errors = [call.excinfo.value if call.excinfo else None, *later]
        return from_exceptions(_raised.describe(errors, item.path), None)

    def _unplanned(self, item: pytest.Item) -> _Current:
        return _Current(item, _NO_PLAN, Ruling(item, _NO_PLAN, self._hardware.machine))

    def _plan_of(self, item: pytest.Item) -> Plan | BadInput:
        # Markers that other plugins added after ours ran count too.
        if (
            planning.PLAN in item.stash
            or usage.isolates_all(self._config)
            or usage.users(self._config, [item])
        ):
            return planning.plan(item)
        return _NO_PLAN

    def _admit(self, item: pytest.Item) -> _Current:
        """Decide whether and where the test runs, and wait for its GPUs."""
        planned = self._plan_of(item)
        plan = _NO_PLAN if isinstance(planned, BadInput) else planned
        if self._isolate_all and plan.launch is None:
            plan = replace(plan, launch=Launch())
        current = _Current(item, plan, Ruling(item, plan, self._hardware.machine))
        if (job := self._children.next_job) and job.item is item:
            current.launch = job.launch  # admitted already, on the lease of its series
            return current
        self._end_series()
        if plan is not _NO_PLAN or isinstance(planned, BadInput):
            current.obstacle = planning.obstacle(
                item, planned if isinstance(planned, BadInput) else plan, self._hardware
            )
        if current.obstacle:
            return current
        current.launch = plan.launch
        if plan.gpu or self._hardware.choice is not None:
            try:
                self._lease(current)
            except (BadInput, OSError) as error:
                current.obstacle = Obstacle("error", f"could not lease GPUs: {error}")
        return current

    def _lease(self, current: _Current) -> None:
        hardware, plan = self._hardware, current.plan
        needs = requirements.attainable(
            plan, hardware.usable, _options.flag(self._config, "--share-gpus")
        )
        placement = place(
            needs, isolated=plan.launch is not None, own=hardware.own, usable=hardware.usable
        )
        self._acquire(current.item, placement)
        if placement.in_child:
            current.launch = plan.launch or Launch()
        elif plan.gpu:
            self._config.stash[usage.OWN_GPUS] = hardware.held or ()

    def _acquire(self, item: pytest.Item, placement: Placement) -> None:
        announced = False

        def waiting(seconds: float) -> None:
            nonlocal announced
            self._terminal.tick()
            if seconds >= _ANNOUNCE_WAIT_SECONDS and not announced:
                announced = True
                wanted = counted(
                    placement.needs.count if placement.needs else len(placement.pool), "GPU"
                )
                self._terminal.say(f"{item.nodeid} is waiting for {wanted}")

        self._hardware.acquire(placement, waiting)

    def _end_series(self) -> None:
        self._children.wind_down()
        self._hardware.release()

    def _report_obstacle(self, current: _Current, obstacle: Obstacle) -> list[pytest.TestReport]:
        item, ruling = current.item, current.ruling
        ruling.facts["missing_hardware"] = obstacle.missing_hardware
        is_error = obstacle.outcome == "error"
        first = merged_reports.synthetic(
            item, "setup", "failed" if is_error else "skipped", obstacle.reason
        )
        ruling.apply(first, None)
        teardown = merged_reports.synthetic(item, "teardown")
        if obstacle.outcome != "failed":
            return [first, teardown]
        call = merged_reports.synthetic(item, "call", "failed", obstacle.reason)
        return [merged_reports.synthetic(item, "setup"), call, teardown]

    def _run_isolated(
        self, current: _Current, nextitem: pytest.Item | None
    ) -> list[pytest.TestReport]:
        item, plan = current.item, current.plan
        job = self._children.next_job or self._job(item, plan, current.launch or Launch())
        follows = nextitem if nextitem and self._continues(item, nextitem) else None
        for runs in count(1):
            result = isolated.run(
                job, plan.bug, self._children, self._terminal, key_of(follows) if follows else None
            )
            if result.failed_to_start and len(job.assignment.files) > 1:
                # Any of the files may be to blame.
                series.split_by_file(self._series, job.assignment.files)
                return self._run_isolated(current, nextitem)
            if follows:
                plan_ahead = self._series[follows].plan
                self._children.set_up_ahead(self._job(follows, plan_ahead, job.launch))
            current.ruling = self._ruling_for(current, job, result)
            item.stash[isolated.EXAMPLE] = result.example
            reports = isolated.reports(item, result, current.ruling)
            isolated.relay_warnings(item, result)
            failed = next((report for report in reports if report.failed), None)
            once = failed is None or (plan.bug and plan.bug.hazard)
            error = f"{result.failure.summary}\n{result.failure.text}" if result.failure else ""
            if not failed or once or (delay := _pytest_api.rerun_delay(item, runs, error)) is None:
                break
            vars(failed).update(outcome="rerun", rerun=runs - 1)
            item.ihook.pytest_runtest_logreport(report=failed)
            time.sleep(delay)
        return reports

    def _ruling_for(self, current: _Current, job: Job, result: Result) -> Ruling:
        notices, self._children.notices[:] = list(self._children.notices), []
        if shares_gpus(job.launch, job.assignment.gpus):
            notices.append(_SHARING)
            result.output.append(("cudarepro", _SHARING))
        example = None
        if result.example is not None:
            from pytest_cudarepro._sweeps.trial import as_code

            example = as_code(result.example)
        return Ruling(
            current.item,
            current.plan,
            self._hardware.machine,
            boundary=result.boundary,
            example=example if result.failure else None,
            notices=notices or None,
        )

    def _job(self, item: pytest.Item, plan: Plan, launch: Launch) -> Job:
        held, swept = self._hardware.held, planning.is_swept(item, plan)
        assignment = Assignment(
            files=self._series[item].files if item in self._series else (item.path,),
            gpus=held if held and plan.gpu else (),
            devices=()
            if held is None
            else (("CUDA_VISIBLE_DEVICES", visibility.as_setting(held)),),
            lease=((LEASE_VARIABLE, os.environ.get(LEASE_VARIABLE)),),
            torch_version=self._hardware.machine.version("torch") or "",
        )
        timeout = planning.timeout(item, launch, swept=swept)
        return Job(item, launch, assignment, timeout, swept)

    def _continues(self, item: pytest.Item, following: pytest.Item) -> bool:
        this, other = self._series.get(item), self._series.get(following)
        return (
            this is not None
            and other is not None
            and this.can_share_with(other)
            and key_of(item) != key_of(following)  # a rank has one item for both
            and planning.obstacle(following, other.plan, self._hardware) is None
            and not self._hardware.is_contended()
        )
