"""What passes between the user and the job. These jobs do not import torch."""

import json
import os
import signal
import stat
import subprocess
import sys
import time

import pexpect
import pytest
from captures import capture, finish, made_up, start
from harness import wait_until

COUNTS_SIGNALS = """
    import os, signal, sys
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
    print("ready", flush=True)
    while (got := signal.sigwaitinfo([signal.SIGINT, signal.SIGUSR1])).si_signo == signal.SIGINT:
        print("from", "capture" if got.si_pid == os.getppid() else "outside", flush=True)
    print("left", len(signal.sigpending()))
"""


def test_input_output_and_the_exit_code_pass_through_and_no_secret_is_kept(project):
    project.write("cat; echo problem >&2; exit 7", "job.sh")
    job = ["sh", "job.sh", "--api-key", "12345678", "--steps=5", "--name", "hunter2"]
    process = start(
        project, "-o", "run", "--", *job, stdin=subprocess.PIPE, env={"MY_TOKEN": "hunter2"}
    )
    result = finish(project, process, "typed\n")
    assert (result.returncode, result.stdout) == (7, "typed\n")
    assert result.stderr.startswith("problem\ncudarepro: the capture is in run\n")
    assert "no process was recorded" in result.stderr
    host = project.folder / "run/host-0"
    assert sorted((host / "output-0.log").read_text().split()) == ["problem", "typed"]
    kept = "".join(path.read_text() for path in host.iterdir())
    assert "hunter2" not in kept and "12345678" not in kept
    assert "--steps=5" in json.loads((host / "job.json").read_text())["command"]
    assert not any(
        stat.S_IMODE(path.stat().st_mode) & 0o77 for path in [host.parent, host, *host.iterdir()]
    )


def test_a_job_that_a_signal_ends(project):
    assert capture(project, "--", "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM
    assert len(list(project.folder.glob("cudarepro-capture-*-*"))) == 1


def test_each_signal_reaches_the_job_once(project):
    process = start(project.write(COUNTS_SIGNALS, "job.py", ""), "--", sys.executable, "job.py")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "from capture\n"
    os.killpg(process.pid, signal.SIGINT)
    assert process.stdout.readline() == "from outside\n"
    process.send_signal(signal.SIGUSR1)
    result = finish(project, process)
    assert (result.returncode, result.stdout) == (0, "left 0\n")


def test_a_job_that_is_suspended_goes_on(project):
    process = start(project, "--", "sh", "-c", "echo ready; cat", stdin=subprocess.PIPE)
    assert process.stdout.readline() == "ready\n"
    for _ in range(4):
        for number in (signal.SIGSTOP, signal.SIGCONT):
            os.killpg(process.pid, number)
            time.sleep(0.15)
    assert finish(project, process, "on\n").stdout == "on\n"


def test_a_terminal_stays_a_terminal(project):
    job = "test -t 0 -a -t 1 -a -t 2 && stty size <&1 && read word && echo got $word"
    child = pexpect.spawn(
        sys.executable,
        ["-m", "pytest_cudarepro", "capture", "--", "sh", "-c", job],
        cwd=project.folder,
        env=project.environ(),
        dimensions=(31, 97),
        timeout=120,
    )
    child.expect_exact("31 97\r\n")
    child.sendline("it")
    child.expect_exact("got it\r\n")
    child.expect(pexpect.EOF)
    assert child.wait() == 0


def test_a_process_that_outlives_the_job_is_left_alone_and_keeps_its_output(project):
    os.mkfifo(project.folder / "gate")
    process = start(project, "--", "sh", "-c", "(cat gate; echo late) &")
    assert process.wait(120) == 0
    (project.folder / "gate").write_text("")
    assert finish(project, process).stdout == "late\n"


def test_much_output_passes_whole_and_is_kept_in_part(project):
    with (project.folder / "seen").open("w") as seen:
        capture(project, "-o", "run", "--", "seq", 4_000_000, stdout=seen)
    assert (project.folder / "seen").stat().st_size == 30_888_896
    logs = sorted(project.folder.glob("run/*/output-*.log"))
    assert len(logs) == 3 and sum(path.stat().st_size for path in logs) < 13 * 2**20
    assert logs[0].read_text().startswith("1\n") and logs[-1].read_text().endswith("\n4000000\n")


def test_a_closed_standard_output_stays_closed(project):
    job = "sh", "-c", "test -e /proc/self/fd/1 || exit 7"
    result = capture(project, "-o", "run", "--", *job, preexec_fn=lambda: os.close(1))
    assert result.returncode == 7
    assert result.stderr.startswith("cudarepro: the capture is in run\n")
    assert "Traceback" not in result.stderr


def test_a_script_without_an_interpreter_line_is_a_shell_script(project):
    project.write('echo "got $1"', "plain.sh", "")
    (project.folder / "plain.sh").chmod(0o700)
    result = capture(project, "--", "./plain.sh", "a word")
    assert (result.returncode, result.stdout) == (0, "got a word\n")


def test_output_that_cannot_be_passed_on_is_a_failure_and_is_kept(project):
    with open("/dev/full", "w") as full:
        result = capture(project, "-o", "run", "--", "seq", 100_000, stdout=full)
    assert result.returncode == 1
    assert result.stderr.count("could not pass the job's output on (No space left") == 1
    assert (project.folder / "run/host-0/output-0.log").read_text().endswith("\n100000\n")


def test_a_report_that_cannot_be_written_changes_no_exit_code(project):
    with open("/dev/full", "w") as full:
        assert capture(project, "--", "true", stderr=full).returncode == 0


def test_the_jobs_own_sitecustomize_still_runs(project):
    project.write("import sys; sys.theirs = 1", "site/sitecustomize.py", "")
    job = sys.executable, "-c", "import sys; print(sys.theirs)"
    result = capture(project, "--", *job, env={"PYTHONPATH": project.folder / "site"})
    assert result.stdout == "1\n"


def test_another_host_may_join_while_the_job_runs(project):
    first = start(project, "-o", "run", "--", "cat", stdin=subprocess.PIPE)
    wait_until((project.folder / "run/host-0/may-warn").exists)
    assert "already holds" in project.cli("capture", "-o", "run", "--", "true").stderr
    assert start(project, "-o", "run", "--", "cat").communicate()[1].startswith("cudarepro: the")
    assert finish(project, first).returncode == 0
    assert sorted(os.listdir(project.folder / "run")) == ["host-0", "host-1"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-o", "old", "--", "true"], "old already holds a capture"),
        (["-o", ".", "--", "true"], "already holds other files"),
        (["-o", "notes", "--", "true"], "notes already holds other files"),
        (["--"], "give the job's command after --"),
        (["--stall", "0", "--", "true"], "expected a positive number"),
        (["--", "no-such-program"], "no-such-program is not a program"),
        (["--", "TOKEN=hunter2", "true"], "TOKEN=<hidden> is not a program that can run; set"),
    ],
)
def test_bad_input(project, args, message):
    made_up(project.folder / "old", ["barrier"])
    project.write("mine", "notes/host-names.txt")
    before = sorted(project.folder.rglob("*"))
    result = project.cli("capture", *args)
    assert result.returncode == 2 and message in result.stderr
    assert sorted(project.folder.rglob("*")) == before
