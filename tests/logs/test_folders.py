import gzip
import json
import os
import random
import subprocess
import sys

import pytest
from agents import free_port
from logs import ILLEGAL, PEER, timeouts, traceback

from pytest_cudarepro._logs.cause import find_cause
from pytest_cudarepro._logs.files import read_logs
from pytest_cudarepro._util.errors import BadInput

OOM = "CUDA out of memory."
NOISE = random.Random(0).randbytes(300_000)
CASES = {
    "a local rank's file": ({"a_x/attempt_0/0/stderr.log": "", "a_x/attempt_0/1/stderr.log": traceback("KeyError: 1")}, "exception", 1),
    "a handled exception": ({"rank0.log": traceback("KeyError: 1") + "step\n" * 500}, None, None),
    "the last attempt that failed": (
        {"a/attempt_9/0/stderr.log": OOM, "a/attempt_10/1/stderr.log": ILLEGAL, "a/attempt_11/0/stderr.log": "done"},
        "illegal-memory-access", 1,
    ),
    "two nodes": (
        {
            "a/attempt_0/0/stderr.log": timeouts(0), "a/attempt_0/1/stderr.log": timeouts(1),
            "b/attempt_0/0/stderr.log": timeouts(2, of=4), "b/attempt_0/1/stderr.log": "",
        },
        "collective-timeout", 3,
    ),
    "two runs of torchrun": (
        {"z/attempt_0/0/stderr.log": f"[rank0]: {OOM}", "a/attempt_0/0/stderr.log": f"[rank0]: {ILLEGAL}"}, "illegal-memory-access", 0,
    ),
    "Slurm's nodes": ({"slurm-7-n0.out": f"[rank0]: {PEER}", "slurm-7-n1.out": f"[rank9]: {OOM}"}, "out-of-memory", 9),
    "Slurm's jobs": ({"slurm-10.err": timeouts(0, 2, of=3), "slurm-9.out": OOM, "slurm-10.out": "step"}, "collective-timeout", 1),
    "one node is ended for the other's failure": (
        {"n0.out": "SignalException: Process 7 got signal: 15", "n1.out": traceback("KeyError: 1")}, "exception", None,
    ),
    "a node is no rank": ({"node_rank_1.log": OOM}, "out-of-memory", None),
    "Ray's session": (
        {
            "session_2026-01-01_1/logs/worker-ab-01-55.err": OOM,
            "session_2026-01-02_1/logs/dashboard.log": traceback("OSError: no port"),
            "session_2026-01-02_1/logs/job-driver-a.log": "The actor died unexpectedly before finishing this task.",
            "session_2026-01-02_1/logs/worker-cd-01-77.err": "*** SIGSEGV received at time=1 on cpu 3 ***",
        },
        "crash", None,
    ),
    "what is no log": (
        {
            "0.pt": OOM, "core.55": OOM, "a.py": f"x = {OOM}", "dumped": b"\x7fELF" + OOM.encode(),
            "a_shard": NOISE, "rank1.log": ILLEGAL,
        },
        "illegal-memory-access", 1,
    ),
}  # fmt: skip


def fill(folder, files):
    for age, (name, content) in enumerate(files.items()):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        os.utime(path, (age, age))


@pytest.mark.parametrize("case", CASES)
def test_kind_and_rank(tmp_path, capsys, case):
    files, *expected = CASES[case]
    fill(tmp_path, files)
    found = find_cause(read_logs([str(tmp_path)]))
    assert [found and found.kind.value, found and found.rank] == expected
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "start"), [("model.pt", b"PK"), ("a.out", b"\x7fELF"), ("core.7.gz", b"\x7fELF")]
)
def test_the_words_in_a_binary_file_are_no_cause(tmp_path, name, start):
    content = start + b"\0\n" + ILLEGAL.encode()
    if name.endswith(".gz"):
        content = gzip.compress(content)
    fill(tmp_path, {name: content})
    with pytest.raises(BadInput, match=f"{name} is a binary file, not a log"):
        read_logs([str(tmp_path / name)])


def test_what_cannot_be_read_is_left_out(project):
    fill(project.folder / "logs", {"rank1.log": ILLEGAL, "rank2.log.gz": b"\x1f\x8b\x08"})
    (project.folder / "logs/gone.log").symlink_to("nowhere")
    os.mkfifo(project.folder / "logs/pipe")
    result = project.cli("triage", "logs", "missing.log")
    assert result.stdout.startswith("rank 1: illegal-memory-access at logs/rank1.log:1\n")
    gone, damaged, missing = result.stderr.splitlines()
    assert "gone.log: No such file" in gone and "damaged gzip" in damaged and "missing" in missing


@pytest.mark.slow
def test_a_real_job_under_torchrun(project):
    project.write(
        """
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            torch.ones(2)[5]  # here
        dist.barrier()
        """,
        "job.py",
    )
    options = [
        "--nproc-per-node=3",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--log-dir=logs",
        "--tee=3",
    ]
    with (project.folder / "all.log").open("w") as log:
        command = [sys.executable, "-m", "torch.distributed.run", *options, "job.py"]
        subprocess.run(command, cwd=project.folder, env=project.environ(), stdout=log, stderr=log)
    line = next(n for n, text in enumerate(project.lines("job.py"), 1) if "# here" in text)
    for name in ("logs", "all.log"):
        report = json.loads(project.cli("triage", "--json", name).stdout)
        assert [report[key] for key in ("kind", "rank", "where")] == [
            "exception",
            1,
            f"job.py:{line}",
        ]
