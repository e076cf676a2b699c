"""A reporter's script, which a test runs in its ranks through `runpy`."""

import pytest
from harness import source

SCRIPT = """
if __name__ == "__main__":
    if sys.argv[1] == "hang":
        time.sleep(600)
    sys.exit(eval(sys.argv[1]))
"""
SOURCE = """
import runpy
from unittest import mock

pytestmark = pytest.mark.ranks(2, backend="gloo")
SCRIPT = str(Path(__file__).with_name("script.py"))

@pytest.fixture(autouse=True)
def arguments(request, monkeypatch):
    monkeypatch.setattr(sys, "argv", [SCRIPT, getattr(request, "param", "0")])

@pytest.mark.parametrize("arguments", ["0", "None", "3", "0.0", "int(os.environ['RANK'])"], indirect=True)
def test_last():
    runpy.run_path(
        str(SCRIPT), run_name="__main__"
    )

class TestMethod:
    def test_last(self):
        runpy.run_module(f"{__package__}.script", run_name="__main__")

def test_expected():
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(SCRIPT, run_name="__main__")
    assert stop.value.code == 0

def test_bare():
    sys.exit(0)

def test_more_follows():
    runpy.run_path(SCRIPT, run_name="__main__")
    assert False

def test_twice_on_a_line():
    runpy.run_path(SCRIPT, run_name="__main__"); runpy.run_path("other.py")

def test_as_an_argument():
    pytest.fail(runpy.run_path(SCRIPT, run_name="__main__"))

def test_in_a_loop():
    for script in (SCRIPT, "other.py"):
        runpy.run_path(script, run_name="__main__")

def test_within_a_check():
    with pytest.raises(ValueError):
        runpy.run_path(SCRIPT, run_name="__main__")

def run_path(script):
    runpy.run_path(script, run_name="__main__")
    assert False

def test_through_a_helper():
    run_path(SCRIPT)

@mock.patch.dict(os.environ)
def test_wrapped():
    runpy.run_path(SCRIPT, run_name="__main__")

@pytest.mark.ranks(1, backend="gloo", timeout=2)
@pytest.mark.parametrize("arguments", ["hang"], indirect=True)
def test_hangs():
    runpy.run_path(SCRIPT, run_name="__main__")
"""
pytestmark = [pytest.mark.slow, source(SOURCE, script=SCRIPT)]


@pytest.mark.parametrize(
    "name", ["test_last[0]", "test_last[None]", "TestMethod::test_last", "test_expected"]
)
def test_a_script_may_end_well_as_the_last_statement(run, name):
    assert run[name].outcome == "passed", run[name].text


@pytest.mark.parametrize(
    "name",
    [
        "test_last[3]",
        "test_last[0.0]",
        "test_last[int(os.environ['RANK'])]",
        "test_more_follows",
        "test_twice_on_a_line",
        "test_as_an_argument",
        "test_in_a_loop",
        "test_within_a_check",
        "test_through_a_helper",
        "test_wrapped",
    ],
)
def test_any_other_exit_of_a_script_fails_and_names_the_way_out(run, name):
    test = run[name]
    assert test.outcome == "failed" and "crash (SystemExit) in script.py:10" in test.text
    assert "with the `job` fixture" in test.text


def test_an_exit_of_the_test_itself_fails(run):
    test = run["test_bare"]
    assert (test.outcome, test.kind) == ("failed", "crash") and "`job`" not in test.text


def test_a_hang_is_at_the_scripts_line(run):
    assert run["test_hangs[hang]"].text.startswith(
        "rank 0: hang (timeout after 2 s) in script.py:9"
    )
