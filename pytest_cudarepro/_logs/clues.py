"""The lines by which a log shows what has been tried already, and on whose GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_cudarepro._explain.steps import Clue

KEYWORDS = (
    *("rocm", "rccl", "instinct", "capture", "capturing"),
    *("backtrace", "stacktrace", "sanitizer"),
)
_PATTERNS = {
    # The words alone also stand in the logs of NVIDIA's GPUs, as `ROCM used to build PyTorch: N/A`.
    Clue.ROCM: r"HIP (?:error|out of memory|GPUs)|\+rocm\d|ROCM used to build PyTorch: \d"
    r"|ROCm-capable|RCCL version|AMD Instinct|HSA_STATUS_ERROR|by GPU node-\d"
    r"|amdgpu.{0,80}page fault|hipError[A-Z]|HIPBLAS_STATUS|rocBLAS error|miopenStatus[A-Z]",
    Clue.CUDA_GRAPHS: r"graph\w{0,20}\.py.{0,20} in replay|graph\.replay\(|cudaGraphLaunch"
    r"|Capturing CUDA graphs|Graph capturing finished|Capture cuda graph end",
    Clue.NCCL_LOG: r"NCCL (?:WARN|INFO) ",
    Clue.KERNEL_LOG: r"NVRM: Xid|invoked oom-killer|Killed process \d",
    Clue.STACK_OF_A_CRASH: r"Fatal Python error",
    Clue.NATIVE_STACK: r"==== backtrace|\*\*\* StackTrace Information|Signal: [\w ]{1,30} \(\d",
    Clue.SANITIZER_LOG: r"========= (?:COMPUTE-SANITIZER|ERROR SUMMARY)",
    Clue.CORE_DUMP: r"CUDBG_EXCEPTION_|CUDA Exception: ",
}
_ANY = re.compile("|".join(f"(?P<{clue.name}>{words})" for clue, words in _PATTERNS.items()))


def clues_in(line: str) -> Iterator[Clue]:
    for found in _ANY.finditer(line):
        assert found.lastgroup is not None
        yield Clue[found.lastgroup]
