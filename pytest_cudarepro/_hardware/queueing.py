"""Who may have which GPUs now: the rule behind leases, free of files and clocks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LeaseRequest:
    """One parent's request for GPUs, which is either waiting or granted."""

    arrival: int
    """When it was first made, in nanoseconds of the machine's monotonic clock."""
    uuids: frozenset[str]
    """The GPUs held or, while waiting, all that would do."""
    exclusive: bool
    granted: bool = False


def blocked(mine: LeaseRequest, others: Iterable[LeaseRequest]) -> set[str]:
    """The GPUs that a waiting request must leave alone.

    It yields to holders and to earlier waiters. So the earliest waiter yields to holders alone,
    and they finish: nobody deadlocks or starves.
    """
    uuids: set[str] = set()
    for other in others:
        cannot_share = mine.exclusive or other.exclusive
        comes_first = other.granted or other.arrival < mine.arrival
        if cannot_share and comes_first:
            uuids |= other.uuids
    return uuids
