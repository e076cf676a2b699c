"""The call log of a test's rank, which its parent reads if the test goes wrong."""

from __future__ import annotations

from pytest_cudarepro._inprocess.listeners.base import World
from pytest_cudarepro._inprocess.listeners.call_log import CallLog
from pytest_cudarepro._util.unpatched import os


class RankCallLog(CallLog):
    """It empties its file when it ends, so that the parent takes no old call for the last."""

    def __init__(self, descriptor: int, *, rank: int, size: int) -> None:
        super().__init__(descriptor, on_fault=lambda error: os.ftruncate(descriptor, 0))
        self._place = rank, size

    def new_world(self, world: World) -> None:
        # The calls would name ranks by other numbers than the test's, so this ends the log.
        if (world.rank, world.size) != self._place:
            raise LookupError("the test has made a world of its own")
        super().new_world(world)
