"""Finding a boundary among examples that really ran."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pytest_cudarepro._compat.hypothesis_api import Example
from pytest_cudarepro._execution.sweeps.trial import as_code
from pytest_cudarepro._facts.failure import Boundary


def differing(one: Example, other: Example) -> list[str]:
    # By repr, which also works for values whose == is not a bool.
    return [name for name in one if repr(one[name]) != repr(other[name])]


def is_step_away(failing: Example, other: Example) -> bool:
    """Whether another example differs by more than the order of a shape's sides."""
    return any(
        not isinstance(failing[name], tuple)
        or not isinstance(other[name], tuple)
        or sorted(map(repr, failing[name])) != sorted(map(repr, other[name]))
        for name in differing(failing, other)
    )


def nearest(failing: Example, passing: Iterable[Example], direction: int) -> list[Example]:
    """For each integer argument, the nearest example below (-1) or above (1) in it alone."""
    best: dict[str, Example] = {}
    for example in passing:
        match differing(failing, example):
            case [name] if type(example[name]) is type(failing[name]) is int:
                distance = (example[name] - failing[name]) * direction
                if distance > 0 and (
                    name not in best or distance < abs(best[name][name] - failing[name])
                ):
                    best[name] = example
    return list(best.values())


def describe(failing: Example, passing: Sequence[Example]) -> Boundary:
    """It sets apart the arguments that no passing example has changed."""
    if not passing:
        return Boundary(as_code(failing), ())
    changes = [{name: each[name] for name in differing(failing, each)} for each in passing]
    varied = {name: failing[name] for name in failing if any(name in each for each in changes)}
    fixed = {name: failing[name] for name in failing if name not in varied}
    return Boundary(as_code(varied), tuple(dict.fromkeys(map(as_code, changes))), as_code(fixed))
