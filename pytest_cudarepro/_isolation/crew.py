"""The ranks of one test, driven step by step from the parent."""

from __future__ import annotations

import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest

from pytest_cudarepro._isolation import stacks
from pytest_cudarepro._isolation.forker_handles import Forker, ForkerLost
from pytest_cudarepro._isolation.messages import (
    Inspect,
    Leave,
    Quit,
    Ready,
    Refused,
    Seat,
    SetUp,
    Terminal,
    WantTerminal,
)
from pytest_cudarepro._isolation.outcome import RankOutcome, Step
from pytest_cudarepro._isolation.rank_handle import RankHandle

GRACE_SECONDS = 1.0
# While all we have is an echo, the rank that caused it may still be writing its report.
_ECHO_GRACE_SECONDS = 5.0
_TICK_SECONDS = 0.5


@dataclass(frozen=True)
class Surroundings:
    """What a crew needs from the rest of the parent."""

    is_echo: Callable[[RankOutcome], bool]
    stream: Callable[[str], None] | None
    stdin: Callable[[], AbstractContextManager[int]]
    tick: Callable[[], None]


class Crew:
    def __init__(self, surroundings: Surroundings) -> None:
        self.ranks: list[RankHandle] = []
        self._surroundings = surroundings
        self._events = select.poll()
        self._readers: dict[int, Callable[[], bool]] = {}
        self._debugging: RankHandle | None = None
        self._closed = False

    @property
    def is_whole(self) -> bool:
        if not self._closed:
            with suppress(ForkerLost):
                self._pump(0)
                return all(rank.is_running for rank in self.ranks)
        return False

    @property
    def streams(self) -> bool:
        return self._surroundings.stream is not None

    def add(self, rank: RankHandle, seat: Seat, variables: dict[str, str]) -> None:
        self.ranks.append(rank)
        forker = rank.forker
        rank.index, rank.variables = seat.rank, variables
        rank.log_to(seat.folder, self._surroundings.stream)
        rank.send(seat)
        rank.wait_for_fork()
        readers = rank.readers() | {forker.channel.fileno(): partial(self._read_forker, forker)}
        for descriptor in readers:
            self._events.register(descriptor, select.POLLIN)
        self._readers |= readers

    def wait_until_ready(self, seconds: float) -> Step:
        step = self.gather(seconds)
        for rank in self.ranks:
            if isinstance(rank.reply, Ready):
                rank.python_pid = rank.reply.pid
        return step

    def log_to(self, folder: Path) -> None:
        for rank in self.ranks:
            rank.log_to(folder, self._surroundings.stream)

    def order_set_up(self, order: SetUp, *, rendezvous: bool) -> None:
        self._debugging = None
        with (
            socket.create_server(("127.0.0.1", 0), backlog=128)
            if rendezvous
            else nullcontext() as listener
        ):
            order = replace(order, port=listener.getsockname()[1]) if listener else order
            for rank in self.ranks:
                rank.reply = None
                rank.send(order, [listener.fileno()] if listener and rank.index == 0 else None)

    def step(self, order: object, seconds: float, grace: float = GRACE_SECONDS) -> Step:
        """Give every remaining rank an order and gather their outcomes. Stuck ranks are ended."""
        for rank in self.ranks:
            rank.reply = None
            if rank.is_running:
                rank.send(order)
        return self.gather(seconds, grace, leaving=isinstance(order, Leave))

    def close(self) -> None:
        """Return once the ranks, and all that they started, are gone."""
        if self._closed:
            return
        self._closed = True
        try:
            for forker in dict.fromkeys(rank.forker for rank in self.ranks):
                if not forker.template.closed:
                    with suppress(ForkerLost):  # then its guardian has ended them
                        forker.clear([rank.pid for rank in self.ranks if rank.forker is forker])
        finally:
            for rank in self.ranks:
                rank.close()

    def gather(self, seconds: float, grace: float = GRACE_SECONDS, leaving: bool = False) -> Step:
        ranks = [rank for rank in self.ranks if not rank.dismissed]
        started = time.monotonic()
        first_trouble = next_look = math.inf
        last_look: object = None
        timed_out = False
        while True:
            outcomes = [rank.outcome(leaving=leaving) for rank in ranks]
            if not any(outcome.stuck for outcome in outcomes):
                break
            now = time.monotonic()
            limit = started + seconds
            if troubled := [each for each in outcomes if each.broke or each.rejected]:
                first_trouble = min(first_trouble, now)
                only_echoes = all(map(self._surroundings.is_echo, troubled))
                limit = first_trouble + (_ECHO_GRACE_SECONDS if only_echoes else grace)
            elif any(outcome.report and outcome.report.skipped for outcome in outcomes):
                # The others may yet fail, which outweighs a skip. But if they only wait for
                # the rank that skipped, two looks show them in the same collective.
                next_look = min(next_look, now + grace)
                if now >= next_look:
                    look = self._with_evidence([each for each in outcomes if each.stuck])
                    seen = [(stacks.threads(each.stacks)[:1], each.snapshot) for each in look]
                    if seen == last_look and all(map(stacks.is_waiting, look)):
                        break
                    last_look, next_look = seen, math.inf
                    continue
            if self._debugging and self._debugging.reply is None and self._debugging.is_running:
                started, first_trouble = now, math.inf  # the clock stands while a user thinks
            elif now >= limit:
                timed_out = not troubled
                break
            self._pump(min(max(limit - now, 0.01), _TICK_SECONDS))
            self._surroundings.tick()
        return self._conclude(Step(tuple(outcomes), seconds if timed_out else None))

    def _conclude(self, step: Step) -> Step:
        self._pump(0)  # what a rank wrote before it answered
        if not any(each.stuck or each.broke for each in step.ranks):
            return step
        # The outcomes are fixed by now: taking a stack can itself upset a rank.
        step = replace(step, ranks=tuple(self._with_evidence(step.ranks)))
        for outcome in step.ranks:
            rank = self.ranks[outcome.rank]
            if outcome.stuck:
                rank.forker.signal(rank.python_pid, signal.SIGKILL)
            rank.dismissed = (
                outcome.stuck or outcome.status is not None or isinstance(outcome.reply, Refused)
            )
        return step

    def _with_evidence(self, outcomes: Sequence[RankOutcome]) -> list[RankOutcome]:
        stuck = [self.ranks[outcome.rank] for outcome in outcomes if outcome.stuck]
        for rank in stuck:
            rank.outputs["stacks"].restart()
            rank.forker.signal(rank.python_pid, stacks.DUMP_SIGNAL)
        self._wait_for(
            lambda: all(rank.outputs["stacks"].size or not rank.is_running for rank in stuck), 2.0
        )
        # A dump has no last line to wait for, so wait until it stops growing.
        sizes = None
        while stuck and sizes != (sizes := [rank.outputs["stacks"].size for rank in stuck]):
            self._wait_for(lambda: False, 0.02)
        asked = [rank for rank in self.ranks if rank.is_running and len(self.ranks) > 1]
        for rank in asked:
            rank.snapshot = None
            with suppress(OSError):
                rank.side.send(Inspect())
        # A rank that holds the GIL never answers.
        self._wait_for(lambda: all(rank.snapshot or not rank.is_running for rank in asked), 0.5)
        return [self._add_evidence(outcome) for outcome in outcomes]

    def _add_evidence(self, outcome: RankOutcome) -> RankOutcome:
        rank = self.ranks[outcome.rank]
        return replace(
            outcome,
            stacks=rank.outputs["stacks"].text()
            if outcome.stuck or outcome.status is not None
            else "",
            output=rank.outputs["stdout"].text() + "\n" + rank.outputs["stderr"].text(),
            snapshot=rank.snapshot,
            variables=rank.snapshot.variables if rank.snapshot else rank.variables,
        )

    def _wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and (left := deadline - time.monotonic()) > 0:
            self._pump(left)

    def _pump(self, seconds: float) -> None:
        for descriptor, _ in self._events.poll(seconds * 1000):
            if not self._readers[descriptor]():
                self._events.unregister(descriptor)
        for rank in self.ranks:
            while rank.channel.inbox:
                self._take(rank, rank.channel.inbox.popleft()[0])

    def _take(self, rank: RankHandle, message: object) -> None:
        if isinstance(message, WantTerminal):
            self._lend_terminal(rank)
        elif isinstance(message, Quit):
            pytest.exit(message.reason, message.returncode)
        else:
            rank.reply = message

    def _lend_terminal(self, rank: RankHandle) -> None:
        if self._debugging and self._debugging is not rank:
            rank.send(Terminal(f"rank {self._debugging.index} has it", taken=True))
            return
        with self._surroundings.stdin() as stdin:
            if os.isatty(stdin):
                self._debugging = rank
                rank.send(Terminal(), [stdin, 1])
            else:
                rank.send(Terminal("pytest is not reading from a terminal, or runs under xdist"))

    @staticmethod
    def _read_forker(forker: Forker) -> bool:
        if forker.template.closed or not forker.read():
            raise ForkerLost(forker.template, "died while the test was running")
        return True
