"""Who has used which bytes, and which two uses nothing orders. This needs no torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pytest_cudarepro._inprocess.sanitizers import spans
from pytest_cudarepro._inprocess.sanitizers.extents import ALL, SOME
from pytest_cudarepro._inprocess.sanitizers.sites import Site
from pytest_cudarepro._inprocess.sanitizers.spans import Span
from pytest_cudarepro._inprocess.sanitizers.streams.order import Actor

Sort = Literal["stream", "collective", "pinned", "reuse", "new-block", "graph"]
_MOST_TOUCHES = 512
"""Of one block by one actor. Forgetting the older half can only hide a race."""
_MOST_REMEMBERED = 16384
"""Of freed blocks, and of blocks that torch's allocator has not made."""
_MOST_GRAVES = 256


@dataclass(slots=True)
class Work:
    """One op, kernel or collective, as one actor runs it."""

    actor: Actor
    tick: int
    op: str
    site: Site
    is_a_collective: bool = False


Touch = tuple[Span, bool, int]
"""What a work does to a block: the bytes, whether it writes them, and the extent."""


class Use(NamedTuple):
    """The two together. Making one for each tensor would be slow, so only a suspect gets one."""

    work: Work
    span: Span
    writes: bool
    extent: int


@dataclass(frozen=True, kw_only=True)
class Race:
    sort: Sort
    earlier: Use
    later: Use
    is_certain: bool
    freed_at: Site | None = None


Touches = dict[Touch, Work]
"""One actor's last work for each sort of touch."""


class Block:
    """One allocation, and what each actor has done to it that may not be over."""

    # Most blocks never change these, and a job makes one for each op.
    end = 0
    """It is known only for a block on the host."""
    is_on_the_host = False
    is_of_a_graph = False
    recorded: tuple[Actor, ...] = ()
    """The streams for which the allocator will wait before it hands the block out again."""
    freed_at: Site | None = None
    tenant: _Tenant | None = None
    owners_tick = 0
    """That of the owner's last work."""
    of_others: dict[Actor, tuple[int, Touches]] | None = None
    """With the tick of each one's last work."""

    def __init__(self, start: int, owner: Actor | None = None) -> None:
        self.start = start
        self.owner = owner
        """The stream that has allocated it. Only that one can get it again."""
        self.of_owner: Touches = {}

    def add(self, work: Work, touch: Touch) -> None:
        if work.actor is self.owner:
            touches, self.owners_tick = self.of_owner, work.tick
        else:
            of_others = self.of_others = self.of_others or {}
            _, touches = of_others.get(work.actor, (0, {}))
            of_others[work.actor] = work.tick, touches
        touches[touch] = work
        if len(touches) > _MOST_TOUCHES:
            for old, _ in _last_first(touches)[_MOST_TOUCHES // 2 :]:
                touches.pop(old, None)

    def unordered(self, actor: Actor) -> list[Use]:
        """The uses that may still be running when the actor's next work starts, the last first."""
        uses = []
        for other, last_tick, touches in self._users():
            if not actor.comes_after(other, last_tick):
                uses += _unordered(touches, actor)
        return uses

    @property
    def is_at_rest(self) -> bool:
        return not self._users()

    def _users(self) -> list[tuple[Actor, int, Touches]]:
        """Those whose last work the host has not seen end. The others are forgotten."""
        users = []
        if self.owner and self.owners_tick > self.owner.seen_by_the_host:
            users.append((self.owner, self.owners_tick, self.of_owner))
        of_others = self.of_others or {}
        for actor, (last_tick, touches) in list(of_others.items()):
            if last_tick > actor.seen_by_the_host:
                users.append((actor, last_tick, touches))
            else:
                of_others.pop(actor, None)
        return users


def _last_first(touches: Touches) -> list[tuple[Touch, Work]]:
    return sorted(touches.copy().items(), key=lambda pair: -pair[1].tick)


def _unordered(touches: Touches, actor: Actor) -> list[Use]:
    uses = []
    for touch, work in _last_first(touches):
        if actor.comes_after(work.actor, work.tick):
            break
        uses.append(Use(work, *touch))
    return uses


_Tenant = tuple[Actor, Touches, Site]
"""The owner of the tensor that was in a block before, its uses, and where that was freed."""


class Memory:
    """The blocks of one process's GPUs.

    `races_of` judges a touch by the order before its op, which may itself synchronize, and
    `Block.add` notes it.

    A block that is freed while another stream than its owner may still use it becomes a *suspect*.
    Unless the allocator then holds it back, it is a *grave*, on which no write may come too early.
    The free itself is no race, since waiting after it is correct.
    """

    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        self.suspects: list[Block] = []
        self._graves: list[Block] = []
        self._tenants: dict[int, _Tenant] = {}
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

    def add_if_alone(self, start: int, work: Work, touch: Touch) -> bool:
        """Note the touch, if a block starts there that only its owner uses. That is so for most."""
        block = self.blocks.get(start)
        if block is None or block.owner is not work.actor or block.of_others or self._graves:
            return False
        if len(block.of_owner) >= _MOST_TOUCHES:
            return False
        block.of_owner[touch], block.owners_tick = work, work.tick
        return True

    def races_of(self, block: Block, work: Work, touch: Touch, seen_from: Actor) -> list[Race]:
        """`seen_from` is the work's actor, or the one that hands it to a thread of gloo's."""
        use = Use(work, *touch)
        races = []
        for earlier in block.unordered(seen_from):
            if earlier.writes or use.writes:
                races += _race(_sort_of(earlier, block), earlier, use)
        if use.writes and not block.is_on_the_host:
            races += _races_with_the_tenant(block, use, seen_from)
            races += self._races_with_the_dead(use, seen_from)
        return races

    def allocate(self, start: int, owner: Actor) -> Block:
        if self.suspects:  # it is too late to ask the allocator about them, so they are forgiven
            self.suspects = []
        block = self.blocks[start] = Block(start, owner)
        tenant = self._tenants.pop(start, None)
        if tenant and tenant[0] is owner:
            block.tenant = tenant
        return block

    def free(self, start: int, site: Site) -> None:
        block = self.blocks.pop(start, None)
        if block is None:
            return
        owner, block.freed_at = block.owner, site
        if owner is None:
            return
        tenant = (owner, block.of_owner, site) if block.of_owner else block.tenant
        if tenant:
            if len(self._tenants) > _MOST_REMEMBERED:
                self._tenants.clear()
            self._tenants[start] = tenant
        if block.of_others:
            self._suspect(block, owner, block.of_others)

    def bury(self, is_free: Callable[[int], bool]) -> None:
        """Settle the suspects. `is_free` says whether the allocator may hand an address out."""
        suspects, self.suspects = self.suspects, []
        self._graves += [block for block in suspects if is_free(block.start)]
        del self._graves[:-_MOST_GRAVES]

    def forget_the_freed(self) -> None:
        """They have gone back to CUDA, which waits for the whole device before it takes one."""
        self.suspects, self._graves, self._tenants = [], [], {}

    def _suspect(
        self, block: Block, owner: Actor, of_others: dict[Actor, tuple[int, Touches]]
    ) -> None:
        for actor, (last_tick, touches) in list(of_others.items()):
            # A process group keeps or records its own tensors.
            kept = {touch: work for touch, work in touches.items() if not work.is_a_collective}
            of_others[actor] = last_tick, {} if actor in block.recorded else kept
        if block.unordered(owner):
            self.suspects.append(block)

    def _races_with_the_dead(self, use: Use, seen_from: Actor) -> list[Race]:
        races = []
        graves = []
        for grave in self._graves:
            assert grave.owner is not None
            unfinished = grave.unordered(grave.owner)
            if unfinished:
                graves.append(grave)
            for earlier in unfinished:
                if not seen_from.comes_after(earlier.work.actor, earlier.work.tick):
                    races += _race("reuse", earlier, use, grave.freed_at)
        self._graves = graves
        return races


def _races_with_the_tenant(block: Block, use: Use, seen_from: Actor) -> list[Race]:
    if block.tenant is None or seen_from is block.owner:
        return []
    _, touches, freed_at = block.tenant
    for earlier in _unordered(touches, seen_from):
        if races := _race("new-block", earlier, use, freed_at):
            return races
    return []


def _sort_of(earlier: Use, block: Block) -> Sort:
    if earlier.work.is_a_collective:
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
