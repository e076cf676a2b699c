"""Numbering calls, so that the judge can tell which of them have met."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple
from zlib import crc32

from pytest_cudarepro._compat.work_api import Group
from pytest_cudarepro._inprocess.listeners.base import SharedGroup, World
from pytest_cudarepro._inprocess.sanitizers.flight import Channel
from pytest_cudarepro._inprocess.sanitizers.tool import Part, Surroundings
from pytest_cudarepro._util.unpatched import os, time

_MOST_CHANNELS = 65536


class Pair(NamedTuple):
    """The two ends of a message, by their ranks in the group."""

    sender: int | None
    """None for a receive from any source."""
    receiver: int
    tag: int


class Channels(Part):
    """The worlds and shared groups that this process has joined, and its calls within them."""

    def __init__(self, surroundings: Surroundings) -> None:
        super().__init__(surroundings)
        self.after_fork()

    def after_fork(self) -> None:
        self.seat: dict[str, int] = {}
        """Its rank in its latest world, and that world's size."""
        self._joins = 0
        self._of_world: int | None = None
        self._of_shared: dict[str, int] = {}
        self._calls: Counter[Channel] = Counter()
        self._collectives: Counter[Channel] = Counter()
        self._unnumbered: set[tuple[Channel, int]] = set()

    def new_world(self, world: World) -> None:
        self.seat = {"rank": world.rank, "size": world.size}
        for calls in (self._calls, self._collectives):
            for channel in [channel for channel in calls if channel.join == self._of_world]:
                del calls[channel]
        self._of_world = self._join(world, group=None)

    def new_shared_group(self, group: SharedGroup) -> None:
        self._of_shared[group.id] = self._join(group, group=group.id)

    def of_group(self, group: Group) -> Channel | None:
        if group.id in self._of_shared:
            return Channel(self._of_shared[group.id], "shared")
        if group.members is None or self._of_world is None:
            return None
        # The groups that one split makes all have the same name.
        return Channel(self._of_world, f"{group.id} {crc32(repr(group.members).encode()):x}")

    def next_call(
        self, group: Group, backend: str, pair: Pair | None
    ) -> tuple[Channel | None, int]:
        whole = self.of_group(group)
        if whole is None or backend == "fake":
            return None, 0
        name = f"{whole.name} {backend}"
        if pair is None:
            self._collectives[whole] += 1
        else:
            # Whose message such a receive has taken is not known, and so neither is the next one's.
            if pair.sender is None:
                self._unnumbered.add((whole, pair.tag))
            if pair.receiver == group.rank and (whole, pair.tag) in self._unnumbered:
                return None, 0
            name += f" {pair.sender}>{pair.receiver} {pair.tag}"
        channel = Channel(whole.join, name)
        if len(self._calls) >= _MOST_CHANNELS and channel not in self._calls:
            return None, 0  # a job may use a new tag for each message
        self._calls[channel] += 1
        return channel, self._calls[channel]

    def take_back(self, channel: Channel) -> None:
        """The backend has refused the call, so no peer has seen it."""
        self._calls[channel] -= 1

    def collectives_in(self, whole: Channel) -> int:
        """A clock that the members of a group share, whatever else each of them does."""
        return self._collectives[whole]

    def _join(self, of: World | SharedGroup, *, group: str | None) -> int:
        self._joins += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")[:8]
        seat = {"index": self._joins, "at": time.time(), "rank": of.rank, "size": of.size}
        self.ledger.join({"is": "join", "place": f"{of.store} {group} {attempt}", **seat})
        return self._joins
