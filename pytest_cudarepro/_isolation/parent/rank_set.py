"""The ranks of one test, driven step by step from the parent."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from pytest_cudarepro._isolation.parent.outcome import HarnessError
from pytest_cudarepro._isolation.parent.rank_handle import RankHandle
from pytest_cudarepro._isolation.parent.rank_link import Hosts, RankLink
from pytest_cudarepro._isolation.protocol.messages import (
    Call,
    LiveText,
    Quit,
    SetUp,
    TearDown,
    TerminalGrant,
    WantTerminal,
)
from pytest_cudarepro._plan.plan import RankSpec
from pytest_cudarepro._util.unpatched import os, time


@dataclass(frozen=True)
class ParentServices:
    """What a set of ranks needs from the rest of the parent."""

    stdin: Callable[[], AbstractContextManager[int]]
    tick: Callable[[], None]
    startup_seconds: float
    show: Callable[[LiveText, int | None], None]
    """It gets the rank too, unless the test has no group."""


class RankSet:
    """The ranks that run one test, or one series of tests, wherever they are.

    It is made once they have been forked. For each step the parent gives all of them an `order`,
    and a `Gathering` then waits for their answers. While anyone waits, the set serves what the
    ranks ask of the parent, such as the terminal. `close` ends them and all that they have started.
    """

    def __init__(self, hosts: Hosts, services: ParentServices, spec: RankSpec) -> None:
        self.members = hosts.ranks
        self.services = services
        self.has_started = False
        """Whether they have done their imports. No death before that is allowed."""
        self.departed: dict[int, int] = {}
        """The status of each rank that has died, and that the test has allowed to."""
        self.hung_up: set[int] = set()
        """The ranks that have been told to close their connections."""
        self.is_winding_up = False
        """Whether a launched rank that had finished this step would go on to its exit."""
        self.debugging: RankLink | None = None
        """The rank that has the terminal."""
        self._hosts = hosts
        self._spec = spec
        self._last_alarm = -math.inf
        self._closed = False

    @property
    def is_whole(self) -> bool:
        if not self._closed:
            with suppress(HarnessError):
                self.pump(0)
                return all(rank.is_running or self.may_have_ended(rank) for rank in self.members)
        return False

    @property
    def pids(self) -> dict[int, int]:
        return self._hosts.pids

    @property
    def inspectable(self) -> list[RankLink]:
        """Only a rank with peers has the thread that answers."""
        return [rank for rank in self.members if rank.is_running and self._spec.has_peers]

    def may_have_ended(self, rank: RankLink) -> bool:
        spec = self._spec
        return rank.index in spec.may_die or rank.outcome().status in spec.may_exit_with

    def log_to(self, folder: Path) -> None:
        for rank in self.members:
            assert isinstance(rank, RankHandle), "ranks on several hosts are never reused"
            rank.log_to(folder)

    def order_set_up(self, order: SetUp) -> None:
        self.debugging = None
        may_die = self._spec.may_die
        pids = {rank: pid for rank, pid in self._hosts.pids.items() if rank not in may_die}
        self.order(replace(order, pids=pids))

    def order(self, order: object) -> None:
        self.is_winding_up = isinstance(order, Call | TearDown)
        for rank in self.members:
            rank.order(order)

    def inspect(
        self, ranks: Sequence[RankLink], *, with_frames: bool, seconds: float = 0.5
    ) -> None:
        """Ask these ranks for a snapshot. One that holds the GIL never answers."""
        for rank in ranks:
            rank.inspect(with_frames=with_frames)
        self.wait_for(lambda: all(rank.snapshot or not rank.is_running for rank in ranks), seconds)

    def stand_by(self, seconds: float) -> None:
        self.wait_for(lambda: False, seconds)

    def wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            left = deadline - time.monotonic()
            if left <= 0:
                return
            self.pump(left)

    def pump(self, seconds: float) -> None:
        """Wait at most this long for news of any rank, and take it in."""
        self._hosts.wait(seconds)
        for rank in self.members:
            for request in rank.poll():
                self._answer(rank, request)
        # Once the watchdog has aborted a rank, it can no longer say what it waited in.
        alarm = max(rank.alarm_at for rank in self.members)
        if alarm > self._last_alarm:
            self._last_alarm = alarm
            self.inspect(self.inspectable, with_frames=True, seconds=0)

    def close(self) -> None:
        """Return once the ranks, and all that they started, are gone."""
        if not self._closed:
            self._closed = True
            self._hosts.close()

    def _answer(self, rank: RankLink, request: object) -> None:
        if isinstance(request, LiveText):
            self.services.show(request, rank.index if self._spec.has_peers else None)
        elif isinstance(request, WantTerminal):
            self._lend_terminal(rank)
        elif isinstance(request, Quit):
            pytest.exit(request.reason, request.returncode)

    def _lend_terminal(self, rank: RankLink) -> None:
        if self.debugging and self.debugging is not rank:
            rank.send(TerminalGrant(f"rank {self.debugging.index} has it", taken=True))
            return
        with self.services.stdin() as stdin:
            if os.isatty(stdin):
                self.debugging = rank
                rank.send(TerminalGrant(), [stdin, 1])
            else:
                refusal = "pytest is not reading from a terminal, or runs under xdist"
                rank.send(TerminalGrant(refusal))
