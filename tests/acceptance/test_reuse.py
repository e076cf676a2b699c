"""A series of tests with reuse=True gives the outcomes that fresh processes would."""

import pytest
from conftests import LOGGING_FIXTURES
from harness import source

RANKED = 'pytestmark = pytest.mark.ranks(2, backend="gloo", reuse=True, timeout=20)\n'
ISOLATED = 'pytestmark = pytest.mark.cuda_isolated(reuse=True, env={"IN_CHILD": "1"})\n'


def fixture_events(project):
    return [line.rpartition(" ")[0] for line in project.lines("events")]


def test_reuse_shares_processes_until_a_failure_or_other_settings(project):
    project.write(LOGGING_FIXTURES, "conftest.py").write("""
        @pytest.mark.ranks(2, backend="gloo", reuse=True)
        @pytest.mark.parametrize("step", ["a", "b", "fails", "c", "d",
            pytest.param("e", marks=pytest.mark.ranks(2, backend="gloo", reuse=True, timeout=9))])
        def test_it(process_group, per_session, per_function, shared_tmp_path, step, record_property):
            assert not list(shared_tmp_path.iterdir())
            process_group.group.barrier().wait()
            (shared_tmp_path / "used").touch()
            print(step)
            if process_group.rank == 0:
                record_property("pid", os.getpid())
            assert step != "fails"
    """)
    tests = project.run().tests
    assert [test.outcome for test in tests.values()] == [*["passed"] * 2, "failed", *["passed"] * 3]
    a, b, fails, c, d, e = (test.properties["pid"] for test in tests.values())
    assert a == b == fails != c == d != e
    assert tests["test_it[d]"].output == "Captured stdout call (ranks 0, 1)\nd\n"
    events = fixture_events(project)
    assert events.count("up session") == events.count("down session") == 6
    assert events.count("up function") == events.count("down function") == 12


@source("""
    @pytest.fixture(scope="session")
    def chatter():
        with subprocess.Popen(["yes"]) as process:
            yield
            process.kill()

    @pytest.mark.cuda_isolated(reuse=True)
    @pytest.mark.parametrize("number", range(20))
    def test_it(chatter, number): pass
""")
def test_a_reused_rank_may_go_on_writing_between_tests(run):
    run.assert_all_passed(20)


@source(
    RANKED
    + """
@pytest.fixture(scope="session")
def address():
    return "tcp://{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ)

def test_only_reads_it(address): pass

@pytest.mark.parametrize("number", range(30))
def test_it(address, number, record_property):
    rank = int(os.environ["RANK"])
    time.sleep(0.02 * (rank == number % 2))  # the other rank is first to look for its peer
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        record_property("descriptors", len(os.listdir("/proc/self/fd")))
"""
)
def test_tests_that_make_their_own_groups_keep_one_port_and_leak_nothing(run):
    run.assert_all_passed(31)
    first, last = (run[f"test_it[{number}]"].properties["descriptors"] for number in (0, 29))
    assert last < first + 10


def test_a_run_that_stops_within_a_series_tears_it_down(project):
    stop = "def pytest_runtest_logfinish(): STATE[0].shouldstop = 'enough'\n"
    stop += "STATE = []\ndef pytest_sessionstart(session): STATE.append(session)"
    project.write(LOGGING_FIXTURES + stop, "conftest.py").write(
        ISOLATED
        + """
@pytest.fixture(scope="session")
def broken():
    yield
    raise KeyError("late")

@pytest.mark.parametrize("number", range(3))
def test_it(per_session, per_function, broken, number):
    Path(f"called{number}").touch()
"""
    )
    run = project.run()
    assert run.outcomes == {"test_it[0]": "passed"} and not (project.folder / "called1").exists()
    events = fixture_events(project)
    assert events.count("up function") == events.count("down function")
    assert events[-1] == "down session" and "KeyError: 'late'" in run.output


@pytest.mark.parametrize(
    ("trouble", "outcome"),
    [
        pytest.param("pass", "passed", marks=pytest.mark.slow),
        pytest.param("import gone", "error", marks=pytest.mark.slow),
        ("os.abort()", "error"),
    ],
)
def test_trouble_in_importing_one_file_stays_with_that_file(project, trouble, outcome):
    in_child = ISOLATED + "if 'IN_CHILD' in os.environ: "
    unstable = "@pytest.mark.parametrize('pid', [os.getpid()])\ndef test_unstable(pid): pass"
    project.write(ISOLATED + f"def test_a(): pass\n{unstable}", "test_a.py")
    skip = "pytest.skip('only b', allow_module_level=True)"
    project.write(in_child + f"{skip}\ndef test_b(): pass", "test_b.py")
    project.write(in_child + f"{trouble}\ndef test_c(): pass", "test_c.py")
    run = project.run()
    assert list(run.outcomes.values()) == ["passed", "error", "skipped", outcome], run
    assert "did not find test_unstable" in list(run.tests.values())[1].text


@source(
    RANKED
    + """
def test_skips(process_group):
    if process_group.rank == 1:
        pytest.skip("not here")
    dist.all_reduce(torch.full((1,), 100.0), async_op=True)

def test_next(process_group):
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 2
"""
)
def test_a_skip_on_only_some_ranks_ends_the_series(run):
    assert run.outcomes == {"test_skips": "skipped", "test_next": "passed"}


@source(
    RANKED
    + """
@pytest.fixture
def skips_late(process_group):
    pytest.skip("after the group")

@pytest.fixture(scope="session")
def skips_first():
    if os.environ["RANK"] == "0":
        pytest.skip("before the group")

def test_skips(skips_first, skips_late): pass

def test_next(process_group):
    dist.barrier()
"""
)
def test_a_rank_that_has_skipped_before_making_the_group_is_not_reused(run):
    assert run.outcomes == {"test_skips": "skipped", "test_next": "passed"}


@source(
    RANKED
    + """
@pytest.fixture(scope="module")
def kept():
    yield
    raise KeyError("of the module")

@pytest.fixture
def ends_the_series(process_group, request):
    yield
    dist.destroy_process_group()
    assert request.node.name != "test_both"

def test_one(kept, ends_the_series): pass
def test_both(kept, ends_the_series): pass
def test_last(process_group): pass
"""
)
def test_a_series_that_ends_early_reports_the_fixtures_that_it_had_kept(run):
    assert list(run.outcomes.values()) == ["error", "error", "passed"]
    assert (run["test_one"].kind, run["test_both"].kind) == ("exception", "wrong-result")
    assert all("of the module" in run[name].text for name in ("test_one", "test_both"))


@pytest.mark.slow
def test_the_same_test_may_follow_itself(project):
    project.write(ISOLATED + "def test_it(tmp_path): pass")
    run = project.run("--keep-duplicates", *["test_it.py"] * 3)
    assert "3 passed" in run.output


@pytest.mark.slow
def test_the_option_keeps_a_server_until_a_test_fails(project):
    project.write("""
        import unittest

        class ServerTest(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                cls.server = subprocess.Popen(["sleep", "600"])

            def setUp(self):
                self.assertIsNone(self.server.poll())
                with open("servers", "a") as file:
                    print(self.server.pid, file=file)

            def test_1(self): pass
            def test_2(self): ctypes.string_at(0)
            def test_3(self): pass
            def test_4(self): pass

            @pytest.mark.cuda_isolated
            def test_5(self): pass
    """)
    tests = project.run("--cuda-isolate-reuse").tests.values()
    assert [test.outcome for test in tests] == ["passed", "failed", "passed", "passed", "passed"]
    first, crashed, third, fourth, marked = project.lines("servers")
    assert first == crashed != third == fourth != marked


@pytest.mark.slow
def test_the_option_for_one_process_is_refused_for_ranks(project):
    run = project.run("--cuda-isolate-reuse", "--ranks=2")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "use --ranks-reuse" in run.output
