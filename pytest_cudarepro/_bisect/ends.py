"""The two ends of a search, of which one must pass and the other fail."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pytest_cudarepro._bisect.trials import Outcome, Trials, cache_folder
from pytest_cudarepro._util.errors import BadInput


class EndsAlike(BadInput):
    """The test behaves in the same way at both ends."""


@dataclass(frozen=True)
class Ends:
    first: Outcome
    last: Outcome

    def flips(self, outcome: Outcome) -> bool | None:
        """Whether it is like the last end. None if it is like neither."""
        if outcome.is_like(self.last):
            return True
        return False if outcome.is_like(self.first) else None


def try_ends(trials: Trials, ends: Mapping[str, Callable[[], Outcome]]) -> Ends:
    """`ends` has each one's name in words, and what runs it."""
    outcomes, outputs = {}, {}
    for name, run in ends.items():
        trials.last_output = ""
        outcomes[name], outputs[name] = run(), trials.last_output
    (start, first), (end, last) = outcomes.items()
    for name, outcome in outcomes.items():
        if outcome.outcome == "other":
            raise BadInput(f"{name}, the test {outcome}{_kept({name: outputs[name]})}")
    if first.is_like(last):
        hint = (
            "; for a rare failure, give --repeat" if first.outcome == "passed" else _kept(outputs)
        )
        raise EndsAlike(f"both ends behave alike: {start} and {end}, the test {first}{hint}")
    if first.outcome == last.outcome:
        raise BadInput(
            f"the test passes at neither end: {start} it {first}, and {end} it {last}"
            f"{_kept(outputs)}"
        )
    return Ends(first, last)


def _kept(outputs: Mapping[str, str]) -> str:
    """Write pytest's output to a file that only the user can read, and say where that is."""
    text = "".join(f"{name}:\n\n{output}\n" for name, output in outputs.items() if output)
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
