"""torchrun, DeepSpeed, accelerate, MPI, Lightning, `torch.multiprocessing` and torch's tests.

The messages are those of torch 2.14, Lightning 2.6, Open MPI 4 and 5, MPICH 5 and Python's
`subprocess`. Those of DeepSpeed and Horovod come from public logs.
"""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Message, Source, harmless, notices, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.CRASH,
        Message(
            r"failed \(exitcode: (?:-(?P<signal>\d{1,2})|\d+)\)(?: local_rank: (?P<local>\d{1,6})"
            r"(?: \(pid: (?P<pid>\d{1,9}))?)?",
            example="failed (exitcode: -11) local_rank: 1 (pid: 4168) of binary: /usr/bin/python3",
        ),
        source=Source.SUPERVISOR,
        # By default, torchrun prints no other word before it starts the ranks again.
        ends_run=True,
    ),
    *rows(
        Kind.CRASH,
        Message(
            r"exitcode ?: (?:-(?P<signal>\d{1,2})\b|[1-9]\d*(?= \(pid))"
            r"(?: \(pid: (?P<pid>\d{1,9}))?",
            example="  exitcode  : -11 (pid: 4168)",
        ),
        Message(
            r"signal \d{1,2} \((?P<signal>sig[a-z]+)\) received by pid (?P<pid>\d{1,9})",
            example="  traceback : Signal 11 (SIGSEGV) received by PID 4168",
        ),
        Message(
            r"process (?P<local>\d{1,3}) terminated with "
            r"(?:signal (?P<signal>sig\w+)|exit code \d)",
            example="process 1 terminated with signal SIGSEGV",
        ),
        Message(
            r"child process with pid \d+ terminated with code (?:-(?P<signal>\d{1,2})|\d)",
            example="[rank: 1] Child process with PID 4168 terminated with code -11.",
        ),
        Message(
            r"rank (?P<rank>\d{1,6}) "
            r"(?:died from signal (?P<signal>\d{1,2})|exited with code [1-9])",
            example="n1: rank 6 died from signal 11 and dumped core",
        ),
        Message(
            r"mpi_abort was invoked on rank (?P<rank>\d{1,6})",
            example="MPI_ABORT was invoked on rank 2 in communicator MPI_COMM_WORLD",
        ),
        Message(
            r"error: process(?:es)? (?P<rank>\d{1,3})(?: \d+)* exited with error code 10\b",
            example="RuntimeError: Process 1 exited with error code 10 and exception:",
        ),
        Message(
            r"has exited due to process rank (?P<rank>\d{1,6})",
            example="mpirun has exited due to process rank 1 with PID 4168 on",
        ),
        Message(
            r"process name: \[(?:\[\d+,\d+\]|\S+@\d+),(?P<rank>\d{1,6})\]",
            example="  Process name: [[56171,1],6]",
        ),
        Message(
            r"killed by signal: (?P<signal>\d{1,2}) \(",
            example="=   KILLED BY SIGNAL: 11 (Segmentation fault)",
        ),
        source=Source.SUPERVISOR,
    ),
    *rows(
        Kind.CRASH,
        # DeepSpeed prints the command of the last rank that it started, whichever has failed.
        Message(
            r"exits with return code = (?:-(?P<signal>\d{1,2})|[1-9])",
            example=(
                "[ERROR] [launch.py:325:sigkill_handler] ['python', '-u', "
                "'train.py', '--local_rank=7'] exits with return code = -6"
            ),
        ),
        Message(
            r"noticed that process rank (?P<rank>\d{1,6}) with pid(?: .{1,200} exited on signal "
            r"(?P<signal>\d{1,2}))?",
            example=(
                "mpirun noticed that process rank 1 with PID"
                " 0 on node n1 exited on signal 6 (Aborted)."
            ),
        ),
        source=Source.SUPERVISOR,
        ends_run=True,
    ),
    # An error of MPI's ends the job at once. Some MPIs print a number that is no rank.
    *rows(
        Kind.CRASH,
        Message(
            r"\*\*\* an error occurred in mpi_",
            example="[n1:04168] *** An error occurred in MPI_Bcast",
        ),
        Message(
            r"\*\*\* reported by process \[\d+,(?P<rank>\d{1,5})\]",
            example="[n1:04168] *** reported by process [56171,3]",
        ),
        Message(
            r"\babort\(-?\d+\) (?:on node (?P<rank>\d{1,6})|\(rank \d+ in comm)",
            example="Abort(3) on node 6 (rank 6 in comm 0): application called MPI_Abort",
        ),
        Message(
            r"fatal error in (?:p?mpi|internal)_\w+: ",
            example="Fatal error in PMPI_Bcast: Message truncated, error stack:",
        ),
    ),
    *rows(
        Kind.HANG,
        Message(
            r"process \d+ terminated or timed out after",
            example="RuntimeError: Process 0 terminated or timed out after 300.1 seconds",
        ),
        source=Source.WAITING,
    ),
    *rows(
        Kind.PEER_LOST,
        Message(r"horovod has been shut down", example="Horovod has been shut down."),
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.HOST_OUT_OF_MEMORY,
        Message(
            r"exits with return code = -9\b",
            example=(
                "[ERROR] [launch.py:325:sigkill_handler] ['python', '-u', "
                "'train.py', '--local_rank=7'] exits with return code = -9"
            ),
        ),
        source=Source.SUPERVISOR,
        ends_run=True,
        signal="SIGKILL",
    ),
    *rows(
        Kind.CRASH,
        Message(
            r"calledprocesserror: command .{1,4000} died with <signals\.(?P<signal>sig[a-z]+)",
            example=(
                "subprocess.CalledProcessError: Command '['/usr/bin/python3',"
                " 'train.py']' died with <Signals.SIGSEGV: 11>."
            ),
        ),
        Message(
            r"calledprocesserror: command '\['[^']*/?python[\d.]*',"
            r" .{1,4000} returned non-zero exit status",
            example=(
                "subprocess.CalledProcessError: Command '['/usr/bin/python3',"
                " 'train.py']' returned non-zero exit status 1."
            ),
        ),
        Message(
            r"bad termination of one of your application processes",
            example="=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
        ),
        Message(
            r"detected that one or more processes exited with non-zero",
            example=(
                "mpirun detected that one or more processes"
                " exited with non-zero status, thus causing"
            ),
        ),
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.STOPPED,
        Message(
            r"received (?:signals\.)?(?P<signal>\w+) death signal",
            example="Received Signals.SIGHUP death signal, shutting down workers",
        ),
        Message(
            r"signalexception: process \d+ got signal: (?P<signal>\d{1,2})",
            example=(
                "torch.distributed.elastic.multiprocessing.api.SignalException:"
                " Process 4162 got signal: 15"
            ),
        ),
        Message(
            r"main process received (?P<signal>sig[a-z]+), exiting",
            example="[INFO] [launch.py:328:sigkill_handler] Main process received SIGTERM, exiting",
        ),
        Message(
            r"user-provided time limit for job execution has been reached",
            example="The user-provided time limit for job execution has been reached:",
        ),
        source=Source.SUPERVISOR,
    ),
    *harmless(
        Message(r"exited with code 0", example="n1: rank 3 exited with code 0"),
        Message(r"exitcode ?: 0\b", example="  exitcode  : 0 (pid: 4168)"),
    ),
    *notices(
        Message(
            r"childfailederror\b(?!\()",
            example="torch.distributed.elastic.multiprocessing.errors.ChildFailedError:",
        ),
        Message(
            r"attempts left; will restart worker group",
            example="[default] Worker group FAILED. 2/3 attempts left; will restart worker group",
        ),
        ends_run=True,
    ),
    *notices(
        Message(
            r"(?:sending|terminating|closing) process (?P<pid>\d{1,9}) (?:closing|via) signal",
            example="Sending process 4168 closing signal SIGTERM",
        ),
        Message(
            r"sigkill_handler\] killing subprocess",
            example="[INFO] [launch.py:319:sigkill_handler] Killing subprocess 4168",
        ),
        Message(
            r"process(?:raised|exited)exception",
            example="torch.multiprocessing.spawn.ProcessRaisedException:",
        ),
        Message(
            r"signalexception",
            example=(
                "torch.distributed.elastic.multiprocessing.api.SignalException: Process 4162 got"
            ),
        ),
        Message(
            r"primary job terminated normally, but",
            example="Primary job  terminated normally, but 1 process returned",
        ),
    ),
]
