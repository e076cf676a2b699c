"""A rank: runs each phase of a test when the parent says so, and reports it at once.

Phases go in lock-step. No rank calls a test whose set-up failed on a peer, and none closes its
connections while a peer is still in the last collective.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import NoReturn

import pytest

from pytest_cudarepro._hardware import cuda_checks
from pytest_cudarepro._isolation.child import (
    debugger,
    fork_safety,
    native_stack,
    rendezvous,
    snapshot,
)
from pytest_cudarepro._isolation.child.ending import shutdown
from pytest_cudarepro._isolation.child.inherited import exit_handlers
from pytest_cudarepro._isolation.child.phase_log import PhaseLog
from pytest_cudarepro._isolation.protocol.channel import Channel
from pytest_cudarepro._isolation.protocol.messages import (
    INTERRUPT_SECONDS,
    INTERRUPT_SIGNAL,
    HangUp,
    Join,
    Leave,
    Quit,
    RankIdentity,
    Ready,
    Removed,
    SetUp,
)
from pytest_cudarepro._util.unpatched import faulthandler, fcntl, os, signal, thread, time

_HIGH_DESCRIPTOR = 500


class _PermittedExit(BaseException):
    """A rank that may die has called `sys.exit`."""

    def __init__(self, status: int) -> None:
        self.status = status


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
        self._temporaries, self._shutdown = inheritance.temporaries, inheritance.shutdown
        self._own_group: object = None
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
        self._shutdown.frozen.thaw_when_needed()
        signal.signal(INTERRUPT_SIGNAL, signal.default_int_handler)
        self._send(Ready(self._pid))
        try:
            status = self._run_tests()
        except KeyboardInterrupt:
            self._die_of_interrupt()
        self._leave(status)

    @abstractmethod
    def _run_test(self) -> None:
        """Take `self.test` through its phases."""

    @abstractmethod
    def _tear_down(self) -> None:
        """Tear down whatever is still set up, with no report."""

    @abstractmethod
    def _wind_up(self) -> None:
        """Join the threads, and report what goes wrong before the exit handlers."""

    @abstractmethod
    def _join_threads(self) -> None: ...

    def _run_tests(self) -> int:
        """Returns the status with which the process is to end."""
        try:
            while isinstance(order := self._receive()[0], SetUp):
                self.test = order
                self._run_test()
                self._store.end_test()
            assert isinstance(order, Leave)
        except _PermittedExit as stop:
            # Its peers are still in the test, so a teardown would meet the wrong collectives.
            self._join_threads()
            return stop.status
        except pytest.exit.Exception as request:
            self.log.last_raised = request
            signal.signal(INTERRUPT_SIGNAL, signal.SIG_IGN)
            self._send(Quit(request.msg, request.returncode))
        self._wind_up()
        return 0

    def _exit_if_permitted(self, errors: list[BaseException]) -> None:
        if self.identity.may_die and [type(each) for each in errors] == [SystemExit]:
            raise _PermittedExit(shutdown.status_after(errors[0]))

    def _leave(self, status: int) -> NoReturn:
        self._end_if_forked()
        if self.gpu_work.is_lost_or_stuck():
            # CUDA's destructors would only meet that error again, or wait for that kernel.
            shutdown.run_exit_handlers()
            shutdown.exit_at_once(status)
        try:
            may_skip = not self.identity.ends_whole
            self._shutdown.leave(status, may_skip=may_skip, own_group=self._own_group)
        finally:
            self._channel.keep_open()
            self._side.keep_open()

    def _die_of_interrupt(self) -> NoReturn:
        faulthandler.dump_traceback(self._stacks)
        signal.signal(INTERRUPT_SIGNAL, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

        def die_after(seconds: float) -> None:
            time.sleep(seconds)
            signal.raise_signal(signal.SIGINT)

        if os.getpid() == self._pid:
            thread.start_new_thread(die_after, (INTERRUPT_SECONDS,))
            with suppress(BaseException):
                self._tear_down()
            shutdown.run_exit_handlers()
        die_after(0)
        shutdown.exit_at_once(128 + signal.SIGINT)  # the test has blocked the signal

    def _report_removal(self, path: str) -> None:
        if not self._temporaries.holds(path):
            self._channel.send(Removed())

    def _end_if_forked(self) -> None:
        if os.getpid() != self._pid:
            shutdown.exit_at_once(shutdown.status_after(self.log.last_raised))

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
