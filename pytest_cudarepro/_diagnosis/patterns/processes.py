"""Python, the shell, the C++ runtime and torch's data loader, on the end of a process.

The messages are those of CPython, bash, libstdc++, torch 2.14 and Ray 2.61. Those of folly, UCX,
Open MPI, HDF5 and gfortran come from public logs.
"""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Message, Source, harmless, notices, rows
from pytest_cudarepro._facts.kinds import Kind

_FATAL = r"(?P<signal>segv|bus|abrt|ill|fpe|kill|trap|sys)\b"

TABLE = [
    *rows(
        Kind.HOST_OUT_OF_MEMORY,
        Message(
            r"dataloader worker \(pid \d+\) is killed by signal: killed",
            example="RuntimeError: DataLoader worker (pid 4170) is killed by signal: Killed.",
        ),
    ),
    *rows(
        Kind.CRASH,
        Message(
            r"dataloader worker \(pid \d+\) is killed by signal: (?P<signal>[a-z -]+)",
            example="RuntimeError: DataLoader worker (pid 4170) is killed by signal: Bus error.",
        ),
        Message(
            rf"signal(?::? | \d{{1,2}} \()sig{_FATAL}",
            example="*** Signal 11 (SIGSEGV) (0x0) received by PID 4168",
        ),
        Message(
            rf"\*\*\* sig{_FATAL}(?: \(@\w+\))? received",
            example="*** SIGSEGV received at time=1767225600 on cpu 3 ***",
        ),
        Message(
            r"caught signal (?P<signal>[4678]|11)\b",
            example=(
                "[n1:4168 :0:4168] Caught signal 11 (Segmentation "
                "fault: address not mapped to object at address (nil))"
            ),
        ),
        Message(
            r"fatal python error: (?P<signal>aborted|illegal instruction)",
            example="Fatal Python error: Aborted",
        ),
        Message(
            r"(?P<signal>aborted|illegal instruction) \(core dumped",
            example="Aborted (core dumped)",
        ),
        Message(r"signal: (?P<signal>aborted) \(6", example="[n1:04168] Signal: Aborted (6)"),
    ),
    *rows(
        Kind.CRASH,
        Message(
            r"(?<!\ba )(?<!\bon )segmentation fault",
            example="Fatal Python error: Segmentation fault",
        ),
        signal="SIGSEGV",
    ),
    *rows(
        Kind.CRASH,
        Message(r"(?<!pcie )\bbus error", example="Bus error (core dumped)"),
        signal="SIGBUS",
    ),
    *rows(
        Kind.CRASH,
        Message(r"floating[ -]point exception", example="Floating point exception (core dumped)"),
        signal="SIGFPE",
    ),
    *rows(
        Kind.CRASH,
        Message(r"what\(\): ", example="  what():  std::bad_alloc"),
        # Only the prefixes of Ray and of glog show that a failed check is fatal.
        Message(
            r"(?:\d c \d+ \d+\]|\bf\d{4,8} [\d:.]{8,20} |a bug in ray).{0,400}check failed",
            example="[2026-01-05 10:00:00,100 C 4168 4168] worker.cc:90:  Check failed: is_known",
        ),
        signal="SIGABRT",
    ),
    # An engine or a launcher may have killed its own processes, after another failure.
    *rows(
        Kind.CRASH,
        Message(
            r"(?:^|line \d+: \d+ |^\[\d+\][+-] )killed(?:$| (?!by |process)\S+ )",
            example="train.sh: line 7:  4168 Killed                  python train.py",
        ),
        signal="SIGKILL",
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.CRASH,
        Message(
            r"dataloader worker \(pid.{1,200} exited unexpectedly",
            example="RuntimeError: DataLoader worker (pid(s) 4170) exited unexpectedly",
        ),
        source=Source.INDIRECT,
    ),
    *notices(
        Message(r"sigterm", example="*** SIGTERM received at time=1767225600 on cpu 3 ***"),
        Message(
            r"caught \w+ in (?:dataloader worker process|replica) \d",
            example="KeyError: Caught KeyError in DataLoader worker process 0.",
        ),
        Message(
            r"pin memory thread exited unexpectedly",
            example="RuntimeError: Pin memory thread exited unexpectedly",
        ),
    ),
    *harmless(
        Message(
            r"segmentation faults?\b.{0,80}\b(?:may|might|can) (?:occur|happen)",
            example=(
                "Data corruption or segmentation faults may occur if the application continues."
            ),
        ),
        Message(
            r"(?:may|might|can|could|avoid|prevent)(?: \w+){0,3} segmentation fault",
            example="Mixing the two libraries may cause a segmentation fault.",
        ),
        Message(r"caught signal (?![4678]\b|11\b)\d", example="Caught signal 15"),
        Message(
            r"(?:handler for|using) signal sig", example="Registered a handler for signal SIGSEGV"
        ),
        Message(
            r"floating-point exceptions are signalling",
            example="Note: The following floating-point exceptions are signalling: IEEE_DENORMAL",
        ),
    ),
]
