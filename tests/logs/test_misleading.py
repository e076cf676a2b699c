"""What only looks like a cause."""

import pytest
from logs import ILLEGAL, PEER, TIMEOUT, answer, read, summary, timeouts, traceback

OOM = "torch.OutOfMemoryError: CUDA out of memory."
TOP = ("/app/fit.py", 31, "<module>")
CANCELLED = "slurmstepd: error: *** STEP 8.0 ON n1 CANCELLED AT 2026-05-06T07:08:09{} ***\n"
WORK = {
    "steps": lambda n: f"[rank0]: step {n} took 0.4 s\n",
    "coloured steps": lambda n: f"\x1b[32mstep: {n}\x1b[0m\n",
    "a trainer's dictionary": lambda n: "{'loss': 0.71, 'epoch': 0.2}\n",
    "a bar": lambda n: f"\r 4%|#   | {n}/9000 [00:04<01:06,  1.90it/s]",
    "requests": lambda n: 'INFO: 192.0.2.1:50 - "POST /v1/completions HTTP/1.1" 200 OK\n',
}


def work(steps, sort="steps"):
    return "".join(map(WORK[sort], range(steps))) + "\n"


@pytest.mark.parametrize("sort", WORK)
def test_an_error_that_the_job_has_survived_is_no_cause(sort):
    survived = f"{OOM}\n{work(3000, sort)}"
    assert answer(survived) is None
    found = read(survived + ILLEGAL)
    assert (found.kind.value, found.echoes) == ("illegal-memory-access", ())
    assert found.notes == (f"the job had gone on after an error at line 1: {OOM}",)


@pytest.mark.parametrize(
    "after",
    [
        "".join(f"frame #{n}: c10::Error::Error() + 0x{n} (0x7f in libc10.so)\n" for n in range(3000)),
        "".join(f"[rank{n}]: step 7 loss 0.4\n" for n in range(1024)),
        'INFO: 192.0.2.1:50 - "GET /health HTTP/1.1" 200 OK\n' * 3000,
        'INFO: 192.0.2.1:50 - "POST /v1/completions HTTP/1.1" 500 Internal\n' * 3000,
        work(20),
        "".join(f"[rank{n}]: last loss: 0.{n}\n" for n in range(1024)),
        "".join(f"loss: 0.{n} at step 7\n" for n in range(1024)),
        "".join(f"wandb:   task{n}/loss 0.1\n" for n in range(300)),
    ],
    ids=["frames", "one step", "probes", "failed requests", "a few steps", "one loss", "no prefix", "a summary"],
)  # fmt: skip
def test_lines_that_show_no_work_leave_an_error_the_cause(after):
    assert answer(f"{OOM}\n{after}{ILLEGAL}")[0] == "out-of-memory"


def test_others_may_go_on_for_a_while_after_a_traceback():
    raised = traceback(OOM, prefix="[rank1]: ")
    assert answer(raised + work(300, "a bar") + timeouts(0))[:2] == ("out-of-memory", 1)
    assert answer(raised + work(3000) + timeouts(0))[:2] == ("collective-timeout", None)


def test_an_error_that_comes_again_counts_anew():
    again = f"{OOM}\n{work(300)}{OOM}\n"
    assert answer(again + timeouts(1)) == ("out-of-memory", None, 303)
    assert answer(again + work(10) + timeouts(1))[0] == "collective-timeout"


def test_a_fatal_error_gives_way_only_to_a_later_one():
    first_run = traceback(ILLEGAL, TOP) + work(2000)
    assert (answer(first_run)[0], answer(first_run + OOM)[0]) == (
        "illegal-memory-access",
        "out-of-memory",
    )


def test_a_later_run_neither_survives_an_error_nor_hides_it():
    launch = "+ torchrun a.py\n"
    log = f"{launch}{OOM}\n{launch}{work(300)}CUDA error: invalid argument\n{work(300)}"
    assert answer(log) == ("out-of-memory", None, 2)


ECHOES = {
    "a lost peer, and its abort": (f"  what():  {PEER}\nAborted (core dumped)", "peer-lost"),
    "a timeout, and its abort": (f"{TIMEOUT}\nFatal Python error: Aborted", "collective-timeout"),
    "word of a timeout, and its abort": (
        "[rank1]: Some NCCL operations have failed or timed out.\n" + summary((1, 1, -6)), "collective-timeout",
    ),
    "a lost peer, and a cancellation": (f"{PEER}\n{CANCELLED.format('')}", "peer-lost"),
    "a failed task's cancellation": (f"{PEER}\n{CANCELLED.format(' DUE TO TASK FAILURE')}", "peer-lost"),
    "a dead engine, and SIGTERM": (
        "EngineDeadError: EngineCore encountered an issue.\nSignalException: Process 9 got signal: 15", "peer-lost",
    ),
    "a lost peer, and Ctrl-C": (f"{PEER}\n{traceback('KeyboardInterrupt')}", "peer-lost"),
    "a cancellation, and a lost peer": (f"{CANCELLED.format('')}{PEER}", "stopped"),
    "a time limit that another node saw first": (f"{PEER}\n{CANCELLED.format(' DUE TO TIME LIMIT')}", "stopped"),
    "an abort, and those who wait for it": (f"  what():  std::bad_alloc\n{timeouts(0, 2)}", "crash"),
}  # fmt: skip


@pytest.mark.parametrize("case", ECHOES)
def test_how_an_echo_ends_is_no_cause(case):
    log, kind = ECHOES[case]
    assert answer(log)[0] == kind


DEAD = "(APIServer pid=5) vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.\n"
SHUTDOWNS = [
    "(APIServer pid=5) INFO 05-06 07:08:09 [launcher.py:9] Shutting down FastAPI HTTP server.\n",
    "[2026-05-06 07:08:09] SIGTERM received. signum=None frame=None. Draining requests and shutting down...\n",
]


@pytest.mark.parametrize("shutdown", SHUTDOWNS, ids=["vLLM", "SGLang"])
def test_an_orderly_shutdown_is_no_cause(shutdown):
    cancelled = traceback("asyncio.exceptions.CancelledError", TOP)
    assert answer(shutdown + DEAD + PEER + "\n" + cancelled) is None
    assert answer(DEAD + shutdown)[0] == "peer-lost"
    assert answer(shutdown + ILLEGAL)[0] == "illegal-memory-access"
    for later in ("Initializing a V1 LLM engine\n", "Started server process [9]\n", work(300)):
        assert answer(shutdown + later + DEAD)[0] == "peer-lost"
    assert answer(shutdown + traceback("KeyError: 1", TOP))[0] == "exception"
    assert answer(shutdown + summary((1, 1, -9)))[:2] == ("crash", 1)


def test_a_bind_is_harmless_only_for_the_listener_of_ras():
    warning = "n1:7:7 [1] {} NCCL WARN Call to bind failed: Cannot assign requested address\n"
    assert answer(warning.format("ras/client_support.cc:171 (rasClientInitSocket)")) is None
    assert answer(warning.format("misc/socket.cc:402"))[0] == "nccl-error"


def test_xla_may_take_its_warning_back():
    stuck = "E rendezvous.cc:99] This thread has been waiting for `a gather` for 10 seconds and may be stuck.\n"
    unstuck = "E rendezvous.cc:120] This thread is unstuck waiting for `a gather` after 12s.\n"
    assert answer(stuck + work(20)) is None
    assert [answer(log) for log in (stuck, stuck + unstuck, stuck + unstuck + stuck)] == [
        ("hang", None, 1),
        None,
        ("hang", None, 3),
    ]


def test_the_reason_that_torch_quotes_is_the_cause():
    reason = "socketStartConnect: Call to connect failed: No route to host"
    wrapper = "DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error"
    found = read(traceback(wrapper, TOP) + f"ncclSystemError: It failed.\nLast error:\n{reason}")
    assert (found.message, found.location) == (reason, "fit.py:31")
