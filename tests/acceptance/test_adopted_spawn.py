"""`--adopt-ranks` with `torch.multiprocessing.spawn`, and a stand-in for torchrec's harness."""

import re

import pytest
from harness import ROOT, STAND_INS

pytestmark = pytest.mark.slow

SUITE = (ROOT / "tests/support/spawning_suite.py").read_text()
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
WITH_ISOLATION = """
import torch.multiprocessing as mp
from function_harness import MultiProcessTestBase

def sleep(rank):
    time.sleep(600 * rank)  # test_swallows_a_hang

def test_swallows_a_hang():
    with pytest.raises(Exception):
        mp.spawn(sleep, nprocs=2, join=True)

def compare_gpus(rank, of_the_test):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == of_the_test

@pytest.mark.gpu
def test_with_a_lease():
    lease = os.environ["CUDAREPRO_LEASE"]
    mp.spawn(compare_gpus, (os.environ["CUDA_VISIBLE_DEVICES"],))
    assert os.environ["CUDAREPRO_LEASE"] == lease

def test_does_not_spawn():
    os.abort()

@pytest.mark.cuda_isolated
def test_asks_for_isolation():
    os.abort()
    mp.spawn(sleep)

def note(rank, world_size, word):
    assert word != "wrong"  # TestFunctions::test_wrong
    Path(f"{word} {rank} of {world_size}").touch()

class TestFunctions(MultiProcessTestBase):
    def test_passes(self):
        self._run_multi_process_test(callable=note, word="shared")
        words = [{"word": "own"}]
        self._run_multi_process_test_per_rank(callable=note, world_size=1, kwargs_per_rank=words)
        made = sorted(map(str, Path().glob("* of ?")))
        assert made == ["own 0 of 1", "shared 0 of 2", "shared 1 of 2"]

    def test_wrong(self):
        words = [{"word": "right"}, {"word": "wrong"}]
        self._run_multi_process_test_per_rank(callable=note, world_size=2, kwargs_per_rank=words)

    def test_expects_a_failure(self):
        with self.assertRaises(AssertionError):
            self._run_multi_process_test(callable=note, word="wrong")

    def test_unpicklable(self):
        self._run_multi_process_test(callable=lambda: None)
"""


@pytest.fixture(scope="module")
def runs(new_project):
    """The same suite without and with adoption, side by side."""
    stock, adopted = (new_project().write(SUITE, prelude="") for _ in range(2))
    for project in (stock, adopted):
        project.write("", "conftest.py")
    # What is left to torch runs in the same way in both, so once is enough.
    stock_process = stock.start("-k", "not test_left", env=LOOPBACK)
    try:
        adopted_run = adopted.run("--adopt-ranks", env=LOOPBACK)
    finally:
        stock_run = stock.finish(stock_process)
    return stock_run, adopted_run


@pytest.fixture
def adopted(runs):
    return runs[1]


@pytest.fixture(scope="module")
def isolated(new_project):
    project = new_project().write(WITH_ISOLATION)
    project.write((STAND_INS / "function_harness.py").read_text(), "function_harness.py", "")
    options = "--adopt-ranks", "--cuda-isolate", "--cudarepro-timeout=5", "--gpus=1"
    return project.run(*options, env={"CUDAREPRO_INVENTORY": ROOT / "tests/stored/inventory.json"})


def assert_blames_rank_one(run, name, kind):
    lines = enumerate(run.lines("test_it.py"), 1)
    [number] = (number for number, line in lines if line.endswith(f"# {name}"))
    test = run[name]
    assert (test.outcome, test.kind, test.rank) == ("failed", kind, 1), test.text
    assert re.search(rf"(?m)^rank 1: .* in test_it.py:{number}$", test.text), test.text


def test_the_outcomes_are_those_of_the_real_spawn(runs):
    stock, adopted = runs
    assert len(stock.tests) == 12, stock
    for name, test in stock.tests.items():
        assert test.outcome == ("failed" if "fails" in name else "passed"), test.text
        assert adopted[name].phases == test.phases, adopted[name].text
        assert "cudarepro_adopted" in adopted[name].properties, name


@pytest.mark.parametrize("how, kind", [("assert", "wrong-result"), ("segfault", "crash")])
def test_a_failure_names_the_rank_and_its_line(adopted, how, kind):
    assert_blames_rank_one(adopted, f"test_fails[{how}]", kind)


def test_a_worker_that_returns_too_early_is_blamed(adopted):
    test = adopted["test_fails[return]"]
    assert (test.kind, test.rank) == ("peer-lost", 1), test.text


def test_an_expected_failure_is_not_taken_for_the_cause_of_the_tests_own(adopted):
    test = adopted["test_fails_by_itself_after_an_expected_exception"]
    assert test.rank is None
    assert "Regex pattern did not match" in test.text


@pytest.mark.parametrize(
    "name, reason",
    [
        ("test_left_without_join", "join is not True"),
        ("test_left_as_a_fork", "start_method is not 'spawn'"),
        ("test_left_with_a_lambda", "their function or an argument cannot be pickled"),
        ("test_left_with_a_socket", "an argument holds a socket"),
        ("test_left_in_a_thread", "they were started from a thread"),
        ("test_left_under_capfd", "the test reads their output through capfd"),
        ("test_left_with_another_umask", "a test has changed the umask"),
    ],
)
def test_what_would_differ_is_left_to_torch(adopted, name, reason):
    test = adopted[name]
    assert test.outcome == "passed", test.text
    assert "cudarepro_adopted" not in test.properties
    assert f"to torch, because {reason}" in adopted.output


def test_the_run_counts_both(adopted):
    assert "--adopt-ranks: 12 adopted, 7 left to their own harness\n" in adopted.output


def test_a_hang_fails_even_a_test_that_catches_every_error(isolated):
    assert_blames_rank_one(isolated, "test_swallows_a_hang", "hang")
    assert "cudarepro_adopted" in isolated["test_swallows_a_hang"].properties


@pytest.mark.parametrize("name", ["test_does_not_spawn", "test_asks_for_isolation"])
def test_other_tests_are_still_isolated(isolated, name):
    assert isolated[name].kind == "crash"


def test_the_workers_share_the_tests_gpus_and_leave_it_its_lease(isolated):
    test = isolated["test_with_a_lease"]
    assert test.outcome == "passed", test.text
    assert "cudarepro_adopted" in test.properties


def test_torchrecs_harness(isolated):
    names = "test_passes", "test_expects_a_failure", "test_unpicklable"
    outcomes = [isolated[f"TestFunctions::{name}"].outcome for name in names]
    assert outcomes == ["passed", "passed", "skipped"], isolated
    assert_blames_rank_one(isolated, "TestFunctions::test_wrong", "wrong-result")
    assert "5 adopted, 1 left to their own harness, 2 other tests" in isolated.output


def test_a_fixture_spawns_also_under_setup_only(project):
    project.write("""
        def touch(rank):
            Path("made").touch()

        @pytest.fixture
        def made():
            torch.multiprocessing.spawn(touch)

        def test_it(made): pass
    """)
    assert "1 adopted" in project.run("--adopt-ranks", "--setup-only").output
    assert (project.folder / "made").exists()
