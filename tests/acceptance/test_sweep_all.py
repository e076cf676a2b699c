"""Sweeps that go on after a failure, and examples that are refused."""

import re
import signal

import pytest
from harness import PRELUDE, TORCH, marked_line, wait_until

pytestmark = pytest.mark.slow

IMPORTS = f"""{PRELUDE}{TORCH}
from hypothesis import event, example, given, seed, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.ranks(2, backend="gloo", timeout=5)
URL = "https://example.com/1"

def reduce():
    dist.all_reduce(torch.ones(1))

def log(name, *words):
    if dist.get_rank() == 0:
        with open(name, "a") as file:
            print(*words, file=file)
"""
SWEEPS = """
@pytest.mark.ranks(2, backend="gloo", timeout=2)
@seed(0)
@given(n=st.integers(0, 19))
def test_four_ways(process_group, n):
    if n == 19 and process_group.rank == 1:
        time.sleep(60)  # hang
    if 16 <= n < 19 and process_group.rank == 0:
        ctypes.string_at(0)  # crash
    reduce()
    if 11 <= n < 16:
        raise KeyError(n)  # exception
    assert not 4 <= n < 11  # wrong-result

@seed(0)
@given(n=st.integers(0, 49))
def test_survived(process_group, n):
    log("survived", os.getpid(), n)
    reduce()
    assert n < 7

@seed(0)
@given(n=st.integers(0, 9))
def test_events(process_group, n):
    event("odd" if n % 2 else "even")
    assert n < 4

@settings(max_examples=60)
@given(n=st.integers(0, 59))
def test_too_many_events(process_group, n):
    event("size", n)
    assert n < 0

@given(n=st.integers(0, 9))
def test_passes(process_group, n):
    reduce()

@given(n=st.integers())
def test_always_crashes(process_group, n):
    os.abort()

@pytest.mark.ranks(2, backend="gloo", timeout=0.5)
@given(n=st.integers())
def test_always_hangs(process_group, n):
    time.sleep(60)

@example(n=100)
@example(n=200)
@example(n=300).xfail(raises=ZeroDivisionError)
@given(n=st.integers(0, 3))
def test_pinned(process_group, n):
    1 / (n - 300)
    assert n != 100
    {}[n] if n == 200 else None

SPOILED = []

@seed(0)
@given(n=st.integers(0, 19))
def test_aftereffect(process_group, n):
    if SPOILED and n < 10:
        raise RuntimeError("spoiled")
    if n >= 10:
        SPOILED.append(n)
    assert n < 10

SEEN = []

@given(n=st.integers(0, 9))
def test_needs_earlier_examples(process_group, n):
    SEEN.append(n)
    assert len(SEEN) != 3

@pytest.mark.repro(URL, expect="wrong-result")
@given(n=st.integers(0, 9))
def test_repro(process_group, n):
    assert n < 5

@pytest.mark.repro(URL, expect="wrong-result")
@given(n=st.integers(0, 9))
def test_repro_with_another_failure(process_group, n):
    1 / (9 - n)
    assert n < 5

@pytest.mark.xfail(raises=AssertionError)
@given(n=st.integers(0, 9))
def test_xfail(process_group, n):
    assert n < 5

@given(n=st.integers(0, 9))
def test_skips_after_a_failure(process_group, n):
    assert n != 0
    pytest.skip("too late")
"""


@pytest.fixture(scope="module")
def swept(new_project):
    project = new_project()
    project.write(SWEEPS, prelude=IMPORTS)
    return project.run("--sweep-all")


def groups_of(test):
    """For each group's kind: its count, its line and its smallest example."""
    found = re.findall(
        r"(?s) \d+\. (\d+) examples?: [^:]*: ([a-z-]+)[^\n]* in (\S+:\d+).*?smallest: (\S+)",
        test.text,
    )
    return {kind: (int(count), line, smallest) for count, kind, line, smallest in found}


def test_it_goes_on_through_every_kind_of_failure(swept):
    test, file = swept["test_four_ways"], swept.folder / "test_it.py"
    assert (test.outcome, test.failures) == ("failed", 4)
    assert groups_of(test) == {
        "wrong-result": (7, marked_line("wrong-result", file), "n=4"),
        "exception": (5, marked_line("exception", file), "n=11"),
        "crash": (3, marked_line("crash", file), "n=16"),
        "hang": (1, marked_line("hang", file), "n=19"),
    }
    assert "16 failing examples in 4 groups" in test.text


def test_each_group_is_announced_when_it_is_found(swept):
    before_the_reports = swept.output.partition("= FAILURES =")[0]
    assert before_the_reports.count("cudarepro: test_four_ways: ") == 4


def test_ranks_that_survive_are_kept_and_fresh_ones_confirm(swept):
    test = swept["test_survived"]
    assert (test.failures, test.boundary) == (1, "fails at n=7, passes at n=6")
    assert groups_of(test)["wrong-result"][0] == 43 and "assert 7 < 7" in test.text
    runs = [line.split() for line in swept.lines("survived")]
    by_process = {pid: [n for other, n in runs if other == pid] for pid, _ in runs}
    searching, confirming = list(by_process.values())[:2]
    assert len(searching) == 50 and confirming == ["7"]


def test_events_part_the_groups(swept):
    text = swept["test_events"].text
    assert swept["test_events"].failures == 2
    assert re.search(r"events: even\s+smallest: n=4", text)
    assert re.search(r"events: odd\s+smallest: n=5", text)


def test_the_list_of_groups_has_a_limit(swept):
    test = swept["test_too_many_events"]
    assert test.failures == 60 and "and 40 more groups" in test.text
    assert test.text.count("smallest: ") == 20


def test_a_sweep_that_passes_has_no_groups(swept):
    assert (swept["test_passes"].outcome, swept["test_passes"].failures) == ("passed", 0)


@pytest.mark.parametrize(("name", "most"), [("test_always_crashes", 21), ("test_always_hangs", 4)])
def test_where_every_example_fails_the_search_ends_early(swept, name, most):
    test = swept[name]
    [(count, _, smallest)] = groups_of(test).values()
    assert count <= most and smallest == "n=0"
    assert "the search ended early" in test.text and test.text.count("\n") < 60


def test_every_pinned_example_runs(swept):
    test = swept["test_pinned"]
    assert test.failures == 2 and "(so far): n=100" in test.text and "(so far): n=200" in test.text


def test_what_a_survived_failure_leaves_behind_is_no_group(swept):
    test = swept["test_aftereffect"]
    assert (test.failures, test.example) == (1, "n=10")
    assert "failed only in ranks that had survived another failure" in test.text


def test_a_failure_that_fresh_ranks_do_not_give_is_flaky(swept):
    test = swept["test_needs_earlier_examples"]
    assert test.outcome == "failed" and "flaky" in test.text
    assert "it did not fail so in fresh ranks" in test.text


def test_a_repros_bug_does_not_cover_another_group(swept):
    assert swept["test_repro"].verdict == "reproduced"
    assert swept["test_repro_with_another_failure"].verdict == "different-failure"


def test_xfail_and_skip_keep_their_meaning(swept):
    assert swept["test_xfail"].outcome == "xfailed"
    assert swept["test_skips_after_a_failure"].outcome == "failed"


INTERRUPTED = """
@settings(max_examples=1000, derandomize=False)
@given(n=st.integers(0, 10**6))
def test_it(process_group, n):
    log("tried", n)
    if Path("tried").exists() and len(Path("tried").read_text().split()) > 200:
        Path("waiting").touch()
        time.sleep(60)
    reduce()
    1 / (n % 3 != 1)
    assert n % 3 != 2
"""


def test_an_interrupted_sweep_shows_and_stores_what_it_has_found(project):
    project.write(INTERRUPTED, prelude=IMPORTS.replace("timeout=5", "timeout=100"))
    without_ci = {"CI": None}  # where Hypothesis keeps no database
    process = project.start("--sweep-all", env=without_ci)
    wait_until((project.folder / "waiting").exists)
    process.send_signal(signal.SIGINT)
    output = project.finish(process).output.partition("interrupted.")[2]
    assert re.search(r"\d+ failing examples in 2 groups so far", output)
    smallest = re.findall(r"smallest \(so far\): n=(\d+)", output)
    assert {int(n) % 3 for n in smallest} == {1, 2}

    (project.folder / "tried").unlink()
    project.write(INTERRUPTED.replace("1000", "2"), prelude=IMPORTS)
    assert project.run("--sweep-all", env=without_ci)["test_it"].failures == 2
    assert set(project.lines("tried")[:2]) == set(smallest)
