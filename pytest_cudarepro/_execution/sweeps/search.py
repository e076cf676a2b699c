"""What every search among a sweep's examples does: drive Hypothesis, and confirm a failure."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import hypothesis
from hypothesis import Phase

from pytest_cudarepro._compat.hypothesis_api import Choices, Example, Given, neighbouring_choices
from pytest_cudarepro._execution.sweeps import boundary
from pytest_cudarepro._execution.sweeps.history import History, Ranks
from pytest_cudarepro._execution.sweeps.overlap import Overlap
from pytest_cudarepro._execution.sweeps.trial import Trial, as_code
from pytest_cudarepro._facts.failure import Boundary
from pytest_cudarepro._plan.markers import Bug


@dataclass(frozen=True, kw_only=True)
class Found:
    """The failure that a sweep ends with."""

    trial: Trial
    boundary: Boundary | None = None
    notes: tuple[str, ...]


@dataclass(eq=False)
class Failed(Exception):
    """Raised into Hypothesis, from one line, so that it sees all failures as one bug."""

    trial: Trial
    simpler: list[Choices] = field(default_factory=list)
    """The choices that make the examples one step simpler than this one."""
    further: list[Choices] = field(default_factory=list)
    """The choices that make the examples one step in the other direction."""

    @classmethod
    def just_drawn(cls, trial: Trial) -> Failed:
        """The failure of the example that Hypothesis is running, with its neighbours."""
        simpler, further = neighbouring_choices()
        return cls(trial, simpler=simpler, further=further)


class OutOfTime(BaseException):
    """Shrinking is out of time. Hypothesis would take an `Exception` for a failing example."""


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What a search is given."""

    given: Given
    ranks: Ranks
    key: str
    """That of the test in Hypothesis's database."""
    bug: Bug | None
    shrink_seconds: float
    may_overlap: bool


class Search(ABC):
    """One search of a `@given` test for failures. `run` is called once."""

    def __init__(self, terms: Terms) -> None:
        self.messages: list[str] = []
        self._given = terms.given
        self._key = terms.key
        self._bug = terms.bug
        self._shrink_seconds = terms.shrink_seconds
        self._history = History(terms.given, terms.ranks, terms.bug)
        self._overlap = Overlap(self._history, is_allowed=terms.may_overlap)

    @property
    @abstractmethod
    def has_failed(self) -> bool: ...

    @property
    def refusal_of_all(self) -> str | None:
        """Why an example was refused, if none has passed."""
        if self._history.has_any_passed:
            return None
        return self._history.first_refusal

    @property
    def count_of_groups(self) -> int | None:
        """`None` if this search does not group its failures."""
        return None

    def describe_groups(self) -> list[str]:
        return []

    @abstractmethod
    def describe_progress(self) -> str: ...

    @abstractmethod
    def run(self) -> Found | None: ...

    def _drive(self, handle: Callable[[Example], None], **settings: Any) -> Failed | None:
        """Let Hypothesis call `handle` with examples, and return the failure that it ends with."""
        try:
            self._given.drive(handle, self._key, self.messages.append, **settings)
        except Failed as failed:
            return failed
        except (hypothesis.errors.Unsatisfiable, hypothesis.errors.FailedHealthCheck):
            if not self.has_failed:  # else the rejections were ours
                raise
        return None

    def _run_pinned(self) -> Failed | None:
        """Let Hypothesis run the examples of `@example`, up to the first that fails."""
        return self._drive(self._try_pinned, phases=[Phase.explicit])

    def _try_pinned(self, example: Example) -> None:
        trial = self._history.recall_or_run(example)
        if trial.failure:
            expected_error = self._history.error_of_xfail(trial)
            if expected_error:
                raise expected_error
            raise Failed(trial)
        self._relay(trial)

    @staticmethod
    def _relay(trial: Trial) -> None:
        """Tell Hypothesis what the example told it in the ranks."""
        for name, payload in trial.observations.events.items():
            hypothesis.event(name, payload)
        for label, score in trial.observations.targets.items():
            hypothesis.target(score, label=label)
        if trial.refusal:
            hypothesis.event("refused")
        hypothesis.assume(not trial.rejected)

    def _run_again(self, trial: Trial) -> Found:
        """The failure as fresh ranks give it, or else as it was, marked as flaky."""
        assert trial.failure is not None
        again = self._history.run_alone(trial.example)
        if again.failure and again.failure.kind is trial.failure.kind:
            return Found(trial=again, notes=())
        self._history.note_if_unexpected(again)
        outcome = "no failure"
        if again.failure:
            outcome = str(again.failure.kind)
        note = (
            f"flaky: {as_code(trial.example)} failed, but alone in fresh ranks it gave {outcome}."
            " It may need the examples before it."
        )
        flaky = replace(trial.failure, is_flaky=True)
        return Found(trial=replace(trial, failure=flaky), notes=(note,))

    def _confirm(self, failed: Failed, unfinished: str | None) -> Found:
        """Run the example again in fresh ranks, and find its boundary."""
        example = failed.trial.example
        notes = []
        for note in getattr(failed, "__notes__", ()):
            if "@reproduce_failure" in note:
                notes.append(note.strip())

        found = self._run_again(failed.trial)
        again = found.trial
        if again.failure and again.failure.is_flaky:
            return replace(found, notes=(*notes, *found.notes))
        if unfinished:
            notes.append(f"smallest failure so far: {as_code(example)}; {unfinished}")
            return Found(trial=again, notes=tuple(notes))

        passing = self._history.passing_neighbours(
            example, simpler=failed.simpler, further=failed.further
        )
        # So that a bug at one size is not taken for one at all sizes from there.
        larger = self._history.larger_passing(example, failed.further)
        for code in sorted(set(map(as_code, larger)) - set(map(as_code, passing))):
            notes.append(f"a larger example passes too: {code}")
        return Found(trial=again, boundary=boundary.describe(example, passing), notes=tuple(notes))
