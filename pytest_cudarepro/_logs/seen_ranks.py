"""What a log shows of its job's ranks: their labels, and the sizes that it states."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from pytest_cudarepro._facts.members import MOST_RANKS
from pytest_cudarepro._logs.actors import Actor, pids_and_ranks_in
from pytest_cudarepro._logs.labels import RankLabel, Scope, labels_in, pairs_in, ranks_in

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
"""A line that states a size has one of these."""

_BEFORE_A_SIZE = {
    "world": (
        r"(?:\bnranks|(?<!local_)(?<!local )world[_ -]size(?: \.+)?|--num_processes"
        r"|\bnum processes|member: \d+/|mpirun .{0,200}-np?|clients\. \d+/)"
    ),
    # Each task may be a launcher, and each number a node's or a group's.
    "at least": r"(?:ntasks|srun .{0,200}-n|--num_gpus|starting with|barrier_key\S+ with)",
    "peers": r"connected peer ranks",
    "per node": r"(?:--nproc[_-]per[_-]node|local_world_size)",
    "nodes": r"(?:\bnnodes|--num_machines|--num_nodes)",
    "tensor": r"\b(?:tensor[_-]parallel[_-]size|tp[_-]size)",
    "pipeline": r"\b(?:pipeline[_-]parallel[_-]size|pp[_-]size)",
}
_SIZE = r"(?:[\"']| is)? ?[=:]? ?(\d{1,6})\b(?!:\d)"
_SIZES = {name: re.compile(words + _SIZE, re.IGNORECASE) for name, words in _BEFORE_A_SIZE.items()}
_ONE_OF = re.compile(
    r"(?<!(?i:lora).)(?:[Rr]ank|[Ww]orker):? \d{1,6}(?: of | out of | ?/ ?)(\d{1,6})\b"
)
_UNKNOWN_NODES = re.compile(r"--nnodes[= ](?:\D|\d+:)|node[_-]rank[= ][1-9$]")
_LAUNCHER = re.compile(
    r"torch[./]distributed[./](?:elastic|run|launch)|torchrun|launch\.py:|accelerate launch"
    r"|deepspeed(?: --|\.launcher)"
)


@dataclass(kw_only=True)
class SeenRanks:
    """What one run shows of its ranks. It only grows, and `Topology` draws the conclusions."""

    labels: set[RankLabel] = field(default_factory=set)
    sizes: dict[str, int] = field(default_factory=dict)
    """The largest that is stated of each sort, by the names of `_BEFORE_A_SIZE`."""
    pairs: set[tuple[RankLabel, int]] = field(default_factory=set)
    """Where one line gives both a number within a node, or a task's, and the rank."""
    of_actors: set[tuple[str, int]] = field(default_factory=set)
    """The id of each of Ray's actors, with each rank that has printed in its output."""
    has_unknown_nodes: bool = False
    has_launcher: bool = False

    def add(self, label: RankLabel | None) -> None:
        if label is None:
            return
        if label.number < MOST_RANKS and len(self.labels) < MOST_RANKS:
            self.labels.add(label)

    def pair(self, label: RankLabel, rank: int) -> None:
        self.add(RankLabel(Scope.WORLD, rank))
        if len(self.pairs) < MOST_RANKS:
            self.pairs.add((label, rank))

    def has_at_least(self, ranks: int) -> None:
        self._raise_size("at least", ranks)

    def learn_sizes(self, line: str) -> bool:
        """Note the sizes that the line states, and return whether it states any."""
        states_a_size = False
        for name, pattern in _SIZES.items():
            found = pattern.search(line)
            if found:
                self._raise_size(name, int(found[1]))
                states_a_size = True
        if _UNKNOWN_NODES.search(line):
            self.has_unknown_nodes = True
        if _LAUNCHER.search(line):
            self.has_launcher = True
        return states_a_size

    def learn_prefixes(
        self, text: str, of_file: RankLabel | None, *, has_task_numbers: bool
    ) -> None:
        """Note every process that has printed a part of the text."""
        for size in _ONE_OF.findall(text):
            self.has_at_least(int(size))
        ranks = ranks_in(text)
        if of_file and len(ranks) == 1:
            self.pair(of_file, ranks.pop())
        for label in labels_in(text, has_task_numbers=has_task_numbers):
            self.add(label)
        for label, rank in pairs_in(text, has_task_numbers=has_task_numbers):
            self.pair(label, rank)

    def learn_actors(self, text: str, of_file: Actor | None) -> None:
        """Note which ranks have printed a part of the text as which actors."""
        self.of_actors.update(pids_and_ranks_in(text))
        if of_file:
            self.of_actors.update((of_file.pid, rank) for rank in ranks_in(text))

    def rank_of(self, actor: Actor) -> int | None:
        """The actor's rank, unless its output shows none, or those of several subprocesses."""
        ranks = [rank for pid, rank in self.of_actors if pid == actor.pid]
        if len(ranks) != 1:
            return None
        return ranks[0]

    def merge(self, other: SeenRanks) -> None:
        self.labels |= other.labels
        self.pairs |= other.pairs
        self.of_actors |= other.of_actors
        for name, size in other.sizes.items():
            self._raise_size(name, size)
        self.has_unknown_nodes |= other.has_unknown_nodes
        self.has_launcher |= other.has_launcher

    def _raise_size(self, name: str, size: int) -> None:
        self.sizes[name] = max(self.sizes.get(name, 0), size)
