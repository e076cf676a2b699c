"""The ranks of one test on this machine: hearing from them, and ending them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pytest_cudarepro._isolation.parent.fork_server_handle import ForkServer, ForkServerLost
from pytest_cudarepro._isolation.parent.rank_handle import RankHandle
from pytest_cudarepro._isolation.parent.store import Store
from pytest_cudarepro._isolation.protocol.messages import INTERRUPT_SECONDS
from pytest_cudarepro._util.unpatched import select, time


class LocalHost:
    def __init__(self) -> None:
        self.ranks: list[RankHandle] = []
        self._store: Store | None = None
        # Unlike poll, this gives events in the order in which they happened.
        self._events = select.epoll()
        self._readers: dict[int, Callable[[], bool]] = {}

    @property
    def pids(self) -> dict[int, int]:
        return {rank.index: rank.python_pid for rank in self.ranks}

    def add(self, rank: RankHandle) -> None:
        self.ranks.append(rank)
        readers = rank.readers() | {rank.server.channel.fileno(): partial(_read, rank.server)}
        for descriptor in readers.keys() - self._readers.keys():
            self._events.register(descriptor, select.EPOLLIN)
        self._readers |= readers

    def add_store(self, store: Store) -> None:
        def start() -> bool:
            store.start()
            return False

        self._store = store
        self._events.register(store.listener, select.EPOLLIN)
        self._readers[store.listener] = start

    def wait(self, seconds: float) -> None:
        for descriptor, _ in self._events.poll(seconds):
            if not self._readers[descriptor]():
                self._events.unregister(descriptor)

    def close(self) -> None:
        try:
            self._interrupt()
        finally:  # a second Ctrl-C waits for no teardown
            self._end()

    def _interrupt(self) -> None:
        """Ranks that are given up, as after Ctrl-C or `pytest.exit`, may briefly tear down."""
        busy = [rank for rank in self.ranks if rank.has_fixtures and rank.is_running]
        for rank in busy:
            rank.interrupt()
        deadline = time.monotonic() + INTERRUPT_SECONDS
        # Ctrl-C may have cut a message in two, and the rest of it then makes no sense.
        with suppress(Exception):
            while (left := deadline - time.monotonic()) > 0 and any(
                rank.is_running and not rank.server.template.closed for rank in busy
            ):
                self.wait(left)

    def _end(self) -> None:
        try:
            for server in dict.fromkeys(rank.server for rank in self.ranks):
                if not server.template.closed:
                    with suppress(ForkServerLost):  # then its guardian has ended them
                        server.clear([rank.pid for rank in self.ranks if rank.server is server])
        finally:
            self._events.close()
            for rank in self.ranks:
                rank.close()
            if self._store:
                with suppress(ForkServerLost):
                    self._store.close()


def _read(server: ForkServer) -> bool:
    # Starting the store may already have taken in the news that this event was for.
    if server.template.closed or not server.is_alive():
        raise ForkServerLost(server.template, "died while the test was running")
    return True
