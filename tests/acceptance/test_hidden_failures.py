"""No failure is hidden behind another rank's excuse, and the blame goes to the cause."""

import re

import pytest
from harness import source

SOURCE = """
from hypothesis import assume, example, given, settings, strategies as st

pytestmark = pytest.mark.ranks(2, backend="gloo", timeout=30)
BUG = pytest.mark.repro("url", expect="exception", match="the bug")
OOM = "CUDA out of memory. Tried to allocate 2 GiB"

def crash_later(seconds=1.5):
    time.sleep(seconds)
    ctypes.string_at(0)

def the_bug():
    raise RuntimeError("the bug")

@pytest.mark.parametrize("again", range(5))
@pytest.mark.parametrize("death", ["ctypes.string_at(0)", "os.kill(os.getpid(), 9)", "os._exit(0)"])
@pytest.mark.parametrize("reaction", ["1 / 0", "os._exit(1)"])
def test_peer_dies(process_group, death, reaction, again):
    if process_group.rank == 1:
        eval(death)
    try:
        return dist.all_reduce(torch.ones(1))
    except RuntimeError:
        pass
    eval(reaction)

def test_error_then_death(process_group):
    assert process_group.rank == 1
    crash_later(0.1)

def test_slow_cause():
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        dist.destroy_process_group()
        time.sleep(6)
        raise ValueError("real")
    dist.all_reduce(torch.ones(1))

def test_every_rank(process_group):
    time.sleep(0.1 * (process_group.rank == 0))
    torch.ones(2).view(3)

@pytest.mark.xfail(raises=ValueError)
def test_xfail_beside_a_crash(process_group):
    crash_later() if process_group.rank else int("a")

@pytest.mark.xfail(os.environ.get("RANK") == "0", reason="on rank 0")
def test_xfail_of_another_rank(process_group):
    crash_later(0) if process_group.rank else None

@pytest.mark.ranks(2, backend="gloo", timeout=2)
def test_skip_beside_a_hang(process_group):
    time.sleep(60) if process_group.rank else pytest.skip()

@pytest.mark.ranks(3, backend="gloo", timeout=2)
def test_skip_beside_a_deadlock(process_group):
    if process_group.rank == 2:
        pytest.skip()
    dist.recv(torch.ones(1), src=1 - process_group.rank)

@pytest.mark.xfail(raises=ValueError)
def test_xfail_beside_a_waiting_rank(process_group):
    dist.all_reduce(torch.ones(1)) if process_group.rank else int("a")

@pytest.fixture
def xfails_on_rank_0(process_group):
    process_group.rank or pytest.xfail()

def test_xfail_in_set_up(xfails_on_rank_0):
    assert False

@settings(database=None, max_examples=5)
@example(n=95)
@given(n=st.integers(0, 100))
def test_rejection_beside_a_crash(process_group, n):
    if n >= 90:
        crash_later(0.3) if process_group.rank else assume(False)

@BUG
def test_bug_beside_a_waiting_rank(process_group):
    dist.all_reduce(torch.ones(1)) if process_group.rank else the_bug()

@BUG
def test_bug_beside_a_rank_that_waits_in_a_store(process_group, shared_tmp_path):
    store = dist.FileStore(str(shared_tmp_path / "store"), 2)
    store.get("key") if process_group.rank else the_bug()

@BUG
def test_bug_wrapped():
    try:
        the_bug()
    except RuntimeError as error:
        raise ValueError("the engine died") from error

@BUG
def test_bug_beside_a_crash(process_group):
    crash_later() if process_group.rank else the_bug()

@BUG
def test_bug_beside_another_error(process_group):
    time.sleep(process_group.rank / 4)
    {}[1] if process_group.rank else the_bug()

@BUG
def test_bug_was_handled():
    try:
        the_bug()
    except RuntimeError:
        {}[1]

@pytest.mark.repro("url", expect="out-of-memory")
def test_bug_of_cuda_was_handled():
    try:
        raise RuntimeError(OOM)
    except RuntimeError:
        assert False

@pytest.fixture
def cuda_error_in_teardown():
    yield
    raise RuntimeError(OOM)

@BUG
def test_bug_then_an_error_in_teardown(cuda_error_in_teardown):
    the_bug()

@pytest.mark.repro("url", expect="exception")
@pytest.mark.parametrize("code", ["import absent", "tpyo", "torch.tpyo", "torch.ops.aten.tpyo"])
def test_missing_name(code):
    exec(code)

@pytest.mark.repro("url", expect="exception", match="No module named 'absent'")
def test_missing_name_is_the_bug():
    import absent

import unittest
class Case(unittest.TestCase):
    @pytest.mark.repro("url", expect="wrong-result")
    def test_typo_in_a_subtest(self):
        with self.subTest():
            tpyo
        self.fail()

@pytest.mark.repro("url", expect="crash", fixed_in={"torch": "99"})
def test_passes_before_its_fix(): pass

def test_skip_beside_a_collective_under_way(process_group):
    process_group.rank or pytest.skip()
    dist.all_reduce(torch.ones(1), async_op=True)
    crash_later(2)

@pytest.mark.skipif(os.environ.get("RANK") == "0", reason="not rank 0")
@pytest.mark.parametrize("body", ["assert n < 3", "pass", "dist.barrier()"])
@given(n=st.integers(0, 5))
def test_sweep_beside_a_skip(process_group, body, n):
    exec(body)

@BUG
@pytest.mark.ranks(1, backend="gloo", timeout=2)
def test_bug_then_a_hang_in_teardown(request):
    request.addfinalizer(lambda: time.sleep(60))
    the_bug()

@pytest.mark.repro("url", expect="exception")
def test_missing_package_in_other_words():
    try:
        import absent
    except ImportError as error:
        raise RuntimeError("please install it") from error

def test_same_line_but_another_error(process_group):
    time.sleep(0.3 * (process_group.rank == 0))
    eval(["{}[0]", "int('first')"][process_group.rank])
"""
BLAMED = {
    "test_same_line_but_another_error": ("exception", 1, "rank 1: exception"),
    "test_sweep_beside_a_skip[assert n < 3]": ("wrong-result", 1, "fails at n=3"),
    "test_skip_beside_a_collective_under_way": ("crash", 1, "SIGSEGV"),
    "test_error_then_death": ("wrong-result", 0, "then rank 1: crash"),
    "test_slow_cause": ("exception", 1, "ValueError: real"),
    "test_every_rank": ("exception", 0, r"all ranks: exception in test_it.py:\d+"),
    "test_xfail_beside_a_crash": ("crash", 1, "SIGSEGV"),
    "test_xfail_of_another_rank": ("crash", 1, "SIGSEGV"),
    "test_skip_beside_a_hang": ("hang", 1, "still running"),
    "test_skip_beside_a_deadlock": ("hang", None, "ranks 0, 1: called recv at"),
    "test_xfail_in_set_up": ("wrong-result", 1, "rank 1: wrong-result"),
    "test_rejection_beside_a_crash": ("crash", 1, "failing example: n=9"),
}
VERDICTS = {
    "test_bug_beside_a_rank_that_waits_in_a_store": "reproduced",
    "test_missing_package_in_other_words": "different-failure",
    "test_missing_name[torch.ops.aten.tpyo]": "different-failure",
    "test_bug_then_a_hang_in_teardown": "different-failure",
    "test_bug_beside_a_waiting_rank": "reproduced",
    "test_bug_wrapped": "reproduced",
    "test_missing_name_is_the_bug": "reproduced",
    "test_bug_beside_a_crash": "different-failure",
    "test_bug_beside_another_error": "different-failure",
    "test_bug_was_handled": "different-failure",
    "test_bug_of_cuda_was_handled": "different-failure",
    "test_bug_then_an_error_in_teardown": "different-failure",
    "test_missing_name[import absent]": "different-failure",
    "test_missing_name[tpyo]": "different-failure",
    "test_missing_name[torch.tpyo]": "different-failure",
    "Case::test_typo_in_a_subtest": "different-failure",
    "test_passes_before_its_fix": "not-reproduced",
}
pytestmark = [pytest.mark.slow, source(SOURCE)]


def test_a_death_is_never_blamed_on_the_peer_that_noticed(run):
    blamed = [(test.kind, test.rank) for name, test in run.tests.items() if "peer_dies" in name]
    assert blamed == [("crash", 1)] * 30, run


@pytest.mark.parametrize("name", BLAMED)
def test_blame(run, name):
    kind, rank, pattern = BLAMED[name]
    test = run[name]
    assert (test.outcome, test.kind, test.rank) == ("failed", kind, rank), test.text
    assert re.search(pattern, test.text), test.text


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict(run, name):
    assert run[name].verdict == VERDICTS[name], run[name].text


def test_a_rank_that_only_waits_is_no_failure(run):
    assert run["test_xfail_beside_a_waiting_rank"].outcome == "xfailed"
    for body in ("pass", "dist.barrier()"):
        test = run[f"test_sweep_beside_a_skip[{body}]"]
        assert test.outcome == "skipped" and "not rank 0" in test.text, test.text


@source(
    """
    import atexit, os, pytest
    pytestmark = pytest.mark.cuda_isolated(reuse=True)

    def test_first(): atexit.register(os.abort)

    @pytest.mark.xfail
    def test_last(): assert False
""",
    prelude="",
)
def test_an_xfail_does_not_cover_what_an_earlier_test_left_for_the_exit(run):
    assert run.status == 1 and run["test_last"].phases[-1] == ("teardown", "failed")


@source(
    """
    import pytest, unittest

    @pytest.mark.cuda_isolated
    class Case(unittest.TestCase):
        def test_it(self):
            with self.subTest():
                self.fail()
            pytest.xfail("known")
""",
    prelude="",
)
def test_an_xfail_does_not_cover_a_failed_subtest(run):
    assert run.status == 1


def test_a_pass_before_the_known_fix_says_so(run):
    assert "only in a later version: torch 99" in run["test_passes_before_its_fix"].text


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest's own subtests")
@source(
    """
    @pytest.mark.repro("url", expect="wrong-result")
    def test_it(subtests):
        with subtests.test():
            tpyo
        assert False
""",
    prelude="import pytest\n",
)
def test_a_subtest_in_the_parent_is_not_forgotten(run):
    assert run["test_it"].verdict == "different-failure"


CRASH = "import ctypes, pytest\n@pytest.mark.cuda_isolated\ndef test_it():\n    ctypes.string_at(0)"
PATHS = {"accents": "größe/test_日本.py", "long": "/".join(["deep" * 40] * 4) + "/test_deep.py"}


@pytest.mark.parametrize(
    "path", [pytest.param(path, marks=source(CRASH, path, ""), id=id) for id, path in PATHS.items()]
)
def test_a_crash_is_placed_whatever_the_path(run, path):
    assert f"crash (SIGSEGV) in {path.rpartition('/')[2]}:4" in run["test_it"].text


@source(
    "@pytest.mark.cuda_isolated\ndef test_it(broken): pass",
    conftest="@pytest.fixture\ndef broken():\n    torch.nn.Linear(1, 1)(torch.ones(2))",
)
def test_a_failure_is_placed_in_the_users_code(run):
    assert "exception in conftest.py:8" in run["test_it"].text
