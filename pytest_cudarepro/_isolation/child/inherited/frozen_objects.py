"""Keeping what the imports have made from a fork's garbage collector, until that could show.

A collection writes to every object, so a fork would copy all the pages of its server. Its objects
therefore stay frozen until some code asks for a full collection or for a list of objects, or until
the test has allocated much.
"""

from __future__ import annotations

import gc as real_gc
import sys
from typing import Any

from pytest_cudarepro._util.unpatched import gc

_OLDEST_GENERATION = 2
_MOST_COLLECTIONS_WHILE_FROZEN = 8
"""How many automatic full collections may leave the imports' objects out.

Python promises no time for such a collection. A lazy import, as of dynamo, brings a few.
"""
_REVEALING_FUNCTIONS = ("freeze", "get_freeze_count", "get_objects", "get_referrers", "unfreeze")
"""The functions of `gc` whose results would show that objects are frozen."""


class FrozenObjects:
    """The objects that a rank has inherited, which stay frozen for as long as no test can tell.

    A template makes this, which takes the revealing functions out of `gc`, so that each look-up of
    one is seen. A rank calls `thaw_when_needed` before its first test. From then on, the objects
    thaw at such a look-up, at a full collection that code has asked for, or after many automatic
    ones. They never freeze again.
    """

    def __init__(self) -> None:
        self.have_thawed = False
        self._is_in_a_test = False
        self._automatic_collections = 0
        # A wrapper would be among the referrers that it lists, so the look-up is watched instead.
        for name in _REVEALING_FUNCTIONS:
            delattr(real_gc, name)
        vars(real_gc)["__getattr__"] = self._look_up
        self._references = _count_references()

    def thaw_when_needed(self) -> None:
        """Begin to watch the tests. Call this in a rank, before its first one."""
        self._is_in_a_test = True
        if _count_references() > self._references:  # as after `from gc import get_objects`
            self.thaw()
        else:
            gc.callbacks.append(self._before_collection)

    def thaw(self) -> None:
        if not self.have_thawed:
            self.have_thawed = True
            gc.unfreeze()

    def collect_the_rest(self) -> None:
        """Run a collection for the plugin's own sake, which thaws nothing."""
        self._is_in_a_test = False
        gc.collect()
        self._is_in_a_test = True

    def _before_collection(self, phase: str, details: dict[str, int]) -> None:
        if not self._is_in_a_test or phase != "start":
            return
        if details["generation"] != _OLDEST_GENERATION:
            return
        # The interpreter starts a collection once the youngest generation is over its threshold.
        is_automatic = gc.isenabled() and 0 < gc.get_threshold()[0] < gc.get_count()[0]
        if not is_automatic:
            self.thaw()
            return
        self._automatic_collections += 1
        if self._automatic_collections > _MOST_COLLECTIONS_WHILE_FROZEN:
            self.thaw()

    def _look_up(self, name: str) -> Any:
        if name not in _REVEALING_FUNCTIONS:
            raise AttributeError(f"module 'gc' has no attribute {name!r}")
        if self._is_in_a_test:
            self.thaw()
        return getattr(gc, name)


def _count_references() -> int:
    """How many references the revealing functions have. A module that keeps one adds to it."""
    return sum(sys.getrefcount(getattr(gc, name)) for name in _REVEALING_FUNCTIONS)
