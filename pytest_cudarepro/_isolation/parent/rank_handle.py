"""The parent's end of one rank: its descriptors, its output, and what it last said."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from pytest_cudarepro._diagnosis.reading import WATCHDOG_ALARM
from pytest_cudarepro._facts.rank_state import A_MOMENT_SECONDS
from pytest_cudarepro._facts.settings import settings_in
from pytest_cudarepro._facts.stacks import END_OF_NATIVE_FRAMES, fatal_signal
from pytest_cudarepro._inprocess.names import DUMP_SIGNAL
from pytest_cudarepro._isolation.parent.call_ring import CallRing
from pytest_cudarepro._isolation.parent.environment import HASH_SEED, seconds_to_abort
from pytest_cudarepro._isolation.parent.fork_server_handle import Collector, ForkServer
from pytest_cudarepro._isolation.parent.outcome import Evidence, RankOutcome, Vitals
from pytest_cudarepro._isolation.parent.output import Output
from pytest_cudarepro._isolation.parent.rank_link import RankStage
from pytest_cudarepro._isolation.protocol import relay
from pytest_cudarepro._isolation.protocol.channel import Channel
from pytest_cudarepro._isolation.protocol.messages import (
    INTERRUPT_SIGNAL,
    Connecting,
    Exec,
    Fork,
    Inspect,
    Leave,
    LiveText,
    Provisional,
    Quit,
    RankIdentity,
    Ready,
    Removed,
    Report,
    Snapshot,
    WantTerminal,
)
from pytest_cudarepro._util.memory import kills_for_memory
from pytest_cudarepro._util.unpatched import os, signal, time

_STREAMS = ("stdout", "stderr", "stacks")
_NATIVE_FRAMES_SECONDS = 2.0
"""Writing them needs the GIL, which a crashed process may never get."""


class RankHandle:
    """A `RankLink` to a process on this machine.

    Making one orders the fork, which may be ahead of any test. `start` tells the process which rank
    it is. From then on its `LocalHost` calls the `readers` as data arrive, and `poll` sorts the
    messages. `close` closes the parent's ends. Only its own methods change its state.
    """

    def __init__(self, server: ForkServer, order: Fork | Exec) -> None:
        """Orders the fork. The process then waits to be told which rank it is."""
        self.index = self.pid = self.python_pid = 0
        self.server = server
        self.state = RankStage.FORKED
        self.snapshot: Snapshot | None = None
        self.alarm_at = -math.inf
        self.has_fixtures = False
        """From its first set-up until it is told to leave."""
        self._reply: object = None
        self._provisional: Report | None = None
        self._variables: dict[str, str] = {}
        self._hash_seed = ""
        self._stream: Callable[[str], None] | None = None
        self._outputs: dict[str, Output] = {}
        self._dying_since = math.inf
        self._fatal_signal: int | None = None
        self._kill_at = math.inf
        self._kills_for_memory = 0
        self._calls = CallRing()
        self._channel, their_channel = Channel.pair()
        self._side, their_side = Channel.pair()
        pipes = [os.pipe() for _ in _STREAMS]
        self._pipes = {name: ours for name, (ours, _) in zip(_STREAMS, pipes, strict=True)}
        self._relay, their_relay = relay.pair()
        self._live_texts: list[LiveText] = []
        theirs = [their_channel, their_side, *(end for _, end in pipes), their_relay]
        try:
            self._promise = server.order_fork(order, [*theirs, self._calls.descriptor])
        except BaseException:
            self.close()
            raise
        finally:
            for descriptor in theirs:
                os.close(descriptor)

    def is_ready_to_start(self) -> bool:
        """False if it has died while it waited, which has harmed no test."""
        self._wait_for_fork()
        return not self._channel.has_news()

    def start(
        self,
        identity: RankIdentity,
        environ: Mapping[str, str],
        stream: Callable[[str], None] | None,
    ) -> None:
        """`environ` is what it starts with. `stream`, if given, shows its output as it comes."""
        self.index, self.state, self._stream = identity.rank, RankStage.RUNNING, stream
        self._variables, self._hash_seed = settings_in(environ), environ[HASH_SEED]
        self._kills_for_memory = kills_for_memory()
        self.log_to(identity.folder)
        self.send(identity)
        self._wait_for_fork()

    @property
    def has_replied(self) -> bool:
        return self._reply is not None

    @property
    def is_running(self) -> bool:
        return self.state is not RankStage.DISMISSED and self.pid not in self.server.exits

    @property
    def vitals(self) -> Vitals:
        exited = self.server.exits.get(self.pid)
        if exited is None:
            return Vitals(fatal_signal=self._fatal_signal, died_at=self._dying_since)
        was_killed = exited.status == -signal.SIGKILL
        return Vitals(
            exit_status=exited.status,
            fatal_signal=self._fatal_signal,
            died_at=min(self._dying_since, exited.at),
            ran_out_of_memory=was_killed and kills_for_memory() > self._kills_for_memory,
        )

    @property
    def stack_bytes(self) -> int:
        return self._outputs["stacks"].size

    def order(self, message: object) -> None:
        self._reply = self._provisional = self.snapshot = None
        self.has_fixtures = not isinstance(message, Leave)
        if self.is_running:
            self.send(message)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        with suppress(OSError):  # if it has died, its fork server will say how
            self._channel.send(message, descriptors)

    def poll(self) -> Iterator[object]:
        if self._fatal_signal and time.monotonic() > self._kill_at:
            self._kill_at = math.inf
            self.kill()
        texts, self._live_texts = self._live_texts, []
        yield from texts
        while self._channel.inbox:
            match message := self._channel.inbox.popleft()[0]:
                case WantTerminal() | Quit():
                    yield message
                case Connecting(done):
                    if self.state is not RankStage.DISMISSED:
                        self.state = RankStage.RUNNING if done else RankStage.CONNECTING
                case Provisional(report):
                    self._provisional = report
                case Removed():
                    assert isinstance(self.server, Collector)
                    self.server.is_spoiled = True
                case Ready(pid):  # under compute-sanitizer, this is not the process that was forked
                    self._reply, self.python_pid = message, pid
                case _:
                    self._reply = message

    def inspect(self, *, with_frames: bool) -> None:
        self.snapshot = None
        with suppress(OSError):
            self._side.send(Inspect(with_frames))

    def dump_stacks(self) -> None:
        if not self._fatal_signal:
            self._outputs["stacks"].restart()
            self.server.signal(self.python_pid, DUMP_SIGNAL)

    def interrupt(self) -> None:
        self.server.signal(self.python_pid, INTERRUPT_SIGNAL)

    def kill(self) -> None:
        self.server.signal(self.python_pid, signal.SIGKILL)

    def dismiss(self) -> None:
        self.state = RankStage.DISMISSED

    def may_yet_abort(self) -> bool:
        """The watchdog sleeps between its alarm and its abort, and a rank could pass meanwhile."""
        if self.alarm_at < 0 or not self.is_running:
            return False
        return time.monotonic() < self.alarm_at + seconds_to_abort(self._settings)

    def outcome(self, *, leaving: bool = False) -> RankOutcome:
        """Its outcome so far. Evidence such as stacks is added only where a step goes wrong."""
        vitals = self.vitals
        reply = self._reply
        if reply is None and vitals.exit_status is not None:
            reply = self._provisional
        return vitals.outcome(self.index, reply, self._hash_seed, leaving=leaving)

    def evidence(self) -> Evidence:
        records = self._calls.read()
        calls = tuple(records.calls) if records.is_whole else None
        return Evidence(
            dump=self._outputs["stacks"].text(),
            output=f"{self._outputs['stdout'].text()}\n{self._outputs['stderr'].text()}",
            calls=calls,
            memberships=tuple(records.memberships),
            is_making_calls=bool(calls and time.time() - calls[-1].at < A_MOMENT_SECONDS),
            variables=self._settings,
            provisional=self._provisional,
        )

    def log_to(self, folder: Path) -> None:
        for output in self._outputs.values():
            output.close()
        for name in _STREAMS:
            is_shown_live = self._stream is not None and name != "stacks"
            show = self._show_live if is_shown_live else None
            self._outputs[name] = Output(folder, f"rank{self.index}.{name}", show)

    def _show_live(self, line: str) -> None:
        assert self._stream is not None
        self._stream(f"[rank {self.index}] {line}")

    def take_output(self) -> dict[str, str]:
        printed = {name: self._outputs[name] for name in ("stdout", "stderr")}
        for output in printed.values():
            output.close()
        return {
            name: output.excerpt()
            for name, output in printed.items()
            if output.size and not self._stream
        }

    def readers(self) -> dict[int, Callable[[], bool]]:
        """For each descriptor, what to call when it is readable. False means that it has ended."""
        return {
            **{pipe: partial(self._read_output, name) for name, pipe in self._pipes.items()},
            self._channel.fileno(): self._read_channel,
            self._side.fileno(): self._read_side,
            self._relay: self._read_relay,
        }

    def close(self) -> None:
        self._channel.close()
        self._side.close()
        self._calls.close()
        for pipe in (*self._pipes.values(), self._relay):
            os.close(pipe)
        for output in self._outputs.values():
            output.close()

    @property
    def _settings(self) -> dict[str, str]:
        if self.snapshot:
            return self.snapshot.variables
        return self._variables

    def _wait_for_fork(self) -> None:
        self.pid = self.python_pid = self.server.pid_of(self._promise)

    def _read_output(self, name: str) -> bool:
        if data := os.read(self._pipes[name], 1 << 20):
            self._outputs[name].add(data)
            if name == "stacks":
                self._follow_crash(self._outputs[name].text())
            elif name == "stderr" and WATCHDOG_ALARM.encode() in data and not self.may_yet_abort():
                self.alarm_at = time.monotonic()
        return bool(data)

    def _follow_crash(self, dump: str) -> None:
        self._fatal_signal = self._fatal_signal or fatal_signal(dump)
        if self._fatal_signal:
            self._note_death()
            self._kill_at = time.monotonic() + _NATIVE_FRAMES_SECONDS
            if END_OF_NATIVE_FRAMES in dump:  # it may now be writing a core file
                self._kill_at = math.inf

    def _note_death(self) -> None:
        self._dying_since = min(self._dying_since, time.monotonic())

    def _read_channel(self) -> bool:
        alive = self._channel.read()
        if not alive:
            self._note_death()
        return alive

    def _read_relay(self) -> bool:
        try:
            for text in relay.receive(self._relay):
                self._live_texts.append(text)
        except EOFError:
            return False
        return True

    def _read_side(self) -> bool:
        alive = self._side.read()
        if not alive:
            self._note_death()
        while self._side.inbox:
            snapshot, _ = self._side.inbox.popleft()
            assert isinstance(snapshot, Snapshot)
            self.snapshot = snapshot
        return alive
