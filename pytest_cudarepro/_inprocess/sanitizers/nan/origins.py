"""Where each value that is not finite has come from."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pytest_cudarepro._facts.sanitizers import Source
from pytest_cudarepro._inprocess.sanitizers.flight import Channel
from pytest_cudarepro._inprocess.sanitizers.sites import Site
from pytest_cudarepro._inprocess.sanitizers.tensors import span_of

_MOST_REGIONS = 64


@dataclass(kw_only=True, eq=False)
class Origin:
    source: Source
    op: str
    site: Site
    at: float
    steps: int
    """How many an optimizer had taken."""
    value: str = "a NaN"
    backward_of: str = ""
    """The node of autograd's that was running. `site` is then that of its forward op, if known."""
    call: tuple[Channel, int] | None = None
    """The collective that has brought it."""
    if_it_was_meant: Origin | None = None
    """The op that has since made a NaN of it, in case a peer has sent it as a mask."""
    is_marked_memory: bool = False
    """It stands for the memory that was marked, and not for what was computed from that."""
    has_reached: set[bool] = field(default_factory=set)
    """True stands for a parameter, and False for a Python number."""


class _Region(NamedTuple):
    start: int
    end: int
    origin: Origin


class Origins:
    """For parts of storages, where a value there stems from if it is not finite.

    A region may since have been overwritten in part, so its values must be looked at too. It dies
    with its storage.
    """

    def __init__(self) -> None:
        self._regions: weakref.WeakKeyDictionary[Any, list[_Region]] = weakref.WeakKeyDictionary()
        """The newest comes last."""

    def may_have(self, tensor: torch.Tensor) -> bool:
        """A quick answer, which is false for most tensors."""
        try:
            return tensor.untyped_storage() in self._regions
        except RuntimeError:  # it has no storage
            return False

    def of(self, tensor: torch.Tensor) -> list[Origin]:
        """Those that its values may have, the newest first."""
        regions = self._regions.get(tensor.untyped_storage())
        if not regions:
            return []
        start, end, _ = _range_in_storage(tensor)
        origins = []
        for region in reversed(regions):
            if region.start < end and start < region.end:
                origins.append(region.origin)
                if region.start <= start and end <= region.end:
                    break
        return origins

    def replace(self, tensor: torch.Tensor, origin: Origin | None) -> None:
        """It has been written. Without an origin, its values are finite."""
        storage = tensor.untyped_storage()
        regions = self._regions.get(storage, [])
        if not regions and origin is None:
            return
        start, end, has_gaps = _range_in_storage(tensor)
        if not has_gaps:
            regions = [one for one in regions if one.start < start or end < one.end]
        if origin is not None:
            regions = [*regions[1 - _MOST_REGIONS :], _Region(start, end, origin)]
        if regions:
            self._regions[storage] = regions
        else:
            self._regions.pop(storage, None)


def _range_in_storage(tensor: torch.Tensor) -> tuple[int, int, bool]:
    start, end, layout = span_of(tensor)
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return offset, offset + end - start, layout is not None
