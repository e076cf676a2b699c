"""Carrying letters through torchrun's store, and noticing when a member falls silent."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._hardware.torchrun import Torchrun
from pytest_cudarepro._hosts import host_messages
from pytest_cudarepro._hosts.host_messages import Done, Envelope, GiveUp, Heartbeat, Letter
from pytest_cudarepro._isolation.protocol.outcome import HarnessError
from pytest_cudarepro._util.text import as_ranges, one_line
from pytest_cudarepro._util.unpatched import threading, time

LEADER = 0
_PART_BYTES = 1 << 20
"""The store refuses large values. A shorter part is the last of its letter."""
_MAX_PARTS = 256
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.05
_T = TypeVar("_T")


class HostLost(HarnessError):
    """No further test can run on several hosts."""


@dataclass
class Peer:
    member: int
    host: int
    heard_at: float = field(default_factory=time.monotonic)
    has_spoken: bool = False
    inbox: deque[Letter] = field(default_factory=deque)
    lag_here: float = math.inf
    """A time on its clock, plus this, is no earlier than the same moment on ours."""
    lag_there: float = math.inf
    """A time on its clock, minus this, is no later."""
    lags: deque[float] = field(default_factory=lambda: deque(maxlen=100))
    parts: list[bytes] = field(default_factory=list)
    parts_sent: int = 0
    parts_read: int = 0


class StoreChannel:
    """The leader's peers are all the others, and a follower's is the leader.

    One thread talks to the store. It may block there for long, so the caller keeps the time.
    """

    def __init__(self, torchrun: Torchrun, seconds: float, tick: Callable[[], None]) -> None:
        members = range(1, torchrun.members) if torchrun.member == LEADER else [LEADER]
        self.peers = {each: Peer(each, each // torchrun.members_here) for each in members}
        self.trouble: str | None = None
        self.prefix = ""
        """For this run's keys. It is known once a letter has arrived."""
        self._torchrun, self._seconds, self._tick = torchrun, seconds, tick
        self._outbox: deque[tuple[Peer, Letter]] = deque()
        self._has_news, self._has_work = threading.Event(), threading.Event()
        self._leave_by: float | None = None
        import torch.distributed  # noqa: F401

        self._thread = threading.Thread(target=self._work, args=[torch_api.c10d()], daemon=True)
        self._thread.start()

    def send(self, peers: Iterable[Peer], letter: Letter) -> None:
        self._outbox.extend([(peer, letter) for peer in peers])
        self._has_work.set()

    def take(self, peer: Peer) -> Letter | None:
        """The next letter, if there is one, from a member that should still be running tests."""
        if not peer.inbox:
            self.check()
            return None
        if isinstance(done := peer.inbox[0], Done):
            raise HostLost(
                f"pytest on host {peer.host} has ended its run early, with exit code"
                f" {done.exit_code}; its own output says why"
            )
        return peer.inbox.popleft()

    def receive(self, peer: Peer, expected: type[_T]) -> _T:
        while (letter := self.take(peer)) is None:
            self.wait()
        if not isinstance(letter, expected):
            raise self.out_of_turn(peer, letter)
        return letter

    def skip_to(self, peer: Peer, expected: type[_T]) -> _T:
        while True:
            while peer.inbox:
                if isinstance(letter := peer.inbox.popleft(), expected):
                    return letter
            self.check()
            self.wait()

    def wait(self) -> None:
        self._has_news.wait(0.1)
        self._has_news.clear()
        self._tick()

    def check(self) -> None:
        now, peers = time.monotonic(), self.peers.values()
        if self.trouble is None and any(now - each.heard_at > self._seconds for each in peers):
            silent = [each for each in peers if now - each.heard_at > self._seconds / 2]
            self.give_up(_silence(silent, self._seconds))
        if self.trouble:
            raise HostLost(self.trouble)

    def give_up(self, reason: str) -> HostLost:
        if self.trouble is None:
            self.trouble = reason
            self.send(self.peers.values(), GiveUp(reason))
            self._has_news.set()
        return HostLost(self.trouble)

    def out_of_turn(self, peer: Peer, letter: object) -> HostLost:
        return self.malformed(peer, f"{type(letter).__name__} is out of place")

    def malformed(self, peer: Peer, detail: object) -> HostLost:
        return self.give_up(
            f"torchrun's store holds a malformed message in the name of host {peer.host}"
            f" ({one_line(str(detail))}); check that no other job uses its port"
        )

    def close(self, seconds: float) -> None:
        """Wait for every member to get here, as the store may go with the first that leaves."""
        self._leave_by = time.monotonic() + seconds
        self._has_work.set()
        self._thread.join(seconds + _LONGEST_PAUSE_SECONDS)

    def _work(self, c10d: Any) -> None:
        torchrun = self._torchrun
        try:
            patience = timedelta(seconds=min(2 * self._seconds, 10**6))
            store = c10d.TCPStore(torchrun.address, torchrun.port, timeout=patience)
            # One job may run pytest several times.
            run = store.add(f"cudarepro/{torchrun.restarts}/runs/{torchrun.member}", 1)
            self.prefix = f"cudarepro/{torchrun.restarts}/{run}"
            store = c10d.PrefixStore(self.prefix, store)
            leave_by = self._carry(store)
            left = store.add("left", 1)
            while left < torchrun.members and time.monotonic() < leave_by:
                time.sleep(0.01)
                left = store.add("left", 0)
        except Exception as error:
            self.give_up(
                f"lost torchrun's store on port {torchrun.port}, so the host that served it has"
                f" probably ended or been cut off ({one_line(str(error).partition(chr(10))[0])})"
            )

    def _carry(self, store: Any) -> float:
        pause, next_beat = _SHORTEST_PAUSE_SECONDS, 0.0
        while True:
            leave_by = self._leave_by
            self._has_work.clear()
            is_busy = bool(self._outbox)
            if time.monotonic() > next_beat:
                next_beat = time.monotonic() + min(self._seconds / 10, 1)
                self._outbox.extend([(peer, Heartbeat()) for peer in self.peers.values()])
            while self._outbox:
                self._post(store, *self._outbox.popleft())
            if leave_by is not None:
                return leave_by
            for peer in self.peers.values():
                is_busy |= self._fetch(store, peer)
            pause = _SHORTEST_PAUSE_SECONDS if is_busy else min(pause * 1.2, _LONGEST_PAUSE_SECONDS)
            self._has_work.wait(pause)

    def _post(self, store: Any, peer: Peer, letter: Letter) -> None:
        data = host_messages.encode(Envelope(letter, time.monotonic(), peer.lag_here))
        data += b" " * (len(data) % _PART_BYTES == 0)
        for start in range(0, len(data), _PART_BYTES):
            key = f"{self._torchrun.member}>{peer.member}/{peer.parts_sent}"
            store.set(key, data[start : start + _PART_BYTES])
            peer.parts_sent += 1

    def _fetch(self, store: Any, peer: Peer) -> bool:
        had = len(peer.inbox)
        while store.check([key := f"{peer.member}>{self._torchrun.member}/{peer.parts_read}"]):
            peer.parts.append(store.get(key))
            peer.parts_read += 1
            peer.heard_at, peer.has_spoken = time.monotonic(), True
            store.delete_key(key)
            if len(peer.parts[-1]) != _PART_BYTES or len(peer.parts) == _MAX_PARTS:
                data, peer.parts = b"".join(peer.parts), []
                self._open(peer, data)
        return len(peer.inbox) != had

    def _open(self, peer: Peer, data: bytes) -> None:
        try:
            envelope = host_messages.decode(data)
        except ValueError as error:
            self.malformed(peer, error)
            return
        peer.lags.append(peer.heard_at - envelope.sent_at)
        peer.lag_here, peer.lag_there = min(peer.lags), envelope.lag
        if isinstance(envelope.letter, GiveUp):
            self.give_up(envelope.letter.reason)
        elif not isinstance(envelope.letter, Heartbeat) and self.trouble is None:
            peer.inbox.append(envelope.letter)
            self._has_news.set()


def _silence(silent: list[Peer], seconds: float) -> str:
    hosts = {each.host for each in silent}
    who = f"host{'s' * (len(hosts) > 1)} {as_ranges(hosts)}"
    limit = f"{seconds:g} s (cudarepro_host_timeout)"
    if any(each.has_spoken for each in silent):
        return f"lost {who}, from which nothing was heard for {limit}"
    return (
        f"pytest on {who} did not arrive within {limit}; it may have failed to start, be slow to"
        " collect, or have collected no test that uses this plugin"
    )
