import json

SOURCE = """
import unittest

def test_passes(): pass
def test_asserts(): assert False
def test_raises(): {}["hunter2"]
def test_skips(): pytest.skip("no GPU")

@pytest.mark.xfail
def test_xfails(): {}[0]

@pytest.mark.xfail(strict=True)
def test_passes_against_a_strict_xfail(): pass

@pytest.mark.xfail(run=False)
def test_is_not_run(): pass

@pytest.fixture
def broken():
    yield
    raise OSError

def test_fails_in_teardown(broken): pass

class TestOfUnittest(unittest.TestCase):
    def test_unequal(self): self.assertEqual(1, 2)

    @unittest.expectedFailure
    def test_succeeds_unexpectedly(self): pass
"""
CONFTEST = """
import msgspec
from pytest_cudarepro._trials.observer import TrialObserver

observer, results = TrialObserver(), {}

def pytest_configure(config):
    config.pluginmanager.register(observer)

def pytest_runtest_logfinish(nodeid):
    results[nodeid.rpartition("::test_")[2]] = observer.result
    observer.reset()
    Path("results.json").write_bytes(msgspec.json.encode(results))
"""


def test_each_way_in_which_a_plain_test_can_end(project):
    project.write(SOURCE).write(CONFTEST, "conftest.py").run()
    text = (project.folder / "results.json").read_text()
    results = json.loads(text)
    assert {name: (result["outcome"], result.get("kind")) for name, result in results.items()} == {
        "passes": ("passed", None),
        "asserts": ("failed", "wrong-result"),
        "raises": ("failed", "exception"),
        "skips": ("skipped", None),
        "xfails": ("failed", "exception"),
        "passes_against_a_strict_xfail": ("passed", None),
        "is_not_run": ("unknown", None),
        "fails_in_teardown": ("failed", "exception"),
        "unequal": ("failed", "wrong-result"),
        "succeeds_unexpectedly": ("passed", None),
    }
    line = project.lines("test_it.py").index('def test_raises(): {}["hunter2"]') + 1
    assert results["raises"]["lines"] == [f"test_it.py:{line}"]
    assert results["raises"]["error_type"] == "KeyError" and "hunter2" not in text
    assert results["skips"]["reason"] == "no GPU"
