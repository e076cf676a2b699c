"""How lines name their process, and which rank of the job that is."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from pytest_cudarepro._util.text import without_colour

MOST_RANKS = 1 << 17


class Scope(Enum):
    WORLD = auto()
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
    replica: int = 0
    stage: int = 0


_N = r"(\d{1,6})"
_OF_TORCH = re.compile(rf"\[rank ?{_N}\] ?:")
_PREFIXES = (
    (Scope.WORLD, _OF_TORCH),
    (Scope.WORLD, re.compile(rf"\[(?:[\w.-]{{1,80}}@)?\d{{1,9}},{_N}\]<std")),
    (Scope.WORLD, re.compile(rf"rank={_N} pid=")),
    (
        Scope.WORLD,
        re.compile(
            rf"\[[^\[\]\n]{{0,60}}(?<![\w])(?<!ocal )(?<!ode )(?<!(?i:lora) )(?:[Rr]ank|RANK)"
            rf"(?:[ _]|: )?{_N}\]"
        ),
    ),
    (Scope.NODE, re.compile(rf"\[default{_N}\]:")),
    (Scope.WORLD, re.compile(rf"^[Rr]ank {_N}: ")),
    (Scope.ENGINE, re.compile(rf"\(EngineCore_(?:DP)?{_N} pid=")),
)
_WORKER = re.compile(r"\(Worker((?:_[A-Z]{2,3}\d{1,4}){1,6}) pid=")
_SCHEDULER = re.compile(r"(?:\[|\d )((?:[A-Z_]{2,7}\d{1,4} ?){1,6})\]")
_IN_WORDS = re.compile(rf"(?i)\b(?:failed|error|exception)\b[\w ]{{0,60}} (?:on|in) rank {_N}[:,.]")
_SUBGROUP = re.compile(r"\[PG (?:ID )?[1-9]")
_BOTH = re.compile(rf"\[default{_N}\]:\[rank{_N}\]")
_TASK_NUMBER = re.compile(rf"(?m)^ {{0,5}}{_N}: ")
_TASK_AND_RANK = re.compile(rf"(?m)^ {{0,5}}{_N}: \[rank{_N}\]")
_IN_NAME = re.compile(
    rf"(?i)(?<!node.|lora.)(?<!node|lora)(local.?)?rank[-_.=]?{_N}(?:[^/]*|/[^/]*)$"
)
_OF_TORCHRUN = re.compile(rf"(.*/|){_N}/(?:std(?:err|out)\.log|error\.json)")
_SIZES = {
    name: re.compile(pattern + r"(?:[\"']| is)? ?[=:]? ?(\d{1,6})\b(?!:\d)", re.IGNORECASE)
    for name, pattern in {
        "world": r"(?:\bnranks|(?<!local_)(?<!local )world[_ -]size(?: \.+)?|--num_processes"
        r"|\bnum processes|member: \d+/|mpirun .{0,200}-np?|clients\. \d+/)",
        # Each task may be a launcher, and each number a node's or a group's.
        "at least": r"(?:ntasks|srun .{0,200}-n|--num_gpus|starting with|barrier_key\S+ with)",
        "peers": r"connected peer ranks",
        "per node": r"(?:--nproc[_-]per[_-]node|local_world_size)",
        "nodes": r"(?:\bnnodes|--num_machines|--num_nodes)",
        "tensor": r"\b(?:tensor[_-]parallel[_-]size|tp[_-]size)",
        "pipeline": r"\b(?:pipeline[_-]parallel[_-]size|pp[_-]size)",
    }.items()
}
_ONE_OF = re.compile(
    rf"(?<!(?i:lora).)(?:[Rr]ank|[Ww]orker):? \d{{1,6}}(?: of | out of | ?/ ?){_N}\b"
)
_UNKNOWN_NODES = re.compile(r"--nnodes[= ](?:\D|\d+:)|node[_-]rank[= ][1-9$]")
_LAUNCHER = re.compile(
    r"torch[./]distributed[./](?:elastic|run|launch)|torchrun|launch\.py:|accelerate launch"
    r"|deepspeed(?: --|\.launcher)"
)
SGLANG = "SGLang"
KEYWORDS = (
    "nranks",
    "world",
    "processes",
    "member",
    "mpirun",
    "nproc",
    "nodes",
    "node_rank",
    "ntasks",
    "num_",
    "barrier_key",
    "connected",
    "parallel",
    "p_size",
    "p-size",
    "local_rank",
)


def label_of(line: str) -> RankLabel | None:
    # Within the messages of any group but the default one, a number is a place in that group.
    line = _SUBGROUP.split(line, 1)[0]
    if not _OF_TORCH.search(line):
        for pattern in (_WORKER, _SCHEDULER):
            if (found := pattern.search(line)) and (label := _in_a_grid(found[1], pattern)):
                return label
    for scope, pattern in (*_PREFIXES, (Scope.WORLD, _IN_WORDS)):
        if found := pattern.search(line):
            return RankLabel(scope, int(found[1]))
    return None


def _in_a_grid(name: str, pattern: re.Pattern[str]) -> RankLabel | None:
    places = {axis: int(n) for axis, n in re.findall(r"(?<![A-Z]_)([A-Z]+)(\d+)", name)}
    if not places.keys() & {"TP", "PP", "DP"}:
        return None
    # vLLM counts its expert-parallel ranks through all replicas.
    if pattern is _WORKER and "EP" in places and "PP" not in places:
        return RankLabel(Scope.WORLD, places["EP"])
    return RankLabel(
        Scope.GRID,
        places.get("TP", 0),
        SGLANG * (pattern is _SCHEDULER),
        places.get("DP", 0),
        places.get("PP", 0),
    )


def label_in_name(path: str) -> RankLabel | None:
    if found := _OF_TORCHRUN.fullmatch(path):
        return RankLabel(Scope.NODE, int(found[2]), found[1])
    if found := _IN_NAME.search(path):
        return RankLabel(Scope.NODE if found[1] else Scope.WORLD, int(found[2]))
    return None


def begins_with_task_numbers(head: str) -> bool:
    """Whether `srun --label` has begun the lines with their tasks' numbers."""
    lines = without_colour(head[:20_000]).strip("\n").split("\n")
    return 3 * sum(bool(_TASK_NUMBER.match(line)) for line in lines) >= len(lines)


def without_task_number(line: str) -> tuple[RankLabel | None, str]:
    found = _TASK_NUMBER.match(line)
    return (RankLabel(Scope.TASK, int(found[1])), line[found.end() :]) if found else (None, line)


@dataclass
class SeenRanks:
    """What a run shows of its ranks."""

    labels: set[RankLabel] = field(default_factory=set)
    sizes: dict[str, int] = field(default_factory=dict)
    pairs: set[tuple[RankLabel, int]] = field(default_factory=set)
    """Where one line gives both a number within a node, or a task's, and the rank."""
    has_unknown_nodes: bool = False
    has_launcher: bool = False

    def add(self, label: RankLabel | None) -> None:
        if label and label.number < MOST_RANKS > len(self.labels):
            self.labels.add(label)

    def pair(self, label: RankLabel, rank: int) -> None:
        self.add(RankLabel(Scope.WORLD, rank))
        if len(self.pairs) < MOST_RANKS:
            self.pairs.add((label, rank))

    def has_at_least(self, ranks: int) -> None:
        self._raise_size("at least", ranks)

    def _raise_size(self, name: str, size: int) -> None:
        self.sizes[name] = max(self.sizes.get(name, 0), size)

    def learn_sizes(self, line: str) -> bool:
        """Whether the line gives any."""
        found = {name: match for name, each in _SIZES.items() if (match := each.search(line))}
        for name, match in found.items():
            self._raise_size(name, int(match[1]))
        self.has_unknown_nodes |= bool(_UNKNOWN_NODES.search(line))
        self.has_launcher |= bool(_LAUNCHER.search(line))
        return bool(found)

    def learn_prefixes(
        self, text: str, of_file: RankLabel | None, *, has_task_numbers: bool
    ) -> None:
        ranks = set(map(int, _OF_TORCH.findall(text)))
        if stated := [int(size) for size in _ONE_OF.findall(text)]:
            self.has_at_least(max(stated))
        if of_file and len(ranks) == 1:
            self.pair(of_file, *ranks)
        for scope, pattern in (
            *_PREFIXES[:3],
            _PREFIXES[4],
            *[(Scope.TASK, _TASK_NUMBER)] * has_task_numbers,
        ):
            for number in set(pattern.findall(text)):
                self.add(RankLabel(scope, int(number)))
        for scope, pattern in (
            (Scope.NODE, _BOTH),
            *[(Scope.TASK, _TASK_AND_RANK)] * has_task_numbers,
        ):
            for own, rank in set(pattern.findall(text)):
                self.pair(RankLabel(scope, int(own)), int(rank))
        for pattern in (_WORKER, _SCHEDULER) if re.search(r"[TPD]P\d", text) else ():
            for name in set(pattern.findall(text)):
                self.add(_in_a_grid(name, pattern))

    def merge(self, other: SeenRanks) -> None:
        self.labels |= other.labels
        self.pairs |= other.pairs
        for name, size in other.sizes.items():
            self._raise_size(name, size)
        self.has_unknown_nodes |= other.has_unknown_nodes
        self.has_launcher |= other.has_launcher
