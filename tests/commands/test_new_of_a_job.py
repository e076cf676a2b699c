"""`cudarepro new -- COMMAND`, and `new --capture` where it writes a test of the job's command."""

import os
import signal
import subprocess
import sys

import pytest
from captures import STALLED, finish, made_up
from harness import wait_until

from pytest_cudarepro._catalogue import source

URL = "https://github.com/volcengine/verl/issues/7"
DIES = ["sh", "-c", "echo ran >> runs; echo its output; kill -SEGV $$"]


def new(project, *args, **variables):
    return project.cli("new", *args, env={"TMPDIR": project.folder, **variables})


def plan_of(project):
    [file], problems = source.read_folder(project.folder / "repros")
    assert not problems
    return file.tests["test_job"]


def test_a_command_becomes_an_entry_of_the_catalogue(project):
    made = new(project, URL, "--name=Dies", "--", *DIES, NCCL_ALGO="Ring", NCCL_DEBUG="INFO")
    assert (made.returncode, made.stdout) == (0, "repros/verl/test_7_dies.py\n")
    plan = plan_of(project)
    assert (plan.bug.url, plan.bug.expect[0].value, plan.bug.match) == (URL, "crash", "SIGSEGV")
    assert plan.gpu is None and dict(plan.rank_spec.envs[0]) == {"NCCL_ALGO": "Ring"}
    assert "The job sh fails: crash (SIGSEGV)" in project.cli("list").stdout

    again = new(project, URL, "--", *DIES)
    assert again.returncode == 2 and "already exists" in again.stderr
    assert project.lines("runs") == ["ran"]


@pytest.mark.slow
def test_the_tests_reproduce_from_another_folder_and_hold_no_secret(project):
    project.write("raise ValueError(f'{os.getpid()} cannot use {sys.argv[2]} here')", "job.py")
    script = project.folder / "job.py"
    made = new(project, "--", sys.executable, script, "--password", "swordfish")
    assert "reads it from JOB_PASSWORD" in made.stderr
    text = (project.folder / made.stdout.strip()).read_text()
    assert [
        word for word in ("swordfish", str(project.folder), sys.executable) if word in text
    ] == []
    assert new(project, "--", "sh", "-c", "exit 3").returncode == 0

    moved = project.folder / "moved"
    moved.mkdir()
    for name in ("job.py", "repros"):
        (project.folder / name).rename(moved / name)
    run = project.run("moved", env={"JOB_PASSWORD": "other"})
    assert "2 regression tests: 2 reproduced" in run.output

    refusal = project.cli("export", f"moved/{made.stdout.strip()}::test_job", "-o", "script.py")
    assert refusal.returncode == 2 and "through the fixture job" in refusal.stderr


def test_a_script_that_does_not_exist_gives_no_test(project):
    made = new(project, "--", "sh", "no_such.sh")
    assert made.returncode == 2 and "no_such.sh does not exist" in made.stderr
    assert not (project.folder / "repros").exists()


def test_a_job_that_passes_gives_no_test(project):
    made = new(project, "--", "true")
    assert made.returncode == 1 and "the job has passed" in made.stderr
    assert not (project.folder / "repros").exists()


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        (["--"], "give the job's command after --"),
        (["--", "no-such-program"], "no-such-program is not a program that can run"),
        (["--", "API_KEY=abc", "true"], "API_KEY=<hidden> is not a program that can run; to set"),
        (["--stall=0", "--", "true"], "--stall 0: expected a positive number"),
        (["--log=a.log", "--", "true"], "neither --capture nor --log"),
        ([URL, "--stall=5"], "--stall needs -- COMMAND"),
    ],
)
def test_bad_input(project, args, problem):
    made = new(project, *args)
    assert (made.returncode, made.stderr.count("\n")) == (2, 1) and problem in made.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "number", "status"),
    [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGINT, 130), (os.kill, signal.SIGTERM, -15)],
    ids=["Ctrl-C", "SIGINT", "SIGTERM"],
)  # fmt: skip
def test_an_interrupted_job_is_ended_and_gives_no_test(project, send, number, status):
    job = ["sh", "-c", "touch began; exec sleep 600"]
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest_cudarepro", "new", "--", *job],
        cwd=project.folder,
        env=project.environ(TMPDIR=project.folder),
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    wait_until((project.folder / "began").exists)
    send(process.pid, number)
    assert finish(project, process).returncode == status
    assert not (project.folder / "repros").exists()


def test_mismatched_calls_give_a_test_of_the_command(project):
    made_up(project.folder / "run", ["all_reduce", "all_reduce", "barrier"])
    made = new(project, "--capture", "run")
    assert (made.returncode, made.stdout) == (0, "repros/local/test_train_job.py\n")
    assert "the job's own mistake" in made.stderr and "which has no train.py" in made.stderr
    assert plan_of(project).bug.match == r"in train\.py:\d+, which called barrier"
    stall = STALLED["cut"]["quiet"]
    assert f"    job.run(command, cwd=ROOT, stall={stall})" in project.lines(made.stdout.strip())


def test_a_job_on_nccl_asks_for_a_gpu_for_each_rank(project):
    process = {"is": "process", "began": 0, "size": 3, "backend": "nccl"}
    notes = {rank: {**process, "rank": rank} for rank in range(3)}
    made_up(project.folder / "run", [""] * 3, notes=notes)
    assert "asks for 3 GPUs" in new(project, "--capture", "run").stderr
    assert plan_of(project).gpu.count == 3


def test_a_job_of_several_hosts_gives_no_test(project):
    for rank, call in enumerate(["all_reduce", "barrier"]):
        made_up(project.folder / "run", {rank: call}, size=2, host=rank)
    made = new(project, "--capture", "run")
    assert made.returncode == 1 and "several hosts" in made.stderr
    assert not (project.folder / "repros").exists()
