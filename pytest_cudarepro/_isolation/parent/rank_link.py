"""What a `RankSet` needs of its ranks. None of it assumes a descriptor or a pid."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Protocol

from pytest_cudarepro._isolation.parent.outcome import Evidence, RankOutcome
from pytest_cudarepro._isolation.protocol.messages import Snapshot


class RankStage(Enum):
    FORKED = auto()
    """It waits to be told which rank it is."""
    RUNNING = auto()
    CONNECTING = auto()
    """NCCL is connecting in set-up, which does not count as the test's time."""
    DISMISSED = auto()
    """Its end has been seen or ordered, and is no news."""


class RankLink(Protocol):
    """The parent's end of one rank, on this machine or on another."""

    @property
    def index(self) -> int: ...

    @property
    def state(self) -> RankStage: ...

    @property
    def is_running(self) -> bool: ...

    @property
    def has_replied(self) -> bool:
        """Whether it has answered its last order."""

    @property
    def snapshot(self) -> Snapshot | None:
        """Its answer to the last `inspect`."""

    @property
    def alarm_at(self) -> float:
        """When torch's watchdog last said that a collective had timed out."""

    @property
    def stack_bytes(self) -> int:
        """How much has arrived of the dump that `dump_stacks` asked for."""

    def order(self, message: object) -> None:
        """Send the order for its next step, and forget its answer to the last."""

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None: ...

    def poll(self) -> Iterator[object]:
        """Take in its messages, and give those that ask something of the parent."""

    def inspect(self, *, with_frames: bool) -> None: ...

    def dump_stacks(self) -> None: ...

    def kill(self) -> None: ...

    def dismiss(self) -> None: ...

    def may_yet_abort(self) -> bool: ...

    def outcome(self, *, leaving: bool = False) -> RankOutcome: ...

    def evidence(self) -> Evidence: ...

    def take_output(self) -> dict[str, str]:
        """What it has printed on each stream, unless that has been shown live."""


class Hosts(Protocol):
    """Where the ranks of one set run."""

    @property
    def ranks(self) -> Sequence[RankLink]: ...

    @property
    def pids(self) -> dict[int, int]:
        """For each rank on this machine, the process that its neighbours can watch."""

    def wait(self, seconds: float) -> None:
        """Wait for news, and hand it to the ranks in the order in which it happened."""

    def close(self) -> None:
        """Return once the ranks, and all that they started, are gone."""
