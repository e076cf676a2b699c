"""The leader's view of ranks on other hosts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pytest_cudarepro._hosts import host_messages, orders
from pytest_cudarepro._hosts.host_messages import (
    AboutRank,
    Message,
    RankEvidence,
    RankLogs,
    RankOrder,
    RankQuit,
    RankStatus,
    RankText,
)
from pytest_cudarepro._hosts.store_channel import HostLost, Peer, StoreChannel
from pytest_cudarepro._isolation.parent.environment import stays_on_its_host
from pytest_cudarepro._isolation.parent.local_host import LocalHost
from pytest_cudarepro._isolation.parent.outcome import Evidence, HarnessError, RankOutcome, Vitals
from pytest_cudarepro._isolation.parent.rank_link import RankLink, RankStage
from pytest_cudarepro._isolation.protocol import messages
from pytest_cudarepro._isolation.protocol.messages import Snapshot

POLL_SECONDS = 0.005
"""How long to wait for local ranks, as they and the store cannot be waited for in one call."""
_ORDERS: dict[type, orders.Order] = {
    messages.SetUp: orders.SetUp(),
    messages.Call: orders.Call(),
    messages.TearDown: orders.TearDown(),
    messages.Leave: orders.Leave(),
    messages.Join: orders.Join(),
    messages.HangUp: orders.HangUp(),
}


class RemoteRank:
    """A `RankLink` to a rank on another host.

    It sends each order to the rank's follower, and mirrors the last status that came back. Both
    sides count the orders. A status from before the last order is dropped, so that the answer to
    one step is never taken for the answer to the next.
    """

    def __init__(self, index: int, peer: Peer, hosts: SeveralHosts) -> None:
        self.index = index
        self.peer = peer
        self.state = RankStage.RUNNING
        self.snapshot: Snapshot | None = None
        self.alarm_at = -math.inf
        self.stack_bytes = 0
        self.status: RankStatus | None = None
        self._hosts = hosts
        self._orders_sent = 0
        self._reply: object = None
        self._vitals = Vitals()
        self._evidence: Evidence | None = None
        self._requests: list[object] = []
        self._output: dict[str, str] = {}

    @property
    def has_replied(self) -> bool:
        return self._reply is not None

    @property
    def is_running(self) -> bool:
        return self.state is not RankStage.DISMISSED and self._vitals.exit_status is None

    def order(self, message: object) -> None:
        self._reply = self.snapshot = None
        self.send(message)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        self._send_order(_ORDERS[type(message)])

    def poll(self) -> Iterator[object]:
        requests, self._requests = self._requests, []
        yield from requests

    def inspect(self, *, with_frames: bool) -> None:
        self.snapshot = None
        self._send_order(orders.Inspect(with_frames=with_frames))

    def dump_stacks(self) -> None:
        self.stack_bytes = 0
        self._send_order(orders.DumpStacks())

    def kill(self) -> None:
        self._send_order(orders.Kill())

    def dismiss(self) -> None:
        self.state = RankStage.DISMISSED
        self._send_order(orders.Dismiss())

    def may_yet_abort(self) -> bool:
        return self.is_running and self.status is not None and self.status.may_yet_abort

    def outcome(self, *, leaving: bool = False) -> RankOutcome:
        hash_seed = self.status.hash_seed if self.status else ""
        return self._vitals.outcome(self.index, self._reply, hash_seed, leaving=leaving)

    def evidence(self) -> Evidence:
        self._evidence = None
        self._send_order(orders.GiveEvidence())
        self._hosts.wait_for(lambda: self._evidence is not None)
        assert self._evidence is not None
        variables = self._evidence.variables | self._hosts.unsent_variables()
        return replace(self._evidence, variables=variables)

    def take_output(self) -> dict[str, str]:
        return self._output

    def receive(self, message: AboutRank, folder: Path) -> None:
        """Take in a message from the rank's follower. Its logs are written to `folder`."""
        match message:
            case RankStatus():
                if message.orders_received == self._orders_sent:  # else a newer one is on its way
                    self._mirror(message)
            case RankText() | RankQuit():
                self._requests.append(message.request)
            case RankEvidence():
                self._evidence = message.evidence
            case RankLogs():
                self._output = message.output
                for name, text in message.logs.items():
                    with suppress(OSError):  # a full disk must not change the outcome
                        (folder / f"rank{self.index}.{name}").write_text(text, "utf-8", "replace")

    def _mirror(self, status: RankStatus) -> None:
        """Take a status over, with its times put on our clock.

        Two clocks compare only roughly. An error gets the latest time that it can have had and a
        death the earliest, so that in doubt the death came first.
        """
        if self.status is None or self.status.alarm_at != status.alarm_at:
            self.alarm_at = status.alarm_at + self.peer.lag_here
        if status.report:
            self._reply = replace(status.report, at=status.report.at + self.peer.lag_here)
        elif status.ready:
            self._reply = status.ready
        else:
            self._reply = status.refused
        self._vitals = replace(status.vitals, died_at=status.vitals.died_at - self.peer.lag_there)
        self.status = status
        self.state = status.state
        self.snapshot = status.snapshot
        self.stack_bytes = status.stack_bytes

    def _send_order(self, order: orders.Order) -> None:
        self._orders_sent += 1
        self._hosts.channel.send([self.peer], RankOrder(rank=self.index, order=order))


class SeveralHosts:
    """The `Hosts` of one run of a test: the leader's own ranks, and those of its followers.

    It is made once the followers have been told to start. `start` launches the local ranks, and
    `wait` hands each message to its rank. `close` must follow even if `start` has failed, as the
    followers keep their ranks until they hear of it.
    """

    def __init__(self, channel: StoreChannel, peers: Mapping[int, Peer], folder: Path) -> None:
        """`peers` has the follower of each rank that is not on this host."""
        self.channel = channel
        self._folder = folder
        self._local = LocalHost()
        self._remote = {rank: RemoteRank(rank, peer, self) for rank, peer in peers.items()}
        self._followers = {peer.number: peer for peer in peers.values()}

    @property
    def ranks(self) -> Sequence[RankLink]:
        return [*self._local.ranks, *self._remote.values()]

    @property
    def pids(self) -> dict[int, int]:
        return self._local.pids

    def start(self, launch: Callable[[], LocalHost]) -> None:
        """Return when every host has its ranks, for which a follower may first wait for GPUs."""
        self._local.close()
        self._local = launch()
        self.wait_for(lambda: all(rank.status for rank in self._remote.values()))

    def wait(self, seconds: float) -> None:
        self._local.wait(min(seconds, POLL_SECONDS))
        for peer in self._followers.values():
            while message := self.channel.take(peer):
                self._deliver(peer, message)

    def wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.wait(POLL_SECONDS)

    def unsent_variables(self) -> dict[str, str]:
        """Our values of the variables that no host sends. The others are taken to have the same."""
        variables = self._local.ranks[0].evidence().variables
        return {name: value for name, value in variables.items() if stays_on_its_host(name)}

    def close(self) -> None:
        followers = list(self._followers.values())
        self._followers = {}
        self.channel.send(followers, host_messages.Close())
        self._local.close()
        for peer in followers:
            with suppress(HostLost):  # whoever next needs that host is told
                self._wait_until_closed(peer)

    def _wait_until_closed(self, peer: Peer) -> None:
        while True:
            message = self.channel.take(peer)
            if isinstance(message, host_messages.Closed):
                return
            if message is None:
                self.channel.wait()
            elif isinstance(message, RankLogs):
                self._deliver(peer, message)

    def _deliver(self, peer: Peer, message: Message) -> None:
        if isinstance(message, host_messages.Broken):
            raise HarnessError(f"on host {peer.host}: {message.error}")
        if not isinstance(message, AboutRank):
            raise self.channel.out_of_turn(peer, message)
        rank = self._remote.get(message.rank)
        if rank is None or rank.peer is not peer:
            raise self.channel.malformed(peer, f"rank {message.rank} is not on that host")
        rank.receive(message, self._folder)
