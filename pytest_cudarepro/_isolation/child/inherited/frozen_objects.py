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

_OLDEST = 2
_COLLECTIONS_WITHOUT_THE_IMPORTS = 8
"""Python promises no time for an automatic one. A lazy import, as of dynamo, brings a few."""
_SHOWING_THE_FROST = ("freeze", "get_freeze_count", "get_objects", "get_referrers", "unfreeze")


class FrozenObjects:
    def __init__(self) -> None:
        self.have_thawed = False
        self._is_in_a_test = False
        self._automatic_collections = 0
        # A wrapper would be among the referrers that it lists, so the look-up is watched instead.
        for name in _SHOWING_THE_FROST:
            delattr(real_gc, name)
        vars(real_gc)["__getattr__"] = self._look_up
        self._references = _count_references()

    def thaw_when_needed(self) -> None:
        """Call this in a rank, before its first test."""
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
        """A collection of the plugin's own, which thaws nothing."""
        self._is_in_a_test = False
        gc.collect()
        self._is_in_a_test = True

    def _before_collection(self, phase: str, details: dict[str, int]) -> None:
        if not (self._is_in_a_test and phase == "start" and details["generation"] == _OLDEST):
            return
        is_automatic = gc.isenabled() and 0 < gc.get_threshold()[0] < gc.get_count()[0]
        self._automatic_collections += is_automatic
        if not is_automatic or self._automatic_collections > _COLLECTIONS_WITHOUT_THE_IMPORTS:
            self.thaw()

    def _look_up(self, name: str) -> Any:
        if name not in _SHOWING_THE_FROST:
            raise AttributeError(f"module 'gc' has no attribute {name!r}")
        if self._is_in_a_test:
            self.thaw()
        return getattr(gc, name)


def _count_references() -> int:
    return sum(sys.getrefcount(getattr(gc, name)) for name in _SHOWING_THE_FROST)
