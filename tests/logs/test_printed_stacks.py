"""The stacks that py-spy and faulthandler print."""

import subprocess
import sys
from pathlib import Path

import pytest
from logs import ENCODINGS, ILLEGAL, PEER, answer, read, timeouts

C10D = "torch/distributed/distributed_c10d.py"
IN_A_CALL = (
    f"barrier ({C10D}:4100)",
    "wrapper (torch/distributed/c10d_logger.py:83)",
    "save (fit.py:40)",
)
IN_A_LOADER = (
    "wait (threading.py:331)",
    "get (queue.py:180)",
    "_get_data (torch/utils/data/dataloader.py:9)",
    "epoch (fit.py:22)",
)
AT_AN_ITEM = ("log (fit.py:30)",)
ON_THE_GPU = ("0x7f01 (libcuda.so.550)", "cudaStreamSynchronize (libcudart.so.12)", *AT_AN_ITEM)
IN_A_LAUNCHER = ("_invoke_run (torch/distributed/elastic/agent/server/api.py:870)",)
IN_A_WORKER = ("select (selectors.py:415)", "_worker_loop (torch/utils/data/_utils/worker.py:275)")  # fmt: skip


def spied(pid, frames, title="python fit.py", other=("run (threading.py:982)",)):
    lines = [f"Process {pid}: {title}", "Python v3.12.4 (/usr/bin/python3.12)", ""]
    lines += [f'Thread {pid} (idle): "MainThread"', *(f"    {frame}" for frame in frames)]
    lines += ["    <module> (fit.py:90)", f'Thread {pid + 50} (idle): "Thread-1"']
    return "\n".join([*lines, *(f"    {frame}" for frame in other), "", ""])


def of_ranks(*stacks, title="python fit.py --local_rank={}"):
    return "".join(spied(700 + n, frames, title.format(n)) for n, frames in enumerate(stacks))


CASES = {
    "the one that does not wait": (of_ranks(IN_A_CALL, IN_A_LOADER, IN_A_CALL), 1, "fit.py:22"),
    "SGLang's titles": (of_ranks(IN_A_CALL, IN_A_CALL, AT_AN_ITEM, title="sglang::scheduler_TP{0}_EP{0}"), 2, "fit.py:30"),
    "vLLM's titles, and its engine": (
        spied(9, IN_A_LOADER, "VLLM::EngineCore") + of_ranks(AT_AN_ITEM, IN_A_CALL, title="VLLM::Worker_TP{}"), 0, "fit.py:30",
    ),
    "native frames": (of_ranks(ON_THE_GPU, ON_THE_GPU, ("read (data.py:5)",)), 2, "data.py:5"),
    "the others share a line": (of_ranks(AT_AN_ITEM, AT_AN_ITEM, IN_A_LOADER), 2, "fit.py:22"),
    "a call in the backward pass": (
        spied(1, ("fit (fit.py:7)",), "python --local-rank=0", IN_A_CALL) + spied(2, AT_AN_ITEM, "python --local-rank=1"), 1, "fit.py:30",
    ),
    "locals": (
        of_ranks((IN_A_CALL[0], "    Locals:", f'        last: "{ILLEGAL}"', *IN_A_CALL[1:]), IN_A_LOADER), 1, "fit.py:22",
    ),
    "the later dump of a process": (of_ranks(IN_A_LOADER, IN_A_CALL) + of_ranks(IN_A_CALL, IN_A_LOADER), 1, "fit.py:22"),
    "all wait": (of_ranks(IN_A_CALL, IN_A_CALL, IN_A_CALL), None, "fit.py:40"),
    "all stand at one line": (of_ranks(AT_AN_ITEM, AT_AN_ITEM), None, "fit.py:30"),
    "two do not wait": (of_ranks(IN_A_CALL, IN_A_LOADER, AT_AN_ITEM), None, None),
    "one is in a call, and the others wait later": (of_ranks(ON_THE_GPU, IN_A_CALL, ON_THE_GPU), None, None),
    "a rank without frames": (of_ranks(IN_A_CALL) + spied(9, (), "python --local_rank=1").replace("    <module> (fit.py:90)\n", ""), None, "fit.py:40"),
    "another program": (
        of_ranks(IN_A_CALL, IN_A_CALL, title="python fit.py") + spied(9, IN_A_LOADER, "python -m tracker"), None, "fit.py:40",
    ),
    "a single stack": (of_ranks(IN_A_LOADER), None, "fit.py:22"),
    "a paste that begins in another thread": (
        'Thread 5 (idle): "Thread-2"\n    watch (dog.py:3)\n    _bootstrap_inner (threading.py:9)\n\n' + of_ranks(IN_A_CALL),
        None, "fit.py:40",
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_py_spy(case):
    log, rank, where = CASES[case]
    for form in (log, ENCODINGS["utf-16"](log), "x\n" * (2**17 - 60) + log):
        found = read(form)
        assert (found.kind.value, found.rank, found.location) == ("hang", rank, where)
        assert found.process is None


def test_processes_without_a_rank_are_named_by_their_ids():
    stacks = [IN_A_LAUNCHER, IN_A_CALL, IN_A_WORKER, IN_A_LOADER, IN_A_CALL]
    found = read(of_ranks(*stacks, title="python fit.py"))
    assert (found.rank, found.headline) == (None, "process 703: hang at line 32, in fit.py:22")


def test_a_file_for_each_rank():
    files = {f"rank{n}.txt": spied(7, IN_A_LOADER if n == 2 else IN_A_CALL) for n in range(4)}
    assert answer(**files)[:2] == ("hang", 2)


@pytest.mark.parametrize(
    ("logged", "kind", "rank"),
    [
        (timeouts(0), "collective-timeout", 1),
        ("[07:08:09 TP0] Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=False)", "hang", 1),
        ("error: *** JOB 4 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", "hang", 1),
        ("error: *** JOB 4 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***", "stopped", None),
        (timeouts(0, 1, of=3), "collective-timeout", 2),
        ("[12.5] Out of memory: Killed process 4168 (python)", "host-out-of-memory", None),
        (f"            {ILLEGAL} (scan.cu:12)", "illegal-memory-access", None),
        (f"[rank2]: {ILLEGAL}", "illegal-memory-access", 2),
        (f"[rank0]: {PEER}", "peer-lost", None),
    ],
    ids=range(9),
)  # fmt: skip
def test_stacks_explain_a_wait_and_no_fault(logged, kind, rank):
    assert answer(of_ranks(IN_A_CALL, IN_A_LOADER) + logged)[:2] == (kind, rank)


def test_a_job_that_goes_on_after_its_stacks_has_not_hung():
    steps = "".join(f"step {n}\n" for n in range(20))
    assert answer(of_ranks(IN_A_CALL, IN_A_LOADER) + steps) is None


STUCK = """\
import faulthandler, sys, threading, time
from distributed_c10d import barrier
threading.Thread(target=time.sleep, args=(9,), daemon=True).start()
faulthandler.dump_traceback_later(0.2, exit=True)
if sys.argv[1] == "1":
    time.sleep(9)
barrier()
"""


def test_what_faulthandler_really_prints(project):
    Path(project.folder, "stuck.py").write_text(STUCK)
    library = Path(project.folder, "site-packages/distributed_c10d.py")
    project.write("import time\ndef barrier():\n    time.sleep(9)\n", str(library))
    printed = {}
    for rank in range(3):
        command = [sys.executable, "stuck.py", str(rank)]
        env = {"PYTHONPATH": str(library.parent)}
        done = subprocess.run(command, cwd=project.folder, env=env, capture_output=True, text=True)
        printed[f"rank_{rank}.err"] = done.stderr
    found = read(**printed)
    assert (found.kind.value, found.rank, found.location) == ("hang", 1, "stuck.py:6")
    found = read("".join(printed.values()))
    assert (found.rank, found.location) == (None, "stuck.py:6")


def test_repeated_dumps_of_faulthandler_are_of_one_process():
    dump = 'Timeout (0:05:00)!\nThread 0x00007f01 (most recent call first):\n  File "{}", line 3 in {}\n'
    found = read(dump.format("/app/a.py", "load") + dump.format(f"/v/{C10D}", "barrier") * 2)
    assert (found.kind.value, found.process, found.location) == ("hang", None, None)


def test_the_threads_of_a_crash_are_no_hang():
    thread = 'Thread 0x00007f01 (most recent call first):\n  File "/app/a.py", line 3 in f\n'
    found = read(f"Fatal Python error: Segmentation fault\n\n{thread}")
    assert (found.kind.value, found.situations) == ("crash", ())
