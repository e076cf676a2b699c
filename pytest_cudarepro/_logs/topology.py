"""Which rank of the job a label stands for."""

from __future__ import annotations

from pytest_cudarepro._logs.labels import MOST_RANKS, SGLANG, RankLabel, Scope, SeenRanks

_USUAL_RANKS_OF_A_NODE = 8


class Topology:
    """The ranks for which the labels of a whole seen_ranks stand."""

    def __init__(self, seen_ranks: SeenRanks) -> None:
        self._seen_ranks, sizes = seen_ranks, seen_ranks.sizes
        self._by_scope = {
            scope: [c for c in seen_ranks.labels if c.scope is scope] for scope in Scope
        }
        self._paired: dict[RankLabel, set[int]] = {}
        self._offsets: dict[tuple[Scope, str], set[int]] = {}
        for label, rank in seen_ranks.pairs:
            self._paired.setdefault(label, set()).add(rank)
            self._offsets.setdefault((label.scope, label.node), set()).add(rank - label.number)
        shifted = {scope for (scope, _), offsets in self._offsets.items() if offsets != {0}}
        world = [label.number for label in self._by_scope[Scope.WORLD]]
        is_beyond_a_node = (
            max(min(world, default=0) + 1, sizes.get("world", 0)) > _USUAL_RANKS_OF_A_NODE
        )
        self.has_several_nodes = (
            Scope.NODE in shifted
            or sizes.get("nodes", 1 + seen_ranks.has_unknown_nodes) > 1
            or len({label.node for label in self._by_scope[Scope.NODE] if label.node}) > 1
            or 0 < sizes.get("per node", 0) < max(sizes.get("world", 0), *(n + 1 for n in world), 0)
            or (is_beyond_a_node and "per node" not in sizes)
        )
        self._tasks_are_ranks = not (seen_ranks.has_launcher or Scope.TASK in shifted)
        self._grid = self._shape_of_grid()
        # With data-parallel attention, SGLang counts its ranks through all replicas.
        workers = self._by_scope[Scope.GRID]
        self._counts_through = len({each.number for each in workers}) == len(workers) and all(
            each.node == SGLANG and each.number >= each.replica and not each.stage
            for each in workers
        )
        self.seen = {each for each in map(self.rank_of, seen_ranks.labels) if each is not None}

    @property
    def size(self) -> int | None:
        """As the log states it."""
        sizes = self._seen_ranks.sizes
        is_known = "nodes" in sizes or not self._seen_ranks.has_unknown_nodes
        launched = sizes.get("per node", 0) * sizes.get("nodes", 1) * is_known
        grid = sizes.get("tensor", 0) * sizes.get("pipeline", 1)
        stated = sizes.get("world", 0), launched, grid * (grid > 1)
        return max(size * (size <= MOST_RANKS) for size in stated) or None

    @property
    def least_size(self) -> int:
        sizes = self._seen_ranks.sizes
        least = sizes.get("per node", 0), sizes.get("at least", 0), sizes.get("peers", -1) + 1
        return min(max(self.size or 0, *least, max(self.seen, default=-1) + 1), MOST_RANKS)

    @property
    def may_be_larger(self) -> bool:
        """Whether it has nodes of which the log does not say how many."""
        return self._seen_ranks.has_unknown_nodes and self.size is None

    def rank_of(self, label: RankLabel | None) -> int | None:
        if label is None or label.scope is Scope.WORLD:
            return label and label.number
        if paired := self._paired.get(label):
            return next(iter(paired)) if len(paired) == 1 else None
        if label.scope is Scope.NODE:
            offsets = self._offsets.get((Scope.NODE, label.node), set())
            if label.node and len(offsets) == 1:
                return label.number + next(iter(offsets))
            return None if self.has_several_nodes else label.number
        if label.scope is Scope.TASK:
            return label.number if self._tasks_are_ranks else None
        if label.scope is Scope.ENGINE:
            has_workers = self._by_scope[Scope.GRID] or self._by_scope[Scope.WORLD]
            return (
                None if has_workers or self._seen_ranks.sizes.get("tensor", 1) > 1 else label.number
            )
        if self._counts_through or not (label.replica or label.stage):
            return label.number
        width, stages = self._grid
        return width and (label.replica * stages + label.stage) * width + label.number

    def _shape_of_grid(self) -> tuple[int | None, int]:
        """The tensor-parallel size, if it is stated or all workers are seen, and the stages."""
        workers, sizes = self._by_scope[Scope.GRID], self._seen_ranks.sizes
        width, replicas, stages = (
            max((getattr(each, axis) for each in workers), default=0) + 1
            for axis in ("number", "replica", "stage")
        )
        is_whole = len(workers) == width * replicas * stages
        stated = sizes.get("tensor")
        return stated or (width if is_whole else None), max(stages, sizes.get("pipeline", 1))
