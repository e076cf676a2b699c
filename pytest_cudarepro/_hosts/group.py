"""What the members agree on: the list of tests, whether each can run, and the exit code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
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
    def __init__(self, torchrun: Torchrun, mail: StoreChannel) -> None:
        self.torchrun, self.mail = torchrun, mail
        self.is_leading = torchrun.member == LEADER
        self._first_on_host: dict[int, Peer] = {}
        self._is_one_machine = torchrun.address in (LOOPBACK, "localhost", "::1")
        self._runs = count()

    def greet(self, tests: tuple[str, ...], seed: int) -> Welcome:
        """The leader's order of the tests, and its seed."""
        mail, ours = self.mail, self.torchrun
        hello = Hello(VERSION, ours.host, ours.local_rank, self._is_one_machine, tests)
        if not self.is_leading:
            mail.send(mail.peers.values(), hello)
            welcome = mail.receive(mail.peers[LEADER], Welcome)
            if sorted(welcome.tests) != sorted(tests):
                raise mail.out_of_turn(mail.peers[LEADER], welcome)
            return welcome
        for peer in mail.peers.values():
            theirs = mail.receive(peer, Hello)
            peer.host = theirs.host
            if difference := describe_difference(hello, theirs):
                raise mail.give_up(difference)
            self._is_one_machine &= theirs.is_on_loopback
            if theirs.local_rank == 0:
                self._first_on_host[theirs.host] = peer
        mail.send(mail.peers.values(), welcome := Welcome(tests, seed))
        return welcome

    def takes_part(self, hosts: int) -> bool:
        return self.torchrun.local_rank == 0 and self.torchrun.host < hosts

    def followers(self, hosts: int) -> list[Peer]:
        if missing := set(range(1, hosts)) - self._first_on_host.keys():
            raise self.mail.give_up(f"no pytest says that it is the first on host {min(missing)}")
        return [self._first_on_host[host] for host in range(1, hosts)]

    def gather(self, test: str, hosts: int) -> list[Arrived]:
        """Wait until the first pytest of each other host has come to this test."""
        arrivals = []
        for peer in self.followers(hosts):
            arrivals.append(self.mail.receive(peer, Arrived))
            if arrivals[-1].test != test:
                raise self.mail.give_up(
                    f"host {peer.host} has come to {arrivals[-1].test}, and host 0 to {test}"
                )
        return arrivals

    def start(
        self, request: RunRequest, folder: Path, launch: Callable[[RunRequest], LocalHost]
    ) -> SeveralHosts:
        """Start the ranks of every host. `launch` starts those of this one."""
        spec, followers = request.spec, self.followers(request.spec.hosts)
        prefix = f"{self.mail.prefix}/ranks{next(self._runs)}"
        blocks = spec.with_variable(*_BLOCKING) == spec
        start = Start(prefix, self._is_one_machine, request.run, request.draw, blocks)
        self.mail.send(followers, start)
        each = spec.ranks_per_host
        peers = {rank: followers[rank // each - 1] for rank in range(each, spec.ranks)}
        hosts = SeveralHosts(self.mail, peers, folder)
        with ExitStack() as on_error:
            on_error.callback(hosts.close)
            hosts.start(lambda: launch(self.share_of(request, start)))
            on_error.pop_all()
        return hosts

    def share_of(self, request: RunRequest, start: Start) -> RunRequest:
        ours = self.torchrun
        return replace(
            request,
            spec=request.spec.with_variable(*_BLOCKING) if start.blocks_launches else request.spec,
            run=start.run,
            draw=start.draw,
            share=Share(ours.host, ours.address, ours.port, start.prefix, start.is_one_machine),
        )

    def say_done(self, exit_code: int) -> None:
        self.mail.send(self.mail.peers.values(), Done(exit_code))

    def common_exit_code(self, own: int) -> int:
        """The highest of all. An agent whose workers have passed waits minutes for the others."""
        mail, peers = self.mail, self.mail.peers.values()
        if not self.is_leading:
            return max(own, mail.skip_to(mail.peers[LEADER], FinalExitCode).exit_code)
        code = max(own, *(mail.skip_to(peer, Done).exit_code for peer in peers))
        mail.send(peers, FinalExitCode(code))
        return code


def describe_difference(ours: Hello, theirs: Hello) -> str | None:
    if theirs.version != ours.version:
        return (
            f"host {theirs.host} has pytest-cudarepro {theirs.version}, and host {ours.host} has"
            f" {ours.version}; install the same on every host"
        )
    if sorted(ours.tests) == sorted(theirs.tests):
        return None
    lacks = [
        f"only host {one.host} has {_some(extra)}"
        for one, other in ((ours, theirs), (theirs, ours))
        if (extra := sorted(set(one.tests).difference(other.tests)))
    ]
    return (
        f"the hosts have collected different tests: {', and '.join(lacks) or 'one has some twice'};"
        " run the same command on the same files on every host"
    )


def _some(tests: Sequence[str]) -> str:
    return tests[0] + (f" and {len(tests) - 1} more" if len(tests) > 1 else "")
