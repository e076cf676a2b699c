"""Running a `@given` test: the engine's examples, in ranks that are replaced as they fail."""

from __future__ import annotations

import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pytest
from hypothesis.errors import HypothesisException

from pytest_cudarepro._compat.hypothesis_api import Example, Given
from pytest_cudarepro._compat.pytest_api import reason_in
from pytest_cudarepro._execution.phases import PhaseRunner
from pytest_cudarepro._execution.progress import Progress
from pytest_cudarepro._execution.result import PhaseResult, RunResult, Section
from pytest_cudarepro._execution.sweeps.engine import Sweep
from pytest_cudarepro._execution.sweeps.full_sweep import FullSweep
from pytest_cudarepro._execution.sweeps.search import Found, Search, Terms
from pytest_cudarepro._execution.sweeps.trial import Trial, as_code, pack
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._isolation.parent.outcome import HarnessError, Step
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.protocol.messages import (
    NextExample,
    Observations,
    Report,
    Served,
    TestKey,
)
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import counted
from pytest_cudarepro._util.unpatched import time, traceback


class _Ended(BaseException):
    """Something other than an example's failure has decided the test: a skip, say."""

    def __init__(self, outcome: RunResult | Exception) -> None:
        self.outcome = outcome


class SweptTest:
    """One run of a `@given` test, which gives the examples of a `Sweep` to ranks.

    Ranks are set up once, and run examples until one does not pass on all of them. They are then
    torn down, and the next example starts new ones. So `_runner`, where there is one, has ranks
    that are all waiting for an example. The result of the test is that of the ranks which ran the
    failing example that the sweep ends with, or else that of the last ranks.

    Under `--sweep-all`, ranks that have all raised the same plain exception are kept too.
    """

    def __init__(
        self, request: RunRequest, set_up: Callable[[bool], PhaseRunner], progress: Progress
    ) -> None:
        self._request = request
        self._is_hazard = bool(request.bug and request.bug.hazard)
        self._set_up = set_up
        """It starts ranks. Its argument says whether `--pdb` applies to them."""
        self._progress = progress
        self._runner: PhaseRunner | None = None
        self._runner_is_used = self._runner_has_survived = False
        self._under_way: tuple[Example, bool] | None = None
        """The example that was begun, and whether the sweep may end with this run of it."""
        self._results: list[tuple[Trial, RunResult]] = []
        self._last_passing: Example | None = None
        self._examples = self._starts = 0
        self._given = Given(request.target.swept_function)
        terms = Terms(
            given=self._given,
            ranks=self,
            key=request.target.nodeid,
            bug=request.bug,
            shrink_seconds=request.settings.shrink_timeout,
            # Hypothesis would report as passed each example that it has not waited for.
            may_overlap=not (request.settings.shows_statistics or self._given.reports_each_example),
        )
        self._goes_on = request.settings.sweeps_all and not (self._is_hazard or self._given.replays)
        self._sweep: Search = FullSweep(terms, self._announce) if self._goes_on else Sweep(terms)
        # The findings of a sanitizer stay with the process.
        is_sanitized = request.spec.sanitize or request.spec.own_tools
        self._may_survive = self._goes_on and not is_sanitized

    def run(self, next_test: TestKey | None) -> RunResult:
        self._progress.show_progress(self._describe_progress)
        try:
            result = self._run(next_test)
        except _Ended as ended:
            if isinstance(ended.outcome, Exception):
                raise ended.outcome from None
            result = self._with_failures_so_far(ended.outcome)
        except KeyboardInterrupt:
            self._progress.say(f"interrupted. {self._describe_progress()}")
            for line in self._sweep.describe_groups():
                self._progress.stream(line)
            raise
        finally:
            self._progress.show_progress(None)
        result.groups_of_failures = self._sweep.count_of_groups
        result.statistics = self._given.describe_statistics(self._request.target.nodeid)
        if deadline := self._given.chosen_deadline:
            # It is not enforced: after each restart, an example's time includes starting CUDA.
            result.notices.append(
                f"Hypothesis's deadline of {deadline.total_seconds() * 1000:g} ms was not applied"
                f" to the sweeps in {self._request.target.file.name}. Limit each example with"
                " timeout= of ranks or cuda_isolated, and set deadline=None"
            )
        if self._sweep.messages:
            result.output.append(Section("Hypothesis", "\n".join(map(str, self._sweep.messages))))
        return result

    def _run(self, next_test: TestKey | None) -> RunResult:
        began = self._ready().result.phases["call"].start
        try:
            found = self._sweep.run()
        except (Exception, pytest.skip.Exception, pytest.fail.Exception) as error:
            raise _Ended(self._without_verdict(_as_call(error, began))) from None
        if found:
            self._retire()
            result = self._result_of(found)
        else:
            runner = self._ready()
            runner.end_examples(self._request.settings.example_timeout)
            runner.finish(next_test)
            result = runner.result
            result.example = self._last_passing
            if (refusal := self._sweep.refusal_of_all) and result.phases["call"].passed:
                result.phases["call"] = PhaseResult(skip=f"every example was refused: {refusal}")
        result.phases["call"] = replace(result.phases["call"], start=began, stop=time.time())
        return result

    def begin(self, example: Example, *, fresh: bool = False, is_final: bool = False) -> None:
        order = NextExample(pack(example), may_survive=self._may_survive and not is_final)
        with _ending_the_sweep_on_trouble():
            if fresh and self._runner_is_used:
                self._retire()
            self._ready(debug=is_final).order_example(order)
        self._runner_is_used = True
        self._examples += 1
        self._under_way = example, is_final or self._is_hazard

    def finish(self) -> Trial:
        assert self._runner is not None and self._under_way is not None
        runner, (example, is_last) = self._runner, self._under_way
        with _ending_the_sweep_on_trouble():
            seconds = self._request.settings.example_timeout
            step = runner.await_example(seconds, searching=not is_last)
            follows_a_failure = self._runner_has_survived
            trial = self._judge(example, runner, step, is_last=is_last)
        return replace(trial, follows_a_failure=True) if follows_a_failure else trial

    def _judge(self, example: Example, runner: PhaseRunner, step: Step, *, is_last: bool) -> Trial:
        """Say what came of an example, and end the ranks unless they are fit for the next."""
        observations = _observations_of(step)
        rejections = [outcome.rejected for outcome in step.ranks]
        is_rejected = any(rejections)
        ranks_agree = is_rejected == all(rejections)
        call = runner.result.phases["call"]
        if step.went_well and not step.reports and ranks_agree and not call.failure:
            if not is_rejected:
                self._last_passing = example
            if step.departed:  # the next example needs all its ranks
                result = self._retire()
                if result and result.failure:
                    raise _Ended(result)
            if refusal := _refusal_of_all(step):
                return Trial(example=example, refusal=refusal, observations=observations)
            return Trial(example=example, rejected=is_rejected, observations=observations)
        if call.failure and _have_survived(step, call.failure):
            runner.result.phases["call"] = PhaseResult(start=call.start)
            self._runner_has_survived = True
            return Trial(
                example=example, failure=call.failure, observations=observations, was_survived=True
            )

        # After a rejection on only some ranks, the rest may be part-way through a collective.
        self._runner = None
        runner.leaves_briefly = self._goes_on and not is_last
        runner.finish()
        phases = runner.result.phases
        failure = phases["call"].failure
        if is_rejected and (failure is None or _only_waited(failure)):
            # A rejection excuses the ranks that waited for this one, and no other failure.
            failure = None
            phases["call"] = PhaseResult(start=phases["call"].start)
        if failure:
            trial = Trial(example=example, failure=failure, observations=observations)
            self._results.append((trial, runner.result))
            return trial

        is_excused = is_rejected and not runner.result.failure
        if is_excused or self._sweep.has_failed:  # a later skip does not undo a failure
            return Trial(example=example, rejected=True, observations=observations)
        if skip := _first_skip(step):
            phases["call"] = PhaseResult(skip=skip, start=phases["call"].start)
        raise _Ended(runner.result)

    def _ready(self, *, debug: bool = False) -> PhaseRunner:
        """A runner whose ranks wait for an example. They are started if there are none."""
        if self._runner is not None:
            return self._runner
        runner = self._set_up(debug)
        self._starts += 1
        phases = runner.result.phases
        # Ranks that report the call have ended it without asking for an example.
        if not phases["setup"].passed or not runner.call() or phases["call"].step.reports:
            runner.finish()
            raise _Ended(runner.result)
        self._runner = runner
        self._runner_is_used = self._runner_has_survived = False
        return runner

    def _retire(self) -> RunResult | None:
        """Tear down the ranks that are waiting, if there are any, and return their result."""
        runner = self._runner
        if runner is None:
            return None
        self._runner = None
        runner.leaves_briefly = self._goes_on and self._sweep.has_failed
        runner.finish()
        return runner.result

    def _without_verdict(self, call: PhaseResult) -> RunResult:
        """The result of a sweep that was ended in the parent, by a skip or an error."""
        result = self._retire()
        if result is None:
            result = RunResult(ranks=self._request.spec.ranks, phases={"setup": PhaseResult()})
        result.phases["call"] = call
        return result

    def _with_failures_so_far(self, result: RunResult) -> RunResult:
        """Whatever has ended the sweep early must neither undo nor hide what it had found."""
        if not self._sweep.has_failed:
            return result
        so_far = [f"the sweep ended early; {self._sweep.describe_progress()}"]
        so_far += self._sweep.describe_groups()
        if result.failure:
            result.amend(result.failure.noting(*so_far))
        else:
            call = PhaseResult(error="\n".join([_reason_for_end(result), *so_far]))
            result.phases |= {"setup": PhaseResult(), "call": call}
        return result

    def _result_of(self, found: Found) -> RunResult:
        trial = found.trial
        assert trial.failure is not None
        result = self._latest_result(trial.example, trial.failure)
        result.example = trial.example
        notes = [f"failing example: {as_code(trial.example)}"]
        for note in trial.observations.notes:
            notes.append(f"  {note}")
        notes.append(self._describe_effort())
        notes += found.notes
        result.amend(replace(trial.failure, boundary=found.boundary).noting(*notes))
        return result

    def _latest_result(self, example: Example, failure: Failure) -> RunResult:
        for trial, result in reversed(self._results):
            if trial.example is example and trial.failure and trial.failure.kind is failure.kind:
                return result
        # Its ranks have survived it and gone on, and fresh ones did not fail so.
        return self._without_verdict(PhaseResult(failure=failure))

    def _announce(self, finding: str) -> None:
        self._progress.say(f"{self._request.target.name}: {finding}")

    def _describe_effort(self) -> str:
        return f"{counted(self._examples, 'example')} run, {counted(self._starts - 1, 'restart')}"

    def _describe_progress(self) -> str:
        so_far = self._sweep.describe_progress()
        return f"{self._request.target.name}: {self._describe_effort()}; {so_far}"


@contextmanager
def _ending_the_sweep_on_trouble() -> Iterator[None]:
    try:
        yield
    except (HarnessError, BadInput, OSError, pytest.exit.Exception) as error:
        raise _Ended(error) from None  # or Hypothesis would shrink it as the example's failure


def _as_call(error: BaseException, began: float) -> PhaseResult:
    """The end of a call whose strategies, or Hypothesis itself, have raised this."""
    if isinstance(error, unittest.SkipTest | pytest.skip.Exception):
        return PhaseResult(skip=str(error), start=began)
    if isinstance(error, BadInput | HypothesisException):
        return PhaseResult(error=str(error), start=began)
    return PhaseResult(error="".join(traceback.format_exception(error)), start=began)


def _reason_for_end(result: RunResult) -> str:
    """Why a sweep has ended early, though its last ranks did not fail."""
    reasons = [phase.error or phase.skip for phase in result.phases.values()]
    for report in result.reports:
        reasons.append(
            report.data["wasxfail"] if report.xfailed else reason_in(report.data["longrepr"])
        )
    return next(filter(None, reasons), "the ranks took no more examples")


def _only_waited(failure: Failure) -> bool:
    """Whether every rank that failed was only waiting for another."""
    return all(part.is_collateral for part in failure.with_others())


def _have_survived(step: Step, failure: Failure) -> bool:
    """Ranks that have raised at the same line have made the same collectives, most likely."""
    is_alike = failure.on_all_ranks or len(step.ranks) == 1
    return is_alike and not step.departed and all(rank.has_survived for rank in step.ranks)


def _refusal_of_all(step: Step) -> str | None:
    replies = [outcome.reply for outcome in step.ranks]
    refusals = [reply.refusal for reply in replies if isinstance(reply, Served) and reply.refusal]
    return refusals[0] if len(refusals) == len(replies) else None


def _first_skip(step: Step) -> str | None:
    for outcome in step.ranks:
        if isinstance(outcome.reply, Served) and outcome.reply.skip:
            return outcome.reply.skip
    return None


def _observations_of(step: Step) -> Observations:
    """The notes and events of all ranks, and for each target its highest score."""
    notes: list[str] = []
    events: dict[str, Any] = {}
    targets: dict[str, float] = {}
    for outcome in step.ranks:
        if not isinstance(outcome.reply, Served | Report) or not outcome.reply.observations:
            continue
        observations = outcome.reply.observations
        notes += observations.notes
        events.update(observations.events)
        for label, score in observations.targets.items():
            targets[label] = max(score, targets.get(label, score))
    return Observations(notes=tuple(dict.fromkeys(notes)), events=events, targets=targets)
