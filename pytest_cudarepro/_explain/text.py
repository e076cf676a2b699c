"""A failure in words. What is equal between ranks is said once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_cudarepro._diagnosis import waits
from pytest_cudarepro._diagnosis.scene import Scene
from pytest_cudarepro._diagnosis.waits import Waits
from pytest_cudarepro._explain.stack_text import describe_stacks
from pytest_cudarepro._facts.failure import Boundary, Failure, Link, RelatedError
from pytest_cudarepro._plan.names import SEED_VARIABLE
from pytest_cudarepro._util.privacy import is_shareable
from pytest_cudarepro._util.text import name_ranks, one_line, ranks_by_value

_MOST_LINES = 6
"""Of each list in a brief explanation."""
_MOST_MESSAGES = 2


def explain(failure: Failure, *, brief: bool = False) -> str:
    """A `brief` explanation has a bounded length, however many ranks there are."""
    most = _MOST_LINES if brief else None
    lines = [failure.headline]
    if failure.message:
        lines.append(f"  {one_line(failure.message, 400)}")
    lines += _first(list(_related_errors(failure.related, brief)), most, "  and {} more errors")
    lines += failure.notes
    if failure.boundary:
        lines.append(describe_boundary(failure.boundary))
    for scene in failure.scenes:
        lines += _waits(scene.waits, failure.rank, most)
        lines += describe_stacks(scene, failure.rank, brief=brief)
    for scene in failure.scenes[:1]:
        lines += [*_variables(scene, most), _how_to_repeat(scene)]
    return "\n".join(lines)


def describe_boundary(boundary: Boundary) -> str:
    if not boundary.passing:
        return f"fails at {boundary.failing}; no passing example was found near it"
    unchanged = f" (with {boundary.unchanged})" if boundary.unchanged else ""
    return f"fails at {boundary.failing}, passes at {' and at '.join(boundary.passing)}{unchanged}"


def _first(items: list[str], most: int | None, rest: str) -> list[str]:
    if most is None or len(items) <= most + 1:
        return items
    return [*items[:most], rest.format(len(items) - most)]


def _related_errors(related: Sequence[RelatedError], brief: bool) -> Iterator[str]:
    alike: dict[tuple[Link, str], dict[str, list[int]]] = {}
    for link, rank, what, message in related:
        ranks = alike.setdefault((link, what), {}).setdefault(one_line(message), [])
        ranks += [] if rank is None or rank in ranks else [rank]
    for (link, what), messages in alike.items():
        (example, first), *_ = messages.items()
        if brief and first and len(messages) > _MOST_MESSAGES:
            every = {rank for ranks in messages.values() for rank in ranks}
            messages = {f"for example, on rank {first[0]}: {example}": list(every)}
        for message, ranks in messages.items():
            parts = filter(None, [name_ranks(ranks) if ranks else "", what, message])
            yield f"  {link} {': '.join(parts)}"


def _waits(found: Waits, blamed: int | None, most: int | None) -> list[str]:
    groups = sorted(found.groups, key=lambda wait: blamed not in {*wait.waiting, *wait.absent})
    of_groups = [
        waits.heading(wait, found) + "; ".join(_first(waits.clauses(wait), most, "and {} more"))
        for wait in groups
    ]
    of_ranks = waits.describe_states(found, first_rank=blamed)
    return [
        *_first(of_groups, most, "ranks wait in {} more groups"),
        *_first(of_ranks, most, "the other ranks are in {} more places"),
    ]


def _variables(scene: Scene, most: int | None) -> list[str]:
    lines = []
    for name, values in scene.variables.items():
        parts = [f"{_shown(name, value)} on {name_ranks(ranks)}" for value, ranks in values.items()]
        lines.append(f"  {name}: {'; '.join(_first(parts, most, 'and {} more values'))}")
    caveat = f" (for {name_ranks(scene.unasked)}, the values at the start)" if scene.unasked else ""
    heading = f"variables that differ between ranks{caveat}:"
    return [heading, *_first(lines, most, "  and {} more")] if lines else []


def _shown(name: str, value: str | None) -> str:
    if value is None:
        return "unset"
    return repr(value) if is_shareable(name, value) else "set (not shown)"


def _how_to_repeat(scene: Scene) -> str:
    seeds = [
        f"PYTHONHASHSEED={seed} on {name_ranks(ranks)}"
        for seed, ranks in ranks_by_value(scene.hash_seeds).items()
    ]
    hash_seeds = "; ".join(_first(seeds, _MOST_MESSAGES, "and {} more"))
    return f"{SEED_VARIABLE}={scene.seed} repeats the random numbers and hash seeds ({hash_seeds})"
