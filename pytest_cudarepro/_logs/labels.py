"""How a line of a log, or the name of its file, says which process has printed it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from pytest_cudarepro._util.text import without_colour


class Scope(Enum):
    """What the number in a label counts."""

    WORLD = auto()
    """It is the rank itself."""
    NODE = auto()
    """torchrun counts the ranks of each node from 0."""
    TASK = auto()
    """Slurm's tasks are the ranks, unless each of them is another launcher."""
    ENGINE = auto()
    """An engine is a rank, unless it has workers."""
    GRID = auto()
    """An engine's worker, by its place in a tensor-parallel group."""


class RankLabel(NamedTuple):
    """What a line, or the name of its file, says of its process."""

    scope: Scope
    number: int
    node: str = ""
    """The folder in which torchrun keeps the logs of that node."""
    replica: int = 0
    stage: int = 0
    is_of_sglang: bool = False


_NUMBER = r"(\d{1,6})"
_TORCH = re.compile(rf"\[rank ?{_NUMBER}\] ?:")
_MPIRUN = re.compile(rf"\[(?:[\w.-]{{1,80}}@)?\d{{1,9}},{_NUMBER}\]<std")
_RANK_AND_PID = re.compile(rf"rank={_NUMBER} pid=")
_IN_BRACKETS = re.compile(
    rf"\[[^\[\]\n]{{0,60}}(?<![\w])(?<!ocal )(?<!ode )(?<!(?i:lora) )(?:[Rr]ank|RANK)"
    rf"(?:[ _]|: )?{_NUMBER}\]"
)
_TORCHRUN = re.compile(rf"\[default{_NUMBER}\]:")
_AT_THE_START = re.compile(rf"^[Rr]ank {_NUMBER}: ")
_VLLM_ENGINE = re.compile(rf"\(EngineCore_(?:DP)?{_NUMBER} pid=")
_IN_WORDS = re.compile(
    rf"(?i)\b(?:failed|error|exception)\b[\w ]{{0,60}} (?:on|in) rank {_NUMBER}[:,.]"
)
_VLLM_WORKER = re.compile(r"\(Worker((?:_[A-Z]{2,3}\d{1,4}){1,6}) pid=")
_SGLANG_SCHEDULER = re.compile(r"(?:\[|\d )((?:[A-Z_]{2,7}\d{1,4} ?){1,6})\]")
_SRUN = re.compile(rf"(?m)^ {{0,5}}{_NUMBER}: ")

_OF_A_LINE = (
    (Scope.WORLD, _TORCH),
    (Scope.WORLD, _MPIRUN),
    (Scope.WORLD, _RANK_AND_PID),
    (Scope.WORLD, _IN_BRACKETS),
    (Scope.NODE, _TORCHRUN),
    (Scope.WORLD, _AT_THE_START),
    (Scope.ENGINE, _VLLM_ENGINE),
    (Scope.WORLD, _IN_WORDS),
)
"""The first of these that a line has counts."""
_OF_ANY_TEXT = (
    (Scope.WORLD, _TORCH),
    (Scope.WORLD, _MPIRUN),
    (Scope.WORLD, _RANK_AND_PID),
    (Scope.NODE, _TORCHRUN),
)
"""These are sure enough to show that a process exists, also where it reports no error."""

_TORCHRUN_AND_TORCH = re.compile(rf"\[default{_NUMBER}\]:\[rank{_NUMBER}\]")
_SRUN_AND_TORCH = re.compile(rf"(?m)^ {{0,5}}{_NUMBER}: \[rank{_NUMBER}\]")
_SUBGROUP = re.compile(r"\[PG (?:ID )?[1-9]")
_AXIS = re.compile(r"(?<![A-Z]_)([A-Z]+)(\d+)")
_ANY_AXIS = re.compile(r"[TPD]P\d")
_FILE_OF_A_RANK = re.compile(
    rf"(?i)(?<!node.|lora.)(?<!node|lora)(?P<local>local.?)?rank[-_.=]?{_NUMBER}(?:[^/]*|/[^/]*)$"
)
_FILE_OF_TORCHRUN = re.compile(rf"(?P<node>.*/|){_NUMBER}/(?:std(?:err|out)\.log|error\.json)")
_TITLE_OF_A_WORKER = re.compile(r"::(?:scheduler|Worker)((?:_[A-Z_]{2,7}\d{1,4}){1,6})")
_LOCAL_RANK_OPTION = re.compile(rf"--local[-_]rank[= ]{_NUMBER}")
_SAMPLE_CHARACTERS = 20_000


def label_of(line: str) -> RankLabel | None:
    # Within the messages of any group but the default one, a number is a place in that group.
    line = _SUBGROUP.split(line, 1)[0]
    if not _TORCH.search(line):
        label = _worker_of(line)
        if label:
            return label
    for scope, pattern in _OF_A_LINE:
        found = pattern.search(line)
        if found:
            return RankLabel(scope, int(found[1]))
    return None


def label_in_name(path: str) -> RankLabel | None:
    found = _FILE_OF_TORCHRUN.fullmatch(path)
    if found:
        return RankLabel(Scope.NODE, int(found[2]), node=found["node"])
    found = _FILE_OF_A_RANK.search(path)
    if found is None:
        return None
    if found["local"]:
        return RankLabel(Scope.NODE, int(found[2]))
    return RankLabel(Scope.WORLD, int(found[2]))


def label_in_title(title: str) -> RankLabel | None:
    """The label in a process's command line, or in the title that an engine has given it."""
    if worker := _TITLE_OF_A_WORKER.search(title):
        return _worker_named(worker[1], is_of_sglang=title.startswith("sglang"))
    if local := _LOCAL_RANK_OPTION.search(title):
        return RankLabel(Scope.NODE, int(local[1]))
    return None


def labels_in(text: str, *, has_task_numbers: bool) -> Iterator[RankLabel]:
    """The labels of all processes that have printed a part of the text."""
    prefixes = list(_OF_ANY_TEXT)
    if has_task_numbers:
        prefixes.append((Scope.TASK, _SRUN))
    for scope, pattern in prefixes:
        for number in set(pattern.findall(text)):
            yield RankLabel(scope, int(number))
    # Most logs are of no engine, and this search is much quicker than the next.
    if not _ANY_AXIS.search(text):
        return
    for pattern in (_VLLM_WORKER, _SGLANG_SCHEDULER):
        for name in set(pattern.findall(text)):
            label = _worker_named(name, is_of_sglang=pattern is _SGLANG_SCHEDULER)
            if label:
                yield label


def pairs_in(text: str, *, has_task_numbers: bool) -> Iterator[tuple[RankLabel, int]]:
    """The launchers' labels that stand on one line with torch's, each with that rank."""
    prefixes = [(Scope.NODE, _TORCHRUN_AND_TORCH)]
    if has_task_numbers:
        prefixes.append((Scope.TASK, _SRUN_AND_TORCH))
    for scope, pattern in prefixes:
        for number, rank in set(pattern.findall(text)):
            yield RankLabel(scope, int(number)), int(rank)


def ranks_in(text: str) -> set[int]:
    """The ranks that torch's own prefix names."""
    return set(map(int, _TORCH.findall(text)))


def begins_with_task_numbers(head: str) -> bool:
    """Whether `srun --label` has begun the lines with their tasks' numbers."""
    lines = without_colour(head[:_SAMPLE_CHARACTERS]).strip("\n").split("\n")
    numbered = [line for line in lines if _SRUN.match(line)]
    # The batch script and srun itself print lines without one.
    return 3 * len(numbered) >= len(lines)


def without_task_number(line: str) -> tuple[RankLabel | None, str]:
    """The label that srun has put before the line, and the rest of it."""
    found = _SRUN.match(line)
    if found is None:
        return None, line
    return RankLabel(Scope.TASK, int(found[1])), line[found.end() :]


def _worker_of(line: str) -> RankLabel | None:
    for pattern in (_VLLM_WORKER, _SGLANG_SCHEDULER):
        found = pattern.search(line)
        if found is None:
            continue
        label = _worker_named(found[1], is_of_sglang=pattern is _SGLANG_SCHEDULER)
        if label:
            return label
    return None


def _worker_named(name: str, *, is_of_sglang: bool) -> RankLabel | None:
    """The label for a name such as `_PP1_TP0` or `DP1 TP6`."""
    places = {axis: int(number) for axis, number in _AXIS.findall(name)}
    if places.keys().isdisjoint({"TP", "PP", "DP"}):
        return None
    # vLLM counts its expert-parallel ranks through all replicas.
    if not is_of_sglang and "EP" in places and "PP" not in places:
        return RankLabel(Scope.WORLD, places["EP"])
    return RankLabel(
        Scope.GRID,
        places.get("TP", 0),
        replica=places.get("DP", 0),
        stage=places.get("PP", 0),
        is_of_sglang=is_of_sglang,
    )
