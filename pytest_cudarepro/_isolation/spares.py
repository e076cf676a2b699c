"""Ranks forked ahead for the next test, while this one's wait for each other."""

from __future__ import annotations

from pytest_cudarepro._isolation.forker_handles import Collector, Forker
from pytest_cudarepro._isolation.messages import Fork
from pytest_cudarepro._isolation.rank_handle import RankHandle

_MAX_SPARES = 8


class Spares:
    def __init__(self) -> None:
        self._ranks: list[RankHandle] = []
        self._last_forkers: list[Forker] = []

    def take(self, forker: Forker) -> RankHandle | None:
        for rank in [rank for rank in self._ranks if rank.forker is forker]:
            rank.wait_for_fork()
            # One that has died at rest has harmed no test.
            if not rank.channel.has_news():
                self._ranks.remove(rank)
                return rank
        return None

    def restock(self, forkers: list[Forker]) -> None:
        """Once the same forkers have served two tests in a row, expect a third."""
        self.discard()
        if forkers == self._last_forkers:
            for forker in forkers[:_MAX_SPARES]:
                if isinstance(forker, Collector):
                    self._ranks.append(RankHandle(forker, Fork("rank")))
        self._last_forkers = forkers

    def discard(self) -> None:
        while self._ranks:
            self._ranks.pop().close()  # it ends when its channel does
