"""tests/gpu/run.py and its wheels, on tests that need no GPU or are skipped without one."""

import json
import re
import subprocess
import sys
import venv

import pytest
from harness import ROOT

from pytest_cudarepro._catalogue import records

CPU, GPU, NCCL = (
    next(ROOT.glob(f"repros/pytorch/test_{number}_*.py")) for number in (30723, 142228, 94819)
)
SOURCE = """
def note(name):
    with open(Path(__file__).with_name("ran"), "a") as file:
        print(name, file=file)

def test_passes(): note("passes")

@pytest.mark.skipif("SKIPPED" in os.environ, reason="for now")
@pytest.mark.cuda_isolated
def test_fails():
    note("fails")
    print("what it printed")
    assert "MENDED" in os.environ
"""


def call(project, *arguments, python=sys.executable, **env):
    command = [python, ROOT / "tests/gpu/run.py", f"--records={project.folder / 'results'}"]
    command += [f"--wheels={project.folder / 'wheels'}", *arguments]
    environ = project.environ(CUDA_VISIBLE_DEVICES="", PYTEST_ADDOPTS="-pno:randomly", **env)
    result = subprocess.run(command, env=environ, capture_output=True, text=True)
    project.assert_no_process_left()
    return result


def results(project, pattern):
    return sorted(project.folder.glob(f"results/{pattern}"))


@pytest.mark.slow
def test_the_calls_add_up_and_the_most_telling_test_comes_first(project):
    # A bare checkout: only its conftest.py can bring the plugin in.
    bare = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": None}
    arguments = CPU, GPU, NCCL, "-pxdist.plugin"
    assert "run this again" in call(project, *arguments, "--stop-after=0", "-n1", **bare).stdout
    [first] = map(records.read, results(project, "*.json"))
    assert [NCCL.name in test.id for test in first.tests] == [True] and first.partial
    assert call(project, *arguments, **bare).returncode == 0
    [whole] = map(records.read, results(project, "*.json"))
    assert len({test.id for test in whole.tests}) == 6 and not whole.partial


@pytest.mark.slow
@pytest.mark.thorough
def test_a_failure_is_kept_whole_until_it_has_passed(project):
    tests = project.write(SOURCE).write("import absent", "test_broken.py").folder
    first = call(project, tests)
    assert first.returncode == 1 and "test_it.py::test_fails" in first.stderr
    [failures] = results(project, "*.failures.log")
    for text in ("assert 'MENDED' in", "what it printed", "No module named 'absent'"):
        assert text in failures.read_text()

    project.write("", "test_broken.py")
    assert call(project, tests, SKIPPED=1).returncode == 1
    assert "what it printed" in failures.read_text() and "absent" not in failures.read_text()
    assert '"failed"' in results(project, "*.json")[0].read_text()

    assert call(project, tests, MENDED=1).returncode == 0
    assert sorted(project.lines("ran")) == ["fails", "fails", "passes"]
    record, log = sorted(results(project, "*"), key=lambda path: path.suffix)
    assert {test.outcome for test in records.read(record).tests} == {"passed"}
    assert "2 tests are on record" in log.read_text()
    assert call(project, tests).returncode == 0 and len(project.lines("ran")) == 3


@pytest.mark.slow
@pytest.mark.thorough
def test_what_a_python_lacks_is_gathered_or_named(project):
    venv.create(project.folder / "bare")  # it has not even pip
    python = project.folder / "bare/bin/python"

    def lacking():
        result = call(project, python=python, PYTHONPATH=None)
        assert result.returncode == 1 and not result.stdout
        return re.findall(r"(?:lacks|,) ([\w-]+)", result.stderr.partition(". Where")[0])

    assert {"jinja2", "msgspec", "pytest", "torch", "webencodings"} < set(lacking())
    gather = [sys.executable, ROOT / "tests/gpu/wheels.py", f"--wheels={project.folder / 'wheels'}"]
    subprocess.run(gather, check=True)
    assert lacking() == ["torch"]


def test_records_of_one_run_are_listed_as_one(project):
    name = "pytorch/test_165861_reflect_pad_65536.py"
    project.write((ROOT / "repros" / name).read_text(), f"repros/{name}", "")
    url = "https://github.com/pytorch/pytorch/issues/165861"
    machine = {"date": "2026-01-01", "partial": True, "versions": {}, "inventory": {"gpus": []}}
    for test in ("test_forward", "test_backward"):
        tests = [{"id": f"{name}::{test}", "outcome": "passed", "url": url, "verdict": "fixed"}]
        project.write(json.dumps(machine | {"tests": tests}), f"repros/records/{test}.json")
    [bug] = json.loads(project.cli("list", "--json").stdout)
    assert [sorted(run["verdicts"]) for run in bug["runs"]] == [["test_backward", "test_forward"]]
