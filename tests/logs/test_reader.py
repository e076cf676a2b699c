"""Each speaker, in whole logs."""

import pytest
from logs import ENCODINGS, ILLEGAL, PEER, answer, read, summary, timeouts, traceback

STEPS = "step 5 loss 0.4\n" * 500
OOM = "torch.OutOfMemoryError: CUDA out of memory."
LIMIT = (
    "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***\n"
)
SIGNALLED = (
    "torch.distributed.elastic.multiprocessing.api.SignalException: Process 9 got signal: 15\n"
)
STUCK = (
    "[rank{0}]:[E1 x.cpp:6] [PG 0 Rank {0}] ProcessGroupNCCL's watchdog got stuck for 480 seconds\n"
)
XID = "kernel: NVRM: Xid (PCI:0000:07:00): {}, pid=5, name=python3, {}\n"
CASES = {
    "Slurm's older event": ("slurmstepd: error: Detected 2 oom-kill event(s) in step 4.0 cgroup.", "host-out-of-memory", None),
    "memory, and who was killed": (
        f"[rank0]: {PEER}\n{summary((1, 1, -9))}[2026-01-01T00:00:00.1] error: Detected 1 oom_kill event in StepId=4.0.",
        "host-out-of-memory", 1,
    ),
    "srun's task": ("srun: error: n2: task 5: Out Of Memory", "host-out-of-memory", 5),
    "a loader's worker": (
        traceback("RuntimeError: DataLoader worker (pid 4) is killed by signal: Killed.", prefix="[rank2]: ")
        + traceback("RuntimeError: DataLoader worker (pid(s) 4) exited unexpectedly", prefix="[rank2]: "),
        "host-out-of-memory", 2,
    ),
    "DeepSpeed's -9": ("[launch.py:322:sigkill_handler] ['python', '--local_rank=7'] exits with return code = -9", "host-out-of-memory", None),
    "Ray's guess is no evidence": (
        "The actor is dead because its worker process has died. (1) The process is killed by SIGKILL by OOM killer"
        " (3) The worker is crashed unexpectedly due to SIGSEGV or other unexpected errors.",
        "peer-lost", None,
    ),
    "a summary alone": (summary((0, 0, -6), (1, 1, -15), (2, 2, 3)), "crash", 2),
    "a signal on the second node": (summary((8, 0, -15), (11, 3, -7)), "crash", 11),
    "killed by its launcher": (
        f"Sending process 900 closing signal SIGTERM\n{timeouts(1, of=2)}{summary((0, 0, -9), (1, 1, -6))}", "collective-timeout", 0,
    ),
    "an exit that the others notice": (f"[rank0]: {PEER}\n{summary((0, 0, 1), (1, 1, 4))}", "crash", 1),
    "a rank that has lost its peer exits first": (
        f"[rank0]: {PEER}\n[rank2]: {PEER}\n{summary((0, 0, -15), (1, 1, 3), (2, 2, 1))}", "crash", 1,
    ),
    "an exit after an echo without a rank": (f"{PEER}\n{summary((0, 0, 1))}", "peer-lost", None),
    "the launcher names the rank": (traceback("ValueError: odd") + summary((0, 0, -15), (1, 1, 1)), "exception", 1),
    "two have died": (traceback("ValueError: odd") + summary((0, 0, 1), (1, 1, 1)), "exception", None),
    "a crash on the way out": (traceback("KeyError: 1", prefix="[rank1]: ") + summary((1, 1, -11)), "exception", 1),
    "accelerate": (
        "subprocess.CalledProcessError: Command '['/v/bin/python', 'a.py']' died with <Signals.SIGSEGV: 11>.", "crash", None,
    ),
    "accelerate after the cause": (
        traceback("TypeError: no") + traceback("subprocess.CalledProcessError: Command '['/v/bin/python3', 'a.py']' returned non-zero exit status 1."),
        "exception", None,
    ),
    "mpirun's exit code": ("mpirun detected that one or more processes exited with non-zero status\n  Process name: [[412,1],6]", "crash", 6),
    "srun starts the ranks": ("srun: error: n1: task 0: Terminated\nsrun: error: n1: task 3: Bus error (core dumped)", "crash", 3),
    "srun starts torchrun": ("+ srun torchrun --nproc_per_node 8 a.py\nsrun: error: n2: task 1: Exited with exit code 1", "crash", None),
    "spawn's process": (
        "ProcessRaisedException:\n\n-- Process 2 terminated with the following error:\n" + traceback(OOM), "out-of-memory", 2,
    ),
    "spawn's signal": ("ProcessExitedException: process 1 terminated with signal SIGFPE", "crash", 1),
    "a small pid, in other words than spawn's": ("Process 44 terminated with signal 11 (SIGSEGV)", "crash", None),
    "one watchdog is stuck": (timeouts(0, 1, 2, of=4) + STUCK.format(3), "hang", 3),
    "it may be stuck in a wait like the others'": (timeouts(0, 1) + STUCK.format(3), "hang", None),
    "stuck after a timeout": (timeouts(0, 2, of=3) + STUCK.format(0), "collective-timeout", 1),
    "told of a timeout": (
        timeouts(0, 2, of=3) + "[rank1]:[E1 x.cpp:6] Received a dump signal due to a collective timeout from  rank 0", "collective-timeout", 1,
    ),
    "a kernel's Xid": (
        XID.format(13, "Graphics Exception: ESR 0x5") + XID.format(13, "Warp Exception on (GPC 0): Out Of Range Address") + XID.format(43, "Ch 8"),
        "illegal-memory-access", None,
    ),
    "an Xid that says no more": (XID.format(43, "Ch 00000008"), "cuda-error", None),
    "the GPU's Xid explains the job's error": (f"{ILLEGAL}\n" + XID.format(48, "double bit error"), "hardware-fault", None),
    "a port that is taken": (
        "[rank1]: DistNetworkError: The client socket has timed out after 9s\n[rank0]: RuntimeError: Address already in use", "rendezvous-error", 0,
    ),
    "a store that is never reached": ("[rank1]: DistStoreError: Timed out after 9 seconds waiting for clients. 1/2 clients joined.", "rendezvous-error", None),
    "a time limit, with its echoes": (f"{LIMIT}{SIGNALLED}[rank1]: {PEER}\n[rank0]: ValueError: closed file", "stopped", None),
    "a time limit after a handled error": (traceback("ConnectionError: no network") + STEPS + LIMIT, "stopped", None),
    "a time limit after the cause": (traceback("ValueError: odd") + LIMIT, "exception", None),
    "stopped twice, with an echo between": (f"{SIGNALLED}[rank0]: ValueError: closed file\n{LIMIT}", "stopped", None),
    "an exit shows that the error was not handled": (traceback("KeyError: 1") + STEPS + summary((0, 0, 1)) + SIGNALLED, "exception", 0),
    "an exception after a timeout": (f"{timeouts(0, 1)}{traceback('KeyError: 1')}", "collective-timeout", None),
    "a report goes on after its log": (traceback("KeyError: 1") + f"EngineDeadError: see above\n{STEPS}", "exception", None),
    "a closed terminal": ("WARNING:torch.distributed.elastic.agent.server.api:Received Signals.SIGHUP death signal", "stopped", None),
    "ended because a node has failed": (summary((2, 2, 1)) + SIGNALLED, "crash", 2),
    "a cause far above its wrapper": (
        traceback("ValueError: too long", prefix="(Worker_TP2 pid=5) ERROR 01-01 00:00:00 [a.py:1] ") + STEPS * 2
        + "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.",
        "exception", 2,
    ),
    "an engine waits for a worker that has failed": (
        f"(EngineCore_DP0 pid=4) TimeoutError: RPC call to sample timed out.\n(Worker_TP1 pid=6) {OOM}", "out-of-memory", 1,
    ),
    "SGLang's watchdog": ("[2026-01-01 00:00:00 TP2] Scheduler watchdog timeout (self.watchdog_timeout=60, self.soft=False)", "hang", None),
    "DeepEP traps after its timeout": (
        "DeepEP combine NVL sender timeout, channel: 1\n[rank4]: RuntimeError: CUDA error: unspecified launch failure", "collective-timeout", None,
    ),
    "several never came": ("[rank0]: RuntimeError: [Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 9 ms", "collective-timeout", None),
    "one never came": ("[rank0]: RuntimeError: [Rank 0]: Rank 3 failed to pass monitoredBarrier in 9 ms", "collective-timeout", 3),
    "two ranks on one GPU": (f"[rank0]: {PEER}\n[rank1]: Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 7", "nccl-error", 1),
    "an ignored exception": (
        "[rank0]: Exception ignored in: <function __del__>\n" + traceback("OSError: busy", prefix="[rank0]: ") + timeouts(0, 2, of=3), "collective-timeout", 1,
    ),
    "an uncaught exception in a job": ("[rank0]: step 1\n" + traceback("KeyError: 'a'", prefix="[rank1]: "), "exception", 1),
    "NCCL's own reason, before its echoes": (
        "NCCL WARN socketStartConnect: Connect to 192.0.2.2<4> failed : No route\nNCCL WARN Connection closed by remote peer n1<5>", "nccl-error", None,
    ),
    "the one rank that has not waited": (f"world_size=3\n{OOM}\n" + timeouts(0, 2), "out-of-memory", 1),
    "a loader's exception": (
        "-- Process 3 terminated with the following error:\n" + traceback("KeyError: Caught KeyError in DataLoader worker process 7.")
        + "Original " + traceback("KeyError: 'a'"),
        "exception", 3,
    ),
    "another MPI's launcher": ("n1: rank 4 died from signal 15\nn1: rank 6 died from signal 11 and dumped core", "crash", 6),
    "SIGTERM, and not from the launcher": (summary((0, 0, -15), (3, 3, -15)), "crash", 3),
    "another job's port": ("RuntimeError: Address already in use\n" + timeouts(0, 2, of=3), "collective-timeout", 1),
    "an actor is away": (traceback("ray.exceptions.ActorUnavailableError: The actor a1 is unavailable"), "peer-lost", None),
    "a job's last words": ("world_size=4\n" + traceback("OSError: disk full", ("a.py", 1, "<module>")), "exception", None),
    "a rank has handled its error": (traceback("OSError: later", prefix="[rank0]: ") + STEPS + summary((2, 2, -9)), "crash", 2),
    "any class of exception": (traceback("BadBatch: empty", prefix="[rank1]: ") + summary((1, 1, 1)), "exception", 1),
    "only the digits differ": ("Caught signal 15 (a)\nCaught signal 11 (a)", "crash", None),
    "several of srun's tasks": ("srun: error: n1: tasks 0-2: Bus error\nsrun: error: n2: task 3: Bus error", "crash", None),
    "a replica's worker": ("tp_size=2\n(EngineCore_DP1 pid=4) Worker proc VllmWorker-0 died unexpectedly", "crash", 2),
    "a long message": (f"[rank3]: RuntimeError: {'x ' * 5000}{ILLEGAL}", "illegal-memory-access", 3),
    "ROCm aborts after its fault": (
        "Memory access fault by GPU node-9 on address 0x10. Reason: Unknown.\n" + summary((2, 2, -6)), "illegal-memory-access", 2,
    ),
    "ROCm's memory has failed": ("Memory access fault by GPU node-9 on address 0x10. Reason: DRAM ECC failure.", "hardware-fault", None),
    "HIP's hint is no error": (
        "HIP error: invalid device function\nSearch for `hipErrorInvalidDeviceFunction' in the manual", "no-kernel-image", None,
    ),
    "JAX loses a task": (
        "F0506 07:08:09.1 77 client.h:80] Terminating process because the JAX distributed service detected fatal errors.\nAborted (core dumped)",
        "peer-lost", None,
    ),
    "a check of Ray's, and its dead actor": (
        "(Trainer pid=8) [2026-05-06 07:08:09,1 C 8 9] store.cc:5:  Check failed: it != end\n"
        "ActorDiedError: The actor died unexpectedly before finishing this task.",
        "crash", None,
    ),
    "a check that is raised is no crash": (traceback("RuntimeError: Check failed: a == b", prefix="[rank1]: "), "exception", 1),
    "Open MPI aborts, and Slurm cancels": (
        "[n2:9] *** An error occurred in MPI_Waitall\n[n2:9] *** reported by process [77,5]\n"
        "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***\nsrun: error: n1: tasks 0-3: Killed",
        "crash", 5,
    ),
    "Open MPI's number is no rank": ("[n2:9] *** An error occurred in MPI_Init\n[n2:9] *** reported by process [77,140733193388037]", "crash", None),
    "MPICH aborts": ("Abort(17) on node 4 (rank 1 in comm 3): Fatal error in internal_Recv: Message truncated", "crash", 4),
    "torch's harness quotes a rank": (
        traceback("RuntimeError: Process 2 exited with error code 10 and exception:") + traceback("KeyError: 'a'"), "exception", 2,
    ),
    "a communicator that does not block": (
        "world_size=2\n[rank0]: DistBackendError: NCCL timeout in: NCCLUtils.cpp:160", "collective-timeout", 1,
    ),
    "a page from a browser": (
        f"Sign in\nCUDA error: invalid argument\n#77\nOpen\nCUDA error: invalid argument #77\n[rank1]: {OOM}", "out-of-memory", 1,
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_kind_and_rank(case):
    log, *expected = CASES[case]
    coloured = "".join(f"\x1b[31m{line}\x1b[0m\n" for line in log.splitlines())
    pasted = "".join(f"[36m[0m{line}\n" for line in log.splitlines())
    for form in (log, coloured, pasted, ENCODINGS["crlf"](log), log.replace("\n", "\n\0\0\0")):
        assert list(answer(form)[:2]) == expected


@pytest.mark.parametrize(
    "bar", ["Epoch 1:  40%|####  | 4/10 [00:04<00:06,  1.0it/s, loss=2]", "12it [00:03,  4.0it/s]"]
)
def test_a_progress_bar_is_not_quoted(bar):
    assert read(bar + ILLEGAL).message == ILLEGAL


def test_a_taken_port_counts_only_if_the_job_ends_there():
    line = (
        "[E socket.cpp:500] The server socket has failed to listen on any local network address.\n"
    )
    assert (answer(line)[0], answer(line + STEPS)) == ("rendezvous-error", None)


def test_a_mismatch_shows_both_calls():
    call = "Rank {} is running collective: CollectiveFingerPrint(OpType={}, " + "x" * 400 + ")"
    found = read(
        "RuntimeError: Detected mismatch between collectives on ranks. "
        f"{call.format(2, 'ALLGATHER_BASE')}, but {call.format(0, 'REDUCE')}."
    )
    assert (found.rank, found.rank_note) == (2, "rank 2 called all_gather; rank 0 called reduce")
