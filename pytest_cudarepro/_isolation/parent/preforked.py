"""Ranks forked ahead for the next test, while this one's wait for each other."""

from __future__ import annotations

from pytest_cudarepro._isolation.parent.fork_server_handle import Collector, ForkServer
from pytest_cudarepro._isolation.parent.rank_handle import RankHandle
from pytest_cudarepro._isolation.protocol.messages import Fork

_MAX_PREFORKED = 8
_TESTS_BEFORE_HUGE_PAGES = 8
"""Moving a collector's memory takes about as long as it saves in this many tests."""
_MAX_IN_HUGE_PAGES = 4
"""The most collectors that move their memory. Each then has a copy of its template's."""


class PreforkedRanks:
    """The ranks that have been forked for a test that is expected to come next.

    Each test first asks `take` for its ranks. While they run, `restock` drops those that were not
    taken and orders new ones. A rank that waits here does not yet know which it is, and has run
    nothing, so it can serve any test of its collector, or be dropped.

    The streak is the number of tests in a row that have used the same servers. When it is long
    enough, the collectors also move their memory into huge pages.
    """

    def __init__(self) -> None:
        self._ranks: list[RankHandle] = []
        self._last_servers: list[ForkServer] = []
        self._streak = 0
        self._in_huge_pages: set[Collector] = set()

    def take(self, server: ForkServer) -> RankHandle | None:
        for rank in self._ranks:
            if rank.server is server and rank.is_ready_to_start():
                self._ranks.remove(rank)
                return rank
        return None

    def restock(self, servers: list[ForkServer]) -> None:
        """Note this test's servers. Once they have served two tests in a row, expect a third."""
        self.discard()
        if servers == self._last_servers:
            self._streak += 1
        else:
            self._streak = 1
        self._last_servers = servers
        if self._streak == 1:
            return
        collectors = [
            server for server in servers[:_MAX_PREFORKED] if isinstance(server, Collector)
        ]
        in_huge_pages = self._are_huge_pages_due(collectors)
        if in_huge_pages:
            # The collectors that have moved earlier give up their copies of the memory.
            for idle in self._in_huge_pages.difference(collectors):
                idle.close()
            self._in_huge_pages = set(collectors)
        for collector in collectors:
            self._ranks.append(RankHandle(collector, Fork("rank", in_huge_pages=in_huge_pages)))

    def discard(self) -> None:
        while self._ranks:
            self._ranks.pop().close()  # it ends when its channel does

    def _are_huge_pages_due(self, collectors: list[Collector]) -> bool:
        if self._streak != _TESTS_BEFORE_HUGE_PAGES:
            return False
        return 0 < len(collectors) <= _MAX_IN_HUGE_PAGES
