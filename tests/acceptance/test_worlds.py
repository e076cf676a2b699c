"""Real jobs with several worlds, under `capture` and through the `job` fixture, and their stalls."""

import re
import sys

import pytest
from captures import capture, triage
from harness import ROOT, marked_line

pytestmark = pytest.mark.slow
JOB = ROOT / "tests/support/worlds_job.py"
STALL = 3


def captured(project, case):
    result = capture(project, "-o", "run", f"--stall={STALL}", "--", sys.executable, JOB, case)
    return result, triage(project, "run")


@pytest.mark.parametrize(
    ("case", "status", "kind", "rank", "process", "words"),
    [
        ("sleeps_after_a_helper", 124, "hang", 1, "trainer rank 1", "trainer rank 0 waits in barrier #1"),
        ("chatty", 124, "hang", 1, "trainer rank 1", "no rank made a call or printed"),
        ("a_weight_too_few", 124, "hang", 0, "trainer rank 0", "engine ranks 0, 1 wait in broadcast #2"),
        ("cycle", 124, "hang", None, None, "ranks have waited for each other for 3 s"),
        ("cycle_after_a_sync", 124, "hang", None, None, "ranks have waited for each other for 3 s"),
        ("engine_raises", 0, "exception", 1, "engine rank 1", "ValueError: the weights hold NaN"),
    ],
)  # fmt: skip
def test_the_cause_in_its_own_world(project, case, status, kind, rank, process, words):
    result, report = captured(project, case)
    answer = result.returncode, report["kind"], report["rank"], report["process"], report["where"]
    assert answer == (status, kind, rank, process, marked_line(case, JOB)), result.stderr
    assert words in result.stderr and "more than once" not in result.stderr


def test_a_healthy_job_gets_no_report_and_its_page_has_each_world(project):
    result, report = captured(project, "healthy")
    assert (result.returncode, result.stderr) == (0, "cudarepro: the capture is in run\n")
    worlds = [(world["name"], world["states"]) for world in report["capture"]["worlds"]]
    finished = [{"ranks": [0, 1], "state": "finished"}]
    assert worlds == [("trainer", finished), ("engine", finished)]
    project.cli("triage", "run", "--html", "run.html")
    titles = re.findall("<h2>(.*)</h2>", (project.folder / "run.html").read_text())
    assert titles == ["trainer", "engine"]


def test_a_rank_that_prints_anywhere_is_waited_for_and_not_ended(project):
    result, report = captured(project, "long_waits")
    assert (result.returncode, report["kind"]) == (0, None), result.stderr
    assert re.search("warning: .*trainer rank 0 waits for trainer rank 1", result.stderr)


def test_a_job_is_a_repro_that_goes_green_when_it_is_fixed(project):
    source = f"""
        @pytest.mark.repro("stuck", expect="hang", match="trainer rank 1: ")
        @pytest.mark.parametrize("case", ["trainer_sleeps", "fixed"])
        def test_stall(job, case, tmp_path):
            job.run(["python", "{JOB}", case], cwd=tmp_path, stall={STALL})

        @pytest.mark.repro("swallowed", expect="exception", match="hold NaN")
        def test_exit_code_0(job, tmp_path):
            job.run(["python", "{JOB}", "engine_raises"], cwd=tmp_path)
    """
    run = project.write(source).run(env={"GLOO_SOCKET_IFNAME": "lo"})
    answers = {name: (test.verdict, test.rank) for name, test in run.tests.items()}
    assert answers == {
        "test_stall[trainer_sleeps]": ("reproduced", 1),
        "test_stall[fixed]": ("not-reproduced", None),
        "test_exit_code_0": ("reproduced", 1),
    }, run.output
    assert marked_line("trainer_sleeps", JOB) in run["test_stall[trainer_sleeps]"].text
