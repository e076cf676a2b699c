"""`capture --sanitize`, and what `triage`, its page and `new` make of a finding."""

import shutil
import sys

import pytest
from captures import answer, capture, triage
from harness import ROOT, marked_line

PROGRAMS = ROOT / "tests/support/sanitized_programs.py"
JOB = """
import tempfile
import sanitized_programs as programs

def work(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    {}
    dist.barrier()

torch.multiprocessing.start_processes(work, (tempfile.mktemp(dir="."),), 2, start_method="fork")
print("done")
"""


def run_job(project, line, *options):
    project.write(JOB.replace("{}", line), "job.py")
    return capture(project, "-o", "run", *options, "--", sys.executable, "job.py")


@pytest.mark.slow
def test_a_finding_ends_in_a_report_a_page_and_a_test(project):
    result = run_job(project, "programs.sent_buffer_refilled(False)", "--sanitize", "streams,nan")
    line = marked_line("sent_buffer_refilled", PROGRAMS)
    assert (result.returncode, result.stdout) == (1, "done\n"), result.stderr
    assert f"rank 1: race (collective) in {line}\n" in result.stderr

    report = triage(project, "run")
    assert answer(report) == ("race", 1, None, line)
    assert report["capture"]["sanitizers"]["findings"] == 1
    assert project.cli("triage", "run", "--html", "page.html").returncode == 0
    page = (project.folder / "page.html").read_text()
    assert "gloo reads 16 bytes in send" in page and page.count('class="blamed"') == 1

    (project.folder / "run/host-0/sanitizers/verdict.json").unlink()
    assert answer(triage(project, "run")) == answer(report), "the ledgers still have it"

    written = project.cli("new", "--capture", "run")
    assert written.returncode == 0, written.stderr
    assert project.run("repros")["test_job"].verdict == "reproduced"


@pytest.mark.slow
def test_the_first_wrong_call_of_a_long_job_within_bounded_disk(project):
    # These have long records, so that a ledger laps after few of them.
    work = """for step in range(450):
        dist.all_reduce_coalesced([torch.full((32,), 2**60) for _ in range(8)])
        programs.column_reduced(step < 3)"""
    result = run_job(project, work, "--sanitize=collectives")
    assert result.returncode == 1 and "the job goes on after a finding" in result.stderr
    assert "all_reduce #8 did not give the sum" in triage(project, "run")["text"]
    ledgers = list(project.folder.glob("run/*/sanitizers/*.ledger"))
    assert {path.stat().st_size for path in ledgers} == {4 << 20}
    assert not any(b'"number":8,' in path.read_bytes() for path in ledgers)


@pytest.mark.slow
def test_a_clean_job_and_the_ledgers_of_hosts_that_share_no_folder(project):
    options = "--sanitize=collectives", "--sanitize-ignore=replicas"
    result = run_job(project, "programs.every_collective()", *options)
    assert result.returncode == 0 and "no failure found" in result.stderr, result.stderr
    [checked, caveat] = triage(project, "run")["capture"]["sanitizers"]["checked"]
    assert checked.startswith("collectives checked 16 results of collectives; it could not check")
    assert "does not show that the results are right" in caveat

    first, second = (project.folder / f"run/host-{number}" for number in range(2))
    (first / "sanitizers/verdict.json").unlink()
    shutil.copytree(first, second, ignore=shutil.ignore_patterns("*-*-*.*"))
    shutil.move(next(first.glob("sanitizers/*.ledger")), second / "sanitizers")
    assert triage(project, "run")["capture"]["sanitizers"]["checked"][0] == checked


@pytest.mark.slow
def test_a_fault_of_the_sanitizers_gives_one_warning_and_no_clean_result(project):
    result = run_job(project, "torch.Tensor.sum = None; torch.ones(1) + 1", "--sanitize=nan")
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
    assert result.stderr.count("cudarepro: warning") == 1
    assert "the job was not checked" in result.stderr and "no failure found" not in result.stderr
    assert "TypeError" in triage(project, "run")["capture"]["sanitizers"]["faults"][0]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--sanitize=stream", "expected one or more of streams, collectives, nan"),
        ("--sanitize=nan,memcheck", "capture -- compute-sanitizer --tool memcheck"),
        ("--sanitize-ignore=trl", "needs --sanitize"),
    ],
)
def test_bad_input(project, option, message):
    result = project.cli("capture", "-o", "run", option, "--", "true")
    assert result.returncode == 2 and message in result.stderr
    assert not (project.folder / "run").exists()
