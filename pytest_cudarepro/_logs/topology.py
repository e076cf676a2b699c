"""How large a job is, and which of its ranks a label stands for."""

from __future__ import annotations

from pytest_cudarepro._facts.members import MOST_RANKS
from pytest_cudarepro._logs.labels import RankLabel, Scope
from pytest_cudarepro._logs.seen_ranks import SeenRanks

_USUAL_RANKS_OF_A_NODE = 8


class Topology:
    """The layout of a job, as far as its logs show it.

    It is made once all logs are read, because a late line can change what an early label means.
    Where the logs leave a rank or a size open, the answer is None.
    """

    def __init__(self, seen_ranks: SeenRanks) -> None:
        self._sizes = seen_ranks.sizes
        self._has_unknown_nodes = seen_ranks.has_unknown_nodes
        self._labels: dict[Scope, list[RankLabel]] = {scope: [] for scope in Scope}
        for label in seen_ranks.labels:
            self._labels[label.scope].append(label)

        self._paired_ranks: dict[RankLabel, set[int]] = {}
        self._first_ranks_of_nodes: dict[str, set[int]] = {}
        self._shifted_scopes: set[Scope] = set()
        """Those in which some label's number is not its rank."""
        for label, rank in seen_ranks.pairs:
            self._note_pair(label, rank)

        self.has_several_nodes = self._shows_several_nodes()
        self._tasks_are_ranks = not (seen_ranks.has_launcher or Scope.TASK in self._shifted_scopes)
        self._workers_are_ranks = self._counts_through_replicas()
        self._tensor_size, self._stages = self._shape_of_grid()

        self.seen: set[int] = set()
        """The ranks that have printed something."""
        for label in seen_ranks.labels:
            seen_rank = self.rank_of(label)
            if seen_rank is not None:
                self.seen.add(seen_rank)

    @property
    def size(self) -> int | None:
        """The size of the world, if the log states it."""
        sizes = self._sizes
        stated = [sizes.get("world", 0)]
        if "nodes" in sizes or not self._has_unknown_nodes:
            stated.append(sizes.get("per node", 0) * sizes.get("nodes", 1))
        workers = sizes.get("tensor", 0) * sizes.get("pipeline", 1)
        if workers > 1:
            stated.append(workers)
        return max((size for size in stated if 0 < size <= MOST_RANKS), default=None)

    @property
    def least_size(self) -> int:
        """The world has at least this many ranks."""
        bounds = [
            self._sizes.get("per node", 0),
            self._sizes.get("at least", 0),
            max(self.seen, default=-1) + 1,
        ]
        if "peers" in self._sizes:
            bounds.append(self._sizes["peers"] + 1)
        if self.size is not None:
            bounds.append(self.size)
        return min(max(bounds), MOST_RANKS)

    def rank_of(self, label: RankLabel | None) -> int | None:
        if label is None:
            return None
        if label.scope is Scope.WORLD:
            return label.number
        if label in self._paired_ranks:
            return _the_only(self._paired_ranks[label])
        if label.scope is Scope.NODE:
            return self._rank_in_a_node(label)
        if label.scope is Scope.GRID:
            return self._rank_in_the_grid(label)
        if label.scope is Scope.TASK and self._tasks_are_ranks:
            return label.number
        if label.scope is Scope.ENGINE and not self._engines_have_workers():
            return label.number
        return None

    def _rank_in_a_node(self, label: RankLabel) -> int | None:
        first_rank = _the_only(self._first_ranks_of_nodes.get(label.node, set()))
        if first_rank is not None:
            return first_rank + label.number
        if self.has_several_nodes:
            return None
        return label.number

    def _rank_in_the_grid(self, label: RankLabel) -> int | None:
        is_in_first_group = label.replica == 0 and label.stage == 0
        if self._workers_are_ranks or is_in_first_group:
            return label.number
        if self._tensor_size is None:
            return None
        groups_before = label.replica * self._stages + label.stage
        return groups_before * self._tensor_size + label.number

    def _engines_have_workers(self) -> bool:
        if self._labels[Scope.GRID] or self._labels[Scope.WORLD]:
            return True
        return self._sizes.get("tensor", 1) > 1

    def _note_pair(self, label: RankLabel, rank: int) -> None:
        self._paired_ranks.setdefault(label, set()).add(rank)
        if label.scope is Scope.NODE and label.node:
            self._first_ranks_of_nodes.setdefault(label.node, set()).add(rank - label.number)
        if rank != label.number:
            self._shifted_scopes.add(label.scope)

    def _shows_several_nodes(self) -> bool:
        sizes = self._sizes
        if Scope.NODE in self._shifted_scopes or sizes.get("nodes", 1) > 1:
            return True
        if self._has_unknown_nodes and "nodes" not in sizes:
            return True
        folders = {label.node for label in self._labels[Scope.NODE] if label.node}
        if len(folders) > 1:
            return True

        ranks = [label.number for label in self._labels[Scope.WORLD]]
        world_size = sizes.get("world", 0)
        if "per node" in sizes:
            least_size = max(world_size, max(ranks, default=-1) + 1)
            return 0 < sizes["per node"] < least_size
        lowest_rank = min(ranks, default=0)
        return lowest_rank >= _USUAL_RANKS_OF_A_NODE or world_size > _USUAL_RANKS_OF_A_NODE

    def _counts_through_replicas(self) -> bool:
        """With data-parallel attention, SGLang counts its ranks through all replicas."""
        workers = self._labels[Scope.GRID]
        for worker in workers:
            if not worker.is_of_sglang or worker.number < worker.replica or worker.stage > 0:
                return False
        return len({worker.number for worker in workers}) == len(workers)

    def _shape_of_grid(self) -> tuple[int | None, int]:
        """The tensor-parallel size, if it is stated or all workers are seen, and the stages."""
        workers = self._labels[Scope.GRID]
        seen_width = max((worker.number for worker in workers), default=0) + 1
        seen_replicas = max((worker.replica for worker in workers), default=0) + 1
        seen_stages = max((worker.stage for worker in workers), default=0) + 1
        stages = max(seen_stages, self._sizes.get("pipeline", 1))
        if self._sizes.get("tensor"):
            return self._sizes["tensor"], stages
        if len(workers) == seen_width * seen_replicas * seen_stages:
            return seen_width, stages
        return None, stages


def _the_only(numbers: set[int]) -> int | None:
    if len(numbers) != 1:
        return None
    return next(iter(numbers))
