"""The leader's view of ranks on other hosts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pytest_cudarepro._hosts import host_messages
from pytest_cudarepro._hosts.host_messages import Command, Evidence, Letter, Order, RankStatus
from pytest_cudarepro._hosts.store_channel import HostLost, Peer, StoreChannel
from pytest_cudarepro._isolation.parent.environment import stays_on_its_host
from pytest_cudarepro._isolation.parent.local_host import LocalHost
from pytest_cudarepro._isolation.parent.rank_link import RankLink, RankStage
from pytest_cudarepro._isolation.protocol.messages import (
    Call,
    HangUp,
    Join,
    Leave,
    SetUp,
    Snapshot,
    TearDown,
)
from pytest_cudarepro._isolation.protocol.outcome import HarnessError, RankOutcome, Vitals

POLL_SECONDS = 0.005
"""Letters and local ranks cannot be waited for in one call."""
_DEEDS: dict[type, Order] = {
    SetUp: "set up",
    Call: "call",
    TearDown: "tear down",
    Leave: "leave",
    Join: "join",
    HangUp: "hang up",
}


class RemoteRank:
    """A `RankLink` that mirrors the last news of a rank."""

    def __init__(self, index: int, peer: Peer, hosts: SeveralHosts) -> None:
        self.index, self.peer = index, peer
        self.state = RankStage.RUNNING
        self.snapshot: Snapshot | None = None
        self.alarm_at = -math.inf
        self.stack_bytes = 0
        self.news: RankStatus | None = None
        self._hosts = hosts
        self._commands = 0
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
        self._command(_DEEDS[type(message)])

    def poll(self) -> Iterator[object]:
        requests, self._requests = self._requests, []
        yield from requests

    def inspect(self, *, with_frames: bool) -> None:
        self.snapshot = None
        self._command("inspect" if with_frames else "look")

    def dump_stacks(self) -> None:
        self.stack_bytes = 0
        self._command("dump stacks")

    def kill(self) -> None:
        self._command("kill")

    def dismiss(self) -> None:
        self.state = RankStage.DISMISSED
        self._command("dismiss")

    def may_yet_abort(self) -> bool:
        return self.is_running and self.news is not None and self.news.may_yet_abort

    def outcome(self, *, leaving: bool = False) -> RankOutcome:
        hash_seed = self.news.hash_seed if self.news else ""
        return self._vitals.outcome(self.index, self._reply, hash_seed, leaving=leaving)

    def with_evidence(self, outcome: RankOutcome) -> RankOutcome:
        self._evidence = None
        self._command("give evidence")
        self._hosts.wait_for(lambda: self._evidence is not None)
        assert self._evidence is not None
        return replace(
            outcome,
            stacks=self._evidence.stacks if outcome.stuck or outcome.status is not None else "",
            output=self._evidence.output,
            snapshot=self.snapshot,
            variables=self._evidence.variables | self._hosts.unsent_variables(),
        )

    def log_to(self, folder: Path) -> None:
        raise NotImplementedError("ranks on several hosts are never reused")

    def take_output(self) -> dict[str, str]:
        return self._output

    def hear(
        self,
        letter: RankStatus | host_messages.Asked | Evidence | host_messages.RankLogs,
        folder: Path,
    ) -> None:
        match letter:
            case RankStatus() if letter.commands == self._commands:  # else newer news is on its way
                self._mirror(letter)
            case host_messages.Asked():
                self._requests.append(letter.text or letter.quit)
            case Evidence():
                self._evidence = letter
            case host_messages.RankLogs():
                self._output = letter.output
                for name, text in letter.logs.items():
                    with suppress(OSError):  # a full disk must not change the outcome
                        (folder / f"rank{self.index}.{name}").write_text(text, "utf-8", "replace")

    def _mirror(self, news: RankStatus) -> None:
        """Two clocks compare only roughly. In doubt, a death came before an error."""
        earlier, peer = self.news, self.peer
        if earlier is None or earlier.alarm_at != news.alarm_at:
            self.alarm_at = news.alarm_at + peer.lag_here
        report = news.report and replace(news.report, at=news.report.at + peer.lag_here)
        self._reply = report or news.ready or news.refused
        self._vitals = replace(news.vitals, died_at=news.vitals.died_at - peer.lag_there)
        self.news, self.state = news, news.state
        self.snapshot, self.stack_bytes = news.snapshot, news.stack_bytes

    def _command(self, deed: Order) -> None:
        self._commands += 1
        self._hosts.mail.send([self.peer], Command(self.index, deed))


class SeveralHosts:
    """The `Hosts` of a test whose followers have been told to start."""

    def __init__(self, mail: StoreChannel, peers: Mapping[int, Peer], folder: Path) -> None:
        """`peers` has the member that runs each rank which is not on this host."""
        self.mail = mail
        self._folder = folder
        self._local = LocalHost()
        self._remote = {rank: RemoteRank(rank, peer, self) for rank, peer in peers.items()}
        self._open = {peer.member: peer for peer in peers.values()}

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
        self.wait_for(lambda: all(rank.news for rank in self._remote.values()))

    def wait(self, seconds: float) -> None:
        self._local.wait(min(seconds, POLL_SECONDS))
        for peer in self._open.values():
            while letter := self.mail.take(peer):
                self._read(peer, letter)

    def wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.wait(POLL_SECONDS)

    def unsent_variables(self) -> dict[str, str]:
        """Another host does not send these, so it is taken to have ours."""
        rank = self._local.ranks[0]
        variables = rank.with_evidence(rank.outcome()).variables
        return {name: value for name, value in variables.items() if stays_on_its_host(name)}

    def close(self) -> None:
        peers, self._open = self._open.values(), {}
        self.mail.send(peers, host_messages.Close())
        self._local.close()
        for peer in peers:
            with suppress(HostLost):  # whoever next needs that host is told
                while not isinstance(letter := self.mail.take(peer), host_messages.Closed):
                    if letter is None:
                        self.mail.wait()
                    elif isinstance(letter, host_messages.RankLogs):
                        self._read(peer, letter)

    def _read(self, peer: Peer, letter: Letter) -> None:
        if isinstance(letter, host_messages.Broken):
            raise HarnessError(f"on host {peer.host}: {letter.error}")
        if not isinstance(
            letter, RankStatus | host_messages.Asked | Evidence | host_messages.RankLogs
        ):
            raise self.mail.out_of_turn(peer, letter)
        rank = self._remote.get(letter.rank)
        if rank is None or rank.peer is not peer:
            raise self.mail.malformed(peer, f"rank {letter.rank} is not on that host")
        rank.hear(letter, self._folder)
