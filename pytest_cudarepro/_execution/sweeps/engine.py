"""The parent's side of a sweep: Hypothesis picks and shrinks examples, the ranks run them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import hypothesis
from hypothesis import Phase

from pytest_cudarepro._compat.hypothesis_api import Choices, Example, Given, neighbouring_choices
from pytest_cudarepro._diagnosis.verdicts import is_expected
from pytest_cudarepro._execution.sweeps import boundary
from pytest_cudarepro._execution.sweeps.trial import Trial, as_code, pack
from pytest_cudarepro._facts.failure import Boundary, Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._plan.markers import Bug
from pytest_cudarepro._util.unpatched import time

# How many examples of a repro may fail in other ways before we stop looking for the bug itself.
_UNEXPECTED_LIMIT = 5
_MAX_PROBES = 8


class RunExample(Protocol):
    def __call__(self, example: Example, *, fresh: bool) -> Trial:
        """`fresh` asks for ranks that have run no other example."""


@dataclass(frozen=True)
class Found:
    """The failure that a sweep ends with."""

    trial: Trial
    boundary: Boundary | None
    notes: tuple[str, ...]


@dataclass(eq=False)
class _Failed(Exception):
    """Raised into Hypothesis, from one line, so that it sees all failures as one bug."""

    trial: Trial
    simpler: list[Choices] = field(default_factory=list)
    further: list[Choices] = field(default_factory=list)


class _OutOfTime(BaseException):
    """Not an `Exception`, which Hypothesis would take for a failing example."""


class Sweep:
    def __init__(
        self,
        given: Given,
        run_example: RunExample,
        *,
        key: str,
        bug: Bug | None,
        shrink_seconds: float,
    ) -> None:
        self.smallest: Trial | None = None
        self.messages: list[str] = []
        self._given = given
        self._run_example = run_example
        self._key = key
        self._bug = bug
        self._shrink_seconds = shrink_seconds
        self._history: dict[bytes, Trial] = {}
        self._kind: Kind | None = None
        self._others: list[Trial] = []
        self._first_unexpected: Trial | None = None
        """An example of a repro that has failed, but not with its bug."""
        self._deadline: float | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self._others or self.smallest)

    def run_pinned_only(self) -> Found | None:
        """For a hazard: each `@example` at most once, or else a single generated example."""
        if self._given.pinned:
            failed = self._drive(self._try_pinned, phases=[Phase.explicit])
        else:
            failed = self._drive(self._try_pinned, phases=[Phase.generate], max_examples=1)
        note = "the example was not shrunk, because this repro is a hazard"
        return Found(failed.trial, None, (note,)) if failed else None

    def run(self) -> Found | None:
        wanted = self._given.settings.phases
        pinned = None
        if Phase.explicit in wanted and self._given.has_examples and not self._given.replays:
            # Apart, as Hypothesis would stop at a failing @example and find no boundary.
            pinned = self._drive(self._try_pinned, phases=[Phase.explicit])
            if pinned and not self._counts(pinned.trial):
                pinned = None
            if pinned and self._bug:
                self._try_every_pinned()
            if not {Phase.reuse, Phase.generate}.intersection(wanted):
                return self._settle(pinned)
        phases = [phase for phase in wanted if phase not in (Phase.explicit, Phase.explain)]
        try:
            failed = self._drive(self._try_generated, phases=phases)
        except _OutOfTime:
            assert self.smallest is not None
            limit = f"cudarepro_shrink_timeout ({self._shrink_seconds:g} s)"
            return self._conclude(
                _Failed(self.smallest), unfinished=f"shrinking stopped at {limit}"
            )
        if failed is None:
            return self._settle(pinned)
        if Phase.shrink not in phases or self._given.replays or self._given.gave_up_shrinking:
            return self._conclude(failed, unfinished="shrinking is off or did not finish")
        return self._conclude(failed)

    def _is_expected(self, failure: Failure) -> bool:
        return self._bug is None or is_expected(self._bug, failure)

    def _settle(self, pinned: _Failed | None) -> Found | None:
        if pinned:
            return self._conclude(pinned)
        if self._others:
            return self._conclude(_Failed(self._others[0]), unfinished="it was not shrunk")
        return None

    def _drive(self, handle: Callable[[Example], None], **settings: Any) -> _Failed | None:
        try:
            self._given.drive(handle, self._key, self.messages.append, **settings)
        except _Failed as failed:
            return failed
        except (hypothesis.errors.Unsatisfiable, hypothesis.errors.FailedHealthCheck):
            if not self.has_failed:  # else the rejections were ours
                raise
        return None

    def _try_pinned(self, example: Example) -> None:
        trial = self._trial(example, remembered=True)
        if trial.failure:
            raise self._error_of_xfail(trial) or _Failed(trial)
        self._relay(trial)

    def _try_every_pinned(self) -> None:
        """Hypothesis stops at the first that fails, and a verdict must not rest on their order."""
        for example in self._given.pinned:
            self._note_if_unexpected(self._trial(example, remembered=True))

    def _error_of_xfail(self, trial: Trial) -> BaseException | None:
        """What Hypothesis must see, if the example has failed as its `xfail()` says."""
        if trial.failure is None:
            return None
        report = trial.failure.report
        name = report.raised[-1][-1].type if report and report.raised else None
        return self._given.expected_error(trial.example, name)

    def _try_generated(self, example: Example) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            raise _OutOfTime
        trial = self._trial(example, remembered=self._kind is not None)
        if trial.failure and self._counts(trial):
            self._deadline = self._deadline or time.monotonic() + self._shrink_seconds
            raise _Failed(trial, *neighbouring_choices())
        self._relay(trial)

    def _trial(self, example: Example, *, remembered: bool, fresh: bool = False) -> Trial:
        # Remembering saves restarts, and leaves it to us to say what is flaky.
        key = pack(example)
        if not (remembered and key in self._history):
            self._history[key] = self._run_example(example, fresh=fresh)
        return self._history[key]

    def _counts(self, trial: Trial) -> bool:
        """Whether a failure is the one being shrunk. Any other must not take its place."""
        assert trial.failure is not None
        expected = self._is_expected(trial.failure)
        self._note_if_unexpected(trial)
        if self._kind is None and (expected or len(self._others) >= _UNEXPECTED_LIMIT):
            self._kind = trial.failure.kind
        had_expected = bool(
            self.smallest and self.smallest.failure and self._is_expected(self.smallest.failure)
        )
        if trial.failure.kind is self._kind and (expected or not had_expected):
            self.smallest = trial
            return True
        self._others.append(trial)
        return False

    def _note_if_unexpected(self, trial: Trial) -> None:
        if trial.failure and not self._is_expected(trial.failure):
            self._first_unexpected = self._first_unexpected or trial

    @staticmethod
    def _relay(trial: Trial) -> None:
        for name, payload in trial.observations.events.items():
            hypothesis.event(name, payload)
        for label, score in trial.observations.targets.items():
            hypothesis.target(score, label=label)
        hypothesis.assume(trial.passed)

    def _conclude(self, failed: _Failed, unfinished: str | None = None) -> Found:
        """A repro's bug in one example must not cover another failure in another."""
        found = self._confirm(failed, unfinished)
        failure = found.trial.failure
        assert failure is not None
        other_ways = {each.failure.kind: each for each in reversed(self._others) if each.failure}
        other_ways.pop(failure.kind, None)
        unexpected = self._first_unexpected
        if unexpected and unexpected.failure and self._is_expected(failure):
            other_ways[unexpected.failure.kind] = unexpected
            failure = replace(failure, others=(*failure.others, unexpected.failure))
        notes = [
            f"also fails in another way ({kind}) at {as_code(other.example)}"
            for kind, other in other_ways.items()
        ]
        return Found(replace(found.trial, failure=failure), found.boundary, (*notes, *found.notes))

    def _confirm(self, failed: _Failed, unfinished: str | None) -> Found:
        """Run the example again in fresh ranks, and find its boundary."""
        trial, example = failed.trial, failed.trial.example
        assert trial.failure is not None
        notes = [
            note.strip()
            for note in getattr(failed, "__notes__", ())
            if "@reproduce_failure" in note
        ]
        again = self._run_example(example, fresh=True)
        if again.failure is None or again.failure.kind is not trial.failure.kind:
            self._note_if_unexpected(again)
            then = again.failure.kind if again.failure else "no failure"
            flaky = (
                f"flaky: {as_code(example)} failed, but alone in fresh ranks it gave {then}."
                " It may need the examples before it."
            )
            trial = replace(trial, failure=replace(trial.failure, is_flaky=True))
            return Found(trial, None, (*notes, flaky))
        if unfinished:
            return Found(
                again, None, (*notes, f"smallest failure so far: {as_code(example)}; {unfinished}")
            )
        passing = self._passing_neighbours(failed)
        # So that a bug at one size is not taken for one at all sizes from there.
        self._probe(example, failed.further[:_MAX_PROBES])
        larger = set(map(as_code, self._nearest(example, 1))).difference(map(as_code, passing))
        notes += [f"a larger example passes too: {each}" for each in sorted(larger)]
        return Found(again, boundary.describe(example, passing), tuple(notes))

    def _passing_neighbours(self, failed: _Failed) -> list[Example]:
        example = failed.trial.example
        below = self._probe(example, failed.simpler)
        covered = {name for each in below for name in boundary.differing(example, each)}
        # Where the next value down is rejected, the nearest that ran stands in for it.
        below += [
            each
            for each in self._nearest(example, -1)
            if covered.isdisjoint(boundary.differing(example, each))
        ]
        return (
            below or self._probe(example, failed.further[:_MAX_PROBES]) or self._nearest(example, 1)
        )

    def _probe(self, failing: Example, neighbours: list[Choices]) -> list[Example]:
        # Built by the test's own strategies, so that each is a valid input.
        examples = [each for choices in neighbours if (each := self._given.build(choices))]
        passing = []
        for example in examples:
            if boundary.is_step_away(failing, example):
                trial = self._trial(example, remembered=True)
                if trial.passed:
                    passing.append(example)
                elif self._error_of_xfail(trial) is None:
                    self._note_if_unexpected(trial)
        return passing

    def _nearest(self, example: Example, direction: int) -> list[Example]:
        passing = (trial.example for trial in self._history.values() if trial.passed)
        return boundary.nearest(example, passing, direction)
