"""How long to wait for the other ranks, once one is in trouble."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto

from pytest_cudarepro._isolation.protocol import stacks
from pytest_cudarepro._isolation.protocol.outcome import RankOutcome

GRACE_SECONDS = 1.0


class StopReason(Enum):
    FAILURE = auto()
    """It fails the test, whatever the others do."""
    EXCUSED = auto()
    """A skip, an xfail, a rejected example or a repro's bug. It must not cover another failure."""
    TIMED_OUT = auto()
    """It waited in vain for a peer, which may be about to say why."""
    LOST_A_PEER = auto()
    """A peer has closed its connections, and is likely to be on its way to an error."""


Weigh = Callable[[RankOutcome], StopReason]
_SECONDS_FOR_THE_CAUSE = {StopReason.TIMED_OUT: 2.0, StopReason.LOST_A_PEER: 30.0}
_FIRST_LOOK_SECONDS = 0.05


class PeerDeadline:
    """Follows one step. Its clock can be made to stand, as for a debugger."""

    def __init__(self, now: float, seconds: float, grace: float) -> None:
        self.next_look = math.inf
        self._deadline = now + seconds
        self._seconds = seconds
        self._grace = grace
        self._since: dict[StopReason, float] = {}
        self._standstill: tuple[object, float] = None, now

    @property
    def is_excusing(self) -> bool:
        return StopReason.EXCUSED in self._since and StopReason.FAILURE not in self._since

    @property
    def would_be_a_timeout(self) -> bool:
        return self.is_excusing or not self._since

    @property
    def limit(self) -> float:
        if StopReason.FAILURE in self._since:
            return self._since[StopReason.FAILURE] + self._grace
        if self.would_be_a_timeout:
            return max([self._deadline, *(at + self._grace for at in self._since.values())])
        return max(
            min(at + _SECONDS_FOR_THE_CAUSE[trouble], max(self._deadline, at + 5 * GRACE_SECONDS))
            for trouble, at in self._since.items()
        )

    def seconds_used(self, now: float) -> float:
        return self._seconds - (self._deadline - now)

    def note(self, trouble: StopReason, at: float) -> None:
        if not self._since:
            self.next_look = at + _FIRST_LOOK_SECONDS
        self._since.setdefault(trouble, at)
        if StopReason.FAILURE in self._since:
            self.next_look = math.inf

    def stand_still(self, seconds: float) -> None:
        self._deadline += seconds
        self._since = {trouble: at + seconds for trouble, at in self._since.items()}

    def only_wait(self, stuck: Sequence[RankOutcome], now: float) -> bool:
        """Whether these ranks have stood in the same collectives for long enough to give up."""
        seen = [each.snapshot for each in stuck]
        if seen != self._standstill[0]:
            self._standstill = seen, now
        self.next_look = now + min(max(now - min(self._since.values()), _FIRST_LOOK_SECONDS), 0.25)
        # Several may be busy with each other, and one outside a blocking call with its own work.
        is_blocked = len(stuck) == 1 and stacks.collective_on_stack(stuck[0].stacks)
        enough = self._grace if is_blocked else GRACE_SECONDS
        return all(map(stacks.waits_for_a_peer, stuck)) and now - self._standstill[1] >= enough
