"""What a CI system gets: artifacts, JUnit XML, annotations and the summary of a step."""

import re
import xml.etree.ElementTree as ET

import pytest
from harness import beside

pytestmark = pytest.mark.slow

SOURCE = """
import logging
from library import core

two = pytest.mark.ranks(2, backend="gloo", timeout=60)
RANK = int(os.environ.get("RANK", 0))

@two
def test_passes(record_property):
    print("loss", RANK, "\\nend")
    print("alike", file=sys.stderr)
    logging.warning("step %d", RANK)
    record_property("seconds", 10 + RANK)
    record_property("size", float("nan"))

@two
def test_crashes(process_group, tmp_path, shared_tmp_path):
    (tmp_path / "checkpoint.log").write_text("large")
    (shared_tmp_path / "checkpoint.log").write_text("large")
    print("printed by", RANK)
    logging.warning("logged by %d", RANK)
    dist.barrier()
    if RANK == 1:
        core.crash()
    dist.barrier()

@pytest.mark.cuda_isolated(timeout=2)
def test_hangs():
    core.hang()

@pytest.mark.cuda_isolated
def test_raises():
    core.fail("</code><b>bold</b> " + os.environ["HUB_TOKEN"])

def test_a_child_crashes(job):
    job.run([sys.executable, "library/main.py", "crash"])

def test_a_child_raises(job):
    job.run([sys.executable, "main.py", "raise"], cwd="library")

@pytest.mark.cuda_isolated
@pytest.mark.repro("https://github.com/a/b/issues/1", expect="wrong-result")
def test_known_bug():
    assert False

@pytest.fixture
def talkative():
    yield
    print("in teardown")

def test_plain(talkative):
    print("in the call")
    logging.warning("logged")
    assert False

def fails_once(name):
    is_first = not Path(name).exists()
    Path(name).touch()
    print("is first:", is_first)
    assert not is_first

@pytest.mark.flaky(reruns=1)
def test_flaky_and_plain():
    fails_once("plain")

@pytest.mark.flaky(reruns=1)
@pytest.mark.cuda_isolated
def test_fails_twice():
    fails_once("isolated")
    raise KeyError
"""
CORE = """\
import ctypes, time
def crash(): ctypes.string_at(0)
def hang(): time.sleep(600)
def fail(text): raise ValueError(text)
"""
MAIN = """
import core
print("the job has begun", flush=True)
core.crash() if sys.argv[1] == "crash" else core.fail("in a child")
"""
JUNIT = "--junit-xml=junit.xml", "-ojunit_family=xunit1", "-ojunit_logging=all"
ARTIFACTS = "--cudarepro-artifacts=kept"
TOKEN = "correct-horse-battery"


@pytest.fixture(scope="module")
def ran(new_project):
    project = new_project().write(SOURCE).write("earlier\n", "summary.md")
    project.write(CORE, "library/core.py", "").write(CORE, "elsewhere/core.py", "")
    project.write(MAIN, "library/main.py")
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "summary.md", "HUB_TOKEN": TOKEN}
    return project.run(*JUNIT, ARTIFACTS, "-n1", plugins=["rerunfailures"], env=env)


def case_of(run, name):
    cases = ET.parse(run.folder / "junit.xml").findall(f".//testcase[@name='{name}']")
    return cases[-1]


def properties_of(run, name):
    return [(pair.get("name"), pair.get("value")) for pair in case_of(run, name).iter("property")]


def artifacts_of(run, name):
    """The text of each file in the folder that the JUnit file names."""
    folder = run.folder / dict(properties_of(run, name))["cudarepro_artifacts"]
    files = [path for path in folder.rglob("[!.]*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_junit_has_the_rank_on_each_line_and_the_terminal_does_not(ran):
    case = case_of(ran, "test_passes")
    printed = case.find("system-out").text
    assert "[rank 0] loss 0 \n[rank 0] end\n[rank 1] loss 1 \n[rank 1] end\n" in printed
    assert re.findall(r"(?m)^\[rank (\d)\] WARNING .* step (\d)$", printed) == [
        ("0", "0"),
        ("1", "1"),
    ]
    assert "\n[ranks 0, 1] alike\n" in case.find("system-err").text
    assert "\nprinted by 1\n" in ran.output


def test_a_property_names_its_rank_where_the_ranks_differ(ran):
    expected = [("seconds (rank 0)", "10"), ("seconds (rank 1)", "11"), ("size", "nan")]
    assert properties_of(ran, "test_passes") == expected


BLAMED_LINES = {
    "test_crashes": 2,
    "test_hangs": 3,
    "test_raises": 4,
    "test_a_child_crashes": 2,
    "test_a_child_raises": 4,
}


@pytest.mark.parametrize("name", BLAMED_LINES)
def test_junit_has_the_blamed_line(ran, name):
    case = case_of(ran, name)
    assert (case.get("file"), int(case.get("line"))) == ("library/core.py", BLAMED_LINES[name] - 1)


@beside("pytest_github_actions_annotate_failures")
@pytest.mark.parametrize("name", BLAMED_LINES)
def test_the_annotation_is_on_the_blamed_line(ran, name):
    assert f"::error file=library/core.py,line={BLAMED_LINES[name]}::{name}%0A" in ran.output


def test_only_tests_that_have_failed_get_a_folder(ran):
    names = sorted(path.name.split("-")[1] for path in (ran.folder / "kept").iterdir())
    assert names == sorted(
        [*BLAMED_LINES, "test_plain", "test_flaky_and_plain", "test_fails_twice"]
    )
    assert f"artifacts of 8 tests: {ran.folder / 'kept'}" in ran.output


def test_a_folder_has_the_report_and_what_each_rank_has_written(ran):
    files = artifacts_of(ran, "test_crashes")
    assert "rank 1: crash (SIGSEGV) in core.py:2" in files["report.txt"]
    assert "Segmentation fault" in files["rank1.stacks"]
    for rank in (0, 1):
        assert files[f"rank{rank}.stdout"] == f"printed by {rank}\n"
        assert re.findall(r"logged by (\d)", files[f"rank{rank}.log"]) == [str(rank)]
    assert [name for name in files if "checkpoint" in name or "store" in name] == []


def test_there_is_a_picture_if_the_ranks_have_made_calls(ran):
    assert "barrier #1" in artifacts_of(ran, "test_crashes")["calls.html"]
    assert "calls.html" not in artifacts_of(ran, "test_hangs")


def test_a_folder_has_the_output_and_the_stacks_of_a_child(ran):
    files = artifacts_of(ran, "test_a_child_crashes")
    of_children = {name: text for name, text in files.items() if name.startswith("processes/")}
    assert any(text.startswith("the job has begun") for text in of_children.values()), files
    assert any("Segmentation fault" in text for text in of_children.values()), files
    assert all(text and "\0" not in text for text in files.values())


def test_a_test_that_is_not_isolated_has_what_pytest_captured(ran):
    files = artifacts_of(ran, "test_plain")
    assert sorted(files) == ["pytest.log", "pytest.stdout", "report.txt"]
    assert files["pytest.stdout"] == "in the call\nin teardown\n"
    assert "assert False" in files["report.txt"]


def test_each_failed_attempt_is_kept(ran):
    files = artifacts_of(ran, "test_fails_twice")
    assert files["attempt-1/rank0.stdout"] == "is first: True\n"
    assert files["rank0.stdout"] == "is first: False\n"
    assert "KeyError" in files["report.txt"] and "KeyError" not in files["attempt-1/report.txt"]
    flaky = artifacts_of(ran, "test_flaky_and_plain")
    assert "is first: True" in flaky["attempt-1/report.txt"] and "report.txt" not in flaky


def test_the_summary_of_the_step(ran):
    summary = (ran.folder / "summary.md").read_text()
    assert summary.startswith("earlier\n") and summary.count("### cudarepro") == 1
    assert "<code>rank 1: crash (SIGSEGV) in core.py:2</code><br><code>kept/test_it.py-" in summary
    assert "&lt;/code&gt;&lt;b&gt;bold&lt;/b&gt; &lt;HUB_TOKEN&gt;" in summary
    assert "1 regression test: 1 reproduced" in summary and TOKEN not in summary


def test_a_dead_worker_and_a_folder_that_is_lost(project):
    project.write("""
        def test_dies():
            os._exit(1)

        def test_takes_the_folder_away():
            Path("kept").rename("moved")
            Path("kept").touch()
            assert False
    """)
    run = project.run(ARTIFACTS, "-n1", env={"GITHUB_STEP_SUMMARY": "summary.md"})
    [report] = project.folder.glob("moved/*test_dies*/report.txt")
    assert "crashed while running" in report.read_text()
    assert run.status == pytest.ExitCode.TESTS_FAILED and "artifacts are incomplete" in run.output
    # No test has used the plugin.
    assert not (project.folder / "summary.md").exists()


@pytest.mark.parametrize(
    "folder, complaint",
    [
        ("pytest.ini", "is not a folder"),
        ("pytest.ini/kept", "could not be made"),
        ("test_it.py::test_a", "expected a folder"),
        (".temp1/kept", "pytest empties --basetemp"),
    ],
)
def test_a_folder_that_will_not_do_is_refused_at_once(project, folder, complaint):
    run = project.write("def test_a(): pass").run("--cudarepro-artifacts", folder)
    assert (run.status, run.tests) == (pytest.ExitCode.USAGE_ERROR, {}) and complaint in run.output


def test_an_adopted_failure(project):
    project.write("""
        from torch.testing._internal.common_distributed import MultiProcessTestCase

        class Test(MultiProcessTestCase):
            world_size = 2

            def setUp(self):
                super().setUp()
                self._spawn_processes()

            def test_it(self):
                print("I am", self.rank)
                self.assertNotIn(self.rank, [1])
    """)
    run = project.run(*JUNIT, ARTIFACTS, "--adopt-ranks", "--tb=native")
    case = case_of(run, "test_it")
    line = len(project.lines("test_it.py"))
    assert case.find("failure").get("message") == (
        f"rank 1: wrong-result in test_it.py:{line}: AssertionError: 1 unexpectedly found in [1]"
    )
    assert int(case.get("line")) == line - 1
    assert "[rank 1] I am 1" in case.find("system-out").text
    text = run["Test::test_it"].text
    assert "pytest_cudarepro" not in text and text.count("To execute this test") == 1
    assert artifacts_of(run, "test_it")["rank1.stdout"] == "I am 1\n"
