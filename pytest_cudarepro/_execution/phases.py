"""One run of one test in its ranks: set-up, call and teardown, each diagnosed as it ends."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pytest_cudarepro._compat.pytest_api import Phase
from pytest_cudarepro._diagnosis.diagnose import diagnose, survey
from pytest_cudarepro._diagnosis.reading import of_rank
from pytest_cudarepro._diagnosis.verdicts import is_expected
from pytest_cudarepro._execution import sanitizer
from pytest_cudarepro._execution.children import Children
from pytest_cudarepro._execution.result import PhaseResult, RunResult, Section
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.rank_state import RankState
from pytest_cudarepro._isolation.parent.gathering import Gathering
from pytest_cudarepro._isolation.parent.outcome import Step
from pytest_cudarepro._isolation.parent.peer_deadline import GRACE_SECONDS, StopReason
from pytest_cudarepro._isolation.parent.rank_set import RankSet
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.protocol.messages import (
    Call,
    Leave,
    NextExample,
    NoMoreExamples,
    SetUp,
    TearDown,
    TestKey,
)
from pytest_cudarepro._util.text import name_ranks
from pytest_cudarepro._util.unpatched import time

if TYPE_CHECKING:  # a run that asks for none does without
    from pytest_cudarepro._execution.own_sanitizers import OwnSanitizers

# For tearing down when the test has used up its time, or has lost a rank.
_CLEANUP_SECONDS = 10.0
_SEARCH_GRACE_SECONDS = 0.1
_WAITED_IN_VAIN = (
    "could not run the test: it or a fixture waits for {}, where it is not collected; define it on"
    " every rank"
)
_AT_THE_END = (
    "this came after the test, as the rank ended: Python then waits for threads and processes that"
    " are no daemons, runs exit handlers, and destroys the objects that are left"
)


class PhaseRunner:
    """Takes one test through its phases in a set of ranks, and writes down each in `result`.

    Call `start` if the ranks are new. Then come `order_set_up` and `await_set_up`, which are apart
    so that a series can set up while the last test is reported. `call` follows if set-up has
    passed, and in a sweep `example` for each example. `finish` must always come last. The phases
    share the test's timeout, but teardown has some time even when that is used up.
    """

    def __init__(
        self,
        ranks: RankSet,
        request: RunRequest,
        order: SetUp,
        seed: int,
        children: Children,
        sanitizers: OwnSanitizers | None,
    ) -> None:
        self.ranks = ranks
        self.children = children
        self.sanitizers = sanitizers
        self.result = RunResult(ranks=len(ranks.members), folder=order.folder)
        self.leaves_briefly = False
        """Set it where no report will tell of how the ranks end."""
        self._request = request
        self._order = order
        self._seed = seed
        self._seconds_left = order.timeout
        self._began = time.time()

    def start(self) -> bool:
        began = time.time()
        step = Gathering(
            self.ranks,
            test_file=self._request.target.file,
            seconds=self.ranks.services.startup_seconds,
            weigh=lambda _: StopReason.FAILURE,
        ).run()
        self.ranks.has_started = True
        self.result.failed_to_start = not step.went_well
        return step.went_well or self._record("setup", step, began)

    def order_set_up(self) -> None:
        self.ranks.order_set_up(self._order)

    def await_set_up(self) -> None:
        began = time.time()
        step = self._gather(self._order.timeout)
        self._record("setup", _with_skips_put_off(step), began)

    def call(self) -> bool:
        """In a sweep, this returns as soon as the ranks wait for examples."""
        began = time.time()
        return self._record("call", self._step(Call(), self._request.settings.call_timeout), began)

    def example(self, pickled: bytes, seconds: float) -> None:
        self.order_example(NextExample(pickled))
        self.await_example(seconds, searching=False)

    def end_examples(self, seconds: float) -> None:
        """Let the call of a sweep return."""
        self.ranks.order(NoMoreExamples())
        self.await_example(seconds, searching=False)

    def order_example(self, order: NextExample) -> None:
        self.ranks.order(order)

    def await_example(self, seconds: float, *, searching: bool) -> Step:
        """While searching, only the kind of a failure matters, so its peers get little time."""
        began = self.result.phases["call"].start
        step = self._gather(seconds, searching=searching)
        self._record("call", step, began)
        self._seconds_left = self._order.timeout
        return step

    def finish(self, next_test: TestKey | None = None) -> None:
        """Tear down. The ranks are ended unless they are fit for `next_test`."""
        phases = self.result.phases
        intact = self.ranks.is_whole
        if not (intact and self._left_no_trace):
            next_test = None
        cleanup_seconds = min(_CLEANUP_SECONDS, self._order.timeout)
        if not intact or self._seconds_left < cleanup_seconds:
            self._seconds_left = cleanup_seconds
        began = time.time()
        try:
            if phases["setup"].step.reports:
                self._record("teardown", self._step(TearDown(next_test)), began)
                if next_test is None or not self._left_no_trace:
                    next_test = None
                    self._leave(began)
            self._fold_echoes(intact)
            if self._request.spec.sanitize:
                self.ranks.close()  # which brings the logs of other hosts
                sanitizer.apply_logs(self.result, self._request.target.file)
            if self.sanitizers:
                if next_test is None:
                    self.ranks.close()
                self.sanitizers.finish(self.result, are_ranks_gone=next_test is None)
                if phases["setup"].error:
                    next_test = None
        except BaseException:
            next_test = None
            raise
        finally:
            if next_test is None:
                self.ranks.close()
            self._collect_output()

    @property
    def _left_no_trace(self) -> bool:
        """Whether the ranks are as fit for another test as they were before this one."""
        if self.result.failure:
            return False
        for phase in self.result.phases.values():
            reports = phase.step.reports
            if any(report.failed or report.xfailed or report.spent for report in reports):
                return False
            # Ranks that went on past a peer's skip may be a collective ahead of it. Another harness
            # keeps its ranks all the same, and its next test may rely on that.
            have_some_skipped = len({report.skipped for report in reports}) > 1
            if have_some_skipped and not self._request.spec.is_adopted:
                return False
        return True

    @property
    def _has_failed_outright(self) -> bool:
        is_excusable = self._request.bug or self.result.xfail_reasons
        return self.result.failure is not None and not is_excusable

    def _collect_output(self) -> None:
        for rank in self.ranks.members:
            for stream, text in rank.take_output().items():
                self.result.output.append(Section(f"Captured {stream} call", text, rank.index))

    def _step(self, order: object, own_limit: float | None = None) -> Step:
        self.ranks.order(order)
        step = self._gather(own_limit or self._seconds_left)
        if step.timed_out_after is None:
            return step
        return replace(step, timed_out_after=own_limit or self._order.timeout)

    def _gather(self, seconds: float, *, searching: bool = False, leaving: bool = False) -> Step:
        return Gathering(
            self.ranks,
            test_file=self._request.target.file,
            seconds=seconds,
            weigh=partial(self._weigh, searching=searching),
            grace=_SEARCH_GRACE_SECONDS if searching else GRACE_SECONDS,
            leaving=leaving,
            on_trouble=self._look_below_the_ranks,
        ).run()

    def _look_below_the_ranks(self, is_a_rank_stuck: bool) -> None:
        file = self._request.target.file
        self.children.take_evidence(file, self._began, with_stacks=is_a_rank_stuck)

    def _weigh(self, state: RankState, *, searching: bool) -> StopReason:
        failure, bug = of_rank(state, self._request.target.file.name), self._request.bug
        if failure is None:
            return StopReason.EXCUSED
        if failure.is_collateral and failure.is_a_timeout:
            return StopReason.TIMED_OUT
        if failure.is_collateral:
            return StopReason.LOST_A_PEER
        is_bug = bug is not None and "setup" in self.result.phases and is_expected(bug, failure)
        is_xfail = failure.report is None and state.rank in self.result.xfail_reasons
        if (is_bug or is_xfail) and not searching:
            return StopReason.EXCUSED
        return StopReason.FAILURE

    def _diagnose(self, step: Step) -> Failure | None:
        failure = self._failure_of_ranks(step)
        if self.sanitizers:
            return self.sanitizers.explain(failure)
        return failure

    def _failure_of_ranks(self, step: Step) -> Failure | None:
        if step.went_well:
            return None
        file = self._request.target.file
        failure = diagnose(survey(step.as_states(file, self._seed)))
        if failure is None:
            return None
        return self.children.explain(failure, step, self.ranks.pids, file, self._began)

    def _record(self, when: Phase, step: Step, began: float) -> bool:
        result = PhaseResult(step=step, failure=self._diagnose(step), start=began)
        absent = self._order.absent_from
        if absent and not result.failure and any(outcome.stuck for outcome in step.ranks):
            result = replace(result, error=_WAITED_IN_VAIN.format(name_ranks(sorted(absent))))
        self.result.phases[when] = result
        if step.reports:
            self._seconds_left -= step.seconds
        return result.passed

    def leave(self) -> Failure | None:
        """Have the ranks wait for their threads, run their exit handlers and end."""
        # A test that has failed may never have come to the line that stops a thread.
        has_time = self._seconds_left > _CLEANUP_SECONDS and not self._has_failed_outright
        self.ranks.order(Leave(briefly=self.leaves_briefly))
        seconds = self._seconds_left if has_time else _CLEANUP_SECONDS
        step = self._gather(seconds, leaving=True)
        if has_time and step.timed_out_after is not None:
            step = replace(step, timed_out_after=self._order.timeout)
        self.result.last_reports = step.reports
        self.result.departed = step.departed
        failure = self._diagnose(step)
        if failure and failure.report is None:
            return failure.noting(_AT_THE_END)
        return failure

    def _leave(self, began: float) -> None:
        teardown, failure = self.result.phases["teardown"], self.leave()
        # After a failed teardown, only the error of a fixture that was still kept is news.
        if failure is None or (teardown.failure and not self.result.last_reports):
            return
        if teardown.failure:
            failure = teardown.failure.outweighing(failure)
        self.result.phases["teardown"] = PhaseResult(
            step=teardown.step, failure=failure, at_exit=True, start=began
        )

    def _fold_echoes(self, intact: bool) -> None:
        """Trouble in teardown that merely follows from an earlier failure or a lost rank."""
        teardown = self.result.phases.get("teardown")
        if teardown is None or teardown.failure is None:
            return
        first, later = self.result.failure, teardown.failure
        after_a_loss = first is not None and first is not later and first.kind.loses_context
        stuck = {outcome.rank for outcome in teardown.step.ranks if outcome.stuck}
        waiting = {rank for situation in later.situations[:1] for rank in situation.waits}
        must_wait = not intact or after_a_loss or (stuck and stuck <= waiting)
        is_echo = all(
            failure.is_collateral
            or failure.kind is Kind.NCCL_ERROR
            or (must_wait and failure.is_a_hang)
            or (after_a_loss and failure.kind.meets_a_lost_context)
            for failure in later.with_others()
        )
        if is_echo and (first is not later or not intact):
            self.result.phases["teardown"] = PhaseResult(start=teardown.start)
            if first and first is not later:
                self.result.amend(first.listing("then in teardown,", later))


def _with_skips_put_off(step: Step) -> Step:
    """Where only some ranks skip in set-up, the rest make the call, in which they may yet fail."""
    skips = [outcome.skipped for outcome in step.ranks]
    is_whole = all(outcome.report and outcome.status is None for outcome in step.ranks)
    has_failed = any(report.failed for report in step.reports)
    if all(skips) or not any(skips) or not is_whole or has_failed:
        return step
    outcomes = []
    for outcome, report in zip(step.ranks, step.reports, strict=True):
        data = {name: value for name, value in report.data.items() if name != "wasxfail"}
        passed = replace(report, data=data | {"outcome": "passed", "longrepr": None})
        outcomes.append(replace(outcome, reply=passed))
    return replace(step, ranks=tuple(outcomes))
