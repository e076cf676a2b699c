"""An isolated test runs through pytest's own protocol, with its fixtures, in each child."""

import xml.etree.ElementTree as ET

import pytest
from conftests import LOGGING_FIXTURES
from harness import beside, source

FEATURES = """
import logging, unittest, warnings

pytestmark = pytest.mark.ranks(2, backend="gloo", timeout=30)

def test_rewritten():
    assert [1, 2] == [1, 3]

@pytest.mark.parametrize("word", ["a b", "x::y[0]", "é/"])
def test_parametrized(word, request):
    assert request.node.callspec.params == {"word": word}

class Case(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.rank = os.environ["RANK"]

    def test_passes(self):
        self.assertIn(self.rank, "01")

    def test_fails(self):
        self.assertEqual(self.rank, "0")

    def test_subtests(self):
        for number in range(2):
            with self.subTest(number=number):
                self.assertEqual(number * int(self.rank), 0)

    @unittest.skip("by unittest")
    def test_skipped(self):
        self.fail()

@pytest.mark.skipif("os.environ.get('RANK')", reason="decided in the rank")
def test_skipif():
    assert False

@pytest.mark.xfail
def test_xfail():
    assert os.environ["RANK"] == "0"

@pytest.mark.xfail
def test_xfail_crash():
    os.abort()

@pytest.mark.xfail(raises=KeyError)
def test_xfail_of_another_error():
    os.abort()

@pytest.mark.xfail(strict=True)
def test_strict_xfail():
    pass

def test_missed_raises():
    with pytest.raises(KeyError):
        pass

def test_capture(capsys, caplog):
    print("mine")
    logging.getLogger().warning("logged")
    assert capsys.readouterr().out == "mine\\n" and caplog.messages == ["logged"]

def test_output():
    print(f"out of {os.environ['RANK']}")
    os.write(2, b"from C\\n")
    logging.getLogger().warning("logged")
    assert False

def test_warning():
    warnings.warn("careful now", UserWarning)

@pytest.mark.filterwarnings("error")
def test_warning_as_error():
    warnings.warn("careful", UserWarning)

def test_options_and_hooks(request, from_plugin):
    assert request.config.getoption("flavour") == "mint"
    assert request.config.getini("colour") == "red"
    assert request.node.set_up_in == os.getpid()

def test_property(record_property):
    record_property(f"rank{os.environ['RANK']}", 7)

def test_folders(process_group, tmp_path, shared_tmp_path):
    folders = [None, None]
    dist.all_gather_object(folders, (tmp_path, shared_tmp_path))
    assert folders[0][0] != folders[1][0] and folders[0][1] == folders[1][1]
    assert not list(shared_tmp_path.iterdir())

def test_group(process_group):
    assert process_group.rank == dist.get_rank() == int(os.environ["LOCAL_RANK"])
    assert process_group[1:] == (2, "gloo", torch.device("cpu"), dist.group.WORLD)

def test_own_group():
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 2
    dist.destroy_process_group()

def test_own_port(shared_tmp_path):
    import socket
    if os.environ["RANK"] == "0":
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
    store = dist.FileStore(str(shared_tmp_path / "store"), 2)
    if os.environ["RANK"] == "0":
        store.set("port", str(port))
    os.environ["MASTER_PORT"] = store.get("port").decode()
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))

def test_thread_aborts_later():
    import threading
    threading.Timer(0.5, os.abort).start()

def test_listens_on_loopback_only():
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    own = {os.path.realpath(link).rpartition("[")[2][:-1] for link in Path("/proc/self/fd").iterdir()}
    tables = [path.read_text() for path in Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    assert {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in own} == {"0100007F"}

def test_random_state_differs(process_group):
    drawn = [None, None]
    dist.all_gather_object(drawn, torch.rand(4).tolist())
    assert drawn[0] != drawn[1]

@pytest.mark.parametrize("pid", [os.getpid()])
def test_unstable_id(pid):
    pass

@pytest.mark.parametrize("size", [pytest.param(3, marks=pytest.mark.ranks(3, backend="gloo")), 2])
def test_closest_marker_wins(process_group, size):
    assert process_group.world_size == size
"""
EXPECTED = {
    "test_rewritten": ("failed", "At index 1 diff"),
    "Case::test_fails": ("failed", "rank 1: wrong-result"),
    "Case::test_subtests": ("failed", "rank 1: wrong-result"),
    "Case::test_skipped": ("skipped", "by unittest"),
    "test_skipif": ("skipped", "decided in the rank"),
    "test_xfail": ("xfailed", ""),
    "test_xfail_crash": ("xfailed", "SIGABRT"),
    "test_xfail_of_another_error": ("failed", "SIGABRT"),
    "test_strict_xfail": ("failed", "XPASS(strict)"),
    "test_missed_raises": ("failed", "wrong-result"),
    "test_thread_aborts_later": ("error", "SIGABRT"),
    "test_output": ("failed", "all ranks: wrong-result"),
    "test_warning_as_error": ("failed", "UserWarning: careful"),
}


@pytest.fixture(scope="module")
def features(new_project):
    project = new_project().write(FEATURES).write(LOGGING_FIXTURES, "conftest.py")
    project.write("@pytest.fixture\ndef from_plugin(): pass", "extra.py")
    options = "--flavour=mint", "-o", "colour=red", "-p", "extra", "--junitxml=junit.xml"
    return project, project.run(*options)


@pytest.mark.parametrize("name", EXPECTED)
def test_outcome(features, name):
    test = features[1][name]
    assert test.outcome == EXPECTED[name][0], test.text
    assert EXPECTED[name][1] in test.text


def test_all_the_others_pass(features):
    others = {
        n: t for n, t in features[1].tests.items() if n not in EXPECTED and "unstable" not in n
    }
    assert len(others) == 16
    assert {name: test.text for name, test in others.items() if test.outcome != "passed"} == {}


def test_an_id_that_a_child_cannot_find_lists_those_found(features):
    [test] = [test for name, test in features[1].tests.items() if "unstable" in name]
    assert test.outcome == "error"
    assert "did not find test_unstable_id[" in test.text
    assert "It found: test_rewritten, " in test.text


def test_output_is_kept_by_rank(features):
    output = features[1]["test_output"].output
    for rank in (0, 1):
        assert f"Captured stdout call (rank {rank})\nout of {rank}" in output
    assert "Captured stderr call (ranks 0, 1)\nfrom C" in output
    assert "Captured log call (ranks 0, 1)\nWARNING" in output


def test_a_warning_is_shown_once(features):
    assert features[1].output.count("UserWarning: careful now") == 1


def test_only_the_parent_writes_reports(features):
    project, run = features
    assert len(project.lines("finished")) == 1
    cases = {
        case.get("name"): case for case in ET.parse(project.folder / "junit.xml").iter("testcase")
    }
    properties = {each.get("name") for each in cases["test_property"].iter("property")}
    assert properties == {"rank0", "rank1"}
    assert run.output.count("test session starts") == 1


MIXED = """
def check(*pids):
    assert set(pids) == {os.getpid()}

def test_plain_NAME(per_session, per_module, per_function):
    check(per_session, per_module, per_function)

class TestNAME:
    def test_plain_first(self, per_class, per_module):
        check(per_class, per_module)

    @pytest.mark.cuda_isolated
    def test_isolated(self, per_session, per_module, per_class, per_function):
        check(per_session, per_module, per_class, per_function)

    def test_plain_again(self, per_class):
        check(per_class)

    @pytest.mark.ranks(2, backend="gloo")
    def test_ranked_last(self, process_group, per_session, per_class):
        check(per_session, per_class)
"""


@pytest.mark.parametrize(
    "options", [[], pytest.param(["-n2"], marks=pytest.mark.slow)], ids=["alone", "xdist"]
)
def test_isolated_and_plain_tests_mix(project, options):
    project.write(LOGGING_FIXTURES, "conftest.py")
    for name in "AB":
        project.write(MIXED.replace("NAME", name), f"test_{name}.py")
    project.run(*options).assert_all_passed(10)
    events = [line.split(maxsplit=1) for line in project.lines("events")]
    ups, downs = (sorted(what for way, what in events if way == each) for each in ("up", "down"))
    assert ups == downs
    if not options:  # two modules, each with the parent, one child and two ranks
        assert sum(what.startswith("class") for what in ups) == 8
        assert sum(what.startswith("session") for what in ups) == 7


def test_the_parent_sets_up_no_fixture_for_an_isolated_test(project):
    project.write(LOGGING_FIXTURES, "conftest.py")
    project.write(
        "@pytest.mark.cuda_isolated\ndef test_it(per_session): pass"
    ).run().assert_all_passed()
    [parent] = project.lines("finished")
    assert [line for line in project.lines("events") if line.split()[-1] == parent] == []


@beside("expecttest")  # PyTorch's harness imports it
@pytest.mark.slow
def test_a_multiprocesstestcase_that_never_calls_its_test_does_not_pass(project):
    run = project.write("""
        from torch.testing._internal import common_distributed

        @pytest.mark.ranks(2, backend="gloo", reuse=True)
        class Moved(common_distributed.MultiProcessTestCase):
            def setUp(self):
                super().setUp()
                if "skip" in self.id():
                    self.skipTest("not here")
                if "own_rank" in self.id():
                    self.rank = int(os.environ["RANK"])

            def test_a_skip(self): pass
            def test_own_rank(self): pass
            def test_silent(self): pass
    """).run()
    assert list(run.outcomes.values()) == ["skipped", "passed", "failed"]
    assert "derive the class from unittest.TestCase" in run["Moved::test_silent"].text


@pytest.mark.slow
def test_a_conftest_in_a_child_sees_the_selection(project):
    conftest = """
        def pytest_collection_modifyitems(config, items):
            if not (config.option.markexpr and config.option.keyword):
                for item in items:
                    item.add_marker("skip")
    """
    project.write(conftest, "conftest.py").write(
        "@pytest.mark.cuda_isolated\ndef test_it(): assert False"
    )
    assert project.run("-m", "cuda_isolated", "-k", "it").outcomes == {"test_it": "failed"}


@source("""
    if "SMALL" in os.environ:
        pytest.skip("too small", allow_module_level=True)

    @pytest.mark.ranks(2, backend="gloo", env={"SMALL": "1"}, reuse=True)
    @pytest.mark.parametrize("number", range(2))
    def test_it(number): pass
""")
def test_a_module_that_skips_itself_only_in_the_child(run):
    assert list(run.outcomes.values()) == ["skipped"] * 2 and "too small" in run["test_it[1]"].text


def test_pytest_exit_in_a_rank_ends_the_run(project):
    run = project.write("""
        @pytest.mark.cuda_isolated
        def test_first():
            pytest.exit("enough", returncode=7)

        def test_second():
            pass
    """).run()
    assert (run.status, run.tests) == (7, {})


def test_a_suite_that_uses_none_of_this_pays_nothing(project):
    source = """
        import os, sys

        def test_fails():
            assert False

        def test_nothing_was_imported_or_started():
            assert not {"torch", "hypothesis", "pynvml", "msgspec", "jinja2"} & set(sys.modules)
            assert not [name for name in sys.modules if "cudarepro._isolation" in name]
            assert open(f"/proc/self/task/{os.getpid()}/children").read() == ""
    """
    run = project.write(source, prelude="").run("-pno:hypothesispytest")
    assert list(run.outcomes.values()) == ["failed", "passed"], run
    assert "cudarepro:" not in run.output


@pytest.mark.slow
def test_a_hook_that_cannot_run_twice_is_shown_its_guard(project):
    project.write("def pytest_sessionstart(): Path('made once').mkdir()", "conftest.py")
    test = project.write("def test_it(): pass").run("--cuda-isolate")["test_it"]
    assert test.outcome == "error"
    assert "FileExistsError" in test.output
    assert 'has_plugin("cudarepro-rank")' in test.output
