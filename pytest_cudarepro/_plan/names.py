"""The plugin's markers and options, and what happens where a project has the same names."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterable, Sequence

VERSION = "0.2.0"
PREFIX = "cudarepro_"
RANK_PLUGIN = "cudarepro-rank"
REPORT_ATTRIBUTE = "cudarepro"
ARTIFACTS_OPTION = "--cudarepro-artifacts"
ARTIFACTS_PROPERTY = PREFIX + "artifacts"
WORKER_SLOT_VARIABLE = "CUDAREPRO_WORKER_SLOT"
SEED_VARIABLE = "CUDAREPRO_SEED"
TORCHRUN_VARIABLE = "TORCHELASTIC_ERROR_FILE"
"""torchrun sets this, and our own ranks do not have it."""
COMMAND_VARIABLE = "CUDAREPRO_ISOLATED_BY"
"""An isolated test has the `checksum_of_arguments` of its pytest in this."""
STAND_IN_VARIABLE = "CUDAREPRO_STAND_IN"
MAX_RANKS = 64
MAX_REPEATS = 1_000_000
BACKENDS = ("nccl", "gloo")
SANITIZER_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
"""Those of compute-sanitizer."""

_MARKER_HELP = {
    "ranks": "(n, *, backend='nccl', env=None, rank_env=None, timeout=None, reuse=False,"
    " eager=False, may_die=(), hosts=1): run the test in n processes.",
    "cuda_isolated": "(*, env=None, timeout=None, reuse=False): run the test in a fresh process.",
    "gpu": "(count=1, *, capability, memory, name, nvlink, p2p, compute_mode, alone):"
    " skip unless count GPUs fit, and give the test those.",
    "versions": "(*, torch, cuda, nccl, driver, linux, **distributions):"
    " skip unless each specifier holds.",
    "sanitize": "(tool='memcheck', *, ignore, kernels, exclude_kernels, suppressions, caching):"
    " check every process with streams, collectives, nan, or a tool of compute-sanitizer.",
    "repro": "(url, *, expect, match=None, fixed_in=None, cause='confirmed', hazard=None,"
    " introduced_in=None, repeat=1): judge the test as a known bug.",
    "control": ": the workaround that must pass beside a repro.",
    "nccl": ": added to tests whose ranks use NCCL.",
    "gloo": ": added to tests whose ranks use gloo.",
}
MARKERS = tuple(_MARKER_HELP)
FIXTURES = (
    "process_group",
    "shared_tmp_path",
    "launch_blocking",
    "sanitizer",
    "gpus",
    "cuda_device",
    "job",
)


def checksum_of_arguments() -> str:
    return f"{zlib.crc32(repr(sys.argv[1:]).encode()):08x}"


def marker_line(name: str) -> str:
    return name + _MARKER_HELP[name.removeprefix(PREFIX)]


def taken_markers(registered: Iterable[str]) -> set[str]:
    """Those of our short marker names that someone else has registered."""
    ours = {marker_line(name) for name in MARKERS}
    taken = set()
    for line in registered:
        name = line.split(":")[0].split("(")[0].strip()
        if name in MARKERS and line not in ours:
            taken.add(name)
    return taken


def marker_spellings(taken: Iterable[str] = ()) -> dict[str, str]:
    """Each spelling that means one of our markers, with that marker's short name."""
    short = {name: name for name in set(MARKERS).difference(taken)}
    return short | {PREFIX + name: name for name in MARKERS}


def long_option(short: str) -> str:
    """The spelling of an option that is always ours, such as `--cudarepro-gpus` for `--gpus`."""
    return f"--cudarepro{short[1:]}"


def respell(args: Sequence[str], short: str) -> list[str]:
    """The arguments, with the long spelling of an option in place of its short one."""
    respelled = list(args)
    for position, arg in enumerate(args):
        if arg == "--":
            break
        if arg.split("=")[0] == short:
            respelled[position] = long_option(short) + arg.removeprefix(short)
    return respelled


def option_value(args: Sequence[str], option: str) -> str | None:
    """The last value given to `option`, before pytest has parsed the command line."""
    value = None
    for arg, following in zip(args, [*args[1:], None], strict=False):
        if arg == option:
            value = following
        elif arg.startswith(option + "="):
            value = arg.partition("=")[2]
    return value
