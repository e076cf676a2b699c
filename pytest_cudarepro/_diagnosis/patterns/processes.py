"""Python, the shell, the C++ runtime and torch's data loader, on the end of a process."""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Source, harmless, notices, rows
from pytest_cudarepro._facts.kinds import Kind

_FATAL = r"(?P<signal>segv|bus|abrt|ill|fpe|kill|trap|sys)\b"

TABLE = [
    *rows(Kind.HOST_OUT_OF_MEMORY, r"dataloader worker \(pid \d+\) is killed by signal: killed"),
    *rows(
        Kind.CRASH,
        r"dataloader worker \(pid \d+\) is killed by signal: (?P<signal>[a-z -]+)",
        rf"signal(?::? | \d{{1,2}} \()sig{_FATAL}",
        rf"\*\*\* sig{_FATAL}(?: \(@\w+\))? received",
        r"caught signal (?P<signal>[4678]|11)\b",
        r"fatal python error: (?P<signal>aborted|illegal instruction)",
        r"(?P<signal>aborted|illegal instruction) \(core dumped",
        r"signal: (?P<signal>aborted) \(6",
    ),
    *rows(Kind.CRASH, r"(?<!\ba )(?<!\bon )segmentation fault", signal="SIGSEGV"),
    *rows(Kind.CRASH, r"(?<!pcie )\bbus error", signal="SIGBUS"),
    *rows(Kind.CRASH, r"floating[ -]point exception", signal="SIGFPE"),
    *rows(Kind.CRASH, r"what\(\): ", signal="SIGABRT"),
    # An engine or a launcher may have killed its own processes, after another failure.
    *rows(
        Kind.CRASH,
        r"(?:^|line \d+: \d+ |^\[\d+\][+-] )killed(?:$| (?!by |process)\S+ )",
        signal="SIGKILL",
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.CRASH,
        r"dataloader worker \(pid.{1,200} exited unexpectedly",
        source=Source.INDIRECT,
    ),
    *notices(
        r"sigterm",
        r"caught \w+ in (?:dataloader worker process|replica) \d",
        r"pin memory thread exited unexpectedly",
    ),
    *harmless(
        r"segmentation faults?\b.{0,80}\b(?:may|might|can) (?:occur|happen)",
        r"(?:may|might|can|could|avoid|prevent)(?: \w+){0,3} segmentation fault",
        r"caught signal (?![4678]\b|11\b)\d",
        r"(?:handler for|using) signal sig",
        r"floating-point exceptions are signalling",
    ),
]
