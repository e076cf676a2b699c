"""The command that is meant for a GPU machine, on one pretend card."""

import re
import subprocess
import sys

import pytest
from harness import ROOT


def call(project, *arguments, **env):
    command = [sys.executable, "tests/gpu/run.py", "--records", project.folder / "results"]
    environ = project.environ(PRETEND_GPUS=1, PYTEST_ADDOPTS="-v -pno:randomly", **env)
    result = subprocess.run(
        [*command, *arguments], cwd=ROOT, env=environ, capture_output=True, text=True
    )
    project.assert_no_process_left()
    outcomes = re.findall(r"\] ([A-Z]+) (\S+)::(\S+)", result.stdout)
    return result, {name: outcome for outcome, file, name in outcomes if "tests/gpu" in file}


def test_captured_jobs_and_a_repro_whose_ranks_share_the_card(project):
    [repro] = ROOT.glob("repros/megatron_lm/test_1450_*.py")
    result, own_tests = call(project, "tests/gpu/test_captured_jobs.py", repro)
    assert result.returncode == 0, result.stdout + result.stderr
    assert set(own_tests.values()) == {"PASSED"}
    assert re.search("Megatron-LM#1450 .*\\s+demonstrated", result.stdout)


@pytest.mark.thorough
def test_the_whole_command(project):
    result, own_tests = call(project)
    assert result.returncode == 0, result.stdout + result.stderr
    not_passed = [name for name, outcome in own_tests.items() if outcome != "PASSED"]
    assert len(own_tests) >= 18 and not_passed == ["test_compute_sanitizer_finds_an_overrun"]
    assert re.search("Megatron-LM#1450 .*\\s+demonstrated", result.stdout), "ranks share the card"
    assert [path.name for path in (project.folder / "results").iterdir()] == ["last-call.log"]


def test_it_goes_on_where_ranks_cannot_share_a_gpu(project):
    chosen = "tests/gpu", "-kinventory or eager or watchdog or share_one"
    result, own_tests = call(project, *chosen, PRETEND_CONNECT_MS=600_000)
    assert "goes on without --share-gpus" in result.stdout
    assert sorted(own_tests.values()) == ["PASSED", "SKIPPED", "SKIPPED", "SKIPPED"]
    [failures] = (project.folder / "results").glob("*.failures.log")
    assert "test_an_nccl_group[2]" in result.stderr and "hang" in failures.read_text()
