"""Which variables a rank gets, and how early each must be set."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._hardware.versions import holds
from pytest_cudarepro._isolation.messages import Variables
from pytest_cudarepro._markers import Env
from pytest_cudarepro._plan import Launch

RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
)

# Nothing reads these while torch is imported, so setting them after the fork is the same.
_READ_LATE_PREFIXES = ("NCCL_", "TORCH_NCCL_", "TORCH_FR_")
_READ_LATE = (
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_DEVICE_ORDER",
    "CUDA_LOG_FILE",
    "CUDA_MODULE_LOADING",
    "GLOO_SOCKET_IFNAME",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "PYTORCH_NVML_BASED_CUDA_CHECK",
)
_LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
# NCCL refuses two ranks on one GPU of one host, so each rank poses as a host of its own.
_SHARING_A_GPU = {
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
}


def read_at_import(env: Env, *, preloading: bool) -> Env:
    """The part of `env` that needs its own template. A preloaded module may read anything."""
    return tuple(
        (name, value)
        for name, value in env
        if preloading or not (name in _READ_LATE or name.startswith(_READ_LATE_PREFIXES))
    )


def shares_gpus(launch: Launch, gpus: Sequence[Gpu]) -> bool:
    return launch.backend == "nccl" and 0 < len(gpus) < launch.ranks


def of_all_ranks(ranks: int) -> dict[str, str]:
    """What is the same in each rank of a group, under pytest and in an exported script."""
    return {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        **_LOOPBACK_ONLY,
    }


def of_rank(launch: Launch, rank: int, gpus: Sequence[Gpu], folder: Path, torch: str) -> Variables:
    """The plugin's own variables. The test's `env` overrides those that it may name."""
    if launch.backend is None:
        return {}
    sharing = shares_gpus(launch, gpus)
    return {
        **of_all_ranks(launch.ranks),
        **({**_SHARING_A_GPU, "NCCL_HOSTID": f"cudarepro-rank-{rank}"} if sharing else {}),
        **_flight_recorder(folder, torch),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank % len(gpus) if sharing else rank),
        "TORCHELASTIC_RESTART_COUNT": "0",
    }


def _flight_recorder(folder: Path, torch: str) -> Variables:
    """Switch it on, and keep its dumps out of the folder that all runs share."""
    prefix = str(folder / "flight-record-")
    if holds(torch, ">=2.8"):
        return {"TORCH_FR_BUFFER_SIZE": "2000", "TORCH_FR_DUMP_TEMP_FILE": prefix}
    return {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": prefix}
