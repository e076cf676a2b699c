"""Running a `@given` test: the engine's examples, in crews that are replaced as they fail."""

from __future__ import annotations

import time
import traceback
import unittest
from dataclasses import replace

import pytest
from hypothesis.errors import HypothesisException

from pytest_cudarepro import _options
from pytest_cudarepro._catalogue.verdicts import is_expected
from pytest_cudarepro._errors import BadInput
from pytest_cudarepro._isolation.crew import GRACE_SECONDS
from pytest_cudarepro._isolation.messages import Observations, Report, Served, TestKey
from pytest_cudarepro._isolation.outcome import HarnessError, Step
from pytest_cudarepro._kinds import Kind
from pytest_cudarepro._markers import Bug
from pytest_cudarepro._sweeps.engine import Found, Sweep
from pytest_cudarepro._sweeps.hypothesis_api import Example, Given
from pytest_cudarepro._sweeps.trial import Trial, as_code, pack
from pytest_cudarepro._text import counted
from pytest_cudarepro._wiring.attempt import Attempt, PhaseResult, Result
from pytest_cudarepro._wiring.children import Children, Job
from pytest_cudarepro._wiring.terminal import Terminal

# While searching, only the kind of a failure matters. The last run gets the whole grace.
_SEARCH_GRACE_SECONDS = 0.1


class _Ended(BaseException):
    """Something other than an example's failure has decided the test: a skip, say."""

    def __init__(self, outcome: Result | Exception) -> None:
        self.outcome = outcome


class SweptTest:
    def __init__(self, job: Job, bug: Bug | None, children: Children, terminal: Terminal) -> None:
        self._job = job
        self._bug = bug
        self._children = children
        self._terminal = terminal
        self._attempt: Attempt | None = None
        self._attempt_is_used = False
        self._results: list[tuple[Trial, Result]] = []
        self._last_passing: Example | None = None
        self._examples = self._starts = 0
        self._given = Given(getattr(job.item, "obj", None))
        self._sweep = Sweep(
            self._given,
            self._run_example,
            key=job.item.nodeid,
            is_expected=lambda failure: bug is None or is_expected(bug, failure),
            shrink_seconds=_options.seconds(job.item.config, "cudarepro_shrink_timeout"),
        )

    def run(self, next_test: TestKey | None) -> Result:
        self._terminal.show_progress(self._describe_progress)
        try:
            result = self._run(next_test)
        except _Ended as ended:
            if isinstance(ended.outcome, Exception):
                raise ended.outcome from None
            result = ended.outcome
        except KeyboardInterrupt:
            self._terminal.say(f"interrupted. {self._describe_progress()}")
            raise
        finally:
            self._terminal.show_progress(None)
        result.statistics = self._given.describe_statistics(self._job.item.nodeid)
        if self._sweep.messages:
            result.output.append(("Hypothesis", "\n".join(map(str, self._sweep.messages))))
        return result

    def _run(self, next_test: TestKey | None) -> Result:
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
            attempt = self._ready()
            attempt.example(None, self._job.timeout)
            attempt.finish(next_test)
            result = attempt.result
            result.example = self._last_passing
        result.phases["call"] = replace(result.phases["call"], start=began, stop=time.time())
        return result

    def _run_example(self, example: Example, *, fresh: bool) -> Trial:
        pickled = pack(example)
        try:
            if fresh and self._attempt_is_used:
                self._retire()
            attempt = self._ready(debug=fresh)
            self._attempt_is_used = True
            self._examples += 1
            step = attempt.example(
                pickled, self._job.timeout, GRACE_SECONDS if fresh else _SEARCH_GRACE_SECONDS
            )
            return self._judge(example, attempt, step)
        except (HarnessError, BadInput, OSError, pytest.exit.Exception) as error:
            raise _Ended(error) from None  # or Hypothesis would shrink it as the example's failure

    def _judge(self, example: Example, attempt: Attempt, step: Step) -> Trial:
        replies = [outcome.reply for outcome in step.ranks]
        seen = [each.observations for each in replies if isinstance(each, Served | Report)]
        observations = _merge([each or Observations() for each in seen])
        rejections = [outcome.rejected for outcome in step.ranks]
        if step.went_well and not step.reports and any(rejections) == all(rejections):
            self._last_passing = self._last_passing if any(rejections) else example
            return Trial(example, rejected=any(rejections), observations=observations)
        # After a rejection on only some ranks, the rest may be part-way through a collective.
        self._attempt = None
        attempt.finish()
        phases = attempt.result.phases
        failure = phases["call"].failure
        if any(rejections) and not (failure and failure.kind is Kind.SANITIZER_FINDING):
            # A rejection excuses the example, but not what went wrong after it.
            failure, phases["call"] = None, PhaseResult(start=phases["call"].start)
        if failure is None:
            excused = any(rejections) and not attempt.result.failure
            if excused or self._sweep.has_failed:  # a later skip does not undo a failure
                return Trial(example, rejected=True, observations=observations)
            raise _Ended(attempt.result)
        trial = Trial(example, failure, observations=observations)
        self._results.append((trial, attempt.result))
        return trial

    def _ready(self, *, debug: bool = False) -> Attempt:
        if self._attempt is None:
            attempt = self._children.set_up(self._job, debug=debug)
            self._starts += 1
            set_up = attempt.result.phases["setup"].passed
            if not (set_up and attempt.call()) or attempt.result.phases["call"].step.reports:
                attempt.finish()
                raise _Ended(attempt.result)
            self._attempt, self._attempt_is_used = attempt, False
        return self._attempt

    def _retire(self) -> Result | None:
        attempt, self._attempt = self._attempt, None
        if attempt:
            attempt.finish()
        return attempt.result if attempt else None

    def _without_verdict(self, call: PhaseResult) -> Result:
        result = self._retire() or Result(self._job.launch.ranks, {"setup": PhaseResult()})
        result.phases["call"] = call
        return result

    def _result_of(self, found: Found) -> Result:
        trial = found.trial
        assert trial.failure is not None
        result = next(
            result
            for each, result in reversed(self._results)
            if each.example is trial.example
            and each.failure
            and each.failure.kind is trial.failure.kind
        )
        result.example, result.boundary = trial.example, found.boundary
        result.amend(
            trial.failure.noting(
                f"failing example: {as_code(trial.example)}",
                *(f"  {note}" for note in trial.observations.notes),
                self._describe_effort(),
                *found.notes,
                *filter(None, [found.boundary]),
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
        return f"{self._job.item.name}: {self._describe_effort()}; {so_far}"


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
