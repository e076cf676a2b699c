"""The loop of a template or collector: fork on request, report exits, leave nothing behind."""

from __future__ import annotations

import warnings
from contextlib import suppress

from pytest_cudarepro._isolation.protocol.channel import Channel
from pytest_cudarepro._isolation.protocol.messages import (
    Clear,
    Cleared,
    Exec,
    Exited,
    Fork,
    Forked,
    Signal,
)
from pytest_cudarepro._util import processes
from pytest_cudarepro._util.memory import move_into_huge_pages
from pytest_cudarepro._util.unpatched import gc, os, select, signal, time


def serve(channel: Channel) -> tuple[Fork | Exec, list[int]]:
    """Carry out the parent's orders until it closes the channel, and then end this process.

    This returns only in a forked child, with the order for its fork and its descriptors.
    """
    processes.adopt_orphans()
    # Collections in a child would otherwise touch, and so copy, every page of torch's objects.
    gc.freeze()
    # Python writes to this pipe when a signal has come that has a handler, which ends the poll.
    wakeup_reader, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    previous_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    previous_writer = signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    try:
        order_and_descriptors = _ServerLoop(channel, wakeup_reader).run()
    except (EOFError, ConnectionError):
        processes.end_children()
        os._exit(0)

    # This is the child, which must keep nothing of the server's.
    signal.set_wakeup_fd(previous_writer)
    signal.signal(signal.SIGCHLD, previous_handler)
    os.close(wakeup_reader)
    os.close(wakeup_writer)
    channel.close()
    os.setsid()  # a test that signals its own process group must not hit the server
    return order_and_descriptors


class _ServerLoop:
    """The loop in which a server waits for orders and for the exits of its children.

    Orders are carried out in the order in which they came. `Fork` and `Exec` are answered with
    `Forked`, and `Clear` with `Cleared`. A child that ends by itself is reported with `Exited`.

    `_live` has the children that were forked here and have not been reaped, so none of these
    numbers can have passed to another process. Any other child is an orphan that a test has left.
    """

    def __init__(self, channel: Channel, wakeup: int) -> None:
        self._channel = channel
        self._wakeup = wakeup
        self._live: set[int] = set()

    def run(self) -> tuple[Fork | Exec, list[int]]:
        """Returns only in a child. Raises `EOFError` once the parent has closed the channel."""
        events = select.poll()
        events.register(self._wakeup, select.POLLIN)
        events.register(self._channel, select.POLLIN)
        while True:
            while self._channel.inbox:
                order, descriptors = self._channel.inbox.popleft()
                if isinstance(order, Fork | Exec):
                    is_child = self._fork(order, descriptors)
                    if is_child:
                        return order, descriptors
                elif isinstance(order, Signal):
                    self._signal(order)
                elif isinstance(order, Clear):
                    self._clear(self._live.intersection(order.pids))
            for descriptor, _ in events.poll():
                if descriptor == self._wakeup:
                    os.read(self._wakeup, 4096)
                    self._reap()
                elif not self._channel.read():
                    raise EOFError

    def _fork(self, order: Fork | Exec, descriptors: list[int]) -> bool:
        """Returns true in the child, and false in the server."""
        if isinstance(order, Fork) and order.in_huge_pages:
            move_into_huge_pages()
        with warnings.catch_warnings():
            # Importing torch leaves an idle BLAS thread, which Python warns about from 3.12 on.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            return True
        self._live.add(pid)
        for descriptor in descriptors:
            os.close(descriptor)
        self._channel.send(Forked(pid))
        return False

    def _signal(self, order: Signal) -> None:
        # The process may have ended since the parent asked, and a stranger may have its number.
        if processes.is_descendant(order.pid):
            with suppress(ProcessLookupError):
                os.kill(order.pid, order.number)

    def _reap(self) -> None:
        """Reap each child that has ended, and report those that were forked here."""
        with suppress(ChildProcessError):
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    return
                if pid in self._live:
                    self._live.remove(pid)
                    status = os.waitstatus_to_exitcode(wait_status)
                    self._channel.send(Exited(pid=pid, status=status, at=time.monotonic()))

    def _clear(self, pids: set[int]) -> None:
        """Kill these children, and then every orphan."""
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)
        self._live -= pids
        processes.end_children(spare=self._live)
        self._channel.send(Cleared())
