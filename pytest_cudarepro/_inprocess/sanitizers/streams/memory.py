"""Who has used which bytes, and which two uses nothing orders. This needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from pytest_cudarepro._inprocess.sanitizers import spans
from pytest_cudarepro._inprocess.sanitizers.extents import ALL, SOME
from pytest_cudarepro._inprocess.sanitizers.sites import Site
from pytest_cudarepro._inprocess.sanitizers.spans import Span
from pytest_cudarepro._inprocess.sanitizers.streams.order import Actor

Sort = Literal["stream", "collective", "pinned", "reuse", "new-block", "graph"]
_MOST_USES = 512
"""Of one block by one actor. Forgetting the older half can only hide a race."""
_MOST_REMEMBERED = 16384
"""Of freed blocks, and of blocks that torch's allocator has not made."""
_MOST_GRAVES = 256


@dataclass(slots=True)
class Use:
    actor: Actor
    tick: int
    span: Span
    writes: bool
    extent: int
    op: str
    site: Site
    is_a_collective: bool = False


@dataclass(frozen=True, kw_only=True)
class Race:
    sort: Sort
    earlier: Use
    later: Use
    is_certain: bool
    freed_at: Site | None = None


class Block:
    """One allocation, with each actor's last use of each span."""

    __slots__ = (
        *("end", "freed_at", "is_of_a_graph", "is_on_the_host", "last", "owner", "recorded"),
        *("start", "tenant", "uses"),
    )

    def __init__(self, start: int, owner: Actor | None = None) -> None:
        self.start = start
        self.end = start
        """It is known only for a block on the host."""
        self.owner = owner
        """The stream that has allocated it. Only that one can get it again."""
        self.uses: dict[Actor, dict[object, Use]] = {}
        self.last: dict[Actor, Use] = {}
        self.recorded: tuple[Actor, ...] = ()
        """The streams for which the allocator will wait before it hands the block out again."""
        self.tenant: tuple[Use, Site] | None = None
        """The owner's last use of the tensor that was here before, and where that was freed."""
        self.freed_at: Site | None = None
        self.is_on_the_host = False
        self.is_of_a_graph = False

    def add(self, use: Use) -> None:
        uses = self.uses.get(use.actor)
        if uses is None:
            uses = self.uses[use.actor] = {}
        elif len(uses) > _MOST_USES:
            by_age = sorted(uses.copy().items(), key=lambda pair: pair[1].tick)
            uses = self.uses[use.actor] = dict(by_age[_MOST_USES // 2 :])
        uses[use.span, use.writes, use.extent] = self.last[use.actor] = use

    def unordered(self, actor: Actor) -> Iterator[Use]:
        """The uses that may still be running when the actor's next work starts."""
        for other, last in list(self.last.items()):
            if last.tick <= other.seen_by_the_host:
                self.last.pop(other, None)
                self.uses.pop(other, None)
            elif not actor.comes_after(other, last.tick):
                for use in list(self.uses.get(other, {}).values()):
                    if not actor.comes_after(other, use.tick):
                        yield use

    @property
    def is_at_rest(self) -> bool:
        return all(use.tick <= actor.seen_by_the_host for actor, use in list(self.last.items()))


class Memory:
    """The blocks of one process's GPUs.

    A use takes two calls. `races_of` judges it by the order before its op, which may itself
    synchronize, and `Block.add` notes it once the op has run.

    A block that is freed while another stream than its owner may still use it becomes a *suspect*.
    Unless the allocator then holds it back, it is a *grave*, on which no write may come too early.
    The free itself is no race, since waiting after it is correct.
    """

    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        self.suspects: list[Block] = []
        self._graves: list[Block] = []
        self._tenants: dict[int, tuple[Use, Site]] = {}
        self._foreign_blocks = 0

    def block_at(self, start: int) -> Block:
        block = self.blocks.get(start)
        if block is None:  # as from DLPack, or from another process
            self._foreign_blocks += 1
            if self._foreign_blocks > _MOST_REMEMBERED:
                self._foreign_blocks = 0
                self.blocks = {at: one for at, one in self.blocks.copy().items() if one.owner}
            block = self.blocks[start] = Block(start)
        return block

    def races_of(self, block: Block, use: Use, seen_from: Actor) -> list[Race]:
        """`seen_from` is the use's actor, or the one that hands it to a thread of gloo's."""
        races = []
        if block.last and (len(block.last) > 1 or seen_from not in block.last):
            for earlier in block.unordered(seen_from):
                if earlier.writes or use.writes:
                    races += _race(_sort_of(earlier, block), earlier, use)
        if use.writes and not block.is_on_the_host:
            if block.tenant and seen_from is not block.owner:
                earlier, freed_at = block.tenant
                if not seen_from.comes_after(earlier.actor, earlier.tick):
                    races += _race("new-block", earlier, use, freed_at)
            if self._graves:
                races += self._races_with_the_dead(use, seen_from)
        return races

    def allocate(self, start: int, owner: Actor) -> Block:
        # It is too late to ask the allocator about these, so they are forgiven.
        self.suspects.clear()
        block = self.blocks[start] = Block(start, owner)
        tenant = self._tenants.pop(start, None)
        if tenant and tenant[0].actor is owner:
            block.tenant = tenant
        return block

    def free(self, start: int, site: Callable[[], Site]) -> None:
        block = self.blocks.pop(start, None)
        if block is None:
            return
        owner = block.owner
        block.freed_at = site()
        if owner is None:
            return
        last = block.last.get(owner)
        if tenant := (last, block.freed_at) if last else block.tenant:
            if len(self._tenants) > _MOST_REMEMBERED:
                self._tenants.clear()
            self._tenants[start] = tenant
        if len(block.last) > (last is not None):
            self._suspect(block, owner)

    def bury(self, is_free: Callable[[int], bool]) -> None:
        """Settle the suspects. `is_free` says whether the allocator may hand an address out."""
        suspects, self.suspects = self.suspects, []
        self._graves += [block for block in suspects if is_free(block.start)]
        del self._graves[:-_MOST_GRAVES]

    def forget_the_freed(self) -> None:
        """They have gone back to CUDA, which waits for the whole device before it takes one."""
        self.suspects, self._graves, self._tenants = [], [], {}

    def _suspect(self, block: Block, owner: Actor) -> None:
        for actor, uses in list(block.uses.items()):
            # A process group keeps or records its own tensors.
            kept = {key: use for key, use in uses.items() if not use.is_a_collective}
            block.uses[actor] = {} if actor in block.recorded else kept
        if _has_any(block.unordered(owner)):
            self.suspects.append(block)

    def _races_with_the_dead(self, use: Use, seen_from: Actor) -> list[Race]:
        races = []
        graves = []
        for grave in self._graves:
            assert grave.owner is not None
            unfinished = list(grave.unordered(grave.owner))
            if unfinished:
                graves.append(grave)
            for earlier in unfinished:
                if not seen_from.comes_after(earlier.actor, earlier.tick):
                    races += _race("reuse", earlier, use, grave.freed_at)
        self._graves = graves
        return races


def _has_any(uses: Iterable[Use]) -> bool:
    return bool(list(islice(uses, 1)))


def _sort_of(earlier: Use, block: Block) -> Sort:
    if earlier.is_a_collective:
        return "collective"
    if block.is_on_the_host:
        return "pinned"
    return "stream"


def _race(sort: Sort, earlier: Use, later: Use, freed_at: Site | None = None) -> list[Race]:
    """It is empty if the two share no byte."""
    shares_a_byte = spans.overlap(earlier.span, later.span)
    if shares_a_byte is False:
        return []
    is_certain = bool(shares_a_byte) and (_must_meet(earlier, later) or _must_meet(later, earlier))
    return [Race(sort=sort, earlier=earlier, later=later, is_certain=is_certain, freed_at=freed_at)]


def _must_meet(whole: Use, other: Use) -> bool:
    if whole.extent != ALL:
        return False
    return other.extent == ALL or (other.extent == SOME and spans.covers(whole.span, other.span))
