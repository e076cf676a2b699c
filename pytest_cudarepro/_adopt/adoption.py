"""`--adopt-ranks`: starting our ranks where another harness would have started processes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import pytest

from pytest_cudarepro._adapters.interface import Adapter, Ended, HarnessCall
from pytest_cudarepro._compat import plugins_api, pytest_api
from pytest_cudarepro._execution.executor import Executor
from pytest_cudarepro._execution.repeats import Turn
from pytest_cudarepro._execution.result import RunResult
from pytest_cudarepro._explain.text import explain
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._hardware.allocation import GpuAllocation
from pytest_cudarepro._hardware.machine import LEASE_VARIABLE
from pytest_cudarepro._hardware.requirements import choose
from pytest_cudarepro._isolation.parent.request import CURRENT_TEST, PickledHarnessCall, RunRequest
from pytest_cudarepro._isolation.protocol.messages import Spawn
from pytest_cudarepro._items import planning
from pytest_cudarepro._plan.markers import Env, GpuNeeds
from pytest_cudarepro._plan.names import MAX_RANKS
from pytest_cudarepro._plan.plan import Plan, RankSpec
from pytest_cudarepro._pytest_reports import merge
from pytest_cudarepro._util.unpatched import pickle


class RanksFailed(RuntimeError):
    """It takes the failure through the harness's code, whose own is a `RuntimeError` too."""


class Adoption:
    """The `Launcher` of every adapter. The test itself runs in the parent, as it was written to."""

    def __init__(
        self, executor: Executor, allocation: GpuAllocation, environ: dict[str, str]
    ) -> None:
        self.environ_after_imports = dict(environ)
        self._executor = executor
        self._allocation = allocation
        self._first_environ = environ
        self._item: pytest.Item
        self._plan: Plan
        self.failed_to_start = False
        """Whether the ranks of the last launch never came to the test."""
        self._turn: Turn | None = None
        self._is_continued = False
        self._series: object = None
        """What the ranks that are being kept have been started for."""
        self._results: list[RunResult] = []
        self._trouble: tuple[pytest.TestReport, Failure | None] | None = None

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
        self._item, self._plan = item, plan
        self._is_continued = nextitem is not None and nextitem.parent is item.parent
        try:
            with adapter.adopting(item, self):
                yield
        except BaseException:
            self._series = None
            raise
        if not self._is_continued:
            self.end_series()

    @contextmanager
    def taking(self, turn: Turn) -> Iterator[None]:
        """Goes around one of a test's repeats, which shares its ranks with no other."""
        self._turn, self.failed_to_start = turn, False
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
        try:
            with plugins_api.timeout_plugin_paused(self._item):  # its limit is the ranks' own
                result = self._run(work)
        except BaseException:
            self._series = None
            self._executor.end_series()
            raise
        self._results.append(result)
        self.failed_to_start = result.failed_to_start or result.phases["setup"].error is not None
        reports = {when: merge.merge(self._item, result, when) for when in result.phases}
        for when, report in reports.items():
            if report.failed:
                self._trouble = report, result.phases[when].failure
                raise RanksFailed(result.failure.summary if result.failure else report.longreprtext)
        skips = (each.longrepr for each in reports.values() if isinstance(each.longrepr, tuple))
        skip = next((reason.removeprefix("Skipped: ") for *_, reason in skips), None)
        return Ended(skip, result.departed)

    def amend(self, report: pytest.TestReport) -> Failure | None:
        """Put into a report of the parent what the ranks have printed, and how they have failed."""
        results, trouble, self._results, self._trouble = self._results, self._trouble, [], None
        sections = [each for result in results for each in merge.sections_of(result, "teardown")]
        report.sections += sections
        if report.when != "teardown":
            pytest_api.keep_sections(self._item, sections)
        # The last test of a class may have skipped, and left the ranks of an earlier one.
        is_last = report.when == "teardown" and not self._is_continued
        if is_last and (late := self._let_ranks_leave()):
            report.outcome = "failed"
            merge.add_explanation(report, explain(late))
            return late
        if trouble is None:
            return None
        of_ranks, failure = trouble
        # Neither a harness that swallows the error nor an xfail may cover trouble of the plugin's.
        if report.passed or failure is None or not hasattr(report, "wasxfail"):
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        report.longrepr = of_ranks.longrepr
        return failure

    def _run(self, work: HarnessCall) -> RunResult:
        item, executor = self._item, self._executor
        spec = self._spec(work)
        needs = self._needs(work)
        series = (work.series, spec, needs) if spec.reuse else None
        if series is None or series != self._series:
            self.end_series()
            if needs or self._allocation.choice:
                executor.lease(item.nodeid, self._allocation.place(needs, isolated=True))
        request = self._request(work, spec, needs)
        executor.set_up_ahead(item, request)
        keeps = series is not None and self._is_continued and not self._allocation.is_contended()
        result = executor.run(request, request.target.key if keeps else None)
        self._series = series if keeps and not result.failure else None
        if self._series is None:
            executor.end_series()
        return result

    def _spec(self, work: HarnessCall) -> RankSpec:
        """The test's own markers, and options such as `--sanitize`, apply to its ranks."""
        asked = self._plan.rank_spec or RankSpec()
        return RankSpec(
            asked.envs[:1] * work.ranks,
            timeout=asked.timeout or plugins_api.timeout_plugin_limit(self._item) or work.timeout,
            reuse=work.series is not None and asked.sanitize is None and self._turn is None,
            sanitize=asked.sanitize,
            may_die=frozenset(range(work.ranks) if work.may_die else ()),
            may_exit_with=work.may_exit_with,
            is_adopted=True,
        )

    def _needs(self, work: HarnessCall) -> GpuNeeds | None:
        """Its own harness would show it every GPU. Only workers that divide them take fewer."""
        is_divided = len(self._allocation.own) < self.gpus
        needs = self._plan.gpu or GpuNeeds(min(work.gpus, self.gpus) if is_divided else self.gpus)
        return needs if needs.count and choose(needs, self._allocation.usable) else None

    def _request(self, work: HarnessCall, spec: RankSpec, needs: GpuNeeds | None) -> RunRequest:
        item, plan = self._item, replace(self._plan, gpu=needs)
        request = planning.request_for(item, plan, spec, (item.path,), self._allocation)
        ours = {LEASE_VARIABLE, *dict(request.devices.visibility)}
        place, process = work.surroundings, work.process
        spawns = tuple(
            Spawn(
                name=process.name.format(rank),
                is_daemon=process.is_daemon,
                start_method=process.start_method,
                module=work.module,
                folder=place.folder,
                import_path=place.import_path,
            )
            for rank in range(work.ranks)
        )
        # A module that asks whether pytest runs must not cost each test an import of its own.
        imported = self.environ_after_imports | {CURRENT_TEST: f"{item.path.name} (call)"}
        on_import = self._changes_in(imported, ours)
        # The test may have put back a variable that an import had changed.
        variables = {name: place.environ.get(name) for name, _ in on_import}
        variables.update(self._changes_in(place.environ, ours))
        harness_call = PickledHarnessCall(
            pickled=pickle.dumps(work.function),
            variables=tuple(variables.items()),
            on_import=on_import,
            spawns=spawns,
            reset=work.reset,
        )
        target = replace(request.target, case=None, swept_function=None, harness_call=harness_call)
        request = replace(request, target=target)
        return self._turn.of(request) if self._turn else request

    def _changes_in(self, environ: Mapping[str, str], ours: set[str]) -> Env:
        """Against the variables with which the run began."""
        return tuple(
            (name, environ.get(name))
            for name in sorted({*environ, *self._first_environ} - ours)
            if environ.get(name) != self._first_environ.get(name)
        )
