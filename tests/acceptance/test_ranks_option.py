"""`--ranks`, on a suite that was written for `torchrun -m pytest`."""

import pytest
from harness import thorough

pytestmark = pytest.mark.slow

CONFTEST = """
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

@pytest.fixture(scope="session")
def group():
    if not dist.is_initialized():
        dist.init_process_group("gloo")
"""
TESTS = """
from conftest import RANK, WORLD

def total():
    dist.all_reduce(value := torch.tensor(RANK + 1))
    return value

def note(name):
    if RANK == 0:
        Path(name).write_text(str(os.getpid()))

def test_session_fixture(group):
    note("first")
    assert total() == 3 and dist.get_rank() == RANK

def test_on_first_use():
    note("second")
    if not dist.is_initialized():
        dist.init_process_group("gloo", rank=RANK, world_size=WORLD)
    assert total() == 3

def test_crashes(group):
    if RANK == 1:
        ctypes.string_at(0)
    total()

def test_hangs(group):
    time.sleep(60 * RANK)
    total()

@pytest.mark.parametrize("peer", range(WORLD))
def test_wrong_on_one_rank(group, peer):
    assert (RANK, peer) != (1, 1)

@pytest.mark.skipif(WORLD < 4, reason="needs four")
def test_skipped():
    assert False

@pytest.mark.ranks(3, backend="gloo")
def test_own_marker(process_group):
    assert WORLD == 3
"""
OUTCOMES = {
    "test_session_fixture": ("passed", None, None),
    "test_on_first_use": ("passed", None, None),
    "test_crashes": ("failed", "crash", 1),
    "test_hangs": ("failed", "hang", 1),
    "test_wrong_on_one_rank[0]": ("passed", None, None),
    "test_wrong_on_one_rank[1]": ("failed", "wrong-result", 1),
    "test_skipped": ("skipped", None, None),
    "test_own_marker": ("passed", None, None),
}
INI = "[pytest]\ncudarepro_ranks = 2\ncudarepro_ranks_backend = gloo\ncudarepro_ranks_reuse = true"


@pytest.mark.parametrize("reuse", [False, thorough(True)])
def test_each_test_has_one_outcome(project, reuse):
    project.write(CONFTEST, "conftest.py").write(TESTS)
    if reuse:
        project.write(INI, "pytest.ini")
    flags = () if reuse else ("--ranks=2", "--ranks-backend=gloo")
    run = project.run(*flags, "-ocudarepro_timeout=3")
    found = {name: (test.outcome, test.kind, test.rank) for name, test in run.tests.items()}
    assert found == OUTCOMES, run.output
    assert (project.lines("first") == project.lines("second")) == reuse


def test_nccl_is_the_default(project):
    run = project.write("def test_it(): pass").run("--ranks=2", env={"CUDA_VISIBLE_DEVICES": ""})
    assert run["test_it"].outcome == "skipped"
    assert "2 GPUs" in run["test_it"].text


@pytest.mark.parametrize("name", ["conftest.py", thorough("test_it.py")])
def test_a_group_made_on_import_fails_at_once(project, name):
    project.write("def test_it(): pass").write("dist.init_process_group('gloo')", name)
    run = project.run("--ranks=2", "--ranks-backend=gloo")
    assert run.status not in (0, 1)
    assert "make the group in a fixture" in run.output


@pytest.mark.parametrize("value", ["0", "65", "two"])
def test_a_wrong_number_is_refused(project, value):
    run = project.write("def test_it(): pass").run(f"--ranks={value}")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "from 1 to 64" in run.output


def test_a_projects_own_option_wins(project):
    project.write("def pytest_addoption(parser): parser.addoption('--ranks')", "conftest.py")
    project.write(
        """
        def test_it(request):
            assert request.config.getoption("--ranks") == "own"
            assert os.environ["WORLD_SIZE"] == "2"
        """
    )
    project.run("--ranks=own", "--cudarepro-ranks=2", "--ranks-backend=gloo").assert_all_passed(1)


def test_what_only_other_ranks_collect_is_run(project):
    project.write("""
        RANK = int(os.environ["RANK"])

        def test_everywhere(): pass

        if RANK == 0:
            def test_first_stage(): pass
        else:
            class TestLastStage:
                def test_fails(self): assert False
                def test_passes(self): Path("ran").touch()
                def test_deselected(self): assert False

            @pytest.mark.cuda_isolated
            def test_with_a_marker(): pass

        @pytest.mark.parametrize("layer", range(1 + RANK))
        def test_layers(layer): assert layer == 0

        @pytest.mark.parametrize("device", [f"cpu{RANK}"])
        def test_other_id(device): pass
    """)
    project.write(
        """
        if os.environ["RANK"] == "0":
            pytest.skip("not here", allow_module_level=True)

        def test_in_a_skipped_module(): assert False
        """,
        "test_skipped.py",
    )
    project.write('assert os.environ["RANK"] == "0", "broken here"', "test_broken.py")
    run = project.run("--ranks=2", "--ranks-backend=gloo", "-k", "not deselected")
    assert {name: (test.outcome, test.rank) for name, test in run.tests.items()} == {
        "test_everywhere": ("passed", None),
        "test_first_stage": ("skipped", None),
        "TestLastStage::test_fails": ("failed", 1),
        "TestLastStage::test_passes": ("skipped", None),
        "test_with_a_marker": ("error", None),
        "test_layers[0]": ("passed", None),
        "test_layers[1]": ("failed", 1),
        "test_other_id[cpu0]": ("error", 1),
        "test_other_id[cpu1]": ("error", 0),
        "test_in_a_skipped_module": ("failed", 1),
        "collection": ("error", None),
    }, run.output
    assert (project.folder / "ran").exists() and "broken here" in run["collection"].text


def test_a_test_that_some_ranks_lack_costs_no_other_its_failure(project):
    project.write(CONFTEST, "conftest.py").write("""
        from conftest import RANK

        def test_everywhere(group): assert RANK == 0 or Path("fixed").exists()

        if RANK == 0:
            def test_needs_its_peer(group): assert False
        else:
            class TestLastStage:
                @pytest.mark.parametrize("layer", [1])
                def test_fails(self, layer): assert False
    """)
    options = "--ranks=2", "--ranks-backend=gloo", "--ranks-reuse"
    named = "test_it.py::test_everywhere", "test_it.py::test_needs_its_peer"
    run = project.run(*options, *named)
    assert run.outcomes == {"test_everywhere": "failed", "test_needs_its_peer": "error"}
    assert "waits for rank 1" in run["test_needs_its_peer"].text
    project.run(*options)
    (project.folder / "fixed").touch()
    assert project.run(*options, "--lf").outcomes["TestLastStage::test_fails[1]"] == "failed"
