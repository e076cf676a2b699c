"""`--adopt-ranks`: starting our ranks where another harness would have started processes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest

from pytest_cudarepro._adapters.interface import (
    Adapter,
    Ended,
    FailedRank,
    HarnessCall,
    RanksFailed,
)
from pytest_cudarepro._compat import plugins_api, pytest_api
from pytest_cudarepro._diagnosis.first_failure import earliest
from pytest_cudarepro._diagnosis.reading import of_rank
from pytest_cudarepro._execution.executor import Executor
from pytest_cudarepro._execution.repeats import Turn
from pytest_cudarepro._execution.result import PhaseResult, RunResult
from pytest_cudarepro._explain.text import explain
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.rank_state import RankState
from pytest_cudarepro._hardware.allocation import GpuAllocation
from pytest_cudarepro._hardware.machine import LEASE_VARIABLE
from pytest_cudarepro._hardware.requirements import choose
from pytest_cudarepro._isolation.parent.outcome import states_of
from pytest_cudarepro._isolation.parent.request import CURRENT_TEST, PickledHarnessCall, RunRequest
from pytest_cudarepro._isolation.protocol.messages import Spawn
from pytest_cudarepro._items import planning
from pytest_cudarepro._plan.markers import Env, GpuNeeds
from pytest_cudarepro._plan.names import MAX_RANKS
from pytest_cudarepro._plan.plan import Plan, RankSpec
from pytest_cudarepro._pytest_reports import artifacts, merge, warning
from pytest_cudarepro._pytest_reports.facts import ReportFacts
from pytest_cudarepro._util.unpatched import pickle


@dataclass(kw_only=True)
class _Trouble:
    """A launch that has failed."""

    report: pytest.TestReport
    failure: Failure | None
    """`None` if the trouble is not the test's own."""
    raised_as: BaseException | None = None
    """The harness's error for it, if the test may expect that."""

    def has_ended(self, call: pytest.CallInfo[None]) -> bool:
        """Whether this is how the phase has failed."""
        if self.raised_as is None:
            return True
        if call.excinfo is None:
            return False
        error = call.excinfo.value
        return error is self.raised_as or error.__cause__ is self.raised_as


class Adoption:
    """The `Launcher` of every adapter: it starts our ranks for the tests of other harnesses.

    Such a test runs in the parent, as it was written to. One object serves the whole session:

    1. `running` goes around a test, and lets its adapter patch the harness.
    2. Where the harness would start processes, the adapter calls `launch`, perhaps several times.
    3. `amend` moves what the ranks have printed, and how they have failed, into the report of the
       phase that launched them. A failure that the adapter has passed on to the test, and that
       the test has handled, is dropped there.

    If the harness keeps its processes for a whole class, the ranks and their lease are kept too.
    That series ends with a failure, with the class, when another pytest wants the GPUs, or with
    `end_series`. `keeps_ranks` is true for just that time.
    """

    def __init__(
        self, executor: Executor, allocation: GpuAllocation, environ: dict[str, str]
    ) -> None:
        self.environ_after_imports = dict(environ)
        self.failed_to_start = False
        """Whether the ranks of the last launch never came to the test."""
        self._executor = executor
        self._allocation = allocation
        self._first_environ = environ
        self._item: pytest.Item
        self._plan: Plan
        self._turn: Turn | None = None
        self._class_goes_on = False
        """Whether the next test is of the same class as the current one."""
        self._series: object = None
        """What the ranks that are being kept have been started for."""
        self._results: list[RunResult] = []
        """Those of the launches since the last report."""
        self._troubles: list[_Trouble] = []
        """Those of such launches."""
        self._has_launched = False
        """Whether the current test has."""
        self._reasons_for_leaving: list[str] = []
        """Why the harness has started processes of the current test itself."""
        self._checked: Counter[str] = Counter()
        """What the plugin's own sanitizers have counted in the current test's launches."""

    @property
    def gpus(self) -> int:
        return len(self._allocation.usable)

    @property
    def keeps_ranks(self) -> bool:
        return self._series is not None

    @contextmanager
    def running(
        self, adapter: Adapter, item: pytest.Item, plan: Plan, nextitem: pytest.Item | None
    ) -> Iterator[None]:
        """Go around all three phases of an adopted test."""
        self._item = item
        self._plan = plan
        self._has_launched = False
        self._reasons_for_leaving = []
        self._checked = Counter()
        self._class_goes_on = nextitem is not None and nextitem.parent is item.parent
        try:
            with adapter.adopting(item, self):
                yield
        except BaseException:
            self._series = None
            raise
        if not self._class_goes_on:
            self.end_series()

    @contextmanager
    def taking(self, turn: Turn) -> Iterator[None]:
        """Go around one of a test's repeats, which shares its ranks with no other."""
        self._turn = turn
        self.failed_to_start = False
        try:
            yield
        finally:
            self._turn = None

    def end_series(self) -> None:
        if failure := self._let_ranks_leave():
            self._executor.fail_late(failure.summary)

    def _let_ranks_leave(self) -> Failure | None:
        if not self.keeps_ranks:
            return None
        self._series = None
        return self._executor.let_ranks_leave()

    def launch(self, work: HarnessCall) -> Ended:
        __tracebackhide__ = True
        if not 1 <= work.ranks <= MAX_RANKS:
            pytest.fail(
                f"expected 1 to {MAX_RANKS} ranks; the test has {work.ranks}", pytrace=False
            )
        self._has_launched = True
        try:
            with plugins_api.timeout_plugin_paused(self._item):  # its limit is the ranks' own
                result = self._run(work)
        except BaseException:
            self._series = None
            self._executor.end_series()
            raise
        self._results.append(result)
        self.failed_to_start = result.failed_to_start or result.phases["setup"].error is not None
        warning.warn(self._item, result.warnings)
        self._checked.update(result.checked)
        skip = None
        for when, phase in result.phases.items():
            report = merge.merge(self._item, result, when)
            if report.failed:
                self._troubles.append(_Trouble(report=report, failure=phase.failure))
                if result.failure:
                    raise RanksFailed(result.failure.summary, _first_to_fail(result, phase))
                raise RanksFailed(report.longreprtext)
            if skip is None:
                skip = pytest_api.reason_in(report.longrepr)
        return Ended(skip=skip, exit_codes=result.departed)

    def pass_on(self, error: BaseException) -> None:
        self._troubles[-1].raised_as = error

    def leave(self, notice: str) -> None:
        self._reasons_for_leaving.append(notice)

    def added_to(self, facts: ReportFacts) -> ReportFacts:
        """The facts of the current test, with what has been adopted and left of it so far."""
        facts = replace(facts, checked=dict(self._checked) or None)
        if self._reasons_for_leaving:
            notices = tuple(dict.fromkeys([*facts.notices, *self._reasons_for_leaving]))
            return replace(facts, adoption="left", notices=notices)
        if self._has_launched:
            return replace(facts, adoption="adopted")
        return facts

    def amend(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> Failure | None:
        """Put into a report of the parent what the ranks have printed, and how they have failed."""
        artifacts.note_ranks(self._item.config, report, self._results)
        troubles = [trouble for trouble in self._troubles if trouble.has_ended(call)]
        self._troubles = []
        self._add_output(report)
        if report.when == "teardown" and not self._class_goes_on:
            # The last test of a class may have skipped, and left the ranks of an earlier one.
            late_failure = self._let_ranks_leave()
            if late_failure:
                report.outcome = "failed"
                merge.add_explanation(report, explain(late_failure))
                return late_failure
        if not troubles:
            return None
        report_of_ranks, failure = troubles[-1].report, troubles[-1].failure
        # Neither a harness that swallows the error nor an xfail may cover trouble of the plugin's.
        is_xfail = failure is not None and not report.passed and hasattr(report, "wasxfail")
        if not is_xfail:
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        report.longrepr = report_of_ranks.longrepr
        return failure

    def _add_output(self, report: pytest.TestReport) -> None:
        results, self._results = self._results, []
        sections = []
        for result in results:
            sections += merge.sections_of(result, "teardown")
        report.sections += sections
        if report.when != "teardown":
            pytest_api.keep_sections(self._item, sections)

    def _run(self, work: HarnessCall) -> RunResult:
        item, executor = self._item, self._executor
        spec = self._spec(work)
        if work.gpus == 0:  # the test's own lease must last, as the test goes on afterwards
            return executor.run(self._request(work, spec, needs=None))
        needs = self._needs(work)
        series = None
        if spec.reuse:
            series = work.series, spec, needs
        if series is None or series != self._series:
            self.end_series()
            if needs or self._allocation.choice:
                executor.lease(item.nodeid, self._allocation.place(needs, isolated=True))
        request = self._request(work, spec, needs)
        executor.set_up_ahead(item, request)  # in the ranks that were kept, if there are any
        if series is not None and self._class_goes_on and not self._allocation.is_contended():
            # Which test will launch next is not known, so this one's key stands for it.
            result = executor.run(request, request.target.key)
            if not result.failure:
                self._series = series
                return result
        else:
            result = executor.run(request)
        self._series = None
        executor.end_series()
        return result

    def _spec(self, work: HarnessCall) -> RankSpec:
        """The ranks to start. The test's markers, and options such as `--sanitize`, apply."""
        asked = self._plan.rank_spec or RankSpec()
        may_die: frozenset[int] = frozenset()
        if work.may_die:
            may_die = frozenset(range(work.ranks))
        return RankSpec(
            envs=asked.envs[:1] * work.ranks,
            timeout=self._timeout(work, asked),
            reuse=work.series is not None and asked.sanitize is None and self._turn is None,
            sanitize=asked.sanitize,
            own_tools=asked.own_tools,
            may_die=may_die,
            may_exit_with=work.may_exit_with,
            is_adopted=True,
        )

    def _timeout(self, work: HarnessCall, asked: RankSpec) -> float | None:
        if asked.timeout:
            return asked.timeout
        if limit := plugins_api.timeout_plugin_limit(self._item):
            return limit
        return work.timeout

    def _needs(self, work: HarnessCall) -> GpuNeeds | None:
        """The GPUs to lease, if the machine has them."""
        if self._plan.gpu:
            needs = self._plan.gpu
        elif len(self._allocation.own) < self.gpus:  # xdist's workers divide the GPUs
            needs = GpuNeeds(count=min(work.gpus, self.gpus))
        else:  # its own harness would show it every GPU
            needs = GpuNeeds(count=self.gpus)
        if needs.count > 0 and choose(needs, self._allocation.usable):
            return needs
        return None

    def _request(self, work: HarnessCall, spec: RankSpec, needs: GpuNeeds | None) -> RunRequest:
        item = self._item
        plan = replace(self._plan, gpu=needs)
        request = planning.request_for(item, plan, spec, (item.path,), self._allocation)
        if work.gpus == 0:  # the ranks see what the test sees, even if it has changed that
            request = replace(request, devices=replace(request.devices, visibility=()))
        our_variables = {LEASE_VARIABLE, *dict(request.devices.visibility)}
        harness_call = self._pickled(work, our_variables)
        target = replace(request.target, case=None, swept_function=None, harness_call=harness_call)
        # Under `--setup-only`, a launch is a fixture's, whose work must still be done.
        settings = replace(request.settings, set_up_only=False)
        request = replace(request, target=target, settings=settings)
        if self._turn:
            return self._turn.of(request)
        return request

    def _pickled(self, work: HarnessCall, our_variables: set[str]) -> PickledHarnessCall:
        # A module that asks whether pytest runs must not cost each test an import of its own.
        imported = self.environ_after_imports | {CURRENT_TEST: f"{self._item.path.name} (call)"}
        on_import = self._changes_in(imported, our_variables)
        # The test may have put back a variable that an import had changed.
        environ = work.surroundings.environ
        variables = {name: environ.get(name) for name, _ in on_import}
        variables.update(self._changes_in(environ, our_variables))
        return PickledHarnessCall(
            pickled=pickle.dumps(work.function),
            variables=tuple(variables.items()),
            on_import=on_import,
            spawns=tuple(_spawn_of(work, rank) for rank in range(work.ranks)),
            reset=work.reset,
        )

    def _changes_in(self, environ: Mapping[str, str], our_variables: set[str]) -> Env:
        """The variables, other than ours, that differ from those with which the run began."""
        changes = []
        for name in sorted({*environ, *self._first_environ} - our_variables):
            value = environ.get(name)
            if value != self._first_environ.get(name):
                changes.append((name, value))
        return tuple(changes)


def _spawn_of(work: HarnessCall, rank: int) -> Spawn:
    return Spawn(
        name=work.process.name.format(rank),
        is_daemon=work.process.is_daemon,
        start_method=work.process.start_method,
        module=work.module,
        folder=work.surroundings.folder,
        import_path=work.surroundings.import_path,
        argv=work.surroundings.argv,
        is_plain=work.process.is_plain,
    )


def _first_to_fail(result: RunResult, phase: PhaseResult) -> FailedRank | None:
    """The rank whose own error or death a harness would have seen.

    It is not read off the failure, which may blame a peer, or a process below the ranks.
    """
    failure = phase.failure
    if failure is None or any(
        part.kind is Kind.SANITIZER_FINDING or part.found_by for part in failure.with_others()
    ):
        return None
    states: Mapping[int, RankState] = states_of(phase.step.ranks)
    if phase.at_exit and failure.situations:  # the step is then that of the teardown
        states = failure.situations[-1].states.ranks
    own_failures = list(filter(None, map(of_rank, states.values())))
    if not own_failures:
        return None
    rank = earliest(own_failures).rank
    if rank is None or rank not in result.pids:
        return None
    exit_code = None
    if death := states[rank].death:
        exit_code = death.status
    return FailedRank(rank=rank, pid=result.pids[rank], exit_code=exit_code)
