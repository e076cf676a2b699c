import re
import subprocess

import pytest
from harness import torch_is

pytestmark = pytest.mark.slow

IMPORTS = """
import resource, unittest
from hypothesis import Phase, assume, event, example, given, note, seed, settings, target
from hypothesis import strategies as st
from pytest_cudarepro.strategies import shapes, sizes, tensor_specs

pytestmark = pytest.mark.ranks(2, backend="gloo")

def reduce():
    dist.all_reduce(torch.ones(1))

def log(name, *words):
    with open(name, "a") as file:
        print(*words, file=file)
"""
BOUNDARIES = """
@seed(0)
@given(n=sizes(1, 100_000))
def test_segfault(process_group, n):
    if n > 4096 and process_group.rank == 0:
        ctypes.string_at(0)
    reduce()

@seed(0)
@given(n=st.integers(1, 100))
def test_abort(process_group, n):
    if n >= 37 and process_group.rank == 1:
        os.abort()
    reduce()

@pytest.mark.ranks(2, backend="gloo", timeout=1)
@seed(0)
@given(n=sizes(1, 8))
def test_hang(process_group, n):
    if n > 4 and process_group.rank == 1:
        time.sleep(60)
    reduce()

@seed(0)
@given(n=sizes(1, 100_000))
def test_one_size(process_group, n):
    assert n != 65_537 or process_group.rank == 0

@seed(0)
@given(shape=shapes(min_dims=3, max_dims=3, min_side=1, max_side=64))
def test_shape(process_group, shape):
    assert shape[0] < 5 or shape[2] < 33

@pytest.mark.cuda_isolated
@pytest.mark.ranks(1, backend="gloo")
@seed(0)
@example(n=50_000)
@given(n=sizes(1, 100_000))
def test_keeps_to_the_first_kind(n):
    assert n < 1000
    if 900 < n:
        raise RuntimeError("CUDA out of memory. Tried to allocate 1 GiB")

SEEN = []

@given(n=sizes(1, 100_000))
def test_flaky(process_group, n):
    SEEN.append(n)
    assert len(SEEN) < 5

@pytest.mark.repro("https://github.com/a/b/issues/1", expect="wrong-result")
@example(n=777)
@given(n=sizes(1, 10**9))
def test_pinned(process_group, n):
    assert n != 777

@pytest.mark.repro("https://github.com/a/b/issues/2", expect="wrong-result", hazard="it hurts")
@example(n=99)
@given(n=sizes(1, 100))
def test_hazard(process_group, n):
    log("hazard", n)
    assert n < 10

@pytest.mark.ranks(1, backend="gloo")
@pytest.mark.repro("url", expect="wrong-result")
@settings(phases=[Phase.explicit])
@example(n=1)
@example(n=0)
@given(n=st.just(1))
def test_bug_and_an_error(n):
    assert 1 / n == 0
"""
DEADLINE = """
@pytest.mark.ranks(1, backend="gloo")
@settings(deadline=200)
@given(n=st.just(1))
def test_deadline(n): pass
"""


@pytest.fixture(scope="module")
def boundaries(new_project):
    project = new_project().write(IMPORTS + BOUNDARIES)
    project.write(IMPORTS + DEADLINE, "test_deadline.py")
    return project, project.run("--repro-hazards")


@pytest.mark.parametrize(
    ("name", "kind", "rank", "boundary"),
    [
        ("test_segfault", "crash", 0, "fails at n=4097, passes at n=4096"),
        ("test_abort", "crash", 1, "fails at n=37, passes at n=36"),
        ("test_hang", "hang", 1, "fails at n=5, passes at n=4"),
        ("test_one_size", "wrong-result", 1, "fails at n=65537, passes at n=65536"),
    ],
)
def test_exact_boundary(boundaries, name, kind, rank, boundary):
    test = boundaries[1][name]
    assert (test.outcome, test.kind, test.rank, test.boundary) == (
        "failed",
        kind,
        rank,
        boundary,
    ), test.text
    assert boundary in test.text


def test_each_dimension_that_matters(boundaries):
    expected = "fails at shape=(5, 1, 33), passes at shape=(4, 1, 33) and at shape=(5, 1, 32)"
    assert boundaries[1]["test_shape"].boundary == expected


def test_one_size_is_not_all_sizes_from_here(boundaries):
    assert "a larger example passes too" in boundaries[1]["test_one_size"].text


def test_another_kind_does_not_replace_the_bug(boundaries):
    test = boundaries[1]["test_keeps_to_the_first_kind"]
    assert (test.kind, test.example) == ("wrong-result", "n=1000")
    assert "also fails in another way (out-of-memory)" in test.text
    assert "passes at n=999" not in test.text


def test_a_failure_that_needs_earlier_examples_is_flaky(boundaries):
    test = boundaries[1]["test_flaky"]
    assert (test.outcome, test.kind, test.boundary) == ("failed", "wrong-result", None)
    assert "wrong-result (flaky)" in test.text and "alone in fresh ranks it gave no" in test.text


def test_a_pinned_size_settles_the_verdict(boundaries):
    test = boundaries[1]["test_pinned"]
    assert test.verdict == "reproduced" and test.boundary.startswith("fails at n=777")
    assert re.search(r"b#1 test_pinned +reproduced [^#]*fails\s+at\s+n=777", boundaries[1].output)


def test_the_bug_does_not_cover_a_later_examples_error(boundaries):
    test = boundaries[1]["test_bug_and_an_error"]
    assert test.verdict == "different-failure", test.text
    assert "also fails in another way (exception) at n=0" in test.text


def test_a_deadline_that_the_user_has_set_is_said_not_to_apply(boundaries):
    notice = "deadline of 200 ms was not applied to the sweeps in "
    assert re.findall(notice + r"(\w+)", boundaries[1].output) == ["test_deadline"]


def test_a_hazard_runs_once(boundaries):
    project, run = boundaries
    assert (run["test_hazard"].verdict, project.lines("hazard")) == ("reproduced", ["99", "99"])


MIXED_FAILURES = """
def the_bug(test):
    test = settings(database=None, max_examples=10)(test)
    test = pytest.mark.ranks(1, backend="gloo")(test)
    return pytest.mark.repro("url", expect="wrong-result", match="Error: the bug")(test)

def fail(n, crash_at):
    if n == crash_at:
        ctypes.string_at(0)
    assert n < 5, "the bug"

@the_bug
@example(n=5)
@given(n=st.integers(0, 5))
def test_bug_and_a_generated_crash(n): fail(n, crash_at=0)

@the_bug
@example(n=5)
@example(n=-1)
@example(n=6)
@given(n=st.just(5))
def test_bug_and_a_pinned_crash(n): fail(n, crash_at=-1)

@the_bug
@example(n=5)
@given(n=st.integers(4, 5))
def test_bug_and_another_assertion(n):
    fail(n, crash_at=None)
    pytest.fail("something else")

@the_bug
@example(n=5)
@given(n=st.just(5))
def test_bug_and_then_a_crash(n):
    log("runs", n)
    fail(n, crash_at=5 if Path("runs").read_text() != "5\\n" else None)

@the_bug
@example(n=4).xfail(raises=KeyError)
@example(n=5)
@given(n=st.integers(5, 6))
def test_bug_and_an_xfail_example(n):
    if n == 4:
        raise KeyError(n)
    fail(n, crash_at=None)
"""


@pytest.fixture(scope="module")
def mixed_failures(new_project):
    return new_project().write(IMPORTS + MIXED_FAILURES).run()


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("test_bug_and_a_generated_crash", "(crash) at n=0"),
        ("test_bug_and_a_pinned_crash", "(crash) at n=-1"),
        ("test_bug_and_another_assertion", "(wrong-result) at n=4"),
        ("test_bug_and_then_a_crash", "(crash) at n=5"),
    ],
)
def test_the_bug_covers_no_other_examples_failure(mixed_failures, name, note):
    test = mixed_failures[name]
    assert (test.outcome, test.verdict) == ("failed", "different-failure"), test.text
    assert f"also fails in another way {note}" in test.text


def test_an_example_marked_xfail_is_no_other_failure(mixed_failures):
    assert mixed_failures["test_bug_and_an_xfail_example"].verdict == "reproduced"


FEATURES = """
@pytest.fixture
def counted(process_group):
    log("starts", os.getpid())

@settings(max_examples=100)
@given(n=sizes(0, 10**6))
def test_hundred(process_group, counted, tmp_path_factory, n):
    log(f"rank{process_group.rank}", n)
    reduce()

@pytest.mark.parametrize("limit", [3, 5])
@given(sizes(0, 9))
def test_parametrized(limit, n):
    note(f"limit is {limit}")
    assert n < limit

class TestClass:
    @given(spec=tensor_specs(max_bytes=2**12))
    def test_method(self, process_group, spec):
        assert spec.build().stride() == spec.strides

class Case(unittest.TestCase):
    @given(n=sizes(0, 9))
    def test_unittest(self, n):
        self.assertLess(n, 7)

@settings(max_examples=10)
@given(n=sizes(0, 50))
def test_one_rank_rejects(process_group, n):
    assume(n % 4 != 1 or process_group.rank == 0)
    event("got here")
    target(float(n))
    reduce()
    assert n % 4 != 1

@given(n=sizes(0, 9))
def test_skips(n):
    pytest.skip("not here")

@example(n=77)
@given(n=sizes(0, 100))
def test_skip_after_a_failure(n):
    if n == 0:
        pytest.skip("empty")
    assert n != 77

@pytest.fixture(scope="module")
def breaks_in_teardown():
    yield (seen := [])
    assert 2 not in seen

@given(n=sizes(0, 3))
def test_teardown_after_a_rejection(process_group, breaks_in_teardown, n):
    breaks_in_teardown.append(n)
    assume(n != 2 or process_group.rank == 0)

@example(n=0).xfail(raises=ArithmeticError)
@example(n=3)
@given(n=sizes(1, 3))
def test_expected_to_fail(n):
    1 / n

@example(n=5).xfail(raises=ZeroDivisionError)
@given(n=sizes(1, 3))
def test_wrongly_expected_to_fail(n): pass

@given(n=sizes(0, 3))
def test_returns(n):
    return n < 0

@pytest.fixture
def descriptors():
    yield (opened := [])
    for descriptor in opened:
        os.close(descriptor)

@given(n=sizes(0, 3))
def test_no_descriptor_is_left(descriptors, n):
    with pytest.raises(OSError, match="Too many open files"):
        resource.setrlimit(resource.RLIMIT_NOFILE, (600, 600))
        while True:
            descriptors.append(os.dup(1))

@given(data=st.data())
def test_data(data): pass

@given(function=st.just(lambda: 0))
def test_unpicklable(function): pass

@given(blob=st.builds(bytes, st.just(2**25)))
def test_too_large(blob): pass

@given(n=sizes(5, 1))
def test_impossible(n): pass

@given(n=sizes(0, 9))
def test_all_rejected(n):
    assume(False)
"""


@pytest.fixture(scope="module")
def features(new_project):
    project = new_project().write(IMPORTS + FEATURES)
    return project, project.run("-n1", "--hypothesis-show-statistics")


def test_a_passing_sweep_starts_its_ranks_once(features):
    project, run = features
    assert run["test_hundred"].outcome == "passed"
    assert len(project.lines("starts")) == 2
    assert project.lines("rank0") == project.lines("rank1")
    assert len(set(project.lines("rank0"))) == 100


@pytest.mark.parametrize(
    ("name", "outcome", "text"),
    [
        ("test_parametrized[3]", "failed", "fails at n=3, passes at n=2"),
        ("test_parametrized[5]", "failed", "limit is 5"),
        ("TestClass::test_method", "passed", ""),
        ("Case::test_unittest", "failed", "fails at n=7, passes at n=6"),
        ("test_one_rank_rejects", "passed", ""),
        ("test_skips", "skipped", "not here"),
        ("test_skip_after_a_failure", "failed", "fails at n=77"),
        ("test_teardown_after_a_rejection", "error", "assert 2 not in ["),
        ("test_expected_to_fail", "passed", ""),
        ("test_wrongly_expected_to_fail", "failed", "Expected"),
        ("test_returns", "failed", "must return None"),
        ("test_no_descriptor_is_left", "passed", ""),
        ("test_data", "failed", "draw the values with @st.composite"),
        ("test_unpicklable", "failed", "cannot be pickled"),
        ("test_too_large", "failed", "the limit is 16 MiB"),
        ("test_impossible", "failed", "min=5 is above max=1; swap them"),
        ("test_all_rejected", "failed", "Unable to satisfy"),
    ],
)
def test_features_and_bad_input(features, name, outcome, text):
    test = features[1][name]
    assert test.outcome == outcome and text in test.text, test.text


def test_events_reach_the_statistics(features):
    assert "got here" in features[1].output


REPLAYED = """
from hypothesis import given, settings, reproduce_failure, strategies as st
settings.register_profile("few", max_examples=7, print_blob=True)

#replay
@given(n=st.integers(0, 10**6))
def test_it(launch_blocking, n):
    with open("seen", "a") as file:
        print(n, file=file)
    assert n < int(os.environ.get("LIMIT", 10**7))
"""


@pytest.mark.thorough
def test_profiles_seeds_the_database_and_reproduce_failure(project):
    profile = "from hypothesis import settings\nsettings.register_profile('few', max_examples=7, print_blob=True)"
    project.write(profile, "conftest.py", "").write(REPLAYED, prelude="import os\n")

    def run(*args, **env):
        (project.folder / "seen").write_text("")
        return project.run("--hypothesis-profile=few", *args, env=env)["test_it"], project.lines(
            "seen"
        )

    seeded = run("--hypothesis-seed=1")[1]
    assert len(seeded) == 7 and run("--hypothesis-seed=1")[1] == seeded
    failed = run(LIMIT=12)[0]
    assert failed.example == "n=12"
    again, seen = run(LIMIT=9)
    assert (seen[0], again.boundary) == ("12", "fails at n=9, passes at n=8")
    blob = re.search(r"@reproduce_failure\(.*\)", failed.text)[0]
    project.write(REPLAYED.replace("#replay", blob), prelude="import os\n")
    replayed, seen = run(LIMIT=9)
    assert (replayed.outcome, set(seen), replayed.boundary) == ("failed", {"12"}, None)


def test_an_unfinished_shrink_claims_no_boundary(project):
    project.write("""
        from hypothesis import given, strategies as st

        @pytest.mark.cuda_isolated
        @given(n=st.integers(0, 10**12))
        def test_it(n): assert n < 123_456
    """)
    test = project.run("-o", "cudarepro_shrink_timeout=0.01")["test_it"]
    assert (test.outcome, test.boundary) == ("failed", None)
    assert re.search(r"smallest failure so far: n=\d+; shrinking stopped at", test.text)


POLICIES = """
def policies():
    found = set()
    for thread in Path("/proc/self/task").iterdir():
        is_gloos = (thread / "comm").read_text() == "gloo_tcp_loop\\n"
        found.add((is_gloos, os.sched_getscheduler(int(thread.name))))
    return found

@pytest.fixture
def later_groups(process_group):
    yield []
    assert policies() == {(True, os.SCHED_OTHER), (False, os.SCHED_OTHER)}

@given(n=sizes(0, 9))
def test_it(later_groups, n):
    assert policies() == {(True, os.SCHED_BATCH), (False, os.SCHED_OTHER)}
    later_groups.append(dist.new_group())
    dist.barrier(later_groups[-1])
"""


@pytest.mark.skipif(not torch_is(">=2.13"), reason="an older gloo may not name its threads")
def test_only_gloos_network_threads_are_made_patient_and_only_in_the_sweep(project):
    if subprocess.run(["chrt", "--batch", "0", "true"]).returncode:
        pytest.skip("this kernel has no policy SCHED_BATCH")
    test = project.write(IMPORTS + POLICIES).run()["test_it"]
    assert test.outcome == "passed", test.text


SKIPPED_LATE = """
@st.composite
def skipping_after_a_failure(draw):
    n = draw(sizes(0, 99))
    if Path("strategy").exists():
        pytest.skip("nothing to draw")
    return n

@given(n=skipping_after_a_failure())
def test_strategy_skips(n):
    if n > 4:
        Path("strategy").touch()
    assert n <= 4

@pytest.fixture(params=[pytest.skip, pytest.xfail], ids=["skip", "xfail"])
def device(request):
    if Path(request.node.name).exists():
        request.param("the device is gone")
    return Path(request.node.name)

@given(n=sizes(0, 99))
def test_new_ranks(device, n):
    if n > 4:
        device.touch()
        os.abort()
"""


@pytest.mark.parametrize("options", [[], ["--sweep-all"]])
def test_no_later_skip_undoes_a_failure(project, options):
    run = project.write(IMPORTS + SKIPPED_LATE).run(*options)
    for name, reason, failure in [
        ("test_strategy_skips", "nothing to draw", "wrong-result"),
        ("test_new_ranks[skip]", "the device is gone", "SIGABRT"),
        ("test_new_ranks[xfail]", "the device is gone", "SIGABRT"),
    ]:
        test = run[name]
        assert test.outcome == "failed", name
        assert reason in test.text and failure in test.text and "n=" in test.text, test.text
