"""Beside other plugins, and under pytest's own options."""

import json
import xml.etree.ElementTree as ET

import pytest
from harness import beside, thorough

pytestmark = pytest.mark.slow

RANKED = 'pytestmark = pytest.mark.ranks(2, backend="gloo")\n'


@beside("pytest_cov")
@pytest.mark.parametrize(
    "options",
    [
        [],
        *(thorough([each]) for each in ("-n2", "-ocudarepro_fast_path=false")),
    ],
    ids=["alone", "xdist", "plain"],
)
def test_lines_that_run_only_in_a_rank_are_covered(project, options):
    project.write(
        "def side(rank):\n    if rank:\n        return 'one'\n    return 'zero'\ndef never():\n    return 0",
        "code_under_test.py",
        "",
    )
    project.write(
        RANKED
        + "import code_under_test\ndef test_it(process_group): code_under_test.side(process_group.rank)"
    )
    project.run(
        "--cov=code_under_test", "--cov-report=json", *options, plugins=["pytest_cov"]
    ).assert_all_passed()
    report = json.loads((project.folder / "coverage.json").read_text())
    assert report["files"]["code_under_test.py"]["missing_lines"] == [6]


@beside("pytest_timeout")
@pytest.mark.parametrize("method", ["signal", thorough("thread")])
def test_pytest_timeouts_limit_is_the_tests_timeout(project, method):
    project.write(
        RANKED
        + "def test_hangs(): time.sleep(600)\n@pytest.mark.timeout(60)\ndef test_next(): time.sleep(1.5)"
    )
    run = project.run("--timeout=1", f"--timeout-method={method}", plugins=["timeout"])
    assert (
        "hang (timeout after 1 s)" in run["test_hangs"].text
        and run["test_next"].outcome == "passed"
    )


@beside("pytest_timeout")
def test_pytest_timeouts_func_only_spares_the_fixtures(project):
    project.write(
        RANKED
        + """
@pytest.fixture
def slow():
    time.sleep(1.2)
    yield
    time.sleep(1.2)

@pytest.mark.timeout(1, func_only=True)
def test_slow_fixture(slow): pass

@pytest.mark.timeout(1, func_only=True)
def test_hangs(): time.sleep(600)
"""
    )
    run = project.run(plugins=["timeout"])
    assert run["test_slow_fixture"].outcome == "passed"
    assert "hang (timeout after 1 s)" in run["test_hangs"].text


def test_what_ranks_record_reaches_the_junit_file(project):
    project.write(
        RANKED
        + """
@pytest.fixture(scope="session", autouse=True)
def machine(record_testsuite_property):
    record_testsuite_property("link", "<ring>")
    yield
    record_testsuite_property(f"left{os.environ['RANK']}", "yes")

def test_first(record_xml_attribute): record_xml_attribute("assertions", 3)
def test_second(): pass
"""
    )
    project.run("--junitxml=junit.xml", "-o", "junit_family=xunit1").assert_all_passed()
    suite = ET.parse(project.folder / "junit.xml").find("testsuite")
    properties = [(each.get("name"), each.get("value")) for each in suite.find("properties")]
    assert properties == [("link", "<ring>"), ("left0", "yes"), ("left1", "yes")]
    cases = [(case.get("name"), case.get("assertions")) for case in suite.iter("testcase")]
    assert cases == [("test_first", "3"), ("test_second", None)]


@beside("pytest_rerunfailures")
def test_a_rerun_gets_fresh_ranks(project):
    project.write(
        RANKED
        + """
@pytest.mark.flaky(reruns=2)
def test_second_time_lucky(process_group):
    if process_group.rank == 1 and not Path("tried").exists():
        Path("tried").touch()
        os.abort()

def test_never(): assert False
"""
    )
    run = project.run("--reruns=1", plugins=["rerunfailures"])
    assert "1 failed, 1 passed, 2 rerun" in run.output


@beside("pytest_randomly")
def test_ranks_share_the_seed_of_a_shuffled_run(project):
    project.write(
        RANKED
        + """
import random

@pytest.mark.parametrize("number", range(4))
def test_it(process_group, number):
    drawn = [None, None]
    sys.modules["torch"].distributed.all_gather_object(drawn, random.random())
    assert drawn[0] == drawn[1]
"""
    ).run(plugins=["randomly"]).assert_all_passed(4)


@beside("pytest_asyncio")
def test_coroutines(project):
    project.write(
        RANKED
        + """
import asyncio
from hypothesis import given, strategies as st

@pytest.mark.asyncio
async def test_plain(process_group):
    await asyncio.sleep(0)
    assert process_group.rank == 0

@pytest.mark.asyncio
@given(n=st.integers(0, 9))
async def test_swept(process_group, n):
    await asyncio.sleep(0)
    assert n < 4
"""
    )
    run = project.run(plugins=["asyncio"])
    assert (run["test_plain"].rank, run["test_swept"].boundary) == (
        1,
        "fails at n=4, passes at n=3",
    ), run


def test_exitfirst_and_last_failed(project):
    project.write(
        RANKED
        + "def test_a(): pass\ndef test_b(): assert Path('mended').exists()\ndef test_c(): pass"
    )
    assert project.run("-x").outcomes == {"test_a": "passed", "test_b": "failed"}
    (project.folder / "mended").touch()
    assert project.run("--lf").outcomes == {"test_b": "passed"}


def test_importlib_mode_with_warnings_as_errors(project):
    source = (
        RANKED
        + """
from hypothesis import given, strategies as st

def test_NAME(process_group): pass

@given(n=st.integers(0, 3))
def test_swept_NAME(process_group, n): pass
"""
    )
    for name in "ab":
        project.write(source.replace("NAME", name), f"{name}/test_same.py")
    run = project.run("--import-mode=importlib", "-W", "error", env={"PYTHONDEVMODE": "1"})
    run.assert_all_passed(4)
    assert "Warning" not in run.output


def test_another_root_and_a_space_in_the_path(project):
    project.write(RANKED + "def test_it(): pass", "deep/a b/test_it.py")
    project.run(
        "--rootdir=deep", project.folder / "deep/a b/test_it.py::test_it"
    ).assert_all_passed(1)
