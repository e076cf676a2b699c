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
    """Returns only in a forked child, with its order and descriptors."""
    processes.adopt_orphans()
    # Collections in a child would otherwise touch, and so copy, every page of torch's objects.
    gc.freeze()
    wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    previous_waker = signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    try:
        order = _ForkServer(channel, wake).run()
    except (EOFError, ConnectionError):
        processes.end_children()
        os._exit(0)
    signal.set_wakeup_fd(previous_waker)
    signal.signal(signal.SIGCHLD, handler)
    os.close(wake)
    os.close(waker)
    channel.close()
    os.setsid()  # a test that signals its own process group must not hit us
    return order


class _ForkServer:
    def __init__(self, channel: Channel, wake: int) -> None:
        self._channel = channel
        self._wake = wake
        self._live: set[int] = set()

    def run(self) -> tuple[Fork | Exec, list[int]]:
        events = select.poll()
        events.register(self._wake, select.POLLIN)
        events.register(self._channel, select.POLLIN)
        while True:
            while self._channel.inbox:
                message, descriptors = self._channel.inbox.popleft()
                if isinstance(message, Fork) and message.in_huge_pages:
                    move_into_huge_pages()
                if isinstance(message, Fork | Exec) and self._fork(descriptors):
                    return message, descriptors
                if isinstance(message, Signal) and processes.is_descendant(message.pid):
                    with suppress(ProcessLookupError):
                        os.kill(message.pid, message.number)
                if isinstance(message, Clear):
                    self._clear(self._live.intersection(message.pids))
            for descriptor, _ in events.poll():
                if descriptor == self._wake:
                    os.read(self._wake, 4096)
                    self._reap()
                elif not self._channel.read():
                    raise EOFError

    def _fork(self, descriptors: list[int]) -> bool:
        with warnings.catch_warnings():
            # Importing torch leaves an idle BLAS thread, which Python 3.12 warns about.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid:
            self._live.add(pid)
            for descriptor in descriptors:
                os.close(descriptor)
            self._channel.send(Forked(pid))
        return pid == 0

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._live:
                    self._live.remove(ended[0])
                    status = os.waitstatus_to_exitcode(ended[1])
                    self._channel.send(Exited(ended[0], status, time.monotonic()))

    def _clear(self, pids: set[int]) -> None:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)
        self._live -= pids
        processes.end_children(spare=self._live)
        self._channel.send(Cleared())
