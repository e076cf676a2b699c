"""What torchrun has told a pytest that it has started."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from pytest_cudarepro._plan.names import TORCHRUN_VARIABLE

STORE_VARIABLE = "TORCHELASTIC_USE_AGENT_STORE"


@dataclass(frozen=True, kw_only=True)
class Torchrun:
    """The place of this pytest in a job of torchrun, as its variables give it."""

    number: int
    """This pytest's number among all that torchrun has started."""
    processes: int
    local_rank: int
    processes_here: int
    host: int
    hosts: int
    address: str
    port: int
    restarts: int
    has_store: bool
    """Whether an agent serves a store at that address and port."""


def find(environ: Mapping[str, str]) -> Torchrun | None:
    if TORCHRUN_VARIABLE not in environ:
        return None
    try:
        return Torchrun(
            number=int(environ["RANK"]),
            processes=int(environ["WORLD_SIZE"]),
            local_rank=int(environ["LOCAL_RANK"]),
            processes_here=int(environ["LOCAL_WORLD_SIZE"]),
            host=int(environ["GROUP_RANK"]),
            hosts=int(environ["GROUP_WORLD_SIZE"]),
            address=environ["MASTER_ADDR"],
            port=int(environ["MASTER_PORT"]),
            restarts=int(environ["TORCHELASTIC_RESTART_COUNT"]),
            has_store=environ.get(STORE_VARIABLE) == "True",
        )
    except (KeyError, ValueError):  # The variable was set by hand, for torch's `record`.
        return None
