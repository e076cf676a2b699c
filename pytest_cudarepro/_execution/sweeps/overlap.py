"""Letting Hypothesis draw the next example while the ranks run the last one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pytest_cudarepro._compat.hypothesis_api import Choices, Example, current_choices
from pytest_cudarepro._execution.sweeps.history import History
from pytest_cudarepro._execution.sweeps.trial import Trial


@dataclass(frozen=True)
class Drawn:
    """What came of an example, with the choices from which Hypothesis can build it again."""

    trial: Trial
    choices: Choices


class Overlap:
    """Runs the examples that Hypothesis generates, and does not wait for them where it need not.

    Hypothesis draws an example only once it has the last one's result. So it is told at once that
    an example has passed, and `settle` gives the truth before the next is begun. The ranks still
    run one example at a time.

    The first example is awaited. So are all that follow a rejection or a target, since Hypothesis
    steers by those.
    """

    def __init__(self, history: History, *, is_allowed: bool) -> None:
        self._history = history
        self._is_allowed = is_allowed
        self._has_run_one = False
        self._choices_under_way: Choices | None = None

    def run(self, example: Example) -> Drawn | None:
        """What came of the example that Hypothesis has just drawn, unless it is still running."""
        self._history.begin(example)
        self._choices_under_way = current_choices()
        if self._is_allowed and self._has_run_one:
            return None
        return self.settle()

    def settle(self) -> Drawn | None:
        """Wait for the example that is still running, if one is."""
        choices, self._choices_under_way = self._choices_under_way, None
        if choices is None:
            return None
        trial = self._history.finish()
        self._has_run_one = True
        if trial.rejected or trial.observations.targets:
            self._is_allowed = False
        return Drawn(trial, choices)

    @staticmethod
    @contextmanager
    def ending_with(take_in_the_last: Callable[[], None]) -> Iterator[None]:
        """However Hypothesis ends, its last example must count. Only Ctrl-C does not wait."""
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException:
            take_in_the_last()
            raise
        take_in_the_last()
