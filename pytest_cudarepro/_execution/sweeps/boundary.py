"""Finding a boundary among examples that really ran."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pytest_cudarepro._compat.hypothesis_api import Example
from pytest_cudarepro._execution.sweeps.trial import as_code
from pytest_cudarepro._facts.failure import Boundary


def differing(one: Example, other: Example) -> list[str]:
    """The names of the arguments in which two examples differ."""
    # By repr, which also works for values whose == is not a bool.
    return [name for name in one if repr(one[name]) != repr(other[name])]


def is_step_away(failing: Example, other: Example) -> bool:
    """Whether another example differs by more than the order of a shape's sides."""
    for name in differing(failing, other):
        if not isinstance(failing[name], tuple) or not isinstance(other[name], tuple):
            return True
        if sorted(map(repr, failing[name])) != sorted(map(repr, other[name])):
            return True
    return False


def nearest(failing: Example, passing: Iterable[Example], direction: int) -> list[Example]:
    """For each integer argument, the nearest example below (-1) or above (1) in it alone."""
    best: dict[str, Example] = {}
    for example in passing:
        names = differing(failing, example)
        if len(names) != 1:
            continue
        name = names[0]
        # Not isinstance, which would take a bool for an integer.
        if type(example[name]) is not int or type(failing[name]) is not int:
            continue
        distance = (example[name] - failing[name]) * direction
        if distance <= 0:
            continue
        if name not in best or distance < abs(best[name][name] - failing[name]):
            best[name] = example
    return list(best.values())


def describe(failing: Example, passing: Sequence[Example]) -> Boundary:
    """The boundary as code. The arguments that no passing example has changed are set apart."""
    if not passing:
        return Boundary(failing=as_code(failing), passing=())
    changed_names: set[str] = set()
    changes: list[str] = []
    for example in passing:
        names = differing(failing, example)
        changed_names.update(names)
        change = as_code({name: example[name] for name in names})
        if change not in changes:
            changes.append(change)
    varied = {name: value for name, value in failing.items() if name in changed_names}
    fixed = {name: value for name, value in failing.items() if name not in changed_names}
    return Boundary(failing=as_code(varied), passing=tuple(changes), unchanged=as_code(fixed))
