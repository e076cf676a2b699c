"""The parent's side of a sweep: Hypothesis picks and shrinks examples, the ranks run them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import hypothesis
from hypothesis import Phase

from pytest_cudarepro._compat.hypothesis_api import Choices, Example
from pytest_cudarepro._execution.sweeps.search import Failed, Found, OutOfTime, Search, Terms
from pytest_cudarepro._execution.sweeps.trial import Trial, as_code
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._util.unpatched import time

# How many examples of a repro may fail in other ways before we stop looking for the bug itself.
_UNEXPECTED_LIMIT = 5


@dataclass(eq=False)
class _FailedLate(BaseException):
    """An example that Hypothesis has taken for a pass is the one to shrink."""

    choices: Choices


class Sweep(Search):
    """The search of one `@given` test for its smallest failing example.

    It runs the examples that `@example` pins, and then lets Hypothesis generate and shrink. The
    example that it ends with is run again in fresh ranks, and its neighbours give the boundary.

    Only one kind of failure is shrunk: that of the first failing example, or in a repro that of
    the first to show the bug. Hypothesis is told to reject an example that fails in another way,
    and the report lists that example.
    """

    def __init__(self, terms: Terms) -> None:
        super().__init__(terms)
        self.smallest: Trial | None = None
        self._kind: Kind | None = None
        """The kind of failure that is being shrunk."""
        self._others: list[Trial] = []
        """The trials that have failed in other ways."""
        self._deadline: float | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self._others or self.smallest)

    def describe_progress(self) -> str:
        if not self.has_failed:
            return "no failure so far"
        trial = self.smallest or self._others[0]
        assert trial.failure is not None
        return f"smallest failure so far: {as_code(trial.example)} ({trial.failure.headline})"

    def _run_pinned_only(self) -> Found | None:
        """Run a hazard: each `@example` at most once, or else a single generated example."""
        if self._given.pinned:
            failed = self._run_pinned()
        else:
            failed = self._drive(self._try_pinned, phases=[Phase.generate], max_examples=1)
        if failed is None:
            return None
        note = "the example was not shrunk, because this repro is a hazard"
        return Found(trial=failed.trial, notes=(note,))

    def run(self) -> Found | None:
        if self._bug and self._bug.hazard:
            return self._run_pinned_only()
        wanted = self._given.settings.phases
        pinned = None
        if Phase.explicit in wanted and self._given.has_examples and not self._given.replays:
            # Apart, as Hypothesis would stop at a failing @example and find no boundary.
            pinned = self._run_pinned()
            if pinned and not self._counts(pinned.trial):
                pinned = None
            if pinned and self._bug:
                self._try_every_pinned()
            if Phase.reuse not in wanted and Phase.generate not in wanted:
                return self._settle(pinned)
        phases = [phase for phase in wanted if phase not in (Phase.explicit, Phase.explain)]
        try:
            failed = self._generate_and_shrink(phases)
        except OutOfTime:
            assert self.smallest is not None
            limit = f"cudarepro_shrink_timeout ({self._shrink_seconds:g} s)"
            return self._conclude(Failed(self.smallest), unfinished=f"shrinking stopped at {limit}")
        if failed is None:
            return self._settle(pinned)
        if Phase.shrink not in phases or self._given.replays or self._given.gave_up_shrinking:
            return self._conclude(failed, unfinished="shrinking is off or did not finish")
        return self._conclude(failed)

    def _generate_and_shrink(self, phases: list[Phase]) -> Failed | None:
        try:
            with self._overlap.ending_with(self._take_in_the_last):
                return self._drive(self._try_generated, phases=phases)
        except _FailedLate as late:
            phases = [Phase.reuse, *(phase for phase in phases if phase is Phase.shrink)]
            failed = self._drive(self._try_generated, start=late.choices, phases=phases)
        assert self.smallest is not None
        return failed or Failed(self.smallest)

    def _take_in_the_last(self) -> None:
        drawn = self._overlap.settle()
        if drawn and drawn.trial.failure and self._counts(drawn.trial):
            raise _FailedLate(drawn.choices)

    def _settle(self, pinned: Failed | None) -> Found | None:
        """Conclude a sweep in which no generated example has shown a failure to shrink."""
        if pinned:
            return self._conclude(pinned)
        if self._others:
            return self._conclude(Failed(self._others[0]), unfinished="it was not shrunk")
        return None

    def _try_every_pinned(self) -> None:
        """Run the pinned examples that Hypothesis left, so that no verdict rests on their order."""
        for example in self._given.pinned:
            self._history.note_if_unexpected(self._history.recall_or_run(example))

    def _try_generated(self, example: Example) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            raise OutOfTime
        if self._kind is None:
            self._take_in_the_last()
            drawn = self._overlap.run(example)
            if drawn is None:
                return
            trial = drawn.trial
        else:
            trial = self._history.recall_or_run(example)
        if trial.failure and self._counts(trial):
            if self._deadline is None:
                self._deadline = time.monotonic() + self._shrink_seconds
            raise Failed.just_drawn(trial)
        self._relay(trial)
        hypothesis.assume(trial.failure is None)

    def _counts(self, trial: Trial) -> bool:
        """File a failure, and say whether it is the one being shrunk, which no other replaces."""
        assert trial.failure is not None
        is_expected = self._history.failed_as_expected(trial)
        self._history.note_if_unexpected(trial)
        if self._kind is None and (is_expected or len(self._others) >= _UNEXPECTED_LIMIT):
            self._kind = trial.failure.kind
        had_expected = self.smallest is not None and self._history.failed_as_expected(self.smallest)
        if trial.failure.kind is self._kind and (is_expected or not had_expected):
            self.smallest = trial
            return True
        self._others.append(trial)
        return False

    def _conclude(self, failed: Failed, unfinished: str | None = None) -> Found:
        """Confirm the failure, and add the first example of each other kind of failure."""
        found = self._confirm(failed, unfinished)
        failure = found.trial.failure
        assert failure is not None
        other_ways: dict[Kind, Trial] = {}
        for other in reversed(self._others):
            if other.failure and other.failure.kind is not failure.kind:
                other_ways[other.failure.kind] = other
        # A repro's bug in one example must not cover another failure in another.
        unexpected = self._history.first_unexpected
        if unexpected and unexpected.failure and self._history.failed_as_expected(found.trial):
            other_ways[unexpected.failure.kind] = unexpected
            failure = replace(failure, others=(*failure.others, unexpected.failure))
        notes = []
        for kind, other in other_ways.items():
            notes.append(f"also fails in another way ({kind}) at {as_code(other.example)}")
        return Found(
            trial=replace(found.trial, failure=failure),
            boundary=found.boundary,
            notes=(*notes, *found.notes),
        )
