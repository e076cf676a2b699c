"""What the pytest processes of a job agree on: their tests, each run, and the exit code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path

from pytest_cudarepro._hardware.torchrun import Torchrun
from pytest_cudarepro._hosts.host_messages import (
    Arrived,
    Done,
    FinalExitCode,
    Hello,
    Start,
    Welcome,
)
from pytest_cudarepro._hosts.remote import SeveralHosts
from pytest_cudarepro._hosts.store_channel import LEADER, Peer, StoreChannel
from pytest_cudarepro._isolation.parent.local_host import LocalHost
from pytest_cudarepro._isolation.parent.request import RunRequest, Share
from pytest_cudarepro._isolation.protocol.topology import LOOPBACK
from pytest_cudarepro._plan.names import VERSION

_BLOCKING = "CUDA_LAUNCH_BLOCKING", "1"


class HostGroup:
    """All the pytest processes that torchrun has started, as one of them sees them.

    1. After collection, each calls `greet`, which checks that all have the same tests.
    2. For each test, the leader calls `gather` to wait for the other hosts, and then `start` for
       each run of its ranks. A follower answers with the ranks of `share_of`.
    3. At the end, each calls `say_done` and then `common_exit_code`.

    Only the first pytest on a host runs ranks. Each wait raises `HostLost` if a host has gone.
    """

    def __init__(self, torchrun: Torchrun, channel: StoreChannel) -> None:
        self.channel = channel
        self.is_leading = torchrun.number == LEADER
        self._torchrun = torchrun
        self._first_on_host: dict[int, Peer] = {}
        self._is_one_machine = torchrun.address in (LOOPBACK, "localhost", "::1")
        self._runs = count()

    def greet(self, tests: tuple[str, ...], seed: int) -> Welcome:
        """Wait for the others, and give the leader's order of the tests and its seed."""
        hello = Hello(
            version=VERSION,
            host=self._torchrun.host,
            local_rank=self._torchrun.local_rank,
            is_on_loopback=self._is_one_machine,
            tests=tests,
        )
        if self.is_leading:
            return self._welcome_followers(hello, seed)
        leader = self.channel.peers[LEADER]
        self.channel.send([leader], hello)
        welcome = self.channel.receive(leader, Welcome)
        if sorted(welcome.tests) != sorted(tests):
            raise self.channel.out_of_turn(leader, welcome)
        return welcome

    def takes_part(self, hosts: int) -> bool:
        """Whether this pytest runs ranks of a test for that many hosts."""
        return self._torchrun.local_rank == 0 and self._torchrun.host < hosts

    def gather(self, test: str, hosts: int) -> list[Arrived]:
        """Wait until the first pytest of each other host has come to this test."""
        arrivals = []
        for peer in self._followers(hosts):
            arrived = self.channel.receive(peer, Arrived)
            if arrived.test != test:
                raise self.channel.give_up(
                    f"host {peer.host} has come to {arrived.test}, and host 0 to {test}"
                )
            arrivals.append(arrived)
        return arrivals

    def start(
        self, request: RunRequest, folder: Path, launch: Callable[[RunRequest], LocalHost]
    ) -> SeveralHosts:
        """Start the ranks of every host. `launch` starts those of this one."""
        spec = request.spec
        followers = self._followers(spec.hosts)
        start = Start(
            prefix=f"{self.channel.prefix}/ranks{next(self._runs)}",
            is_one_machine=self._is_one_machine,
            run=request.run,
            draw=request.draw,
            blocks_launches=spec.with_variable(*_BLOCKING) == spec,
        )
        self.channel.send(followers, start)
        peers = {}
        for rank in range(spec.ranks_per_host, spec.ranks):
            host = rank // spec.ranks_per_host
            peers[rank] = self._first_on_host[host]
        hosts = SeveralHosts(self.channel, peers, folder)
        try:
            hosts.start(lambda: launch(self.share_of(request, start)))
        except BaseException:
            hosts.close()
            raise
        return hosts

    def share_of(self, request: RunRequest, start: Start) -> RunRequest:
        """This host's part of a run."""
        spec = request.spec
        if start.blocks_launches:
            spec = spec.with_variable(*_BLOCKING)
        share = Share(
            host=self._torchrun.host,
            address=self._torchrun.address,
            port=self._torchrun.port,
            prefix=start.prefix,
            is_one_machine=start.is_one_machine,
        )
        return replace(request, spec=spec, run=start.run, draw=start.draw, share=share)

    def say_done(self, exit_code: int) -> None:
        self.channel.send_to_all(Done(exit_code))

    def common_exit_code(self, own_code: int) -> int:
        """The highest exit code of all.

        All must exit alike, as an agent whose workers have passed waits minutes for the others.
        """
        channel = self.channel
        if not self.is_leading:
            final = channel.skip_to(channel.peers[LEADER], FinalExitCode)
            return max(own_code, final.exit_code)
        highest = own_code
        for peer in channel.peers.values():
            highest = max(highest, channel.skip_to(peer, Done).exit_code)
        channel.send_to_all(FinalExitCode(highest))
        return highest

    def _welcome_followers(self, ours: Hello, seed: int) -> Welcome:
        for peer in self.channel.peers.values():
            theirs = self.channel.receive(peer, Hello)
            peer.host = theirs.host
            if difference := _describe_difference(ours, theirs):
                raise self.channel.give_up(difference)
            if not theirs.is_on_loopback:
                self._is_one_machine = False
            if theirs.local_rank == 0:
                self._first_on_host[theirs.host] = peer
        welcome = Welcome(tests=ours.tests, seed=seed)
        self.channel.send_to_all(welcome)
        return welcome

    def _followers(self, hosts: int) -> list[Peer]:
        followers = []
        for host in range(1, hosts):
            if host not in self._first_on_host:
                raise self.channel.give_up(f"no pytest says that it is the first on host {host}")
            followers.append(self._first_on_host[host])
        return followers


def _describe_difference(ours: Hello, theirs: Hello) -> str | None:
    if theirs.version != ours.version:
        return (
            f"host {theirs.host} has pytest-cudarepro {theirs.version}, and host {ours.host} has"
            f" {ours.version}; install the same on every host"
        )
    if sorted(ours.tests) == sorted(theirs.tests):
        return None
    differences = []
    for one, other in ((ours, theirs), (theirs, ours)):
        extra = sorted(set(one.tests) - set(other.tests))
        if len(extra) == 1:
            differences.append(f"only host {one.host} has {extra[0]}")
        elif extra:
            differences.append(f"only host {one.host} has {extra[0]} and {len(extra) - 1} more")
    if not differences:
        differences.append("one has some twice")
    return (
        f"the hosts have collected different tests: {', and '.join(differences)};"
        " run the same command on the same files on every host"
    )
