"""Running one isolated test in its ranks, as often as it takes, and making its reports."""

from __future__ import annotations

from dataclasses import replace

import pytest

from pytest_cudarepro._compat import plugins_api
from pytest_cudarepro._execution.executor import Executor
from pytest_cudarepro._execution.repeats import Repeats, repeated
from pytest_cudarepro._execution.result import RunResult, Section
from pytest_cudarepro._hardware.allocation import GpuAllocation
from pytest_cudarepro._isolation.parent.environment import shares_gpus
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.protocol.convert import key_of
from pytest_cudarepro._items import admission, planning
from pytest_cudarepro._plan import options
from pytest_cudarepro._plan.plan import Plan, RankSpec
from pytest_cudarepro._pytest_reports import publish
from pytest_cudarepro._runner.current import CurrentTest
from pytest_cudarepro._util.unpatched import time

_SHARING = (
    "NCCL ranks shared GPUs and talked over sockets: P2P, NVLink, shared memory and NVLS were"
    " not tested"
)


class IsolatedTest:
    """An admitted test that runs in ranks. `run` is called once, and gives its reports.

    Three things make the ranks start more than once. From the outside in:

    1. pytest-rerunfailures wants a failed test again. Its own hook cannot see the ranks' reports,
       so `run` follows its rules.
    2. The ranks of a series die while they import its files. The series is then split by file,
       and the test starts again with only its own.
    3. The test is repeated, to find a rare failure. The gravest repeat stands for all.

    Where the next test is of the same series, the ranks begin its set-up before this one's
    reports are made, so that the two go on side by side.
    """

    def __init__(
        self,
        current: CurrentTest,
        spec: RankSpec,
        nextitem: pytest.Item | None,
        *,
        executor: Executor,
        allocation: GpuAllocation,
    ) -> None:
        self._current = current
        self._item = current.item
        self._spec = spec
        self._nextitem = nextitem
        self._executor = executor
        self._allocation = allocation
        if executor.ahead:
            self._request = executor.ahead.request
        else:
            self._request = self._request_for(current.item, current.plan)
        self._repeats_of_all = options.repeats(current.item.config)
        self._repeats = Repeats.of(current.plan.bug, self._repeats_of_all)
        self._next_plan = self._plan_of_next_in_series()

    def run(self) -> list[pytest.TestReport]:
        """Give the reports of the last run. Earlier runs are logged here, as reruns."""
        while True:
            result = self._run_or_split()
            self._set_up_next_test()
            reports = self._reports_of(result)
            failed = next((report for report in reports if report.failed), None)
            if failed is None:
                return reports
            delay = self._rerun_delay(result)
            if delay is None:
                return reports
            self._log_as_rerun(failed)
            time.sleep(delay)
            self._request = replace(self._request, run=self._request.run + 1)

    def _run_or_split(self) -> RunResult:
        result = self._run_with_repeats()
        files = self._request.target.files
        if not result.failed_to_start or len(files) == 1:
            return result
        # Any file of the series may be to blame.
        self._executor.series.split_by_file(files)
        alone = self._request_for(self._item, self._current.plan)
        self._request = replace(alone, run=self._request.run)
        self._next_plan = self._plan_of_next_in_series()
        return self._run_with_repeats()

    def _run_with_repeats(self) -> RunResult:
        if self._repeats:
            return repeated(self._executor, self._request, self._repeats)
        if self._nextitem and self._next_plan:
            return self._executor.run(self._request, key_of(self._nextitem))
        return self._executor.run(self._request)

    def _request_for(self, item: pytest.Item, plan: Plan) -> RunRequest:
        files = self._executor.series.files_of(item)
        return planning.request_for(item, plan, self._spec, files, self._allocation)

    # Series.

    def _plan_of_next_in_series(self) -> Plan | None:
        """The plan of the next test, if that can run in the ranks of this one."""
        item, nextitem = self._item, self._nextitem
        if nextitem is None or self._repeats or self._repeats_of_all:
            return None
        plan = self._executor.series.plan_if_shared(item, nextitem)
        if plan is None:
            return None
        if key_of(item) == key_of(nextitem):  # a rank has one item for both
            return None
        # A rank that lacks a test would leave the scopes that its peers keep.
        if planning.absent_from(item) or planning.absent_from(nextitem):
            return None
        if admission.why_not_runnable(nextitem, plan, self._allocation):
            return None
        if self._allocation.is_contended():
            return None
        return plan

    def _set_up_next_test(self) -> None:
        if self._nextitem and self._next_plan:
            request = self._request_for(self._nextitem, self._next_plan)
            self._executor.set_up_ahead(self._nextitem, request)

    # Reports.

    def _reports_of(self, result: RunResult) -> list[pytest.TestReport]:
        self._current.renew_judge()
        self._note_facts(result)
        self._item.stash[publish.EXAMPLE] = result.example
        reports = publish.reports(self._item, result, self._current.judge)
        publish.relay_warnings(self._item, result)
        return reports

    def _note_facts(self, result: RunResult) -> None:
        notices = [*self._executor.take_notices(), *result.notices]
        if shares_gpus(self._request.spec, self._request.devices.gpus):
            notices.append(_SHARING)
            result.output.append(Section(title="cudarepro", text=_SHARING))
        self._current.add_notices(notices)
        judge = self._current.judge
        if result.checked:
            judge.facts = replace(judge.facts, checked=result.checked)
        if result.groups_of_failures is not None:
            judge.facts = replace(judge.facts, failures=result.groups_of_failures)
        if result.rate:
            judge.facts = replace(judge.facts, rate=str(result.rate))
        if result.failure and result.example is not None:
            from pytest_cudarepro._execution.sweeps.trial import as_code

            judge.facts = replace(judge.facts, example=as_code(result.example))

    # Reruns.

    def _rerun_delay(self, result: RunResult) -> float | None:
        """The seconds after which a failed test is to run again, if it is."""
        bug = self._current.plan.bug
        if bug and bug.hazard:
            return None
        error = ""
        if result.failure:
            error = f"{result.failure.summary}\n{result.failure.text}"
        return plugins_api.rerun_delay(self._item, self._request.run, error)

    def _log_as_rerun(self, failed: pytest.TestReport) -> None:
        # pytest-rerunfailures marks a report so, and pytest's types know neither.
        vars(failed).update(outcome="rerun", rerun=self._request.run - 1)
        self._item.ihook.pytest_runtest_logreport(report=failed)
