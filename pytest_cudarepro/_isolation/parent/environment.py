"""Which variables a rank gets, and how early each must be set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._hardware.versions import holds
from pytest_cudarepro._isolation.protocol.messages import RANK_VARIABLES, Variables
from pytest_cudarepro._isolation.protocol.topology import Topology
from pytest_cudarepro._plan.markers import Env
from pytest_cudarepro._plan.plan import RankSpec
from pytest_cudarepro._util.privacy import looks_secret
from pytest_cudarepro._util.seeds import number_from

HASH_SEED = "PYTHONHASHSEED"
_HASH_SEEDS = 4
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
# NCCL refuses two ranks on one GPU of one host, so each rank poses as a host of its own.
_SHARING_A_GPU = {
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
}
# After its alarm, torch's watchdog sleeps four times this long, by default a minute, and aborts.
_WATCHDOG_WAIT = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
_DUMP_FILES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_PROMPT_WATCHDOG = {_WATCHDOG_WAIT: "250"}
_WATCHDOG_SLACK_SECONDS = 30
"""Before it sleeps, it prints the call's stack, for which it imports much of torch."""


def seconds_to_abort(variables: Mapping[str, str]) -> float:
    """How long after its alarm the watchdog may still abort a rank that has these variables."""
    wait = variables.get(_WATCHDOG_WAIT, "")
    is_off = variables.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") in ("0", "2") or (
        variables.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
    )
    return 0 if is_off or not wait.isdecimal() else 4 * int(wait) / 1000 + _WATCHDOG_SLACK_SECONDS


def read_at_import(env: Env, *, preloading: bool) -> Env:
    """The part of `env` that needs its own template. A preloaded module may read anything."""
    return tuple(
        (name, value)
        for name, value in env
        if preloading or not (name in _READ_LATE or name.startswith(_READ_LATE_PREFIXES))
    )


def may_be_read_natively(name: str) -> bool:
    """Whether the interpreter or torch's libraries may read this variable as they load."""
    is_native = name.startswith(("CUDA_", "LD_", "MKL_", "OMP_", "PYTHON", "PYTORCH_", "TORCH_"))
    return is_native and bool(read_at_import(((name, None),), preloading=False))


def shares_gpus(spec: RankSpec, gpus: Sequence[Gpu]) -> bool:
    return spec.backend == "nccl" and 0 < len(gpus) < spec.ranks_per_host


def of_network(topology: Topology) -> dict[str, str]:
    """What keeps gloo and NCCL to the interface, under pytest and in an exported script."""
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    interfaces = dict.fromkeys(names, topology.interface) if topology.interface else {}
    return interfaces | {"NCCL_RAS_ENABLE": "0"}  # it would listen on a port of its own


def of_rank(
    spec: RankSpec, rank: int, gpus: Sequence[Gpu], topology: Topology, inherited: Mapping[str, str]
) -> Variables:
    """What is in force from the first import. The test's `env` overrides those that it may name."""
    if not spec.has_peers:
        return {}
    # Another harness sets a rank's variables itself, if it wants them.
    given = {name: inherited[name] for name in RANK_VARIABLES if name in inherited}
    sharing = shares_gpus(spec, gpus)
    return {
        **(given if spec.is_adopted else topology.variables_of(rank)),
        **of_network(topology),
        **({**_SHARING_A_GPU, "NCCL_HOSTID": f"cudarepro-rank-{rank}"} if sharing else {}),
        **(_PROMPT_WATCHDOG if gpus else {}),
    }


def stays_on_its_host(name: str) -> bool:
    """Whether a rank's variable may be a secret, or merely names a folder of ours."""
    return looks_secret(name) or name in _DUMP_FILES


def flight_recorder(folder: Path, torch: str) -> Variables:
    """Switch it on, and keep its dumps out of the folder that all runs share."""
    prefix = str(folder / "flight-record-")
    if holds(torch, ">=2.8"):
        return {"TORCH_FR_BUFFER_SIZE": "2000", "TORCH_FR_DUMP_TEMP_FILE": prefix}
    return {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": prefix}


def hash_seed(seed: int, draw: int, rank: int) -> int:
    """Each costs a template, so there are four, and more ranks share them.

    By the sum of a rank's digits in base four, its seed differs from its neighbours', and from that
    of each rank which is one bit away. So no group along an axis of a mesh has only one.
    """
    digits = (rank // _HASH_SEEDS**power for power in range(3))
    place = sum(digits) % _HASH_SEEDS
    return 1 + (number_from(seed, draw) + place) % (2**32 - 1)
