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
_READ_NATIVELY_PREFIXES = ("CUDA_", "LD_", "MKL_", "OMP_", "PYTHON", "PYTORCH_", "TORCH_")
_READ_BY_TQDM = "TQDM_"
# NCCL refuses two ranks on one GPU of one host, so each rank poses as a host of its own.
_SHARING_A_GPU = {
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
}
# After its alarm, torch's watchdog sleeps four times this long, by default a minute, and aborts.
_WATCHDOG_WAIT = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
_PROMPT_WATCHDOG = {_WATCHDOG_WAIT: "250"}
_WATCHDOG_SLACK_SECONDS = 30
"""Before it sleeps, it prints the call's stack, for which it imports much of torch."""
_DUMP_FILES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")


def seconds_to_abort(variables: Mapping[str, str]) -> float:
    """How long after its alarm the watchdog may still abort a rank that has these variables."""
    # With these settings the watchdog leaves the process alive.
    if variables.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") in ("0", "2"):
        return 0
    if variables.get("TORCH_NCCL_BLOCKING_WAIT") == "1":
        return 0
    milliseconds = variables.get(_WATCHDOG_WAIT, "")
    if not milliseconds.isdecimal():
        return 0
    return 4 * int(milliseconds) / 1000 + _WATCHDOG_SLACK_SECONDS


def read_at_import(env: Env, *, preloading: bool) -> Env:
    """The part of `env` that needs its own template. A preloaded module may read anything."""
    if preloading:
        return env
    return tuple((name, value) for name, value in env if not _is_read_late(name))


def may_be_read_unnoticed(name: str) -> bool:
    """Whether the interpreter or torch's libraries may read this variable as they load."""
    return name.startswith((*_READ_NATIVELY_PREFIXES, _READ_BY_TQDM)) and not _is_read_late(name)


def _is_read_late(name: str) -> bool:
    return name in _READ_LATE or name.startswith(_READ_LATE_PREFIXES)


def shares_gpus(spec: RankSpec, gpus: Sequence[Gpu]) -> bool:
    """Whether a host has fewer GPUs than NCCL ranks, so that some ranks use the same."""
    return spec.backend == "nccl" and 0 < len(gpus) < spec.ranks_per_host


def of_network(topology: Topology) -> dict[str, str]:
    """The variables that keep gloo and NCCL to the interface, also in an exported script."""
    variables = {}
    if topology.interface:
        variables["GLOO_SOCKET_IFNAME"] = topology.interface
        variables["NCCL_SOCKET_IFNAME"] = topology.interface
    variables["NCCL_RAS_ENABLE"] = "0"  # it would listen on a port of its own
    return variables


def of_rank(
    spec: RankSpec, rank: int, gpus: Sequence[Gpu], topology: Topology, inherited: Mapping[str, str]
) -> Variables:
    """The plugin's variables for a rank, which are in force from its first import.

    The test's `env` overrides those that it may name.
    """
    variables: Variables = {}
    if not spec.has_peers:
        return variables
    if spec.is_adopted:
        # Another harness sets a rank's variables itself, if it wants them.
        for name in RANK_VARIABLES:
            if name in inherited:
                variables[name] = inherited[name]
    else:
        variables.update(topology.variables_of(rank))
    variables.update(of_network(topology))
    if shares_gpus(spec, gpus):
        variables.update(_SHARING_A_GPU)
        variables["NCCL_HOSTID"] = f"cudarepro-rank-{rank}"
    if gpus:
        variables.update(_PROMPT_WATCHDOG)
    return variables


def stays_on_its_host(name: str) -> bool:
    """Whether a rank's variable may be a secret, or merely names a folder of ours."""
    return looks_secret(name) or name in _DUMP_FILES


def flight_recorder(folder: Path, torch: str) -> Variables:
    """The variables that switch torch's flight recorder on, and keep its dumps in `folder`.

    By default they would go to a folder that all runs share. `torch` is torch's version.
    """
    prefix = str(folder / "flight-record-")
    if holds(torch, ">=2.8"):
        return {"TORCH_FR_BUFFER_SIZE": "2000", "TORCH_FR_DUMP_TEMP_FILE": prefix}
    return {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": prefix}


def hash_seed(seed: int, draw: int, rank: int) -> int:
    """The `PYTHONHASHSEED` of a rank. Each costs a template, so there are only four to a draw.

    By the sum of a rank's digits in base four, its seed differs from its neighbours', and from that
    of each rank which is one bit away. So no group along an axis of a mesh has only one.
    """
    # Modulo four, each quotient is one of the digits.
    sum_of_digits = rank + rank // _HASH_SEEDS + rank // _HASH_SEEDS**2
    offset = sum_of_digits % _HASH_SEEDS
    # Python takes seeds below 2**32, and 0 would switch its randomization off.
    return 1 + (number_from(seed, draw) + offset) % (2**32 - 1)
