"""torchrun, DeepSpeed, accelerate, MPI's launchers, Lightning and `torch.multiprocessing`."""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Source, harmless, notices, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.CRASH,
        r"failed \(exitcode: (?:-(?P<signal>\d{1,2})|\d+)\)(?: local_rank: (?P<local>\d{1,6})"
        r"(?: \(pid: (?P<pid>\d{1,9}))?)?",
        r"exitcode ?: (?:-(?P<signal>\d{1,2})\b|[1-9]\d*(?= \(pid))(?: \(pid: (?P<pid>\d{1,9}))?",
        r"signal \d{1,2} \((?P<signal>sig[a-z]+)\) received by pid (?P<pid>\d{1,9})",
        r"process (?P<local>\d{1,3}) terminated with (?:signal (?P<signal>\w+)|exit code \d)",
        r"child process with pid \d+ terminated with code (?:-(?P<signal>\d{1,2})|\d)",
        r"rank (?P<rank>\d{1,6}) (?:died from signal (?P<signal>\d{1,2})|exited with code [1-9])",
        r"mpi_abort was invoked on rank (?P<rank>\d{1,6})",
        r"has exited due to process rank (?P<rank>\d{1,6})",
        r"process name: \[(?:\[\d+,\d+\]|\S+@\d+),(?P<rank>\d{1,6})\]",
        r"killed by signal: (?P<signal>\d{1,2}) \(",
        source=Source.SUPERVISOR,
    ),
    *rows(
        Kind.CRASH,
        # DeepSpeed prints the command of the last rank that it started, whichever has failed.
        r"exits with return code = (?:-(?P<signal>\d{1,2})|[1-9])",
        r"noticed that process rank (?P<rank>\d{1,6}) with pid(?: .{1,200} exited on signal "
        r"(?P<signal>\d{1,2}))?",
        source=Source.SUPERVISOR,
        ends_run=True,
    ),
    *rows(
        Kind.HOST_OUT_OF_MEMORY,
        r"exits with return code = -9\b",
        source=Source.SUPERVISOR,
        ends_run=True,
        signal="SIGKILL",
    ),
    *rows(
        Kind.CRASH,
        r"calledprocesserror: command .{1,4000} died with <signals\.(?P<signal>sig[a-z]+)",
        r"calledprocesserror: command '\['[^']*/?python[\d.]*', .{1,4000} returned non-zero exit"
        r" status",
        r"bad termination of one of your application processes",
        r"detected that one or more processes exited with non-zero",
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.STOPPED,
        r"received (?:signals\.)?(?P<signal>\w+) death signal",
        r"signalexception: process \d+ got signal: (?P<signal>\d{1,2})",
        r"main process received (?P<signal>sig[a-z]+), exiting",
        r"user-provided time limit for job execution has been reached",
        source=Source.SUPERVISOR,
    ),
    *harmless(r"exits with return code = 0", r"exited with code 0", r"exitcode ?: 0\b"),
    *notices(
        r"childfailederror\b(?!\()", r"attempts left; will restart worker group", ends_run=True
    ),
    *notices(
        r"(?:sending|terminating|closing) process (?P<pid>\d{1,9}) (?:closing|via) signal",
        r"sigkill_handler\] killing subprocess",
        r"process(?:raised|exited)exception",
        r"death signal",
        r"signalexception",
        r"primary job terminated normally, but",
    ),
]
