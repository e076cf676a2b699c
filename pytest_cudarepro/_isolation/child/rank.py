"""A rank: runs each phase of a test when the parent says so, and reports it at once.

Phases go in lock-step. No rank calls a test whose set-up failed on a peer, and none closes its
connections while a peer is still in the last collective.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import NoReturn, Protocol

import pytest

from pytest_cudarepro._facts.refusal import Refusal
from pytest_cudarepro._inprocess import names, native_stack, start
from pytest_cudarepro._inprocess.checks import cuda_checks
from pytest_cudarepro._isolation.child import debugger, fork_safety, rendezvous, snapshot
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
    Report,
    SetUp,
)
from pytest_cudarepro._plan.names import COMMAND_VARIABLE, checksum_of_arguments
from pytest_cudarepro._util.processes import moved_up
from pytest_cudarepro._util.unpatched import faulthandler, os, signal, thread, time


class _PermittedExit(BaseException):
    """A rank that may die has called `sys.exit`."""

    def __init__(self, status: int) -> None:
        self.status = status


class Runner(Protocol):
    """What a rank runs: pytest's tests, or the work of another harness."""

    def run_test(self) -> None:
        """Take the rank's `test` through its phases."""

    def tear_down(self) -> None:
        """Tear down whatever is still set up, with no report."""

    def join_threads(self) -> None: ...

    def wind_up(self) -> None:
        """Join the threads, and report what goes wrong before the exit handlers."""


class Rank:
    """The process of one rank: its link to the parent, and its life from the fork to its end.

    It is made right after the fork, and waits there to be told which rank it is. Once the test's
    module is imported, `serve` runs each test that the parent orders, until it is told to leave.
    A process that the test has forked ends as soon as it comes back into this class.
    """

    def __init__(self, descriptors: list[int], inheritance: fork_safety.Inheritance) -> None:
        channel, side, stdout, stderr, self._stacks, self.relay, calls = descriptors
        for descriptor, standard in ((stdout, 1), (stderr, 2)):
            os.dup2(descriptor, standard)
            os.close(descriptor)
        os.set_inheritable(self._stacks, False)
        os.set_inheritable(self.relay, False)
        start.take_stacks_of_rank(self._stacks)
        os.register_at_fork(after_in_child=native_stack.withdraw)
        self._pid = os.getpid()
        # A dying process closes its descriptors by their numbers, upwards or downwards. With one of
        # ours on each side of the test's sockets, the parent hears of a death before a peer does.
        self._channel, self._side = Channel(channel), Channel(moved_up(side))
        self._temporaries, self._shutdown = inheritance.temporaries, inheritance.shutdown
        self.own_group: object = None
        """That of the `process_group` fixture."""
        self.has_joined_for_peers = False
        """It has made that group only because its peers waited for it, so the fixture has not."""
        self._leaves_briefly = False
        self.gpu_work = cuda_checks.GpuWork()
        self.log = PhaseLog()
        self.test: SetUp
        identity = self.receive()
        assert isinstance(identity, RankIdentity)
        self.identity = identity
        fork_safety.set_variables(identity.inherited | identity.variables)
        inheritance.renew(identity.seed)
        if identity.session is None:
            exit_handlers.watch_inherited_handlers(self._report_removal)
        self._store = rendezvous.StoreClient(identity.topology)
        if identity.has_peers:
            self._store.install()
        self.folder_of_children = identity.folder / names.OF_A_TEST
        self.process = start.watch_rank(self.folder_of_children, calls, identity.rank)

    def serve(self, runner: Runner) -> NoReturn:
        """Call this once the imports are done."""
        fork_safety.set_variables(self.identity.variables)  # again, whatever the imports have set
        start.take_stacks_of_rank(self._stacks)  # again, as pytest has sent them to stderr
        debugger.install(self._channel, self.identity.rank)
        if self.identity.has_peers:
            snapshot.answer_inspections(self._side)
        else:
            os.environ[COMMAND_VARIABLE] = checksum_of_arguments()
        self._shutdown.frozen.thaw_when_needed()
        signal.signal(INTERRUPT_SIGNAL, signal.default_int_handler)
        self.send(Ready(self._pid))
        try:
            status = self._run_tests(runner)
        except KeyboardInterrupt:
            self._die_of_interrupt(runner)
        self._leave(status)

    @contextmanager
    def checks(self, test: cuda_checks.Defined, *, of_body: bool = False) -> Iterator[None]:
        """Goes around each phase, and around each example of a sweep."""
        __tracebackhide__ = True
        leak_check: AbstractContextManager[None] = nullcontext()
        if of_body and self.test.check_leaks:
            leak_check = cuda_checks.no_leak(test)
        with leak_check, self._sanitizers_flushed(), self.gpu_work.finished(test):
            try:
                yield
            except BaseException as error:
                # By its name, as only a sweep pays for the import of Hypothesis.
                is_rejection = type(error).__name__ == "UnsatisfiedAssumption"
                if not (is_rejection or isinstance(error, Refusal)):
                    self.log.date_trouble(self.test.pids)
                    self.process.note_unreaped_children()
                raise

    @contextmanager
    def _sanitizers_flushed(self) -> Iterator[None]:
        """The parent reads their ledgers as soon as it has this rank's answer."""
        __tracebackhide__ = True
        try:
            yield
        finally:
            self.process.flush_sanitizers()

    def report(self, report: pytest.TestReport, describe: Callable[[PhaseLog], Report]) -> None:
        """End a phase. `describe` makes the message from its log."""
        self._end_if_forked()
        log, self.log = self.log, PhaseLog()
        if self.identity.may_die and [type(error) for error in log.errors] == [SystemExit]:
            raise _PermittedExit(shutdown.status_after(log.errors[0]))
        self.gpu_work.failures += log.errors
        message = describe(log)
        if log.errors and report.failed and self.test.post_mortem:
            debugger.post_mortem(
                self._channel, self.identity.rank, log.errors[-1], report.longreprtext
            )
        self.send(message)

    def finish_late_work(self, test: cuda_checks.Defined) -> pytest.CallInfo[None]:
        """Free what the test has dropped, and wait for the kernels that came after its teardown."""

        def finish() -> None:
            __tracebackhide__ = True
            with self.gpu_work.finished(test):
                pass

        self._shutdown.frozen.collect_the_rest()
        return pytest.CallInfo.from_call(finish, "teardown")

    def watch_removals(self) -> None:
        """Call this before code that may remove files which the next fork needs."""
        if self.identity.session is None:
            exit_handlers.watch_removals(self._report_removal)

    def send(self, message: object) -> None:
        self._end_if_forked()
        self._channel.send(message)

    def receive(self) -> object:
        self._end_if_forked()
        try:
            while isinstance(message := self._channel.receive()[0], Join | HangUp):
                if isinstance(message, HangUp):
                    rendezvous.hang_up(self.identity.topology.port)
                    continue
                self.has_joined_for_peers = True
                # In a thread, as the peers may yet fail before they get there.
                thread.start_new_thread(rendezvous.make_group, (self.identity, self.test.timeout))
        except EOFError:
            os._exit(1)
        return message

    def put_back(self, order: object) -> None:
        self._channel.inbox.appendleft((order, []))

    @property
    def has_an_order(self) -> bool:
        return bool(self._channel.inbox)

    def gets_an_order_within(self, seconds: float) -> bool:
        return self.has_an_order or self._channel.has_news(seconds)

    def _run_tests(self, runner: Runner) -> int:
        """Returns the status with which the process is to end."""
        try:
            while isinstance(order := self.receive(), SetUp):
                self.test, self.gpu_work.failures = order, []
                runner.run_test()
                self._store.end_test()
            assert isinstance(order, Leave)
            self._leaves_briefly = order.briefly
        except _PermittedExit as stop:
            # Its peers are still in the test, so a teardown would meet the wrong collectives.
            runner.join_threads()
            return stop.status
        except pytest.exit.Exception as request:
            self.log.last_raised = request
            signal.signal(INTERRUPT_SIGNAL, signal.SIG_IGN)
            self.send(Quit(request.msg, request.returncode))
        runner.wind_up()
        self.process.flush_sanitizers()
        return 0

    def _leave(self, status: int) -> NoReturn:
        self._end_if_forked()
        # CUDA's destructors would only meet a lost context's error again, or wait for the kernel.
        if self._leaves_briefly or self.gpu_work.is_lost_or_stuck():
            shutdown.run_exit_handlers()
            shutdown.exit_at_once(status)
        try:
            may_skip = not self.identity.ends_whole
            self._shutdown.leave(status, may_skip=may_skip, own_group=self.own_group)
        finally:
            self._channel.keep_open()
            self._side.keep_open()

    def _die_of_interrupt(self, runner: Runner) -> NoReturn:
        faulthandler.dump_traceback(self._stacks)
        signal.signal(INTERRUPT_SIGNAL, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

        def die_after(seconds: float) -> None:
            time.sleep(seconds)
            signal.raise_signal(signal.SIGINT)

        if os.getpid() == self._pid:
            thread.start_new_thread(die_after, (INTERRUPT_SECONDS,))
            with suppress(BaseException):
                runner.tear_down()
            shutdown.run_exit_handlers()
        die_after(0)
        shutdown.exit_at_once(128 + signal.SIGINT)  # the test has blocked the signal

    def _report_removal(self, path: str) -> None:
        if not self._temporaries.holds(path):
            self._channel.send(Removed())

    def _end_if_forked(self) -> None:
        if os.getpid() != self._pid:
            shutdown.exit_at_once(shutdown.status_after(self.log.last_raised))
