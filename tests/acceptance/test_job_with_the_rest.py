"""A command that runs through `job` gets all that any other test gets."""

import json

import pytest
from machines import EIGHT_H100, simulate
from sanitizer_logs import install, overrun

pytestmark = pytest.mark.slow


def test_a_lease(project):
    project.write("""
        @pytest.mark.gpu(2)
        def test_it(job, gpus):
            seen = job.run(["printenv", "CUDA_VISIBLE_DEVICES"]).stdout
            assert seen == f"{gpus[0].index},{gpus[1].index}\\n"
    """)
    project.run("--gpus=4", env=simulate(project, EIGHT_H100)).assert_all_passed()


def test_repeats_and_a_verdict(project):
    project.write("""
        FAILS_THE_THIRD_TIME = "echo run >> runs; test $(wc -l < runs) != 3 || kill -SEGV $$"

        @pytest.mark.repro("url", expect="crash")
        def test_it(job):
            job.run(["sh", "-c", FAILS_THE_THIRD_TIME])
    """)
    run = project.run("--repro-repeat=4")
    assert run["test_it"].properties["cudarepro_verdict"] == "reproduced", run
    assert len(project.lines("runs")) == 4 and "failed 1 of 4" in run.output


def test_a_finding_of_compute_sanitizers_stand_in(project):
    project.write(overrun(4), "findings.txt").write("""
        @pytest.mark.sanitize
        def test_it(job):
            job.run(["sh", "-c", 'cp findings.txt "$SANITIZER_FINDINGS"'])
    """)
    test = project.run(env={"CUDAREPRO_SANITIZER": install(project.folder / "bin")})["test_it"]
    assert "sanitizer-finding (invalid-access) in fill.cu:12" in test.text


def test_a_kept_process_blames_each_test_for_its_own_command(project):
    project.write("""
        def test_gets_over_a_failure(job):
            with pytest.raises(Exception, match="KeyError"):
                job.run(["python", "-c", "raise KeyError"])

        def test_fails(job):
            job.run(["python", "-c", "raise IndexError"])
    """)
    run = project.run("--cuda-isolate-reuse")
    assert run["test_gets_over_a_failure"].outcome == "passed", run
    assert "IndexError" in run["test_fails"].text and "KeyError" not in run["test_fails"].text


@pytest.mark.thorough
def test_bisect(project):
    project.write("HARMLESS=1\nFUSED=1\n", "launch.env").write("""
        def test_it(job):
            job.run(["python", "-c", "import os; assert 'FUSED' not in os.environ"])
    """)
    result = project.cli("bisect", "test_it.py::test_it", "--env=launch.env", "--json")
    assert json.loads(result.stdout)["variables"] == {"FUSED": "1"}, result
