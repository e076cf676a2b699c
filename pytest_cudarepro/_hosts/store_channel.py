"""Carrying messages through torchrun's store, and noticing when a peer falls silent."""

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
from pytest_cudarepro._hosts.host_messages import Done, Envelope, GiveUp, Heartbeat, Message
from pytest_cudarepro._isolation.parent.outcome import HarnessError
from pytest_cudarepro._util.text import as_ranges, one_line
from pytest_cudarepro._util.unpatched import threading, time

LEADER = 0
_PART_BYTES = 1 << 20
"""The size of a message's parts, as the store refuses large values. A shorter part is the last."""
_MAX_PARTS = 256
_SHORTEST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.05
_T = TypeVar("_T")


class HostLost(HarnessError):
    """No further test can run on several hosts."""


@dataclass(kw_only=True)
class Peer:
    """Another pytest of the job, and the state of our exchange with it."""

    number: int
    """Its number among all the processes that torchrun has started."""
    host: int
    heard_at: float = field(default_factory=time.monotonic)
    has_spoken: bool = False
    inbox: deque[Message] = field(default_factory=deque)
    lag_here: float = math.inf
    """A time on its clock, plus this, is no earlier than the same moment on ours."""
    lag_there: float = math.inf
    """A time on its clock, minus this, is no later."""
    lags: deque[float] = field(default_factory=lambda: deque(maxlen=100))
    parts: list[bytes] = field(default_factory=list)
    parts_sent: int = 0
    parts_read: int = 0


class StoreChannel:
    """Ordered messages between this pytest and its peers.

    The leader's peers are all the others, and a follower's one peer is the leader.

    From the constructor until `close`, one thread talks to the store: it posts what `send` has
    queued, sends heartbeats, and fills each peer's inbox. It may block in the store for long, so
    it is the caller that keeps the time, in `check`.

    The first `trouble` is final. The peers are told of it, no further message is let in, and
    every wait raises `HostLost`.
    """

    def __init__(self, torchrun: Torchrun, timeout: float, tick: Callable[[], None]) -> None:
        self.peers = _peers_of(torchrun)
        self.trouble: str | None = None
        self.prefix = ""
        """The start of this session's keys. It is known once a message has arrived."""
        self._torchrun = torchrun
        self._timeout = timeout
        self._tick = tick
        self._outbox: deque[tuple[Peer, Message]] = deque()
        self._has_received = threading.Event()
        self._has_work = threading.Event()
        self._leave_by: float | None = None
        import torch.distributed  # noqa: F401

        self._thread = threading.Thread(target=self._work, args=[torch_api.c10d()], daemon=True)
        self._thread.start()

    def send(self, peers: Iterable[Peer], message: Message) -> None:
        self._outbox.extend([(peer, message) for peer in peers])
        self._has_work.set()

    def send_to_all(self, message: Message) -> None:
        self.send(self.peers.values(), message)

    def take(self, peer: Peer) -> Message | None:
        """The next message, if there is one, from a peer that should still be running tests."""
        if not peer.inbox:
            self.check()
            return None
        first = peer.inbox[0]
        if isinstance(first, Done):  # it stays in the inbox, for the common exit code
            raise HostLost(
                f"pytest on host {peer.host} has ended its run early, with exit code"
                f" {first.exit_code}; its own output says why"
            )
        return peer.inbox.popleft()

    def receive(self, peer: Peer, expected: type[_T]) -> _T:
        """Wait for the next message, which must be of this type."""
        while True:
            message = self.take(peer)
            if message is None:
                self.wait()
            elif isinstance(message, expected):
                return message
            else:
                raise self.out_of_turn(peer, message)

    def skip_to(self, peer: Peer, expected: type[_T]) -> _T:
        """Wait for a message of this type, and drop those before it."""
        while True:
            while peer.inbox:
                message = peer.inbox.popleft()
                if isinstance(message, expected):
                    return message
            self.check()
            self.wait()

    def wait(self) -> None:
        """Wait a short while, or until a message arrives."""
        self._has_received.wait(0.1)
        self._has_received.clear()
        self._tick()

    def check(self) -> None:
        """Raise `HostLost` if there is trouble, such as a peer that has been silent too long."""
        if self.trouble is None and self._silent_for(self._timeout):
            # Hosts that went together may have sent their last heartbeats some time apart.
            silent = self._silent_for(self._timeout / 2)
            self.give_up(_describe_silence(silent, self._timeout))
        if self.trouble:
            raise HostLost(self.trouble)

    def give_up(self, reason: str) -> HostLost:
        """Note trouble, and give the error that names the first."""
        if self.trouble is None:
            self.trouble = reason
            self.send_to_all(GiveUp(reason))
            self._has_received.set()
        return HostLost(self.trouble)

    def out_of_turn(self, peer: Peer, message: object) -> HostLost:
        return self.malformed(peer, f"{type(message).__name__} is out of place")

    def malformed(self, peer: Peer, detail: object) -> HostLost:
        return self.give_up(
            f"torchrun's store holds a malformed message in the name of host {peer.host}"
            f" ({one_line(str(detail))}); check that no other job uses its port"
        )

    def close(self, seconds: float) -> None:
        """Wait for every pytest to get here, as the store may go with the first that leaves."""
        self._leave_by = time.monotonic() + seconds
        self._has_work.set()
        self._thread.join(seconds + _LONGEST_PAUSE_SECONDS)

    def _silent_for(self, seconds: float) -> list[Peer]:
        now = time.monotonic()
        return [peer for peer in self.peers.values() if now - peer.heard_at > seconds]

    # The rest runs in the channel's own thread.

    def _work(self, c10d: Any) -> None:
        try:
            store = self._connect(c10d)
            leave_by = self._carry(store)
            have_left = store.add("left", 1)
            while have_left < self._torchrun.processes and time.monotonic() < leave_by:
                time.sleep(0.01)
                have_left = store.add("left", 0)
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            self.give_up(
                f"lost torchrun's store on port {self._torchrun.port}, so the host that served it"
                f" has probably ended or been cut off ({one_line(first_line)})"
            )

    def _connect(self, c10d: Any) -> Any:
        torchrun = self._torchrun
        timeout = timedelta(seconds=min(2 * self._timeout, 10**6))
        store = c10d.TCPStore(torchrun.address, torchrun.port, timeout=timeout)
        # One job may run pytest several times.
        run = store.add(f"cudarepro/{torchrun.restarts}/runs/{torchrun.number}", 1)
        self.prefix = f"cudarepro/{torchrun.restarts}/{run}"
        return c10d.PrefixStore(self.prefix, store)

    def _carry(self, store: Any) -> float:
        """Carry messages both ways until `close`, and give the time by which to leave."""
        pause = _SHORTEST_PAUSE_SECONDS
        next_heartbeat = 0.0
        while True:
            leave_by = self._leave_by  # read first, so that all that was sent before is posted
            self._has_work.clear()
            is_busy = bool(self._outbox)
            if time.monotonic() > next_heartbeat:
                next_heartbeat = time.monotonic() + min(self._timeout / 10, 1)
                self._outbox.extend([(peer, Heartbeat()) for peer in self.peers.values()])
            while self._outbox:
                peer, message = self._outbox.popleft()
                self._post(store, peer, message)
            if leave_by is not None:
                return leave_by
            for peer in self.peers.values():
                if self._fetch(store, peer):
                    is_busy = True
            pause = min(pause * 1.2, _LONGEST_PAUSE_SECONDS)
            if is_busy:
                pause = _SHORTEST_PAUSE_SECONDS
            self._has_work.wait(pause)

    def _post(self, store: Any, peer: Peer, message: Message) -> None:
        envelope = Envelope(message=message, sent_at=time.monotonic(), lag=peer.lag_here)
        data = host_messages.encode(envelope)
        if len(data) % _PART_BYTES == 0:
            data += b" "  # so that the last part is a short one
        for start in range(0, len(data), _PART_BYTES):
            key = f"{self._torchrun.number}>{peer.number}/{peer.parts_sent}"
            store.set(key, data[start : start + _PART_BYTES])
            peer.parts_sent += 1

    def _fetch(self, store: Any, peer: Peer) -> bool:
        """Read all that the peer has posted, and say whether its inbox has changed."""
        size_before = len(peer.inbox)
        while True:
            key = f"{peer.number}>{self._torchrun.number}/{peer.parts_read}"
            if not store.check([key]):
                return len(peer.inbox) != size_before
            part = store.get(key)
            peer.parts.append(part)
            peer.parts_read += 1
            peer.heard_at = time.monotonic()
            peer.has_spoken = True
            store.delete_key(key)
            if len(part) != _PART_BYTES or len(peer.parts) == _MAX_PARTS:
                data = b"".join(peer.parts)
                peer.parts = []
                self._take_in(peer, data)

    def _take_in(self, peer: Peer, data: bytes) -> None:
        try:
            envelope = host_messages.decode(data)
        except ValueError as error:
            self.malformed(peer, error)
            return
        peer.lags.append(peer.heard_at - envelope.sent_at)
        peer.lag_here = min(peer.lags)
        peer.lag_there = envelope.lag
        message = envelope.message
        if isinstance(message, GiveUp):
            self.give_up(message.reason)
        elif not isinstance(message, Heartbeat) and self.trouble is None:
            peer.inbox.append(message)
            self._has_received.set()


def _peers_of(torchrun: Torchrun) -> dict[int, Peer]:
    numbers = [LEADER]
    if torchrun.number == LEADER:
        numbers = list(range(1, torchrun.processes))
    peers = {}
    for number in numbers:
        # The host is a guess until the peer says `Hello`: hosts may differ in their processes.
        peers[number] = Peer(number=number, host=number // torchrun.processes_here)
    return peers


def _describe_silence(silent: list[Peer], timeout: float) -> str:
    hosts = {peer.host for peer in silent}
    noun = "hosts" if len(hosts) > 1 else "host"
    who = f"{noun} {as_ranges(hosts)}"
    limit = f"{timeout:g} s (cudarepro_host_timeout)"
    if any(peer.has_spoken for peer in silent):
        return f"lost {who}, from which nothing was heard for {limit}"
    return (
        f"pytest on {who} did not arrive within {limit}; it may have failed to start, be slow to"
        " collect, or have collected no test that uses this plugin"
    )
