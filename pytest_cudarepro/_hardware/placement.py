"""Deciding which GPUs a test asks for, and whether its parent can run it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._hardware.requirements import choose, fits
from pytest_cudarepro._plan.markers import GpuNeeds


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where a test may run: on which GPUs, and in which process."""

    pool: tuple[Gpu, ...]
    """The GPUs to take from, the preferred first."""
    needs: GpuNeeds | None
    """`None` takes the whole pool, shared."""
    in_child: bool

    @property
    def exclusive(self) -> bool:
        return self.needs is not None and self.needs.exclusive

    def pick(self, free: Sequence[Gpu]) -> tuple[Gpu, ...] | None:
        """The GPUs to take from the free ones of the pool, or `None` if the test must wait."""
        if self.needs is not None:
            return choose(self.needs, free)
        if len(free) == len(self.pool):
            return self.pool
        return None


def place(
    needs: GpuNeeds | None, *, isolated: bool, own: Sequence[Gpu], usable: Sequence[Gpu]
) -> Placement:
    """Place a test. `own` is what the parent's process sees; `usable` is all that the run has."""
    if needs is None:
        return Placement(pool=tuple(own), needs=None, in_child=isolated)
    fitting = [gpu for gpu in usable if fits(gpu, needs)]
    if not own or own[0] not in fitting:
        return Placement(pool=tuple(fitting), needs=needs, in_child=True)
    preferred = own[0]
    # A child that wants a GPU to itself need not wait for the parent's while another is free.
    may_move = isolated and needs.exclusive
    if needs.count == 1 and not may_move:
        return Placement(pool=(preferred,), needs=needs, in_child=isolated)
    others = [gpu for gpu in fitting if gpu != preferred]
    return Placement(pool=(preferred, *others), needs=needs, in_child=True)
