"""Where every rank was, and how it was set up, when a step went wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_cudarepro._diagnosis.waits import Waits, find_waits
from pytest_cudarepro._isolation.protocol import stacks
from pytest_cudarepro._isolation.protocol.outcome import RankOutcome
from pytest_cudarepro._isolation.protocol.stacks import Frame
from pytest_cudarepro._util.text import ranks_by_value

_SET_PER_RANK = ("NCCL_HOSTID",)


@dataclass(frozen=True)
class Scene:
    """Every mapping with whole numbers as keys is by rank."""

    waits: Waits
    threads: Mapping[int, Sequence[tuple[Frame, ...]]]
    """Of each rank that was stuck or had died, the main thread first. Empty if it gave no stack."""
    native_frames: Mapping[int, tuple[str, ...]]
    variables: Mapping[str, Mapping[str | None, list[int]]]
    """Each variable that differs between ranks, with the ranks that have each of its values."""
    unasked: tuple[int, ...]
    """The ranks whose variables are known only as they were at the start."""
    seed: int
    hash_seeds: Mapping[int, str]


def scene_of(outcomes: Sequence[RankOutcome], test_file: Path, seed: int) -> Scene:
    threads = {each.rank: stacks.threads(each.stacks, test_file) for each in outcomes}
    return Scene(
        find_waits(outcomes, test_file),
        {
            each.rank: list(map(tuple, threads[each.rank]))
            for each in outcomes
            if each.stuck or threads[each.rank]
        },
        {each.rank: frames for each in outcomes if (frames := stacks.native_frames(each.stacks))},
        _differing_variables(outcomes),
        tuple(each.rank for each in outcomes if each.snapshot is None),
        seed,
        {each.rank: each.hash_seed for each in outcomes},
    )


def _differing_variables(outcomes: Sequence[RankOutcome]) -> dict[str, dict[str | None, list[int]]]:
    differing = {}
    for name in sorted({name for outcome in outcomes for name in outcome.variables}):
        values = ranks_by_value({each.rank: each.variables.get(name) for each in outcomes})
        is_ours = name in _SET_PER_RANK and all("cudarepro" in (value or "") for value in values)
        if len(values) > 1 and not is_ours:
            differing[name] = values
    return differing
