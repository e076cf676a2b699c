import json

import pytest
from logs import ILLEGAL, PEER, read, traceback

TRAIN = ("/app/job.py", 96, "train")
DRIVER = ("/app/job.py", 160, "<module>")
CHILD = ("/usr/lib/python3.11/multiprocessing/process.py", 314, "_bootstrap")
PIPE = ("/usr/lib/python3.11/multiprocessing/connection.py", 399, "_recv")
CRASH = """\
*** SIGSEGV received at time=1767225600 on cpu 1 ***
PC: @     0x7f0000000001  (unknown)  (unknown)
Fatal Python error: Segmentation fault

Stack (most recent call first):
  File "lib/python3.11/ctypes/__init__.py", line 519 in string_at
  File "/app/job.py", line 96 in next_batch
  File "/app/job.py", line 117 in train
"""
SHUTDOWN = """\
[2026-01-05 10:00:00,000 I 7 7] (raylet) main.cc:1174: received SIGTERM. Existing local drain request = None
reason_message: "received SIGTERM"
[2026-01-05 10:00:00,000 I 6 6] (gcs_server) gcs_server_main.cc:266: GCS server received SIGTERM, shutting down...
"""


def of(actor, text):
    """The text as the driver shows it."""
    return "".join(f"\x1b[36m({actor})\x1b[0m {line}\n" for line in text.splitlines())


def raised_in(name, pid, error, *frames):
    """The driver's traceback, which ends in that of an actor."""
    call = f"ray.exceptions.RayTaskError(Error): ray::{name}.run() (pid={pid}, ip=192.0.2.1)"
    actors_own = traceback(error, *frames).partition("\n")[2]
    return f"{traceback(call, DRIVER)}     ^^^^\n{actors_own}"


CRASHED = of("Trainer pid=250", CRASH)
CASES = {
    "a crash": (CRASHED + raised_in("Trainer", 214, PEER, DRIVER), "Trainer (pid 250)", None, "job.py:96"),
    "on another node": (of("Trainer pid=250, ip=192.0.2.1", CRASH), "Trainer (pid 250)", None, "job.py:96"),
    "an earlier line has its rank": (
        of("Trainer pid=214", "[rank0]: up") + of("Trainer pid=250", "[rank1]:[W105 a.cpp:1] slow") + CRASHED,
        "Trainer rank 1", 1, "job.py:96",
    ),
    "several ranks print as one actor": (
        of("Trainer pid=250", "[rank0]: up\n[rank1]: up") + CRASHED, "Trainer (pid 250)", None, "job.py:96",
    ),
    "another actor's stack": (
        of("Engine pid=9", CRASH.splitlines()[0]) + CRASHED, "Engine (pid 9)", None, None,
    ),
    "the rank is another actor's": (
        of("Engine pid=9", ILLEGAL) + of("Trainer pid=250", traceback(ILLEGAL, TRAIN, prefix="[rank3]: ")),
        "Trainer rank 3", 3, "job.py:96",
    ),
    "an exception": (raised_in("Trainer", 250, "ValueError: no reward", TRAIN), "Trainer (pid 250)", None, "job.py:96"),
    "the caller is an actor too": (
        of("Runner pid=9", raised_in("Trainer", 250, "ValueError: no reward", TRAIN)), "Trainer (pid 250)", None, "job.py:96",
    ),
    "the driver's next error is its own": (
        raised_in("Trainer", 250, PEER, TRAIN) + traceback(ILLEGAL, DRIVER), None, None, "job.py:160",
    ),
    "a subprocess": (
        of("Engine pid=9", "[rank0]: up\n" + traceback(ILLEGAL, CHILD, TRAIN)), "a subprocess of Engine (pid 9)", None, "job.py:96",
    ),
    "an engine's rank": (
        of("Rollout pid=9", f"[2026-01-05 10:00:00 TP2] {ILLEGAL}"), "engine rank 2 of Rollout (pid 9)", 2, None,
    ),
    "it has only lost its peer": (raised_in("Trainer", 214, PEER, TRAIN), None, None, "job.py:96"),
    "a process with a prefix of its own": (of("Server pid=5", f"(EngineCore_DP0 pid=9) {ILLEGAL}"), None, 0, None),
    "vLLM's worker is no actor": (of("Worker_TP1 pid=9", ILLEGAL), None, 1, None),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_process_rank_and_line(case):
    log, *expected = CASES[case]
    found = read(log)
    assert [found.process, found.rank, found.location] == expected


@pytest.mark.parametrize(
    ("log", "kind", "message"),
    [
        (of("Engine pid=9", traceback(PEER, CHILD, TRAIN)) + raised_in("Engine", 9, "EOFError", TRAIN, PIPE), "peer-lost", PEER),
        (raised_in("Engine", 9, "EOFError", TRAIN, PIPE), "peer-lost", "EOFError"),
        (raised_in("Engine", 9, "EOFError", TRAIN), "exception", "EOFError"),
    ],
    ids=["beside a lost peer", "alone", "not of a pipe"],
)  # fmt: skip
def test_the_closed_pipe_of_a_subprocess_is_an_echo(log, kind, message):
    found = read(log)
    assert (found.kind.value, found.message) == (kind, message)


def write_session(project, outputs):
    files = {
        "raylet.out": SHUTDOWN,
        "python-core-worker-ab_250.log": CRASH.splitlines()[0],
        "worker-cd-01000000-214.err": ":job_id:01000000\n:actor_name:Engine\n",
    }
    for pid, output in outputs.items():
        files[f"worker-ab-01000000-{pid}.err"] = f":job_id:01000000\n:actor_name:Trainer\n{output}"
    for name, text in files.items():
        project.write(text, f"session_2026-01-05_1/logs/{name}")


@pytest.mark.parametrize(
    ("outputs", "process"),
    [
        ({"250": CRASH}, "Trainer (pid 250)"),
        ({"250": f"[rank1]: up\n{CRASH}"}, "Trainer rank 1"),
        ({"250": CRASH, "251": CRASH}, None),
    ],
    ids=["by its id", "by its rank", "neither is known to be first"],
)
def test_a_crash_in_the_folder_of_a_session(project, outputs, process):
    write_session(project, outputs)
    report = json.loads(project.cli("triage", "--json", "session_2026-01-05_1").stdout)
    assert [report[key] for key in ("process", "signal", "where")] == [
        process,
        "SIGSEGV",
        "job.py:96",
    ]
    assert "Fatal Python error" in report["next"] and "PYTHONFAULTHANDLER" not in report["next"]
    assert not [echo for echo in report["echoes"] if "SIGTERM" in echo["text"]]


def test_a_crash_without_a_stack_asks_for_one(project):
    log = of("Trainer pid=250", CRASH.splitlines()[0])
    text = project.cli("triage", stdin=log.encode()).stdout
    assert text.startswith("Trainer (pid 250): crash (SIGSEGV) at line 1\n")
    assert "PYTHONFAULTHANDLER=1" in text
