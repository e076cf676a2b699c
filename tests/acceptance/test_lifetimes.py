"""Templates that die, a parent that is killed, and what the parent holds on to."""

import ctypes
import os
import signal

import pytest
from harness import source, thorough, wait_until
from machines import ONE_4090, simulate, uuid

pytestmark = pytest.mark.slow

PTRACE_SEIZE = 0x4206
BUSY = """
@pytest.mark.ranks(2, backend="gloo")
def test_busy(process_group):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(f"busy{process_group.rank}").touch()
    time.sleep(600)
"""


@pytest.mark.parametrize("options", [[], thorough(["-n1"])], ids=["alone", "xdist"])
@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGKILL), (os.killpg, signal.SIGINT)],
    ids=["killed", "group-killed", "ctrl-c"],
)
def test_all_is_gone_soon_after_pytest(project, options, send, number):
    process = project.write(BUSY).start(*options)
    wait_until(lambda: len(list(project.folder.glob("busy*"))) == 2)
    send(process.pid, number)
    process.wait(60)
    project.assert_no_process_left()
    assert "passed" not in project.finish(process).output


@source("""
    pytestmark = pytest.mark.ranks(2, backend="gloo")

    def test_kills_its_template(process_group):
        if process_group.rank == 0:
            collector = Path(f"/proc/{os.getppid()}/stat").read_text()
            os.kill(int(collector.rpartition(")")[2].split()[1]), signal.SIGSEGV)
        time.sleep(60)

    def test_next(process_group):
        pass
""")
def test_a_template_that_dies_costs_one_test(run):
    assert run.outcomes == {"test_kills_its_template": "error", "test_next": "passed"}
    assert "Segmentation fault" in run["test_kills_its_template"].text


def test_a_template_that_cannot_start_shows_its_output(project):
    project.write(
        """
        if not Path("tried").exists():
            Path("tried").touch()
            print("the driver is broken")
            os.abort()
        """,
        "fragile.py",
    )
    project.write(
        "pytestmark = pytest.mark.cuda_isolated()\ndef test_a(): pass\ndef test_b(): pass"
    )
    run = project.run("-o", "cudarepro_preload=fragile")
    assert run.outcomes == {"test_a": "error", "test_b": "passed"}
    assert "the driver is broken" in run["test_a"].text


@source("""
    assert "BROKEN" not in os.environ, "cannot import here"

    @pytest.mark.cuda_isolated(env={"BROKEN": "1"})
    def test_it():
        pass
""")
def test_a_module_that_fails_to_import_in_a_child_is_an_error(run):
    assert run["test_it"].outcome == "error"
    assert "AssertionError: cannot import here" in run["test_it"].text


@source("time.sleep(3)\n@pytest.mark.cuda_isolated(timeout=2)\ndef test_it(): pass")
def test_start_up_does_not_count_towards_the_timeout(run):
    run.assert_all_passed()


def test_the_parent_does_not_grow_with_output_or_keep_descriptors(project):
    source = """
        import os, resource, pytest
        SEEN = []

        def look():
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            SEEN.append((peak, len(os.listdir("/proc/self/fd"))))

        @pytest.mark.cuda_isolated
        @pytest.mark.parametrize("number", range(3))
        def test_quiet(number):
            pass

        def test_before():
            look()

        @pytest.mark.cuda_isolated
        @pytest.mark.parametrize("number", range(3))
        def test_loud(number):
            for _ in range(100):
                print("x" * 2**20)

        def test_after():
            look()
            assert SEEN[1][0] - SEEN[0][0] < 20 and SEEN[1][1] == SEEN[0][1]
    """
    project.write(source, prelude="").run().assert_all_passed(8)
    for log in project.folder.rglob("*.stdout"):
        log.unlink()


def test_a_process_that_outlives_sigkill_stops_the_run_and_keeps_its_lease(project):
    project.write("""
        @pytest.mark.cuda_isolated(timeout=2)
        def test_stuck(gpus):
            ctypes.CDLL(None).prctl(PR_SET_PTRACER := 0x59616D61, ctypes.c_long(-1))
            Path("draft").write_text(str(os.getpid()))
            os.rename("draft", "pid")
            while not Path("traced").exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

        def test_next(): pass
    """)
    process = project.start("-ocudarepro_startup_timeout=10", env=simulate(project, ONE_4090))
    wait_until((project.folder / "pid").exists)
    pid = int(project.lines("pid")[0])
    # Until its tracer has seen it die, its parent cannot: that is how the driver holds one too.
    assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, pid, None, None) == 0
    try:
        (project.folder / "traced").touch()
        process.wait(120)
        [lease] = project.locks.glob("*.lease")
        assert uuid(0) in lease.read_text().partition("\n")[0]
    finally:
        os.waitpid(pid, 0)
    run = project.finish(process)
    assert list(run.outcomes) == ["test_stuck"] and run.status == 1
    assert "has outlived SIGKILL" in run.output
