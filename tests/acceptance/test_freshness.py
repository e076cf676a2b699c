"""A forked rank is as good as a fresh interpreter: its environment, its CUDA, its threads."""

import pytest
from harness import TWO_HASH_SEEDS, source

pytestmark = pytest.mark.slow

ENV_OF_SHARED_RUN = {"INHERITED": "yes", **TWO_HASH_SEEDS}


@source("""
    AT_IMPORT = {name: os.environ.get(name) for name in ("SHARED", "OWN", "INHERITED", "NCCL_X")}

    @pytest.mark.ranks(
        2,
        backend="gloo",
        env={"SHARED": "a", "OWN": "b", "NCCL_X": "1", "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
        rank_env={1: {"OWN": "c", "INHERITED": None, "NCCL_X": "2"}},
    )
    def test_set(process_group):
        expected = [["a", "b", "yes", "1"], ["a", "c", None, "2"]][process_group.rank]
        assert list(AT_IMPORT.values()) == expected
        assert torch.get_num_threads() == 1 and not sys.flags.hash_randomization
        os.environ["LEAK"] = "1"

    @pytest.fixture
    def seen_by_fixture():
        return [os.environ[name] for name in ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")]

    @pytest.mark.ranks(2, backend="gloo")
    def test_next(seen_by_fixture):
        assert list(AT_IMPORT.values()) == [None, None, "yes", None]
        assert seen_by_fixture[:2] == ["2", "127.0.0.1"] and "LEAK" not in os.environ

    def test_launch_blocking(launch_blocking):
        assert b"CUDA_LAUNCH_BLOCKING=1" in Path("/proc/self/environ").read_bytes()

    def test_parent():
        assert not {"SHARED", "LEAK", "RANK", "CUDA_LAUNCH_BLOCKING"} & set(os.environ)
""")
def test_variables_are_in_force_from_the_start_and_do_not_leak(run):
    run.assert_all_passed(4)


UNSHARED = {
    "starts threads": (
        "torch.set_num_threads(2); torch.ones(2000, 2000).exp_()",
        "torch.ones(2000, 2000).exp_()",
    ),
    "leaves a file": ("FILE = open(__file__)", "assert FILE.readline().startswith('import')"),
}
TWO_TESTS = """{}
@pytest.mark.ranks(2, backend="gloo", timeout=60)
@pytest.mark.parametrize("again", range(2))
def test_it(again): {}
"""


@pytest.mark.parametrize(
    "notice",
    [pytest.param(n, marks=source(TWO_TESTS.format(*code))) for n, code in UNSHARED.items()],
)
def test_a_module_that_forks_could_not_share_takes_the_plain_path(run, notice):
    run.assert_all_passed(2)
    assert run.output.count(notice) == 1


@source("""
    import random
    with open("imports", "a") as file:
        print(os.getpid(), file=file)
    torch.manual_seed(3)
    random.seed(3)

    @pytest.mark.ranks(2, backend="gloo")
    @pytest.mark.parametrize("number", range(5))
    def test_it(number):
        assert torch.initial_seed() == 3 and random.random() == random.Random(3).random()
""")
def test_the_fast_path_imports_a_module_once_for_each_rank_and_keeps_its_seed(run):
    run.assert_all_passed(5)
    assert len(run.lines("imports")) == 3  # the parent's, and each collector's


def test_a_preloaded_module_is_imported_once(project):
    project.write("with open('imports', 'a') as file: print(1, file=file)", "heavy.py")
    for name in "ab":
        test = f"@pytest.mark.cuda_isolated\ndef test_{name}(): import heavy"
        project.write(test, f"test_{name}.py")
    project.run("-o", "cudarepro_preload=heavy").assert_all_passed(2)
    assert project.lines("imports") == ["1"]


@pytest.mark.thorough
def test_few_templates_live_at_once(project):
    project.write("""
        @pytest.mark.parametrize("n", [
            pytest.param(n, marks=pytest.mark.cuda_isolated(env={"N": str(n)})) for n in range(5)
        ])
        def test_it(n):
            assert os.environ["N"] == str(n)

        def test_count():
            assert len(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()) == 4
    """).run().assert_all_passed(6)


def test_a_module_runs_again_after_its_collectors_have_made_room(project):
    """Those in huge pages are ended when others move theirs."""
    many = """
        STATE = []

        @pytest.mark.cuda_isolated
        @pytest.mark.parametrize("number", range(10))
        def test_{}(number):
            STATE.append(number)
            assert STATE == [number]
    """
    project.write(many.format("a"), "test_a.py").write(many.format("b"), "test_b.py")
    last_goes_last = "def pytest_collection_modifyitems(items): items.append(items.pop(9))"
    project.write(last_goes_last, "conftest.py").run().assert_all_passed(20)
