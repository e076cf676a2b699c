"""Where the ranks of a test run, and where they meet."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Topology:
    """The hosts and places of a test's ranks, and the address of their store."""

    hosts: tuple[int, ...]
    """For each rank, the number of its host."""
    local_ranks: tuple[int, ...]
    """For each rank, its place on that host. Ranks that share a GPU have the same."""
    address: str
    port: int
    interface: str | None
    """`None` leaves the choice to the user's variables."""
    store: Path
    """The file over which the `process_group` fixture connects on one host."""
    prefix: str | None = None
    """Set where the store at the address is torchrun's, which holds other keys too."""

    @classmethod
    def on_this_host(cls, ranks: int, places: int, port: int, store: Path) -> Topology:
        """All ranks on one host. `places` is less than `ranks` where ranks share GPUs."""
        return cls(
            hosts=(0,) * ranks,
            local_ranks=tuple(rank % places for rank in range(ranks)),
            address=LOOPBACK,
            port=port,
            interface="lo",
            store=store,
        )

    @classmethod
    def on_hosts(
        cls,
        *,
        ranks: int,
        hosts: int,
        places: int,
        address: str,
        port: int,
        prefix: str,
        is_one_machine: bool,
    ) -> Topology:
        """Equally many ranks on each host, in order. They meet at torchrun's store."""
        ranks_per_host = ranks // hosts
        interface = None
        if is_one_machine:
            interface = "lo"
        return cls(
            hosts=tuple(rank // ranks_per_host for rank in range(ranks)),
            local_ranks=tuple((rank % ranks_per_host) % places for rank in range(ranks)),
            address=address,
            port=port,
            interface=interface,
            store=Path(),
            prefix=prefix,
        )

    @property
    def world_size(self) -> int:
        return len(self.hosts)

    def variables_of_host(self, host: int = 0) -> dict[str, str]:
        """Those of torchrun's variables that are the same in each rank on a host."""
        return {
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(self.hosts.count(host)),
            "ROLE_WORLD_SIZE": str(self.world_size),
            "GROUP_RANK": str(host),
            "GROUP_WORLD_SIZE": str(len(set(self.hosts))),
            "MASTER_ADDR": self.address,
            "TORCHELASTIC_MAX_RESTARTS": "0",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_RUN_ID": "none",
        }

    def variables_of(self, rank: int) -> dict[str, str]:
        """The variables that torchrun would give this rank."""
        return {
            **self.variables_of_host(self.hosts[rank]),
            "RANK": str(rank),
            "ROLE_RANK": str(rank),
            "LOCAL_RANK": str(self.local_ranks[rank]),
            "MASTER_PORT": str(self.port),
        }
