"""The Python stacks of a process, and the native frames of its crash."""

from __future__ import annotations

import signal
from dataclasses import dataclass

FATAL_SIGNALS = {
    "Aborted": signal.SIGABRT,
    "Bus error": getattr(signal, "SIGBUS", signal.SIGSEGV),
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
    "Segmentation fault": signal.SIGSEGV,
}


END_OF_NATIVE_FRAMES = "End of the native frames"


@dataclass(frozen=True)
class Frame:
    file: str
    line: str
    function: str
