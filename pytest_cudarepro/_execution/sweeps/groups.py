"""The failures of a sweep that goes on, grouped by how they fail."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from pytest_cudarepro._compat.hypothesis_api import Choices
from pytest_cudarepro._execution.sweeps.trial import Trial, as_code
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._util.text import counted, one_line

MOST_GROUPS = 20


def key_of(trial: Trial) -> Hashable:
    """What the failures of a group share: the kind, the line, the sort of error and the events."""
    assert trial.failure is not None
    if trial.failure.kind.is_of_python:
        return trial.failure.symptom, trial.failure.origin, _events_of(trial)
    return trial.failure.symptom  # a rank that has died or hung has not told its events


def _events_of(trial: Trial) -> tuple[str, ...]:
    events = []
    for name, payload in trial.observations.events.items():
        events.append(name if payload == "" else f"{name}: {payload}")
    return tuple(sorted(events))


@dataclass(eq=False, kw_only=True)
class Group:
    smallest: Trial
    choices: Choices | None
    """Those of the smallest example. One that `@example` pins has none, and cannot be shrunk."""
    count: int = 1
    remark: str = "so far"
    """What qualifies "the smallest". It is empty once that is shrunk and confirmed."""

    @property
    def failure(self) -> Failure:
        assert self.smallest.failure is not None
        return self.smallest.failure

    def add(self, trial: Trial, choices: Choices | None) -> None:
        self.count += 1
        if choices is None:
            return
        # Only a guess at what is smaller, from which shrinking will start.
        if self.choices is None or _length(trial) < _length(self.smallest):
            self.smallest, self.choices = trial, choices

    def describe(self) -> Iterator[str]:
        yield f"{counted(self.count, 'example')}: {self.failure.headline}"
        if self.failure.message:
            yield one_line(self.failure.message, 300)
        if self.failure.kind.is_of_python and (events := _events_of(self.smallest)):
            yield one_line(f"events: {', '.join(events)}", 200)
        remark = f" ({self.remark})" if self.remark else ""
        yield f"smallest{remark}: {as_code(self.smallest.example)}"


def _length(trial: Trial) -> tuple[int, str]:
    code = as_code(trial.example)
    return len(code), code


class Groups:
    """The groups in the order in which they were found, up to `MOST_GROUPS`."""

    def __init__(self) -> None:
        self.listed: list[Group] = []
        self._by_key: dict[Hashable, Group] = {}

    def __len__(self) -> int:
        """It counts those that are not listed too."""
        return len(self._by_key)

    def of(self, trial: Trial) -> Group | None:
        return self._by_key.get(key_of(trial))

    def begin(self, trial: Trial, choices: Choices | None) -> Group:
        group = self._by_key[key_of(trial)] = Group(smallest=trial, choices=choices)
        if len(self.listed) < MOST_GROUPS:
            self.listed.append(group)
        return group

    @property
    def unlisted(self) -> list[Group]:
        return list(self._by_key.values())[len(self.listed) :]

    @property
    def totals(self) -> str:
        failures = sum(group.count for group in self._by_key.values())
        return f"{counted(failures, 'failing example')} in {counted(len(self), 'group')}"

    def describe(self) -> Iterator[str]:
        for number, group in enumerate(self.listed, 1):
            first, *rest = group.describe()
            yield f"{number:>3}. {first}"
            yield from (f"     {line}" for line in rest)
        if self.unlisted:
            yield (
                f"     and {counted(len(self.unlisted), 'more group')}, neither shrunk nor listed;"
                " each distinct event() makes a group"
            )
