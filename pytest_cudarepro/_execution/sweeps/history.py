"""The examples that a sweep has run, and the search among them for a failure's neighbours."""

from __future__ import annotations

from typing import Protocol

from pytest_cudarepro._compat.hypothesis_api import Choices, Example, Given
from pytest_cudarepro._diagnosis.verdicts import is_expected
from pytest_cudarepro._execution.sweeps import boundary
from pytest_cudarepro._execution.sweeps.trial import Trial, pack
from pytest_cudarepro._plan.markers import Bug

_MAX_PROBES = 8


class Ranks(Protocol):
    """Runs one example at a time."""

    def begin(self, example: Example, *, fresh: bool = False, is_final: bool = False) -> None:
        """`fresh` asks for ranks that have run no other example. A final run may be reported."""

    def finish(self) -> Trial:
        """Wait for the example that was begun."""


class History:
    """Runs the examples of one sweep, and remembers the latest trial of each.

    Remembering saves a restart of the ranks for each failure that Hypothesis tries again, and
    leaves it to the sweep, and not to Hypothesis, to say what is flaky.
    """

    def __init__(self, given: Given, ranks: Ranks, bug: Bug | None) -> None:
        self.first_unexpected: Trial | None = None
        """The first example of a repro that has failed, but not with its bug."""
        self.has_any_passed = False
        self.first_refusal: str | None = None
        self._given = given
        self._ranks = ranks
        self._bug = bug
        self._trials: dict[bytes, Trial] = {}

    def begin(self, example: Example) -> None:
        self._ranks.begin(example)

    def finish(self) -> Trial:
        trial = self._ranks.finish()
        self._trials[pack(trial.example)] = trial
        self.has_any_passed |= trial.passed
        self.first_refusal = self.first_refusal or trial.refusal
        return trial

    def recall_or_run(self, example: Example) -> Trial:
        if known := self._trials.get(pack(example)):
            return known
        self.begin(example)
        return self.finish()

    def run_anew(self, example: Example) -> Trial:
        """Run it in fresh ranks, and remember that instead."""
        self._ranks.begin(example, fresh=True)
        return self.finish()

    def run_alone(self, example: Example) -> Trial:
        """Run it in fresh ranks. What is remembered of it stays as it is."""
        self._ranks.begin(example, fresh=True, is_final=True)
        return self._ranks.finish()

    def failed_as_expected(self, trial: Trial) -> bool:
        """Whether it has failed with the repro's bug. In any other test, every failure will do."""
        if trial.failure is None:
            return False
        return self._bug is None or is_expected(self._bug, trial.failure)

    def note_if_unexpected(self, trial: Trial) -> None:
        if self.first_unexpected is None and trial.failure and not self.failed_as_expected(trial):
            self.first_unexpected = trial

    def error_of_xfail(self, trial: Trial) -> BaseException | None:
        """What Hypothesis must see, if the example has failed as its `xfail()` says."""
        if trial.failure is None:
            return None
        report = trial.failure.report
        type_name = None
        if report and report.raised:
            type_name = report.raised[-1][-1].type
        return self._given.expected_error(trial.example, type_name)

    def passing_neighbours(
        self, failing: Example, *, simpler: list[Choices], further: list[Choices]
    ) -> list[Example]:
        """The nearest examples that pass: simpler ones if there are any, or else larger ones."""
        below = self._probe(failing, simpler)
        covered: set[str] = set()
        for example in below:
            covered.update(boundary.differing(failing, example))
        # Where the next value down is rejected, the nearest that ran stands in for it.
        for example in self._nearest(failing, direction=-1):
            if covered.isdisjoint(boundary.differing(failing, example)):
                below.append(example)
        if below:
            return below
        above = self._probe(failing, further[:_MAX_PROBES])
        if above:
            return above
        return self._nearest(failing, direction=1)

    def larger_passing(self, failing: Example, further: list[Choices]) -> list[Example]:
        """For each integer argument, the nearest larger example that passes."""
        self._probe(failing, further[:_MAX_PROBES])
        return self._nearest(failing, direction=1)

    def _probe(self, failing: Example, neighbours: list[Choices]) -> list[Example]:
        """Run these neighbours of a failing example, and return those that pass."""
        # Built by the test's own strategies, so that each is a valid input.
        examples = [self._given.build(choices) for choices in neighbours]
        passing = []
        for example in examples:
            if not example or not boundary.is_step_away(failing, example):
                continue
            trial = self.recall_or_run(example)
            if trial.passed:
                passing.append(example)
            elif self.error_of_xfail(trial) is None:
                self.note_if_unexpected(trial)
        return passing

    def _nearest(self, failing: Example, *, direction: int) -> list[Example]:
        passing = [trial.example for trial in self._trials.values() if trial.passed]
        return boundary.nearest(failing, passing, direction)
