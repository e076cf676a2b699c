"""Fitting advice to what a log shows: no step that was taken already, and none of another vendor.

Advice gives each step a sentence of its own. A sentence whose step does not fit is replaced.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Set
from enum import Enum, auto
from typing import NamedTuple


class Clue(Enum):
    """Something that a log holds besides its errors."""

    ROCM = auto()
    CUDA_GRAPHS = auto()
    BLOCKING_LAUNCHES = auto()
    NCCL_LOG = auto()
    KERNEL_LOG = auto()
    STACK_OF_A_CRASH = auto()
    NATIVE_STACK = auto()
    STACKS = auto()
    ANALYSIS_OF_DUMPS = auto()
    SANITIZER_LOG = auto()
    CORE_DUMP = auto()


class _Replacement(NamedTuple):
    clue: Clue
    step: str
    """A pattern for the words that name it."""
    instead: str


_DUMP_THE_CORE = (
    "Set CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1, CUDA_COREDUMP_SHOW_PROGRESS=1 and"
    " CUDA_COREDUMP_GENERATION_FLAGS=skip_nonrelocated_elf_images,skip_global_memory,"
    "skip_shared_memory,skip_local_memory,skip_constbank_memory, and the driver names the kernel as"
    " it writes a core dump."
)
_REPLACEMENTS = [
    _Replacement(
        Clue.ROCM,
        "CUDA_LAUNCH_BLOCKING",
        "Run with AMD_SERIALIZE_KERNEL=3 and HIP_LAUNCH_BLOCKING=1, set in the workers too.",
    ),
    _Replacement(Clue.ROCM, "CUDA_LOG_FILE", "AMD_LOG_LEVEL=3 logs each call of HIP."),
    _Replacement(
        Clue.ROCM,
        "compute-sanitizer",
        "With HSA_TOOLS_LIB=librocm-debug-agent.so.2 and HSA_ENABLE_DEBUG=1, ROCm's debug agent"
        " names the kernel.",
    ),
    _Replacement(Clue.ROCM, "on CUDA 13", "Check the sizes and the pointers of the call."),
    _Replacement(Clue.ROCM, "Xid", "Read amdgpu's lines in dmesg."),
    _Replacement(Clue.ROCM, "nvidia-smi|cudarepro doctor", "Check the GPUs with rocm-smi."),
    _Replacement(
        Clue.ROCM,
        "CUDA_VISIBLE_DEVICES",
        "Check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES, and that the container has /dev/kfd.",
    ),
    _Replacement(
        Clue.ROCM,
        "get_arch_list",
        "Compare the GPU's gfx name in rocminfo with torch.cuda.get_arch_list(), and build torch or"
        " the extension with it in PYTORCH_ROCM_ARCH.",
    ),
    _Replacement(
        Clue.CUDA_GRAPHS,
        "surfaced later|CUDA_LAUNCH_BLOCKING",
        f"The job uses CUDA graphs, in which blocking launches find no kernel. {_DUMP_THE_CORE}",
    ),
    _Replacement(
        Clue.CUDA_GRAPHS,
        "compute-sanitizer",
        "To see whether the fault needs the graphs, turn them off (--enforce-eager in vLLM,"
        " --disable-cuda-graph in SGLang).",
    ),
    _Replacement(
        Clue.CORE_DUMP,
        "surfaced later|LAUNCH_BLOCKING|COREDUMP_ON|blocking launches",
        "The core dump has caught the kernel at its fault, so check that kernel's arguments.",
    ),
    _Replacement(
        Clue.BLOCKING_LAUNCHES,
        "surfaced later|LAUNCH_BLOCKING",
        "Launches were blocking already, so the traceback has the call that failed.",
    ),
    _Replacement(Clue.SANITIZER_LOG, "under compute-sanitizer", _DUMP_THE_CORE),
    _Replacement(
        Clue.NCCL_LOG,
        "NCCL_DEBUG=",
        "NCCL's own log is on already: read each rank's last lines of it before the error.",
    ),
    _Replacement(
        Clue.STACK_OF_A_CRASH,
        "PYTHONFAULTHANDLER",
        "Read the stack under the line 'Fatal Python error'. The process was in the native code"
        " that its first frame has called, and gdb on a core dump shows where.",
    ),
    _Replacement(
        Clue.NATIVE_STACK,
        "PYTHONFAULTHANDLER",
        "Read the native stack that the process has printed, and its messages just before. The"
        " first library in it is the one to suspect.",
    ),
    _Replacement(
        Clue.STACKS,
        "py-spy",
        "The log has stacks already: compare those of all ranks, on every node.",
    ),
    _Replacement(
        Clue.ANALYSIS_OF_DUMPS,
        "DUMP_ON_TIMEOUT",
        "Give triage the dumps that were analysed, from which it can follow each wait.",
    ),
    _Replacement(Clue.KERNEL_LOG, "dmesg", ""),
]
"""A later one also applies to what an earlier one has put in."""
_END_OF_A_SENTENCE = re.compile(r"(?<=[\w)']\.) ")
_SETTING = re.compile(r"\b([A-Z][A-Z0-9_]+)=([\w-]+)")


def fitted(advice: str, clues: Set[Clue], variables: Mapping[str, str]) -> str:
    """`variables` are those that the job had."""
    if Clue.ROCM in clues:  # only NVIDIA's driver writes such a core dump
        clues = clues - {Clue.CUDA_GRAPHS}
    for clue, step, instead in _REPLACEMENTS:
        if clue in clues:
            sentences = _END_OF_A_SENTENCE.split(advice)
            kept = [instead if re.search(step, sentence) else sentence for sentence in sentences]
            advice = " ".join(filter(None, dict.fromkeys(kept)))
    return " ".join(_unless_set(one, variables) for one in _END_OF_A_SENTENCE.split(advice))


def _unless_set(sentence: str, variables: Mapping[str, str]) -> str:
    setting = _SETTING.search(sentence)
    if setting and variables.get(setting[1]) == setting[2]:
        return f"The job had {setting[0]} already; check that every rank gets it."
    return sentence
