"""A rank: runs each phase of a test when the parent says so, and reports it at once.

Phases go in lock-step. No rank calls a test whose set-up failed on a peer, and none closes its
connections while a peer is still in the last collective.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import NoReturn

from pytest_cudarepro._hardware import cuda_checks
from pytest_cudarepro._isolation.child import (
    debugger,
    fork_safety,
    native_stack,
    rendezvous,
    snapshot,
)
from pytest_cudarepro._isolation.child.inherited import exit_handlers
from pytest_cudarepro._isolation.child.phase_log import PhaseLog
from pytest_cudarepro._isolation.protocol.channel import Channel
from pytest_cudarepro._isolation.protocol.messages import (
    HangUp,
    Join,
    Leave,
    RankIdentity,
    Ready,
    Removed,
    SetUp,
)
from pytest_cudarepro._util.unpatched import fcntl, os, thread

_HIGH_DESCRIPTOR = 500


class Rank(ABC):
    """What every rank does, whether it runs pytest's tests or the work of another harness."""

    def __init__(self, descriptors: list[int], inheritance: fork_safety.Inheritance) -> None:
        channel, side, stdout, stderr, self._stacks, self._relay = descriptors
        for descriptor, standard in ((stdout, 1), (stderr, 2)):
            os.dup2(descriptor, standard)
            os.close(descriptor)
        os.set_inheritable(self._stacks, False)
        os.set_inheritable(self._relay, False)
        snapshot.dump_stacks_to(self._stacks)
        os.register_at_fork(after_in_child=native_stack.withdraw)
        self._pid = os.getpid()
        self._channel, self._side = Channel(channel), Channel(_moved_up(side))
        self._temporaries = inheritance.temporaries
        self.gpu_work = cuda_checks.GpuWork()
        self.log = PhaseLog()
        self.test: SetUp
        identity, _ = self._receive()
        assert isinstance(identity, RankIdentity)
        self.identity = identity
        fork_safety.set_variables(identity.variables)
        inheritance.renew(identity.seed)
        if identity.session is None:
            exit_handlers.watch_inherited_handlers(self._report_removal)
        self._store = rendezvous.StoreClient(identity.topology)
        if identity.has_peers:
            self._store.install()

    def _serve(self) -> NoReturn:
        debugger.install(self._channel, self.identity.rank)
        if self.identity.has_peers:
            snapshot.answer_inspections(self._side)
        self._send(Ready(self._pid))
        while isinstance(order := self._receive()[0], SetUp):
            self.test = order
            self._run_test()
            self._store.end_test()
        assert isinstance(order, Leave)
        self._wind_up()
        exit_handlers.leave()

    @abstractmethod
    def _run_test(self) -> None:
        """Take `self.test` through its phases."""

    @abstractmethod
    def _wind_up(self) -> None:
        """Report what goes wrong between the last teardown and the exit handlers."""

    def _report_removal(self, path: str) -> None:
        if not self._temporaries.holds(path):
            self._channel.send(Removed())

    def _end_if_forked(self) -> None:
        if os.getpid() != self._pid:
            exit_handlers.end_as_after(self.log.last_raised)

    def _send(self, message: object) -> None:
        self._end_if_forked()
        self._channel.send(message)

    def _receive(self) -> tuple[object, list[int]]:
        self._end_if_forked()
        try:
            while isinstance((message := self._channel.receive())[0], Join | HangUp):
                if isinstance(message[0], HangUp):
                    rendezvous.hang_up(self.identity.topology.port)
                    continue
                # In a thread, as the peers may yet fail before they get there.
                thread.start_new_thread(rendezvous.make_group, (self.identity, self.test.timeout))
        except EOFError:
            os._exit(1)
        return message


def _moved_up(descriptor: int) -> int:
    """A dying process closes its descriptors by their numbers, upwards or downwards.

    With one of ours on each side of the test's sockets, the parent hears of a death before a peer.
    """
    with suppress(OSError):
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
        os.close(descriptor)
        return moved
    return descriptor
