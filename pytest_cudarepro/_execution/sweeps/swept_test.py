"""Running a `@given` test: the engine's examples, in ranks that are replaced as they fail."""

from __future__ import annotations

import unittest
from collections.abc import Callable
from dataclasses import replace

import pytest
from hypothesis.errors import HypothesisException

from pytest_cudarepro._compat.hypothesis_api import Example, Given
from pytest_cudarepro._execution.phases import PhaseRunner
from pytest_cudarepro._execution.progress import Progress
from pytest_cudarepro._execution.result import PhaseResult, RunResult, Section
from pytest_cudarepro._execution.sweeps.engine import Found, Sweep
from pytest_cudarepro._execution.sweeps.trial import Trial, as_code, pack
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.protocol.messages import Observations, Report, Served, TestKey
from pytest_cudarepro._isolation.protocol.outcome import HarnessError, Step
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import counted
from pytest_cudarepro._util.unpatched import time, traceback


class _Ended(BaseException):
    """Something other than an example's failure has decided the test: a skip, say."""

    def __init__(self, outcome: RunResult | Exception) -> None:
        self.outcome = outcome


class SweptTest:
    def __init__(
        self, request: RunRequest, set_up: Callable[[bool], PhaseRunner], progress: Progress
    ) -> None:
        """`set_up` starts ranks. Its argument says whether `--pdb` applies to them."""
        self._request = request
        self._bug = request.bug
        self._set_up = set_up
        self._progress = progress
        self._runner: PhaseRunner | None = None
        self._runner_is_used = False
        self._results: list[tuple[Trial, RunResult]] = []
        self._last_passing: Example | None = None
        self._examples = self._starts = 0
        self._given = Given(request.target.swept_function)
        self._sweep = Sweep(
            self._given,
            self._run_example,
            key=request.target.nodeid,
            bug=request.bug,
            shrink_seconds=request.settings.shrink_timeout,
        )

    def run(self, next_test: TestKey | None) -> RunResult:
        self._progress.show_progress(self._describe_progress)
        try:
            result = self._run(next_test)
        except _Ended as ended:
            if isinstance(ended.outcome, Exception):
                raise ended.outcome from None
            result = ended.outcome
        except KeyboardInterrupt:
            self._progress.say(f"interrupted. {self._describe_progress()}")
            raise
        finally:
            self._progress.show_progress(None)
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
            found = (
                self._sweep.run_pinned_only()
                if self._bug and self._bug.hazard
                else self._sweep.run()
            )
        except (unittest.SkipTest, pytest.skip.Exception) as skip:
            return self._without_verdict(PhaseResult(skip=str(skip), start=began))
        except (BadInput, HypothesisException) as error:
            return self._without_verdict(PhaseResult(error=str(error), start=began))
        except (Exception, pytest.fail.Exception):  # from the test's own strategies
            return self._without_verdict(PhaseResult(error=traceback.format_exc(), start=began))
        if found:
            self._retire()
            result = self._result_of(found)
        else:
            runner = self._ready()
            runner.example(None, self._request.settings.example_timeout)
            runner.finish(next_test)
            result = runner.result
            result.example = self._last_passing
        result.phases["call"] = replace(result.phases["call"], start=began, stop=time.time())
        return result

    def _run_example(self, example: Example, *, fresh: bool) -> Trial:
        pickled = pack(example)
        try:
            if fresh and self._runner_is_used:
                self._retire()
            runner = self._ready(debug=fresh)
            self._runner_is_used = True
            self._examples += 1
            is_last = fresh or bool(self._bug and self._bug.hazard)
            step = runner.example(
                pickled, self._request.settings.example_timeout, searching=not is_last
            )
            return self._judge(example, runner, step)
        except (HarnessError, BadInput, OSError, pytest.exit.Exception) as error:
            raise _Ended(error) from None  # or Hypothesis would shrink it as the example's failure

    def _judge(self, example: Example, runner: PhaseRunner, step: Step) -> Trial:
        replies = [outcome.reply for outcome in step.ranks]
        seen = [each.observations for each in replies if isinstance(each, Served | Report)]
        observations = _merge([each or Observations() for each in seen])
        rejections = [outcome.rejected for outcome in step.ranks]
        if step.went_well and not step.reports and any(rejections) == all(rejections):
            self._last_passing = self._last_passing if any(rejections) else example
            # The next example needs all its ranks.
            if step.departed and (result := self._retire()) and result.failure:
                raise _Ended(result)
            return Trial(example, rejected=any(rejections), observations=observations)
        # After a rejection on only some ranks, the rest may be part-way through a collective.
        self._runner = None
        runner.finish()
        phases = runner.result.phases
        failure = phases["call"].failure
        if any(rejections) and (not failure or all(f.is_collateral for f in failure.with_others())):
            # A rejection excuses the ranks that waited for this one, and no other failure.
            failure, phases["call"] = None, PhaseResult(start=phases["call"].start)
        if failure is None:
            excused = any(rejections) and not runner.result.failure
            if excused or self._sweep.has_failed:  # a later skip does not undo a failure
                return Trial(example, rejected=True, observations=observations)
            if skips := [each.skip for each in replies if isinstance(each, Served) and each.skip]:
                phases["call"] = PhaseResult(skip=skips[0], start=phases["call"].start)
            raise _Ended(runner.result)
        trial = Trial(example, failure, observations=observations)
        self._results.append((trial, runner.result))
        return trial

    def _ready(self, *, debug: bool = False) -> PhaseRunner:
        if self._runner is None:
            runner = self._set_up(debug)
            self._starts += 1
            set_up = runner.result.phases["setup"].passed
            if not (set_up and runner.call()) or runner.result.phases["call"].step.reports:
                runner.finish()
                raise _Ended(runner.result)
            self._runner, self._runner_is_used = runner, False
        return self._runner

    def _retire(self) -> RunResult | None:
        runner, self._runner = self._runner, None
        if runner:
            runner.finish()
        return runner.result if runner else None

    def _without_verdict(self, call: PhaseResult) -> RunResult:
        result = self._retire() or RunResult(
            self._request.spec.ranks, phases={"setup": PhaseResult()}
        )
        result.phases["call"] = call
        return result

    def _result_of(self, found: Found) -> RunResult:
        trial = found.trial
        assert trial.failure is not None
        result = next(
            result
            for each, result in reversed(self._results)
            if each.example is trial.example
            and each.failure
            and each.failure.kind is trial.failure.kind
        )
        result.example = trial.example
        result.amend(
            replace(trial.failure, boundary=found.boundary).noting(
                f"failing example: {as_code(trial.example)}",
                *(f"  {note}" for note in trial.observations.notes),
                self._describe_effort(),
                *found.notes,
            )
        )
        return result

    def _describe_effort(self) -> str:
        return f"{counted(self._examples, 'example')} run, {counted(self._starts - 1, 'restart')}"

    def _describe_progress(self) -> str:
        smallest = self._sweep.smallest
        so_far = "no failure so far"
        if smallest and smallest.failure:
            example, headline = as_code(smallest.example), smallest.failure.headline
            so_far = f"smallest failure so far: {example} ({headline})"
        return f"{self._request.target.name}: {self._describe_effort()}; {so_far}"


def _merge(of_ranks: list[Observations]) -> Observations:
    """Notes and events of all ranks, and for each target its highest score."""
    targets: dict[str, float] = {}
    for observations in of_ranks:
        for label, score in observations.targets.items():
            targets[label] = max(score, targets.get(label, score))
    return Observations(
        tuple(dict.fromkeys(note for each in of_ranks for note in each.notes)),
        {name: payload for each in of_ranks for name, payload in each.events.items()},
        targets,
    )
