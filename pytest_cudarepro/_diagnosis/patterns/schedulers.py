"""Linux, Slurm, and the other schedulers of clusters."""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Source, harmless, notices, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.HOST_OUT_OF_MEMORY,
        r"out of memory: kill(?:ed)? process \d",
        r"killed process \d+ \(.{1,40}\),? .{0,20}total-vm",
        r"oom-kill:constraint=",
        r"invoked oom-killer",
        r"detected \d+ oom[_-]kill event",
        r"exceeded (?:job |step |virtual )?memory limit(?! at some point)",
        r"srun: error: .{1,200}: (?:task (?P<task>\d{1,6})|tasks [\d,-]+): out of memory",
        r"job killed: p?v?mem \S+ exceeded limit",
        r"term_memlimit",
        r"(?:reason\W{1,4}|status\W{1,4}|\d/\d )oomkilled",
        r"node was low on resource: memory",
        source=Source.SUPERVISOR,
    ),
    *rows(
        Kind.STOPPED,
        r"\*\*\* (?:job|step) \S+ (?:on \S+ )?cancelled at ",
        r"cancelled at \S+ due to (?:time limit|preemption)",
        r"job killed: (?:walltime|cput) \S+ exceeded limit",
        r"term_(?:runlimit|owner|admin|preempt): job killed",
        r"job was active longer than specified deadline",
        source=Source.SUPERVISOR,
    ),
    *rows(Kind.HARDWARE_FAULT, r"uncorrectable memory error at ", source=Source.SUPERVISOR),
    *rows(
        Kind.CRASH,
        r"srun: error: .{1,200}: (?:task (?P<task>\d{1,6})|tasks [\d,-]+): "
        r"(?:exited with exit code \d+|(?P<signal>[a-z -]+))",
        source=Source.SUPERVISOR,
    ),
    *harmless(r"detected 0 oom[_-]kill", r"exited with exit code 0"),
    *notices(r"srun: (?:force )?terminat(?:ed|ing) ", r"job step aborted: waiting up to"),
]
