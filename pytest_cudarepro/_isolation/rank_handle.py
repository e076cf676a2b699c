"""The parent's end of one rank: its descriptors, its output, and what it last said."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from pytest_cudarepro._isolation.channel import Channel
from pytest_cudarepro._isolation.forker_handles import Forker
from pytest_cudarepro._isolation.messages import Exec, Fork, Report, Snapshot
from pytest_cudarepro._isolation.outcome import RankOutcome
from pytest_cudarepro._isolation.output import Output

_STREAMS = ("stdout", "stderr", "stacks")


class RankHandle:
    def __init__(self, forker: Forker, job: Fork | Exec) -> None:
        """Orders the fork. The process then waits to be told which rank it is."""
        self.index = self.pid = self.python_pid = 0
        self.forker = forker
        self.reply: object = None
        self.snapshot: Snapshot | None = None
        self.variables: dict[str, str] = {}
        self.outputs: dict[str, Output] = {}
        self.dismissed = False
        """Its end has been seen or ordered, and is no news."""
        self._silent_since: float | None = None
        self.channel, their_channel = Channel.pair()
        self.side, their_side = Channel.pair()
        pipes = [os.pipe() for _ in _STREAMS]
        self._pipes = {name: ours for name, (ours, _) in zip(_STREAMS, pipes, strict=True)}
        theirs = [their_channel, their_side, *(end for _, end in pipes)]
        try:
            self._promise = forker.order_fork(job, theirs)
        except BaseException:
            self.close()
            raise
        finally:
            for descriptor in theirs:
                os.close(descriptor)

    def wait_for_fork(self) -> None:
        self.pid = self.python_pid = self.forker.pid_of(self._promise)

    @property
    def status(self) -> int | None:
        return self.forker.exits.get(self.pid)

    @property
    def is_running(self) -> bool:
        return not self.dismissed and self.status is None

    def readers(self) -> dict[int, Callable[[], bool]]:
        """For each descriptor, what to call when it is readable. False means that it has ended."""
        return {
            **{pipe: partial(self._read_output, name) for name, pipe in self._pipes.items()},
            self.channel.fileno(): self._read_channel,
            self.side.fileno(): self._read_side,
        }

    def log_to(self, folder: Path, stream: Callable[[str], None] | None) -> None:
        for output in self.outputs.values():
            output.close()
        labelled = (lambda line: stream(f"[rank {self.index}] {line}")) if stream else None
        self.outputs = {
            name: Output(
                folder / f"rank{self.index}.{name}", None if name == "stacks" else labelled
            )
            for name in _STREAMS
        }

    def send(self, message: object, descriptors: list[int] | None = None) -> None:
        with suppress(OSError):  # if it has died, its forker will say how
            self.channel.send(message, descriptors or ())

    def outcome(self, *, leaving: bool = False) -> RankOutcome:
        """Its outcome so far. Evidence such as stacks is added only where a step goes wrong."""
        status = None if leaving and self.status == 0 else self.status
        at = self._silent_since or time.time()
        if status is None and isinstance(self.reply, Report):
            at = self.reply.data["stop"]
        stuck = self.reply is None and self.status is None
        return RankOutcome(self.index, self.reply, status, at, stuck)

    def close(self) -> None:
        self.channel.close()
        self.side.close()
        for pipe in self._pipes.values():
            os.close(pipe)
        for output in self.outputs.values():
            output.close()

    def _read_output(self, name: str) -> bool:
        if data := os.read(self._pipes[name], 1 << 20):
            self.outputs[name].add(data)
        return bool(data)

    def _read_channel(self) -> bool:
        alive = self.channel.read()
        if not alive:  # the nearest we can get to the time of a death
            self._silent_since = time.time()
        return alive

    def _read_side(self) -> bool:
        alive = self.side.read()
        while self.side.inbox:
            snapshot, _ = self.side.inbox.popleft()
            assert isinstance(snapshot, Snapshot)
            self.snapshot = snapshot
        return alive
