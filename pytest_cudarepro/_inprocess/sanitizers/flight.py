"""One collective, send or receive, from its call until the job has waited for it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pytest_cudarepro._inprocess.sanitizers.sites import Site
from pytest_cudarepro._util.unpatched import threading


class Channel(NamedTuple):
    """A series of calls that their members number alike."""

    join: int
    """Which of this process's worlds and shared groups it belongs to."""
    name: str


@dataclass(kw_only=True, eq=False)
class Flight:
    op: str
    """Its name in `torch.ops.c10d`."""
    name: str
    """Its name in `torch.distributed`."""
    arguments: dict[str, Any]
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    """Those that get a result on this rank. The input of `all_reduce` is among them."""
    site: Site
    backend: str
    is_on_cuda: bool
    group: str
    rank: int
    size: int
    peer: int | None
    """The root, the receiver or the sender, by its rank in the group."""
    reduction: str | None
    channel: Channel | None
    """None if the peers' calls cannot be matched with this one."""
    number: int
    is_followed: bool = False
    """Whether the job's wait for it will be seen."""
    is_blocking: bool = False
    """Whether NCCL runs it in the current stream, so that nothing need wait for it."""
    is_surely_unchanged: bool = False
    """Whether its wait has come before any code of the job's could run."""
    has_ended: bool = False
    ending: Any = field(default_factory=threading.RLock)
    notes: list[tuple[Any, Any]] = field(default_factory=list)
    """Each tool that wants to hear more of it, with its note."""
    storages: frozenset[int] = frozenset()
    """The addresses of its outputs' storages."""

    @property
    def is_between_two(self) -> bool:
        return self.name in ("send", "recv")
