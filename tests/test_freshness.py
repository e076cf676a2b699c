"""A forked rank is as good as a fresh interpreter: its environment, its CUDA, its threads."""

import pytest


def test_variables_are_in_force_from_the_start_and_do_not_leak(project):
    project.write("""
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
    project.run(env={"INHERITED": "yes"}).assert_all_passed(4)


@pytest.mark.parametrize(
    ("on_import", "check", "notice"),
    [
        (
            "torch.set_num_threads(2); torch.ones(2000, 2000).exp_()",
            "torch.ones(2000, 2000).exp_()",
            "starts threads",
        ),
        ("FILE = open(__file__)", "assert FILE.readline().startswith('import')", "leaves a file"),
        (
            "STARTED_IN = os.getpid(); torch.cuda.is_initialized = lambda: True\n"
            "torch.cuda.synchronize = lambda *_: None",
            "assert STARTED_IN == os.getpid()",
            "use the gpu marker in place of torch.cuda.is_available()",
        ),
    ],
    ids=["threads", "file", "cuda"],
)
def test_a_module_that_forks_could_not_share_takes_the_plain_path(
    project, on_import, check, notice
):
    test = f"@pytest.mark.ranks(2, backend='gloo', timeout=60)\ndef test_N(): {check}\n"
    run = project.write(f"{on_import}\n{test.replace('_N', '_a')}{test.replace('_N', '_b')}").run()
    run.assert_all_passed(2)
    assert run.output.count(notice) == 1


def test_the_fast_path_imports_a_module_once_and_keeps_its_seed(project):
    project.write("""
        import random
        with open("imports", "a") as file:
            print(os.getpid(), file=file)
        torch.manual_seed(3)
        random.seed(3)

        @pytest.mark.ranks(2, backend="gloo")
        @pytest.mark.parametrize("number", range(5))
        def test_it(number):
            assert torch.initial_seed() == 3 and random.random() == random.Random(3).random()
    """).run().assert_all_passed(5)
    assert len(project.lines("imports")) == 2  # the parent's and the collector's


def test_a_preloaded_module_is_imported_once(project):
    project.write("with open('imports', 'a') as file: print(1, file=file)", "heavy.py")
    for name in "ab":
        test = f"@pytest.mark.cuda_isolated\ndef test_{name}(): import heavy"
        project.write(test, f"test_{name}.py")
    project.run("-o", "cudarepro_preload=heavy").assert_all_passed(2)
    assert project.lines("imports") == ["1"]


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
