import re
import xml.etree.ElementTree as ET

import pytest

SOURCE = """
URL = "https://github.com/pytorch/pytorch/issues/7"
OLD, FUTURE = {"torch": "1.0"}, {"torch": "99"}
pytestmark = pytest.mark.ranks(2, backend="gloo")

def repro(expect="wrong-result", **arguments):
    return pytest.mark.repro(URL, expect=expect, **arguments)

def fail(group):
    assert group.rank == 0, "values differ"

@pytest.fixture
def broken(process_group):
    fail(process_group)

@repro(match="values diff", fixed_in=FUTURE)
def test_reproduced(process_group): fail(process_group)

@repro(("hang", "crash"), match="SIGABRT", fixed_in={"no-such-package": "1"})
def test_one_of_several_kinds(process_group):
    if process_group.rank == 1:
        os.abort()

@repro(rebuilt=True)
def test_demonstrated(process_group): fail(process_group)

@repro(rebuilt=True)
def test_rebuilt_in_vain(): pass

@repro(fixed_in=OLD)
def test_regressed(process_group): fail(process_group)

@repro(fixed_in=True)
def test_regressed_in_this_tree(process_group): fail(process_group)

@repro(fixed_in={"pytest": "8"})
def test_fixed(): pass

@repro()
def test_not_reproduced(): pass

@repro("crash")
def test_other_kind(process_group): fail(process_group)

@repro(match="something else")
def test_other_text(process_group): fail(process_group)

@repro()
def test_fails_in_setup(broken): pass

@repro()
@pytest.mark.gpu(64, memory="40GiB")
def test_no_hardware(): pass

@repro()
def test_skips_itself(): pytest.skip("no such op")

@repro(hazard="it eats RAM")
def test_hazard(process_group): fail(process_group)

@pytest.mark.control
def test_control(): pass

@pytest.mark.control
def test_failing_control(process_group): fail(process_group)

class TestInProcess:
    pytestmark = repro()

    @pytest.mark.control
    def test_control_beside_a_class_marker(self): pass
"""
EXPECTED = {
    "test_reproduced": ("reproduced", "xfailed"),
    "test_one_of_several_kinds": ("reproduced", "xfailed"),
    "test_demonstrated": ("demonstrated", "xfailed"),
    "test_rebuilt_in_vain": ("not-reproduced", "xpassed"),
    "test_regressed": ("regressed", "failed"),
    "test_regressed_in_this_tree": ("regressed", "failed"),
    "test_fixed": ("fixed", "passed"),
    "test_not_reproduced": ("not-reproduced", "xpassed"),
    "test_other_kind": ("different-failure", "failed"),
    "test_other_text": ("different-failure", "failed"),
    "test_fails_in_setup": ("different-failure", "error"),
    "test_no_hardware": ("not-run", "skipped"),
    "test_skips_itself": ("not-run", "skipped"),
    "test_hazard": ("not-run", "skipped"),
    "test_control": (None, "passed"),
    "test_failing_control": (None, "failed"),
    "TestInProcess::test_control_beside_a_class_marker": (None, "passed"),
}


@pytest.fixture(
    scope="module",
    params=[[], pytest.param(["-n2"], marks=pytest.mark.slow)],
    ids=["alone", "xdist"],
)
def ran(new_project, request):
    project = new_project().write(SOURCE)
    return project, project.run("--junitxml=junit.xml", *request.param)


@pytest.mark.parametrize("name", EXPECTED)
def test_verdict_and_outcome(ran, name):
    test = ran[1][name]
    assert (test.verdict, test.outcome) == EXPECTED[name], test.text


def test_closing_table(ran):
    output = ran[1].output
    for pattern in (
        r"pytorch#7 test_reproduced +reproduced +rank 1: wrong-result in test_it.py:\d+",
        r"test_other_kind +different-failure +expected crash; got rank 1:\s+wrong-result",
        r"1 not-run, needs 64 GPUs with 40 GiB of memory: pytorch#7 test_no_hardware",
        r"1 not-run, needs --repro-hazards: it eats RAM: pytorch#7 test_hazard",
        r"3 of 14 repros did not run",
        r"12 regression tests: 2 regressed, 3 different-failure, 2 reproduced,",
        r"2 rebuilt patterns: 1 demonstrated, 1 not-reproduced\n",
        r"1 test did not run for lack of hardware",
        r"control fails:\n  test_it.py::test_failing_control",
    ):
        assert re.search(pattern, output), pattern


def test_junit_properties(ran):
    properties = {
        case.get("name"): {each.get("name"): each.get("value") for each in case.iter("property")}
        for case in ET.parse(ran[0].folder / "junit.xml").iter("testcase")
    }
    assert properties["test_reproduced"] == {
        "cudarepro_kind": "wrong-result",
        "cudarepro_rank": "1",
        "cudarepro_verdict": "reproduced",
    }
    assert properties["test_no_hardware"] == {"cudarepro_verdict": "not-run"}
    assert properties["test_control"] == {}


def test_runxfail_and_hazards(project):
    run = project.write(SOURCE).run("--runxfail", "--repro-hazards", "-k", "hazard or reproduced")
    assert {name: (test.verdict, test.outcome) for name, test in run.tests.items()} == {
        "test_reproduced": ("reproduced", "failed"),
        "test_not_reproduced": ("not-reproduced", "passed"),
        "test_hazard": ("reproduced", "failed"),
    }


def test_a_repro_need_not_be_isolated(project):
    source = "@pytest.mark.repro('u', expect='exception', match='KeyError')\ndef test_it(): {}[1]"
    run = project.write(source, prelude="import pytest\n").run()
    assert (run.status, run["test_it"].verdict, run["test_it"].rank) == (0, "reproduced", None)


def test_a_missing_name_is_given_once_with_the_way_to_expect_it(project):
    source = """
        @pytest.fixture
        def broken(): [].numel()

        @pytest.mark.repro("u", expect="peer-lost")
        def test_unexpected(): [].numel()

        @pytest.mark.repro("u", expect="exception", match="has no attribute 'numel'")
        def test_as_advised(): [].numel()

        @pytest.mark.repro("u", expect="peer-lost")
        def test_in_a_fixture(broken): pass
    """
    run = project.write(source, prelude="import pytest\n").run()
    advice = 'if this error is the bug, set expect="exception" and a match'
    for name, is_advised in [("test_unexpected", True), ("test_in_a_fixture", False)]:
        [verdict] = re.findall("different-failure: .*", run[name].text)
        assert verdict.count("has no attribute 'numel'") == 1
        assert (advice in verdict) is is_advised
    assert run["test_as_advised"].verdict == "reproduced"


def test_what_did_not_run_is_listed_only_on_request(project):
    tests = (
        f"@pytest.mark.versions(lib{n}={bound!r})\n@pytest.mark.repro('u{n}', expect='hang')\n"
        f"{'@pytest.mark.gpu(64)' * (n == 0)}\ndef test_{n}(): pass\n"
        for n, bound in enumerate([">=1", ">=1", ">2", ">=1,<3", ">=1"])
    )
    output = project.write("".join(tests)).run().output
    assert "4 would run after: pip install lib1 lib2 'lib3>=1,<3' lib4\n" in output
    assert "not-run, needs" not in output
    for option in ("-rs", "-v"):
        assert project.run(option).output.count("not-run, needs") == 5
