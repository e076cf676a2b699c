"""The ranks of one test on this machine: hearing from them, and ending them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from pytest_cudarepro._inprocess import names
from pytest_cudarepro._isolation.parent.fork_server_handle import ForkServer, ForkServerLost
from pytest_cudarepro._isolation.parent.rank_handle import RankHandle
from pytest_cudarepro._isolation.parent.store import Store
from pytest_cudarepro._isolation.protocol.messages import INTERRUPT_SECONDS
from pytest_cudarepro._util.unpatched import select, time


class LocalHost:
    """The processes of one set of ranks on this machine, and the descriptors that lead to them.

    The launcher adds each rank and then the store. From then on `wait` reads whatever has arrived,
    and hands it to the rank or the fork server that it is for. `close` ends it all in two steps.
    Ranks that still have fixtures are interrupted, and get a short time to tear them down. Then
    every rank is killed with all that it has started, however the first step has ended.
    """

    def __init__(self) -> None:
        self._of_children: Path | None = None
        self.ranks: list[RankHandle] = []
        self._store: Store | None = None
        # Unlike poll, this gives events in the order in which they happened.
        self._events = select.epoll()
        self._readers: dict[int, Callable[[], bool]] = {}
        """For each descriptor, what to call when it is readable. False means that it has ended."""

    @property
    def pids(self) -> dict[int, int]:
        return {rank.index: rank.python_pid for rank in self.ranks}

    def let_children_record(self, folder: Path) -> None:
        """Until `close`, the processes that the ranks start may record themselves there."""
        self._of_children = folder
        folder.mkdir(0o700)
        names.open_folder(folder)

    def add(self, rank: RankHandle) -> None:
        self.ranks.append(rank)
        readers = rank.readers()
        readers[rank.server.channel.fileno()] = partial(_read_server, rank.server)
        # Ranks may share a server, whose descriptor is then registered already.
        for descriptor in readers.keys() - self._readers.keys():
            self._events.register(descriptor, select.EPOLLIN)
        self._readers |= readers

    def add_store(self, store: Store) -> None:
        """The store's process is started when the first rank connects to it."""

        def start() -> bool:
            store.start()
            return False  # from now on, that process takes the connections

        self._store = store
        self._events.register(store.listener, select.EPOLLIN)
        self._readers[store.listener] = start

    def wait(self, seconds: float) -> None:
        for descriptor, _ in self._events.poll(seconds):
            read = self._readers[descriptor]
            is_open = read()
            if not is_open:
                self._events.unregister(descriptor)

    def close(self) -> None:
        try:
            self._interrupt()
        finally:  # a second Ctrl-C waits for no teardown
            self._end()

    def _interrupt(self) -> None:
        """Let ranks that are given up, as after Ctrl-C or `pytest.exit`, briefly tear down."""
        busy = [rank for rank in self.ranks if rank.has_fixtures and rank.is_running]
        for rank in busy:
            rank.interrupt()
        deadline = time.monotonic() + INTERRUPT_SECONDS
        # Ctrl-C may have cut a message in two, and the rest of it then makes no sense.
        with suppress(Exception):
            while any(rank.is_running and not rank.server.template.closed for rank in busy):
                seconds_left = deadline - time.monotonic()
                if seconds_left <= 0:
                    break
                self.wait(seconds_left)

    def _end(self) -> None:
        try:
            for server, pids in self._pids_by_server().items():
                if not server.template.closed:
                    with suppress(ForkServerLost):  # then its guardian has ended them
                        server.clear(pids)
        finally:
            self._events.close()
            if self._of_children:
                names.close_folder(self._of_children)
                with suppress(OSError):
                    self._of_children.rmdir()  # if no process was started
            for rank in self.ranks:
                rank.close()
            if self._store:
                with suppress(ForkServerLost):
                    self._store.close()

    def _pids_by_server(self) -> dict[ForkServer, list[int]]:
        pids: dict[ForkServer, list[int]] = {}
        for rank in self.ranks:
            pids.setdefault(rank.server, []).append(rank.pid)
        return pids


def _read_server(server: ForkServer) -> bool:
    # Starting the store may already have taken in the news that this event was for.
    if server.template.closed or not server.is_alive():
        raise ForkServerLost(server.template, "died while the test was running")
    return True
