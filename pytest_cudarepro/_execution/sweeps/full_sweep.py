"""The search under `--sweep-all`, which goes on after a failure."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import hypothesis
from hypothesis import Phase

from pytest_cudarepro._compat.hypothesis_api import Choices, Example, current_choices
from pytest_cudarepro._execution.sweeps.groups import MOST_GROUPS, Group, Groups
from pytest_cudarepro._execution.sweeps.search import Failed, Found, OutOfTime, Search, Terms
from pytest_cudarepro._execution.sweeps.trial import Trial, as_code
from pytest_cudarepro._util.text import counted
from pytest_cudarepro._util.unpatched import time

# While no example has passed, the search ends after so many that have shown nothing new.
_MOST_FRUITLESS_HANGS = 3
_MOST_FRUITLESS_RESTARTS = 20


class _GivingUp(BaseException):
    """Every example fails, slowly. Hypothesis would take an `Exception` for a failing example."""


class FullSweep(Search):
    """The search for all the ways in which one `@given` test fails.

    First Hypothesis generates examples, and is told that each has passed, while the failures are
    put into groups. Then it shrinks one example of each group, and that is run again in fresh
    ranks. The sweep ends with the failure of one group, and its notes list them all.
    """

    def __init__(self, terms: Terms, say: Callable[[str], None]) -> None:
        """`say` tells the user of each new group at once, so that no ending can lose it."""
        super().__init__(terms)
        self._groups = Groups()
        self._say = say
        self._notes: list[str] = []
        self._fruitless: list[Trial] = []
        """Those that have cost a restart since the last new group."""
        self._aftereffects = 0

    @property
    def has_failed(self) -> bool:
        return bool(self._groups)

    @property
    def count_of_groups(self) -> int:
        return len(self._groups)

    def describe_groups(self) -> list[str]:
        return list(self._groups.describe())

    def describe_progress(self) -> str:
        return f"{self._groups.totals} so far"

    def run(self) -> Found | None:
        try:
            self._search()
            if not self._groups:
                return None
            return self._conclude(self._shrink_each())
        finally:
            # The next run begins with these. Hypothesis has dropped those it took for passes.
            for group in self._groups.listed:
                if group.choices is not None:
                    self._given.store(self._key, group.choices)

    # Searching.

    def _search(self) -> None:
        wanted = self._given.settings.phases
        if Phase.explicit in wanted and self._given.has_examples:
            # Hypothesis itself must see to `example(...).xfail()`, but it stops at a failure.
            failed = self._run_pinned()
            trials = list(map(self._history.recall_or_run, self._given.pinned))
            if failed and not any(trial is failed.trial for trial in trials):
                trials.append(failed.trial)
            for trial in trials:
                self._file(trial, None)
        if Phase.reuse not in wanted and Phase.generate not in wanted:
            return
        phases = [phase for phase in (Phase.reuse, Phase.generate, Phase.target) if phase in wanted]
        try:
            with self._overlap.ending_with(self._take_in_the_last):
                self._drive(self._try_generated, phases=phases)
        except _GivingUp:
            self._notes.append("the search ended early, as every example had failed")

    def _try_generated(self, example: Example) -> None:
        self._take_in_the_last()
        if self._is_hopeless:
            raise _GivingUp
        if drawn := self._overlap.run(example):
            self._file(drawn.trial, drawn.choices)
            self._relay(drawn.trial)

    def _take_in_the_last(self) -> None:
        if drawn := self._overlap.settle():
            self._file(drawn.trial, drawn.choices)

    @property
    def _is_hopeless(self) -> bool:
        if self._history.has_any_passed:
            return False
        hangs = [trial for trial in self._fruitless if trial.failure and trial.failure.is_a_hang]
        return (
            len(hangs) >= _MOST_FRUITLESS_HANGS or len(self._fruitless) >= _MOST_FRUITLESS_RESTARTS
        )

    def _file(self, trial: Trial, choices: Choices | None) -> None:
        if trial.failure is None:
            return
        if group := self._groups.of(trial):
            group.add(trial, choices)
            if not trial.was_survived:
                self._fruitless.append(trial)
        else:
            self._begin_a_group(trial, choices)

    def _begin_a_group(self, trial: Trial, choices: Choices | None) -> None:
        # The earlier failure may have left the ranks out of step.
        if trial.follows_a_failure and len(self._groups) < MOST_GROUPS:
            trial = self._history.run_anew(trial.example)
            if trial.failure is None:
                self._aftereffects += 1
            self._file(trial, choices)
            return
        group = self._groups.begin(trial, choices)
        if group in self._groups.listed:
            self._fruitless.clear()
            self._say(f"{group.failure.summary}; at {as_code(trial.example)}")
        elif not trial.was_survived:
            self._fruitless.append(trial)

    # Shrinking.

    def _shrink_each(self) -> dict[Group, Failed | None]:
        """For each group, the failure that shrinking has ended with, if it has finished."""
        deadline = time.monotonic() + self._shrink_seconds
        shrunk: dict[Group, Failed | None] = {}
        for position, group in enumerate(self._groups.listed):  # shrinking may add to the list
            share = (deadline - time.monotonic()) / (len(self._groups.listed) - position)
            shrunk[group] = self._shrink(group, time.monotonic() + share)
        return shrunk

    def _shrink(self, group: Group, deadline: float) -> Failed | None:
        if group.choices is None or Phase.shrink not in self._given.settings.phases:
            return None
        with suppress(OutOfTime):
            handle = partial(self._try_smaller, group, deadline)
            failed = self._drive(handle, start=group.choices, phases=[Phase.reuse, Phase.shrink])
            if not self._given.gave_up_shrinking:
                return failed
        return None

    def _try_smaller(self, group: Group, deadline: float, example: Example) -> None:
        if time.monotonic() >= deadline:
            raise OutOfTime
        trial = self._history.recall_or_run(example)
        if trial.failure and self._groups.of(trial) is group:
            group.smallest, group.choices = trial, current_choices()
            raise Failed.just_drawn(trial)
        if trial.failure and self._groups.of(trial) is None:
            self._begin_a_group(trial, current_choices())
        hypothesis.assume(trial.passed)

    # The end.

    def _conclude(self, shrunk: dict[Group, Failed | None]) -> Found:
        expected = [group for group in shrunk if self._history.failed_as_expected(group.smallest)]
        main = (expected or self._groups.listed)[0]
        for group in shrunk:
            if group is not main:
                self._note_confirmation(group, self._run_again(group.smallest), shrunk[group])
        unfinished = None
        if shrunk[main] is None:
            unfinished = "it is pinned, or shrinking is off or reached cudarepro_shrink_timeout"
        found = self._confirm(shrunk[main] or Failed(main.smallest), unfinished)
        self._note_confirmation(main, found, shrunk[main])

        # A repro's bug in one group must not cover the failure of another.
        others = [*self._groups.listed, *self._groups.unlisted]
        others.remove(main)
        failure = main.failure
        failure = replace(failure, others=(*failure.others, *(group.failure for group in others)))
        notes = [*found.notes, f"{self._groups.totals}:", *self._groups.describe(), *self._notes]
        if self._aftereffects:
            notes.append(
                f"{counted(self._aftereffects, 'more example')} failed only in ranks that had"
                " survived another failure"
            )
        return replace(found, trial=replace(found.trial, failure=failure), notes=tuple(notes))

    @staticmethod
    def _note_confirmation(group: Group, found: Found, shrunk: Failed | None) -> None:
        group.smallest = found.trial
        if group.failure.is_flaky:
            group.remark = "it did not fail so in fresh ranks"
        elif shrunk:
            group.remark = ""
