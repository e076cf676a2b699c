"""Linux, Slurm, and the other schedulers of clusters.

Slurm's messages are those of its source. The ones of Linux, PBS, LSF and Kubernetes come from
public logs.
"""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Message, Source, harmless, notices, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.HOST_OUT_OF_MEMORY,
        Message(
            r"out of memory: kill(?:ed)? process \d",
            example="Memory cgroup out of memory: Killed process 4168 (python3)",
        ),
        Message(
            r"killed process \d+ \(.{1,40}\),? .{0,20}total-vm",
            example="Killed process 4168 (python3) total-vm:9000kB, anon-rss:8000kB, file-rss:0kB",
        ),
        Message(
            r"oom-kill:constraint=",
            example="oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=/,mems_allowed=0",
        ),
        Message(
            r"invoked oom-killer",
            example=(
                "python3 invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0"
            ),
        ),
        Message(
            r"detected [1-9]\d* oom[_-]kill event",
            example=(
                "slurmstepd: error: Detected 1 oom_kill event in "
                "StepId=7.0. Some of the step tasks have been OOM Killed."
            ),
        ),
        Message(
            r"exceeded (?:job |step |virtual )?memory limit(?! at some point)",
            example=(
                "slurmstepd: error: StepId=7.0 exceeded memory"
                " limit (8400000 > 8192000), being killed"
            ),
        ),
        Message(
            r"srun: error: .{1,200}: (?:task (?P<task>\d{1,6})|tasks [\d,-]+): out of memory",
            example="srun: error: n2: task 5: Out Of Memory",
        ),
        Message(
            r"job killed: p?v?mem \S+ exceeded limit",
            example="=>> PBS: job killed: vmem 1234000 exceeded limit 1048576",
        ),
        Message(
            r"term_memlimit",
            example="TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.",
        ),
        Message(
            r"(?:reason\W{1,4}|status\W{1,4}|\d/\d )oomkilled",
            example="      Reason:       OOMKilled",
        ),
        Message(
            r"node was low on resource: memory", example="The node was low on resource: memory."
        ),
        source=Source.SUPERVISOR,
    ),
    *rows(
        Kind.STOPPED,
        Message(
            r"\*\*\* (?:job|step) \S+ (?:on \S+ )?cancelled at ",
            example="slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***",
        ),
        Message(
            r"cancelled at \S+ due to (?:time limit|preemption)",
            example=(
                "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED"
                " AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"
            ),
        ),
        Message(r"srun: error: node failure on", example="srun: error: Node failure on n2"),
        Message(
            r"job killed: (?:walltime|cput) \S+ exceeded limit",
            example="=>> PBS: job killed: walltime 7230 exceeded limit 7200",
        ),
        Message(
            r"term_(?:runlimit|owner|admin|preempt): job killed",
            example="TERM_RUNLIMIT: job killed after reaching LSF run time limit.",
        ),
        Message(
            r"job was active longer than specified deadline",
            example="Job was active longer than specified deadline",
        ),
        source=Source.SUPERVISOR,
    ),
    *rows(
        Kind.HARDWARE_FAULT,
        Message(
            r"uncorrectable memory error at ",
            example=(
                "slurmstepd: error: *** STEP 7.0 ON n1 UNCORRECTABLE"
                " MEMORY ERROR AT 2026-01-01T00:00:00 ***"
            ),
        ),
        source=Source.SUPERVISOR,
    ),
    *rows(
        Kind.CRASH,
        Message(
            r"srun: error: .{1,200}: (?:task (?P<task>\d{1,6})|tasks [\d,-]+): "
            r"(?:exited with exit code \d+|(?P<signal>[a-z -]+))",
            example="srun: error: n2: task 5: Exited with exit code 1",
        ),
        source=Source.SUPERVISOR,
    ),
    *harmless(
        Message(
            r"exited with exit code 0", example="slurmstepd: task 5 (4168) exited with exit code 0."
        )
    ),
    *notices(
        Message(
            r"srun: (?:force )?terminat(?:ed|ing) ", example="srun: Force Terminated StepId=7.0"
        ),
        Message(
            r"job step aborted: waiting up to",
            example="srun: Job step aborted: Waiting up to 32 seconds for job step to finish.",
        ),
    ),
]
