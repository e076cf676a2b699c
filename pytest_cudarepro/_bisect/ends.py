"""The two ends of a search, of which one must pass and the other fail."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_cudarepro._bisect.cache import cache_folder
from pytest_cudarepro._bisect.setting import SettingTrial, in_words
from pytest_cudarepro._trials.result import TrialResult
from pytest_cudarepro._util.errors import BadInput


class EndsAlike(BadInput):
    """The test behaves in the same way at both ends."""


@dataclass(frozen=True, kw_only=True)
class Ends:
    """The results at the two ends, with which every other trial is compared."""

    first: TrialResult
    last: TrialResult

    def flips(self, result: TrialResult) -> bool | None:
        """Whether it is like the last end. None if it is like neither."""
        if result.is_like(self.last):
            return True
        if result.is_like(self.first):
            return False
        return None


def ends_of(trials: Mapping[str, SettingTrial]) -> Ends:
    """Check that there is a flip between two trials, whose settings are named in words."""
    for name, trial in trials.items():
        if not trial.result.has_run:
            log = _keep_output({name: trial})
            raise BadInput(f"{name}, the test {in_words(trial.result)}{log}")

    first_name, last_name = trials
    first = trials[first_name].result
    last = trials[last_name].result
    if first.is_like(last):
        message = (
            f"both ends behave alike: {first_name} and {last_name}, the test {in_words(first)}"
        )
        if first.outcome == "passed":
            raise EndsAlike(f"{message}; for a rare failure, give --repeat")
        raise EndsAlike(message + _keep_output(trials))
    if first.outcome == last.outcome:
        raise BadInput(
            f"the test passes at neither end: {first_name} it {in_words(first)},"
            f" and {last_name} it {in_words(last)}{_keep_output(trials)}"
        )
    return Ends(first=first, last=last)


def _keep_output(trials: Mapping[str, SettingTrial]) -> str:
    """Write pytest's output to a file that only the user can read, and say where that is."""
    text = ""
    for name, trial in trials.items():
        if trial.output:
            text += f"{name}:\n\n{trial.output}\n"
    if not text:
        return ""
    folder = cache_folder() / "logs"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".log", delete=False) as file:
            file.write(text.encode(errors="replace"))
    except OSError:
        return ""
    return f"; pytest's output is in {file.name}"
