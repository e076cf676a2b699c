"""`--adopt-ranks`, with the harnesses that torch ships and a stand-in for DeepSpeed's."""

import re

import pytest
from harness import STAND_INS, beside, torch_is
from sanitizer_logs import install, overrun

pytestmark = pytest.mark.slow

BASE = """
from torch.testing._internal import common_distributed as harness

class Base(harness.MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        os.environ["FROM_SET_UP"] = self._testMethodName
        self._spawn_processes()

    def join(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
"""
FRESH = """
class TestFresh(Base):
    world_size = 3

    def setUp(self):
        super().setUp()
        test = getattr(self, self._testMethodName).__wrapped__
        if test.__name__ == "test_any_exit":
            self.skip_return_code_checks = [test]
        if test.__name__ in ("test_expected_exit", "test_other_exit", "test_skip_covers_no_exit"):
            self.special_return_code_checks[test] = 7

    def test_passes(self):
        self.join()
        dist.all_reduce(total := torch.tensor(self.rank))
        self.assertEqual(total.item(), 3)
        self.assertEqual(os.environ["FROM_SET_UP"], "test_passes")
        print("hello from", self.rank)

    def test_wrong(self):
        self.join()
        self.assertNotEqual(self.rank, 2)  # test_wrong
        dist.barrier()

    def test_crashes(self):
        self.join()
        if self.rank == 1:
            ctypes.string_at(0)  # test_crashes
        dist.barrier()

    @pytest.mark.cuda_isolated(timeout=3)
    def test_hangs(self):
        self.join()
        time.sleep(60 * (self.rank == 1))  # test_hangs
        dist.barrier()

    @harness.skip_if_lt_x_gpu(8)
    def test_skipping_decorator(self):
        assert False

    def test_skipping_exit(self):
        sys.exit(harness.TEST_SKIPS["small_worldsize"].exit_code)

    def test_skip_covers_no_failure(self):
        if self.rank == 0:
            self.skipTest("not here")
        assert self.rank == 1

    def test_any_exit(self):
        os._exit(self.rank + 3)

    def test_expected_exit(self):
        sys.exit(7)

    def test_other_exit(self):
        os._exit(8)

    def test_skip_covers_no_exit(self):
        self.skipTest("not here") if self.rank else os._exit(8)

class TestAsSpawned(Base):
    def test_state(self):
        import logging, multiprocessing, warnings
        assert "conftest" not in sys.modules and not logging.getLogger().handlers
        assert multiprocessing.current_process().name == f"process {self.rank}"
        assert multiprocessing.parent_process().is_alive()
        warnings.warn("an error only under pytest's filters", SyntaxWarning)

    def test_clean_exit(self):
        if self.rank == 1:
            os._exit(0)

    def test_exit_with_the_code_of_a_skip(self):
        os._exit(harness.TEST_SKIPS["small_worldsize"].exit_code)

    def test_destructor(self):
        class Aborts:
            def __del__(self, abort=os.abort):
                abort()

        harness.kept = Aborts() if self.rank == 1 else None

if "conftest" in sys.modules:
    os.environ["ONLY_IN_THE_PARENT"] = "1"

class TestUnsetting(Base):
    def setUp(self):
        del os.environ["ONLY_IN_THE_PARENT"]
        super().setUp()

    def test_unset(self):
        assert "ONLY_IN_THE_PARENT" not in os.environ

class TestElsewhere(Base):
    def setUp(self):
        harness.MultiProcessTestCase.setUp(self)
        Path(self.file_name).write_text("from setUp")
        Path("elsewhere").mkdir()
        Path("elsewhere/only_there.py").touch()
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(Path("elsewhere").resolve())
            patch.chdir("elsewhere")
            self._spawn_processes()

    def test_inherits(self):
        import only_there
        assert (Path.cwd().name, Path(self.file_name).read_text()) == ("elsewhere", "from setUp")

class TestIdle(harness.MultiProcessTestCase):
    def test_no_processes(self):
        pass

class TestLeavingEarly(Base):
    @classmethod
    def _run(cls, rank, test_name, file_name, parent_pipe, **options):
        sys.exit(0)

    def test_never_called(self):
        pass

class TestDyingEarly(Base):
    @classmethod
    def _run(cls, rank, test_name, file_name, parent_pipe, **options):
        os._exit(1)

    def setUp(self):
        super().setUp()
        self.skip_return_code_checks = [self.test_never_reached.__wrapped__]

    def test_never_reached(self):
        pass

class TestOwnWay(Base):
    def _start_processes(self, proc):
        self.skipTest("left to its own harness")

    def test_own_way(self): pass
    def test_own_way_again(self): pass

def test_plain():
    assert "RANK" not in os.environ
"""
DTENSOR = """
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

class TestDTensor(DTensorTestBase):
    world_size = 2

    @with_comms
    def test_dtensor(self):
        whole = torch.arange(4.0)
        sharded = distribute_tensor(whole, self.build_device_mesh(), [Shard(0)])
        self.assertEqual((sharded + 1).to_local().cpu(), whole.chunk(2)[self.rank] + 1)
"""
LASTING = """
from torch.testing._internal.common_distributed import TEST_SKIPS, MultiProcContinuousTest

class TestLasting(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return "gloo"

    def note(self):
        dist.all_reduce(total := torch.tensor(self.rank))
        self.assertEqual(total.item(), 1)
        if self.rank == 0:
            with open("pids", "a") as file:
                print(os.getpid(), file=file)

    def test_lasting_1(self):
        self.note()
        if self.rank == 1:
            sys.exit(TEST_SKIPS["small_worldsize"].exit_code)

    def test_lasting_2(self): self.note()
    def test_lasting_3(self): self.assertEqual(self.rank, 0)
    def test_lasting_4(self): self.note()

class TestDerived(TestLasting):
    test_lasting_1 = test_lasting_2 = test_lasting_3 = None

    def test_lasting_4(self): self.assertEqual(self.rank, 1)
    def test_skips(self): self.skipTest("the harness takes this for an error")
    def test_exits(self): sys.exit(0) if self.rank else None

class TestHollow(TestDerived):
    test_lasting_4 = test_exits = test_skips = None

    @classmethod
    def _run_test_given_id(cls, test_id): pass

    def test_hollow(self): pass

class TestEndingBadly(TestDerived):
    test_lasting_4 = test_exits = test_skips = None

    def test_leaves_a_fault(self):
        import atexit
        atexit.register(os.abort)

    @pytest.mark.skipif("True")
    def test_skipped_at_the_end(self): pass
"""
POOLED = """
from pool_harness import DistributedExec

def note(name):
    with open(name, "a") as file:
        file.write(f"{dist.get_rank()}/{dist.get_world_size()}\\n")

class Checkpoint(DistributedExec):
    def run(self):
        note("of_fixture")

@pytest.fixture
def checkpoint(request):
    Checkpoint().start(request, "run", 3)

class TestPooled(DistributedExec):
    world_size = [1, 2]

    def test_sizes(self):
        note("of_sizes")

    @pytest.mark.world_size(1)
    @pytest.mark.parametrize("value", [5])
    def test_fixtures(self, checkpoint, value):
        assert (dist.get_world_size(), value) == (1, 5)

    def test_wrong_at_second_size(self):
        assert dist.get_rank() == 0

    def test_pooled_skip(self):
        pytest.skip("not today")

    @pytest.mark.world_size(4)
    def test_too_few_devices(self):
        assert False
"""
has_lasting_ranks = pytest.mark.skipif(not torch_is(">=2.9"), reason="needs a newer harness")


@pytest.fixture(scope="module")
def adopted(new_project):
    project = new_project().write(BASE + FRESH).write(POOLED, "test_pooled.py")
    project.write((STAND_INS / "pool_harness.py").read_text(), "pool_harness.py", "")
    project.write("[pytest]\nmarkers = world_size\npythonpath = .", "pytest.ini")
    project.write("pytest_plugins = ['pool_harness']", "conftest.py")
    if torch_is(">=2.9"):
        project.write(LASTING, "test_lasting.py").write(DTENSOR, "test_dtensor.py")
    return project.run("--adopt-ranks", "-Werror::SyntaxWarning")


def named(run, name):
    (test,) = (test for key, test in run.tests.items() if f"::{key}".endswith(f"::{name}"))
    return test


@pytest.mark.parametrize(
    "name, is_adopted",
    [
        ("test_passes", True),
        ("test_inherits", True),
        ("test_unset", True),
        ("test_state", True),
        ("test_clean_exit", True),
        ("test_any_exit", True),
        ("test_expected_exit", True),
        ("test_sizes", True),
        ("test_fixtures[5]", True),
        ("test_plain", False),
    ],
)
def test_a_pass_stays_a_pass(adopted, name, is_adopted):
    if name == "test_expected_exit" and torch_is("<2.6"):
        pytest.skip("this harness cannot expect an exit code")
    test = named(adopted, name)
    assert test.phases == [("setup", "passed"), ("call", "passed"), ("teardown", "passed")], test
    assert (test.text, test.kind, test.rank) == ("", None, None)
    # Left to its own harness, it would pass too.
    assert ("cudarepro_adopted" in test.properties) == is_adopted


@pytest.mark.parametrize(
    "name, outcome, kind, rank, text",
    [
        ("test_exit_with_the_code_of_a_skip", "skipped", None, None, "small world size"),
        ("test_destructor", "failed", "crash", 1, "SIGABRT"),
        ("test_wrong", "failed", "wrong-result", 2, "self.assertNotEqual(self.rank, 2)"),
        ("test_crashes", "failed", "crash", 1, "SIGSEGV"),
        ("test_hangs", "failed", "hang", 1, "ranks 0, 2" + " wait in" * torch_is(">=2.9")),
        ("test_skipping_decorator", "skipped", None, None, "at least 8"),
        ("test_skipping_exit", "skipped", None, None, "small world size"),
        ("test_skip_covers_no_failure", "failed", "wrong-result", 2, "assert self.rank == 1"),
        ("test_other_exit", "failed", None, None, "exit with 7; it exited with 8"),
        ("test_skip_covers_no_exit", "failed", None, None, "exit with 7; it exited with 8"),
        ("test_never_reached", "failed", None, None, "body never ran"),
        ("test_no_processes", "failed", None, None, "body never ran"),
        ("test_own_way", "skipped", None, None, "left to its own harness"),
        ("test_wrong_at_second_size", "failed", "wrong-result", 1, "assert dist.get_rank() == 0"),
        ("test_pooled_skip", "skipped", None, None, "not today"),
        ("test_too_few_devices", "skipped", None, None, "needs 4 devices"),
    ],
)
def test_failures_and_skips_keep_their_meaning(adopted, name, outcome, kind, rank, text):
    if name in ("test_other_exit", "test_skip_covers_no_exit") and torch_is("<2.6"):
        pytest.skip("this harness cannot expect an exit code")
    test = named(adopted, name)
    assert (test.outcome, test.kind, test.rank) == (outcome, kind, rank), test.text
    assert text in test.text


@pytest.mark.parametrize("name", ["test_wrong", "test_crashes", "test_hangs"])
def test_the_headline_has_the_users_line(adopted, name):
    lines = enumerate(adopted.lines("test_it.py"), 1)
    number = next(number for number, line in lines if line.endswith(f"# {name}"))
    assert re.search(rf"(?m)^rank \d: .* in test_it.py:{number}$", named(adopted, name).text)


def test_a_body_that_never_ran_fails(adopted):
    test = named(adopted, "test_never_called")
    assert test.outcome == "failed"
    assert "body never ran" in test.text


def test_output_is_kept(adopted):
    assert "hello from 2" in named(adopted, "test_passes").output


def test_an_unknown_shape_is_mentioned_once(adopted):
    assert len(re.findall("left tests of .* has its own _start_processes", adopted.output)) == 1


def test_the_run_counts_what_it_has_adopted(adopted):
    count = sum("cudarepro_adopted" in test.properties for test in adopted.tests.values())
    assert count == len(adopted.tests) - 3
    assert f"{count} adopted, 2 left to their own harness, 1 other test left" in adopted.output


def test_every_size_and_fixture_gets_its_ranks(adopted):
    assert sorted(adopted.lines("of_sizes")) == ["0/1", "0/2", "1/2"]
    assert sorted(adopted.lines("of_fixture")) == ["0/3", "1/3", "2/3"]


@has_lasting_ranks
def test_with_comms(adopted):
    assert named(adopted, "test_dtensor").outcome == "passed", adopted.output


@has_lasting_ranks
def test_lasting_ranks_are_replaced_after_a_failure(adopted):
    tests = [named(adopted, f"TestLasting::test_lasting_{number}") for number in range(1, 5)]
    assert [test.outcome for test in tests] == ["skipped", "passed", "failed", "passed"]
    first, second, last = adopted.lines("pids")
    assert (tests[2].rank, first) == (1, second) and last != first


@has_lasting_ranks
def test_a_lasting_test_passes_only_if_its_own_body_returns(adopted):
    derived, exits, hollow = (
        named(adopted, name)
        for name in ("TestDerived::test_lasting_4", "test_exits", "test_hollow")
    )
    assert (derived.kind, derived.rank, exits.outcome, exits.rank) == (
        "wrong-result",
        0,
        "failed",
        1,
    )
    assert hollow.outcome == "failed" and "body never ran" in hollow.text


@has_lasting_ranks
def test_a_skipped_last_test_hides_no_fault_at_the_end_of_lasting_ranks(adopted):
    test = named(adopted, "test_skipped_at_the_end")
    assert (test.phases[-1], test.kind) == (("teardown", "failed"), "crash")


@pytest.mark.skipif(not torch_is("==2.13"), reason="the outcome is that version's own")
def test_a_lasting_worker_cannot_skip_by_an_exception(adopted):
    assert named(adopted, "test_skips").outcome == "failed"


def test_each_repeat_has_its_own_set_up(project):
    project.write(
        f"""{BASE}
class TestIt(Base):
    def setUp(self):
        os.environ["FOLDER"] = str(len(list(Path().glob("folder*"))))
        Path("folder" + os.environ["FOLDER"]).mkdir()
        super().setUp()

    def test_it(self):
        Path("folder" + os.environ["FOLDER"], str(self.rank)).mkdir()
        self.assertNotEqual((os.environ["FOLDER"], self.rank), ("1", 1))
"""
    )
    test = project.run("--adopt-ranks", "--repro-repeat=3")["TestIt::test_it"]
    assert (test.outcome, test.rank, test.properties["cudarepro_rate"]) == ("failed", 1, "1/3")
    assert len(list(project.folder.glob("folder?/?"))) == 6


@beside("pytest_cov")
def test_lines_of_an_adopted_rank_are_covered(project):
    project.write("def used():\n    return 1\n", "library/code.py", "")
    project.write(f"""{BASE}
from library import code

class TestIt(Base):
    def test_it(self):
        code.used()
""")
    run = project.run("--adopt-ranks", "--cov=library", plugins=["pytest_cov"])
    assert re.search(r"code.py +2 +0 +100%", run.output), run.output


def test_the_sanitizer_checks_adopted_ranks(project):
    project.write(
        f"""{BASE}
class TestIt(Base):
    def test_it(self):
        if self.rank == 1:
            Path(os.environ["SANITIZER_FINDINGS"]).write_text({overrun(4)!r})
"""
    )
    env = {"CUDAREPRO_SANITIZER": install(project.folder / "tool")}
    test = project.run("--adopt-ranks", "--sanitize=memcheck", env=env)["TestIt::test_it"]
    assert (test.outcome, test.kind, test.rank) == ("failed", "sanitizer-finding", 1), test.text


@beside("pytest_timeout")
def test_pytest_timeout_limits_the_parent_and_the_ranks(project):
    project.write(
        f"""{BASE}
class TestIt(Base):
    def tearDown(self):
        time.sleep(60 * (self._testMethodName == "test_in_the_parent"))

    def test_in_a_rank(self):
        time.sleep(60 * self.rank)

    def test_in_the_parent(self):
        pass
"""
    )
    run = project.run("--adopt-ranks", "--timeout=3", plugins=["timeout"])
    assert (run["TestIt::test_in_a_rank"].kind, run["TestIt::test_in_a_rank"].rank) == ("hang", 1)
    assert "Timeout" in run["TestIt::test_in_the_parent"].text


def test_workers_do_not_pass_on_the_variables_of_the_ranks_option(project):
    project.write(
        f"{BASE}\nclass TestIt(Base):\n    def test_it(self): assert 'RANK' not in os.environ"
    )
    project.run("--adopt-ranks", "--ranks=3", "--ranks-backend=gloo", "-n1").assert_all_passed(1)
