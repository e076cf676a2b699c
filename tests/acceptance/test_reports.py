"""Reports of many ranks, native frames, and pytest's options for live output."""

import re
from pathlib import Path

import pytest
from harness import source, torch_is

SOURCE = """
import threading
from torch.distributed.device_mesh import init_device_mesh

pytestmark = pytest.mark.ranks(8, backend="gloo", timeout=60)
alone = pytest.mark.ranks(1, backend="gloo", timeout=60)

def test_all_fail(process_group):
    print("the same everywhere")
    assert process_group.rank < 0

def test_one_raises(process_group):
    print("I am", process_group.rank)
    if process_group.rank == 5:
        raise KeyError
    dist.barrier()

@pytest.mark.ranks(8, backend="gloo", timeout=4)
def test_one_differs(process_group):
    if process_group.rank == 5:
        dist.broadcast(torch.ones(1), 0)
    dist.all_reduce(torch.ones(1))

@pytest.mark.ranks(4, backend="gloo", timeout=4)
def test_mesh(process_group):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    dist.all_reduce(torch.ones(1), group=mesh.get_group("dp" if process_group.rank == 3 else "tp"))
    dist.barrier()

@alone
def test_native():
    torch._C._crash_if_aten_asan(1 << 30)

@alone
def test_crash_while_another_thread_keeps_the_gil():
    libc, thread = ctypes.PyDLL(None), ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, libc.strlen, None)
    libc.pthread_join(thread, None)

@alone
def test_a_storage_among_the_arguments():
    def send(typed, untyped):
        raise KeyError
    send(torch.ones(1 << 24)._typed_storage(), torch.ones(1 << 24).untyped_storage())

@alone
def test_stack_overflow():
    sys.modules["faulthandler"]._stack_overflow()

@alone
def test_a_fork_crashes():
    signal.signal(signal.SIGABRT, lambda *_: os._exit(7))
    for action, status in ((lambda: ctypes.string_at(0), -11), (lambda: signal.raise_signal(6), 7)):
        if (pid := os.fork()) == 0:
            action()
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status

@pytest.mark.ranks(2, backend="gloo", timeout=1)
def test_threads():
    threading.Thread(target=lambda: time.sleep(60), daemon=True).start()
    time.sleep(60)
"""
pytestmark = source(SOURCE)


def line_of(code):
    return 5 + next(number for number, line in enumerate(SOURCE.split("\n"), 1) if code in line)


def test_all_ranks_fail(run):
    test = run["test_all_fail"]
    assert f"all ranks: wrong-result in test_it.py:{line_of('rank < 0')}" in test.text
    assert test.text.count("\n  also ranks 1-7: ") == 1 and "then" not in test.text
    assert test.output == "Captured stdout call (ranks 0-7)\nthe same everywhere\n"


def test_one_rank_raises(run):
    test = run["test_one_raises"]
    assert re.findall("stack of (.*) \\(", test.text) == ["ranks 0-4, 6, 7"]
    assert re.findall(r"I am (\d)", test.output) == ["5", "0"]
    whole = Path(re.search(r"The whole report is in (.*), beside", test.text)[1]).read_text()
    assert re.findall(r"(?m)^I am (\d)", whole) == list("01234567") and "KeyError" in whole


def test_the_rank_that_differs_is_in_the_headline(run):
    headline = f"rank 5: hang (timeout after 4 s) in test_it.py:{line_of('broadcast')}, which"
    assert run["test_one_differs"].text.startswith(headline)


@pytest.mark.skipif(not torch_is(">=2.6"), reason="an older mesh does not name its groups")
def test_a_hang_names_its_groups(run):
    line = "mesh_tp [2, 3]: rank 2 waits in all_reduce #1; rank 3 is in mesh_dp [1, 3]"
    assert line in run["test_mesh"].text.splitlines()


def test_a_large_storage_is_not_printed_for_minutes(run):
    test = run["test_a_storage_among_the_arguments"]
    assert test.kind == "exception" and test.text.count("Storage of 67108864 bytes on cpu>") == 2


def test_a_crash_shows_native_frames(run):
    python, _, native = run["test_native"].text.partition("native frames")
    assert "torch._C._crash_if_aten_asan" in python
    assert "at::_crash_if_asan(int) in libtorch_cpu.so\nCUDAREPRO_SEED" in native


@pytest.mark.parametrize(
    "name", ["test_crash_while_another_thread_keeps_the_gil", "test_stack_overflow"]
)
def test_taking_them_never_changes_a_crash(run, name):
    assert run[name].text.startswith("rank 0: crash (SIGSEGV) in test_it.py:")


def test_a_crash_of_the_tests_own_fork_is_not_the_ranks(run):
    assert run["test_a_fork_crashes"].outcome == "passed"


def test_the_threads_of_the_test_are_shown_and_none_of_ours(run):
    assert re.findall("stack of (.*) \\(", run["test_threads"].text) == [
        "ranks 0, 1",
        "ranks 0, 1, another thread",
    ]


@pytest.mark.slow
def test_a_failure_of_64_ranks_fits_two_screens(project):
    run = project.write("""
        @pytest.mark.ranks(64, backend="gloo")
        def test_it(process_group):
            for step in range(200):
                print("step", step, chr(65 + process_group.rank))
            dist.barrier()
            assert process_group.rank != 37
            dist.barrier()
    """).run("-ocudarepro_startup_timeout=600")
    assert run["test_it"].rank == 37 and len(run.output.splitlines()) < 100, run


LOGGING = """
import logging, unittest

@pytest.mark.ranks(2, backend="gloo", timeout=60)
def test_logs(tmp_path):
    logging.getLogger("train").warning("step %d\\nof 100%%", 1)
    logging.getLogger("train").debug("too quiet")
    while not Path("seen").exists():
        time.sleep(0.05)

@pytest.mark.ranks(2, backend="gloo")
def test_crashes():
    logging.getLogger("train").warning("last words")
    os.abort()

@pytest.mark.ranks(3, backend="gloo")
class Case(unittest.TestCase):
    def test_subtests(self):
        for i in range(3):
            with self.subTest(i=i):
                self.assertGreaterEqual(int(os.environ["RANK"]), i)
"""


@pytest.fixture(scope="module")
def logged(new_project):
    project = new_project().write(LOGGING)
    options = "-olog_cli=true", "--log-file=run.log", "--log-format=%(message)s", "--setup-show"
    process, live = project.start(*options, bufsize=0), ""
    while "[rank 0] of 100%" not in live or "[rank 1] of 100%" not in live:
        live += (line := process.stdout.readline().decode())
        assert line, live
    (project.folder / "seen").touch()
    return live, project.finish(process)


def test_live_logs_and_fixtures_come_while_the_test_runs(logged):
    live, run = logged
    assert "live log call" in live and "too quiet" not in live
    for rank in (0, 1):
        assert f"[rank {rank}] step 1\n[rank {rank}] of 100%" in live
        assert re.search(rf"\[rank {rank}] +SETUP +F tmp_path ", live)
        assert re.search(rf"\[rank {rank}] +test_it.py::test_logs \(fixtures used", live)
        assert re.search(rf"\[rank {rank}] +TEARDOWN F tmp_path", run.output)


def test_the_log_file_has_every_rank_up_to_its_crash(logged):
    texts = ("step 1", "of 100%", "last words")
    expected = [f"[rank {rank}] {text}" for rank in (0, 1) for text in texts]
    assert sorted(logged[1].lines("run.log")) == sorted(expected)


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest's own subtests")
def test_a_failed_subtest_is_shown_once_with_its_ranks(logged):
    summary = logged[1].output.partition("short test summary")[2]
    assert re.findall(r"SUBFAILED(.*) test_it", summary) == ["[rank 0] (i=1)", "[ranks 0, 1] (i=2)"]
