"""Who may have which GPUs now: the rule behind leases, free of files and clocks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Claim(NamedTuple):
    arrival: int
    uuids: frozenset[str]
    """The GPUs held or, while waiting, all that would do."""
    exclusive: bool
    granted: bool


def blocked(mine: Claim, others: Iterable[Claim]) -> set[str]:
    """The GPUs that a waiting claim must leave alone.

    It yields to holders and to earlier waiters. So the earliest waiter yields to holders alone,
    and they finish: nobody deadlocks or starves.
    """
    return {
        uuid
        for other in others
        if (mine.exclusive or other.exclusive) and (other.granted or other.arrival < mine.arrival)
        for uuid in other.uuids
    }
