"""Choosing the way that each test takes, and owning what lasts from one test to the next."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import pytest

from pytest_cudarepro._adapters.torch_spawn import TorchSpawn
from pytest_cudarepro._adopt.adoption import Adoption
from pytest_cudarepro._adopt.repeats import AdoptedRepeats
from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._execution.executor import Executor
from pytest_cudarepro._execution.repeats import Repeats
from pytest_cudarepro._execution.series import Series
from pytest_cudarepro._hardware import torchrun
from pytest_cudarepro._hardware.allocation import GpuAllocation
from pytest_cudarepro._inprocess.checks import cuda_checks
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._items import admission, other_ranks, planning, usage
from pytest_cudarepro._items.admission import NO_PLAN, Admitted
from pytest_cudarepro._plan import options
from pytest_cudarepro._plan.plan import RankSpec
from pytest_cudarepro._pytest_reports import publish
from pytest_cudarepro._pytest_reports.facts import Adopted
from pytest_cudarepro._runner import lost_context
from pytest_cudarepro._runner.current import CurrentTest
from pytest_cudarepro._runner.isolated import IsolatedTest
from pytest_cudarepro._util.unpatched import os

if TYPE_CHECKING:
    from pytest_cudarepro._hosts.session import HostSession

_NO_SWEEP = "--sweep-all did not act on the @given tests that have no marker ranks or cuda_isolated"
_ONLY_ONCE = "--repro-repeat ran {} only once, because it has a hazard"
_SURVIVOR = (
    "a process of {} has outlived SIGKILL, so it is probably stuck in the driver and still holds"
    " its GPUs. No other test will get those GPUs until it is gone"
)


class Runner:
    """The parent's side of every test, from collection to the end of the session.

    It is made when a session first needs the plugin, at the latest for a failed test's report.

    1. During collection, `warm_up` starts templates and `plan` reads the tests' markers.
    2. `admitting` goes around each test. It decides where the test runs, and leases its GPUs.
    3. `take_over` then runs and reports a test that is isolated, cannot run, is led by another
       host, or is adopted and repeated. pytest runs any other in the parent, where
       `finishing_gpu_work` goes around each phase and `judge_in_parent` sees each report.
    4. `finish_session` ends every process.

    There is a current test within `admitting`, or from the failed report that has brought the
    runner in. Ranks and their lease outlast it only if the next test is of the same series.
    """

    def __init__(
        self, config: pytest.Config, allocation: GpuAllocation, environ: dict[str, str]
    ) -> None:
        self._config = config
        self._allocation = allocation
        self._executor = Executor(config, allocation, environ)
        self._adoption = Adoption(self._executor, allocation, environ)
        self._repeats = options.repeats(config)
        self._isolates_all = options.flag(config, "--cuda-isolate") or bool(self._repeats)
        if usage.is_relaunched(config):
            self._isolates_all = False
        self._has_lost_context = False
        self._gpu_work = cuda_checks.GpuWork()
        self._current: CurrentTest | None = None
        self._torchrun = torchrun.find(environ)
        self._host_session = self._join_other_hosts()
        self._torch_spawn: TorchSpawn | None = None
        if options.flag(config, "--adopt-ranks") and sys.platform == "linux" and not self._torchrun:
            self._torch_spawn = TorchSpawn()

    # Collection.

    def warm_up(self, ranks: int, *, is_plain: bool) -> None:
        if self._may_start_ranks_early():
            self._executor.warm_up(ranks, is_plain=is_plain)

    def plan(self, items: list[pytest.Item]) -> None:
        for item in items:
            planning.plan(item)

    def add_tests_of_other_ranks(
        self, session: pytest.Session, items: list[pytest.Item], ranks: int
    ) -> None:
        if self._may_start_ranks_early():
            other_ranks.add(session, items, self._executor, ranks)

    def finish_collection(self, items: list[pytest.Item]) -> None:
        planned = [(item, item.stash.get(planning.PLAN, None)) for item in items]
        self._executor.series = Series(planned)
        self._adoption.environ_after_imports = dict(os.environ)
        torch_api.remember()

    def _may_start_ranks_early(self) -> bool:
        if self._host_session:  # the hosts must first agree on a seed
            return False
        # Only the first pytest on a host starts ranks.
        return self._torchrun is None or self._torchrun.local_rank == 0

    def _join_other_hosts(self) -> HostSession | None:
        config, job = self._config, self._torchrun
        if job is None or job.hosts == 1 or not job.has_store:
            return None
        if hasattr(config, "workerinput") or config.option.collectonly:
            return None
        from pytest_cudarepro._hosts.session import HostSession

        host_session = HostSession(config, job, self._executor, self._allocation)
        config.pluginmanager.register(host_session)
        return host_session

    # Admission.

    @contextmanager
    def admitting(self, item: pytest.Item, nextitem: pytest.Item | None) -> Iterator[None]:
        """Make a test the current one, with its GPUs leased, for all of pytest's protocol."""
        try:
            admitted = self._admit(item)
            if admitted.adapter is None:
                yield
            else:
                with self._adoption.running(admitted.adapter, item, admitted.plan, nextitem):
                    yield
        finally:
            self._current = None
            self._gpu_work.failures = []
            if self._executor.ahead is None and not self._adoption.keeps_ranks:
                self._executor.end_series()
            if self._executor.has_survivors:
                item.session.shouldfail = _SURVIVOR.format(item.nodeid)

    @property
    def is_isolating(self) -> bool:
        """Whether the current test runs in ranks."""
        return self._current is not None and self._current.admitted.spec is not None

    @property
    def must_stay_out_of_parent(self) -> bool:
        """Whether the current test runs in ranks, or else must not run at all."""
        return self._current is not None and not self._current.admitted.runs_in_parent

    def _admit(self, item: pytest.Item) -> Admitted:
        adopted = admission.adopt(item, self._allocation)
        if not isinstance(adopted, Admitted) or adopted.adapter is None:
            self._adoption.end_series()
        if isinstance(adopted, Admitted):
            admitted = adopted
        elif self._host_session and self._host_session.spans(item):
            admitted = self._host_session.admit(item)
        else:
            isolate = self._must_isolate(item)
            admitted = admission.admit(item, self._executor, self._allocation, isolate=isolate)
            if adopted is None and admitted.runs_in_parent:
                admitted = replace(admitted, adapter=self._torch_spawn)

        current = self._current = CurrentTest(item, admitted, self._allocation.machine)
        if isinstance(adopted, str):
            current.add_notices([adopted])
        bug = admitted.plan.bug
        if self._repeats and bug and bug.hazard and not admitted.obstacle:
            current.add_notices([_ONLY_ONCE.format(item.nodeid)])
        sweeps_all = options.flag(self._config, "--sweep-all")
        if sweeps_all and planning.is_given(item) and not planning.is_swept(item, admitted.plan):
            current.add_notices([_NO_SWEEP])
        if options.flag(self._config, "--adopt-ranks"):
            current.judge.facts = replace(current.judge.facts, adoption=_adoption_of(adopted))
        current.first_facts = current.judge.facts
        return admitted

    def _must_isolate(self, item: pytest.Item) -> bool:
        if self._has_lost_context:
            return True
        if not self._isolates_all:
            return False
        # Only the parent can start ranks, so a test that is going to spawn stays there.
        return not (self._torch_spawn and self._torch_spawn.recognises(item))

    # Tests that pytest does not run itself.

    def take_over(self, nextitem: pytest.Item | None) -> bool:
        """Run the current test and log its reports, unless pytest is to. Say whether it has."""
        current = self._current
        if current is None:
            return False
        repeats = None
        if current.admitted.adapter:
            repeats = Repeats.of(current.plan.bug, self._repeats)
        if current.admitted.runs_in_parent and not repeats:
            return False
        item = current.item
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if repeats:
            current.repeats = AdoptedRepeats(item, current.plan.bug, self._adoption)
            current.repeats.run_and_log(repeats, current.judge, self._executor.progress, nextitem)
        elif self._host_session and self._host_session.follows(item):
            make_request = partial(self._request, current, current.plan.rank_spec or RankSpec())
            publish.log(item, self._host_session.follow(item, make_request), None, nextitem)
        else:
            reports = self._make_reports(current, nextitem)
            publish.log(item, reports, current.judge, nextitem)
            if self._host_session:
                self._host_session.end_test(item)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _make_reports(
        self, current: CurrentTest, nextitem: pytest.Item | None
    ) -> list[pytest.TestReport]:
        if obstacle := current.admitted.obstacle:
            return current.reports_of_obstacle(obstacle)
        spec = current.admitted.spec
        assert spec is not None
        test = IsolatedTest(
            current, spec, nextitem, executor=self._executor, allocation=self._allocation
        )
        return test.run()

    def _request(self, current: CurrentTest, spec: RankSpec) -> RunRequest:
        files = self._executor.series.files_of(current.item)
        return planning.request_for(current.item, current.plan, spec, files, self._allocation)

    # Tests that run in the parent.

    def finishing_gpu_work(self, item: pytest.Item) -> AbstractContextManager[None]:
        """Make a phase wait for its kernels, unless the test asks nothing of the plugin."""
        if self._current and self._current.uses_plugin and not self._has_lost_context:
            return self._gpu_work.finished(item)
        return nullcontext()

    def checking_leaks(self, item: pytest.Item) -> AbstractContextManager[None]:
        if options.flag(self._config, "--cuda-leaks"):
            return cuda_checks.no_leak(item)
        return nullcontext()

    def judge_in_parent(
        self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        """Give a report that pytest has made its kind of failure and its verdict."""
        current = self._current
        if current is None:
            return
        if call.excinfo and (report.failed or hasattr(report, "wasxfail")):
            self._gpu_work.failures.append(call.excinfo.value)
        has_raised = report.failed and call.excinfo is not None  # before `amend` can change it
        failure = None
        if current.admitted.adapter:
            failure = self._adoption.amend(report, call)
            current.judge.facts = self._adoption.added_to(current.judge.facts)
            current.add_notices(self._executor.take_notices())
        if failure is None and has_raised and current.uses_plugin:
            failure = lost_context.failure_in_parent(item, call)
        if current.repeats:
            current.repeats.hold_back(report, failure)
        else:
            current.judge.apply(report, failure)
            current.judge.stamp(report)

    def probe_context(
        self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        """Blame a test that has lost this process's CUDA context, and isolate those after it."""
        if self._has_lost_context:
            return
        error = self._gpu_work.context_error()
        if error is None:
            return
        self._has_lost_context = True
        if self._current is None:  # this very report has brought the runner in
            self._current = CurrentTest(item, Admitted(plan=NO_PLAN), self._allocation.machine)
        lost_context.blame(
            config=self._config,
            report=report,
            failure=lost_context.failure_in_parent(item, call, error),
            request=self._request(self._current, RankSpec()),
            executor=self._executor,
            judge=self._current.judge,
        )

    # The end.

    def finish_session(self, session: pytest.Session, exitstatus: int) -> None:
        was_interrupted = exitstatus == pytest.ExitCode.INTERRUPTED and not session.shouldstop
        try:
            if not was_interrupted:  # after Ctrl-C nothing is waited for
                self._executor.end_series()
        finally:
            self._executor.close()
        if self._executor.has_failed_late and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _adoption_of(adopted: Admitted | str | None) -> Adopted:
    if adopted is None:
        return "no harness"
    if isinstance(adopted, str):
        return "left"
    return "adopted"
