import json

import pytest
from logs import ILLEGAL, PEER, answer, summary, timeouts, traceback

OOM = "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n"
FAILED = OOM + summary((1, 1, 1))
BANNER = "Setting OMP_NUM_THREADS environment variable for each process to be 1 in default\n"
PREEMPTED = "error: *** JOB 4 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***\n"
TOP = ("train.py", 3, "<module>")
FIRST, SECOND = (traceback(error, TOP, prefix="[rank1]: ") for error in (ILLEGAL, "KeyError: 1"))


def attempt(error, agent=40):
    """torchrun prints no more than this at the end of an attempt that it will repeat."""
    prefix = f"E0105 10:00:00.500000 {agent} torch/distributed/elastic/multiprocessing/api.py:9]"
    return f"{error}{prefix} failed (exitcode: 1) local_rank: 1 (pid: 4168) of binary: python\n"


CASES = {
    "a late node's banner": (f"torchrun --nnodes 2\n{BANNER}{OOM}{BANNER}[rank2]: {PEER}", "out-of-memory", 1),
    "the same command again": (f"+ python a.py\n{ILLEGAL}\n+ python a.py\n{OOM}", "out-of-memory", 1),
    "requeued without a banner": (PREEMPTED + "step\n" * 300 + SECOND + summary((1, 1, 1)), "exception", 1),
    "no mark but two deaths": (FIRST + SECOND, "exception", 1),
    "a chain is one death": (f"{FIRST}[rank1]: During handling of the above exception:\n{SECOND}", "illegal-memory-access", 1),
    "a banner": (BANNER + FAILED + BANNER + timeouts(0, 2, of=3), "collective-timeout", 1),
    "a traced command": (f"+ torchrun a.py\n{OOM}+ torchrun a.py\n[rank0]: {ILLEGAL}", "illegal-memory-access", 0),
    "only the launcher's end": (f"{FAILED}step 1\n[rank0]: KeyError: 1\n{summary((0, 0, 1))}", "exception", 0),
    "a rank dies again": (FAILED + timeouts(1, 2, of=3), "collective-timeout", 0),
    "only the launcher speaks": (f"{FAILED}failed (exitcode: -11) local_rank: 0 (pid: 5)", "crash", 0),
    "the last run is healthy": (f"{FAILED}{BANNER}step 1\ndone\n", "out-of-memory", 1),
    "each has its own size": (f"world_size=8\n{FAILED}world_size=3\nNCCL version 2.2\n" + timeouts(0, 1), "collective-timeout", 2),
    "requeued": (f"{PREEMPTED}NCCL version 2.21.5\n" + timeouts(0, 2, of=3), "collective-timeout", 1),
    "a restart": (attempt(FIRST) + attempt(timeouts(0, 2, of=3)), "collective-timeout", 1),
    "another node's agent": (attempt(FIRST) + attempt(timeouts(0, 2), agent=77), "illegal-memory-access", 1),
    "another node's agent with the same id": (
        attempt(FIRST) + attempt(timeouts(8)) + summary((8, 0, 1)), "illegal-memory-access", 1,
    ),
    "another node's echoes": (f"{FAILED}[rank8]: {PEER}\n{summary((8, 0, 1))}", "out-of-memory", 1),
    "another node's later error": (f"{FAILED}[rank9]: {ILLEGAL}\n{summary((9, 1, 1))}", "out-of-memory", 1),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_the_last_run_that_failed(case):
    log, *expected = CASES[case]
    assert list(answer(log)[:2]) == expected


@pytest.mark.parametrize(
    ("name", "place"), [("all.log", "line 4"), ("logs", "logs/attempt_0/1/stderr.log:4")]
)
def test_the_first_attempt_is_told_beside_the_last(project, name, place):
    errors = [SECOND, FIRST, traceback("RuntimeError: the store is stale", TOP)]
    project.write("".join(map(attempt, errors)) + summary((1, 1, 1)), "all.log")
    for number, error in enumerate(errors):
        project.write(error, f"logs/attempt_{number}/1/stderr.log")
    lines = project.cli("triage", name).stdout.splitlines()
    assert lines[1] == "  RuntimeError: the store is stale"
    first = f"rank 1: exception at {place}, in train.py:3: KeyError: 1"
    assert f"the first run that failed: {first}" in lines
    assert json.loads(project.cli("triage", "--json", name).stdout)["earlier_failures"] == 2
