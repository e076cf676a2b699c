"""A rank ends as Python would, for all that the user's code has made."""

import os
import shutil
import signal
import subprocess

import pytest
from harness import source, thorough, wait_until

pytestmark = pytest.mark.slow

ABORTING = {
    "module": "KEPT.append(Aborts())",
    "torch": "torch.kept = Aborts()",
    "full_collection": "KEPT.append(Aborts()); gc.collect()",
    "generator": "KEPT.append(aborts_when_closed()); next(KEPT[0])",
    "weak_reference": "KEPT.append(set()); os.kept = weakref.ref(KEPT[0], abort_on)",
    "native_handler": "libc.__cxa_atexit(libc['abort'], None, None); vars(libc).clear()",
    "interpreters_handler": "ctypes.pythonapi.Py_AtExit(libc.abort)",
    "thread": "threading.Timer(2.2, os.abort).start()",
}
FAULTS = """
import gc, threading, weakref

pytestmark = pytest.mark.cuda_isolated
KEPT, libc = [], ctypes.CDLL(None)

class Aborts:
    def __del__(self, abort=os.abort):
        abort()

def aborts_when_closed(abort=os.abort):
    try:
        yield
    finally:
        abort()

def abort_on(_, abort=os.abort):
    abort()
"""
LIBRARY = """
#include <stdlib.h>
__attribute__((destructor)) static void end(void) { if (getenv("MUST_ABORT")) abort(); }
"""
STOPPED_BY_A_CONFTEST = """
import threading

def start(stop):
    threading.Thread(target=stop.wait).start()

AT_FINISH, AT_UNCONFIGURE, AT_CLEANUP = (threading.Event() for _ in range(3))

def pytest_configure(config):
    start(AT_UNCONFIGURE)
    start(AT_CLEANUP)
    config.add_cleanup(AT_CLEANUP.set)

def pytest_sessionfinish():
    AT_FINISH.set()

def pytest_unconfigure():
    AT_UNCONFIGURE.set()
"""
WITH_A_FIXTURE = """
RANK = os.environ.get("RANK")

@pytest.fixture(scope="session")
def file():
    Path(f"made{RANK}").touch()
    yield
    Path(f"made{RANK}").rename(f"removed{RANK}")

@pytest.mark.ranks(3, backend="gloo")
"""


@source(FAULTS + "".join(f"def test_{name}(): {body}\n" for name, body in ABORTING.items()))
def test_a_fault_at_the_end_is_the_tests(run):
    found = {name: (test.outcome, test.kind) for name, test in run.tests.items()}
    assert found == {f"test_{name}": ("error", "crash") for name in ABORTING}, run.output
    assert "as the rank ended" in run["test_module"].text


@source("""
    class Aborts:
        def __del__(self, abort=os.abort):
            abort()

    KEPT = Aborts() if os.environ.get("RANK") == "1" else None

    @pytest.mark.ranks(2, backend="gloo")
    @pytest.mark.xfail
    def test_it():
        assert False
""")
def test_what_was_made_on_import_is_destroyed_also_after_an_xfail(run):
    assert (run["test_it"].phases[-1], run["test_it"].rank) == (("teardown", "failed"), 1)


@source("""
    import multiprocessing, threading
    from concurrent.futures import ThreadPoolExecutor

    pytestmark = pytest.mark.cuda_isolated(timeout=60)
    KEPT = []

    def write_later(name):
        time.sleep(0.2)
        Path(name).write_text("done")

    def test_file():
        KEPT.append(open("by_a_file", "w"))
        KEPT[0].write("done")

    def test_thread():
        threading.Thread(target=write_later, args=["by_a_thread"]).start()

    def test_executor():
        KEPT.append(ThreadPoolExecutor())
        KEPT[0].submit(write_later, "by_an_executor")

    def test_process():
        multiprocessing.get_context("fork").Process(None, write_later, args=["by_a_child"]).start()

    def test_daemon():
        threading.Thread(target=threading.Event().wait, daemon=True).start()

    def test_store():
        KEPT.append(dist.FileStore("of_a_store", 1))
        KEPT[0].set("key", "value")

    def test_group():
        dist.init_process_group("gloo", store=dist.FileStore("of_a_group", 1), rank=0, world_size=1)
""")
def test_the_work_that_is_left_is_done(run):
    run.assert_all_passed(7)
    for name in ("by_a_file", "by_a_thread", "by_an_executor", "by_a_child"):
        assert run.lines(name) == ["done"]
    assert not (run.folder / "of_a_store").exists() and not (run.folder / "of_a_group").exists()


@source("""
    import gc, weakref

    pytestmark = pytest.mark.cuda_isolated
    MODELS = [torch.nn.Identity()]
    MODELS[0].hook = MODELS[0].forward
    LEAKED = torch.ones(12345)

    def test_collect():
        model = weakref.ref(MODELS.pop())
        gc.collect()
        assert model() is None

    def test_automatic_collection():
        model, kept = weakref.ref(MODELS.pop()), []
        while model() and len(kept) < 10**7:
            kept.append([])
        assert model() is None

    def test_get_objects():
        assert any(each is LEAKED for each in gc.get_objects())

    def test_get_referrers():
        assert gc.get_referrers(MODELS) == [globals()]
""")
def test_the_garbage_collector_sees_what_was_made_on_import(run):
    run.assert_all_passed(4)


@source("""
    from gc import get_objects

    KEPT = [[]]

    @pytest.mark.cuda_isolated
    def test_it():
        assert any(each is KEPT for each in get_objects())
""")
def test_so_does_a_function_that_was_taken_from_it_on_import(run):
    run.assert_all_passed()


@source("""
from hypothesis import given, seed, strategies as st
from pytest_cudarepro._util.unpatched import gc

@pytest.mark.cuda_isolated
@seed(0)
@given(n=st.just(1))
def test_seeded(n):
    assert gc.get_freeze_count()
""")
def test_a_sweep_with_a_seed_leaves_the_imports_frozen(run):
    assert run.outcomes == {"test_seeded": "passed"}


@source("""
    import threading

    @pytest.mark.cuda_isolated(timeout=2)
    def test_it():
        threading.Thread(target=lambda: threading.Event().wait()).start()
""")
def test_a_thread_that_never_ends_is_a_hang(run):
    assert (run["test_it"].outcome, run["test_it"].kind) == ("error", "hang")
    assert "in test_it.py:" in run["test_it"].text


@pytest.mark.parametrize("on_start", [True, thorough(False)])
def test_a_conftest_may_stop_threads_at_the_end_of_the_session(project, on_start):
    hook = "pytest_configure" if on_start else "never_called"
    project.write(STOPPED_BY_A_CONFTEST.replace("pytest_configure", hook), "conftest.py")
    project.write("""
        import conftest

        @pytest.mark.cuda_isolated(timeout=20)
        def test_it():
            conftest.start(conftest.AT_FINISH)
    """).run().assert_all_passed(1)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("is_preloaded", [False, thorough(True)])
def test_the_destructor_of_a_library_runs(project, is_preloaded):
    project.write(LIBRARY, "library.c").write("""
        ctypes.CDLL("./library.so")

        @pytest.mark.cuda_isolated
        @pytest.mark.parametrize("aborts", [False, True])
        def test_it(aborts):
            if aborts:
                os.environ["MUST_ABORT"] = "1"
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "-olibrary.so", "library.c"], cwd=project.folder)
    run = project.run(env={"LD_PRELOAD": project.folder / "library.so"} if is_preloaded else {})
    assert run.outcomes == {"test_it[False]": "passed", "test_it[True]": "error"}


@pytest.mark.parametrize("fast_path", [True, thorough(False)])
def test_only_the_fast_path_skips_what_came_before_torch(project, fast_path):
    project.write(
        """
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc.__cxa_atexit(libc.unlink, ctypes.c_void_p(libc.strdup(b"skipped")), None)
        """,
        "early/sitecustomize.py",
        "import ctypes\n",
    )
    project.write("""
        @pytest.mark.cuda_isolated
        def test_it():
            Path("skipped").touch()

        def test_afterwards(request):
            assert Path("skipped").exists() == request.config.getini("cudarepro_fast_path")
    """)
    paths = f"{project.folder / 'early'}{os.pathsep}{project.environ()['PYTHONPATH']}"
    run = project.run(f"-ocudarepro_fast_path={fast_path}", env={"PYTHONPATH": paths})
    run.assert_all_passed(2)


@pytest.mark.thorough
def test_a_conftest_may_stop_a_daemon_that_is_busy_in_torch(project):
    project.write(
        """
        import threading

        def work():
            while not STOP.is_set():
                torch.ones(300, 300) @ torch.ones(300, 300)

        STOP, THREAD = threading.Event(), threading.Thread(target=work, daemon=True)

        def pytest_configure():
            THREAD.start()

        def pytest_sessionfinish():
            STOP.set()
            THREAD.join()
        """,
        "conftest.py",
    ).write("@pytest.mark.cuda_isolated\ndef test_it(): pass").run().assert_all_passed(1)


def test_what_python_stops_by_itself_needs_no_closing_hook(project):
    project.write("def pytest_sessionfinish(): Path('finished').touch()", "conftest.py")
    project.write("""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        KEPT = []

        @pytest.mark.cuda_isolated
        def test_it():
            KEPT.extend([multiprocessing.Manager(), ProcessPoolExecutor(1)])
            assert KEPT[1].submit(abs, -1).result() == 1

        def test_afterwards():
            assert not Path("finished").exists()
    """).run().assert_all_passed(2)


def test_no_wrapper_of_pytests_loop_resumes_in_a_rank(project):
    project.write(
        """
        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtestloop():
            yield
            with open("reports", "a") as file:
                print("written", file=file)
        """,
        "conftest.py",
    ).write("@pytest.mark.cuda_isolated\ndef test_it(): pass")
    project.run("-ocudarepro_fast_path=false").assert_all_passed(1)
    assert project.lines("reports") == ["written"]


def test_pytest_exit_tears_down_every_rank(project):
    project.write(f"""{WITH_A_FIXTURE}def test_it(file, process_group):
    dist.barrier()
    if RANK == "0":
        time.sleep(0.3)
        pytest.exit("enough")
    time.sleep(60 * (RANK == "1"))
""").run()
    assert len(list(project.folder.glob("removed?"))) == 3


def test_ctrl_c_tears_down_within_a_limit(project):
    process = project.write(f"""
@pytest.fixture
def stuck():
    yield
    time.sleep(600 * (RANK == "2"))
{WITH_A_FIXTURE}def test_it(file, stuck):
    Path(f"busy{{RANK}}").touch()
    time.sleep(600)
""").start()
    wait_until(lambda: len(list(project.folder.glob("busy?"))) == 3)
    os.killpg(process.pid, signal.SIGINT)
    assert project.finish(process, 60).status == pytest.ExitCode.INTERRUPTED
    assert {path.name for path in project.folder.glob("removed?")} == {"removed0", "removed1"}
