"""Each way in which a rank can go wrong, on the fast path, the plain path and with reuse."""

import re
from pathlib import Path

import pytest
from harness import thorough

SOURCE = """
import threading

pytestmark = pytest.mark.ranks(2, backend="gloo", timeout=60, reuse=REUSE)
short_timeout = pytest.mark.ranks(2, backend="gloo", timeout=2, reuse=REUSE)

def reduce():
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 2

def segfault():
    ctypes.string_at(0)

@pytest.fixture
def crash_in_teardown(process_group):
    yield
    if process_group.rank == 1:
        segfault()

@pytest.fixture
def error_in_setup(process_group):
    assert process_group.rank == 0

class Unpicklable(Exception):
    def __init__(self, *, lock):
        self.lock = lock

    def __str__(self):
        return "cannot cross processes"

def test_assertion(process_group):
    assert process_group.rank == 0
    reduce()

def test_segfault_before(process_group):
    if process_group.rank == 1:
        segfault()
    reduce()

def test_segfault_after(process_group):
    reduce()
    if process_group.rank == 0:
        segfault()

def test_crash_in_teardown(crash_in_teardown):
    reduce()

def test_error_in_setup(error_in_setup):
    reduce()

def test_exit_zero(process_group):
    if process_group.rank == 1:
        os._exit(0)

def test_sys_exit(process_group):
    if process_group.rank == 1:
        sys.exit(0)

def test_sigkill(process_group):
    if process_group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    reduce()

@short_timeout
def test_hang_holding_the_gil(process_group):
    if process_group.rank == 1:
        ctypes.PyDLL(None).pthread_mutex_lock(held := ctypes.create_string_buffer(64))
        ctypes.PyDLL(None).pthread_mutex_lock(held)  # never returns
    reduce()

@short_timeout
def test_stopped(process_group):
    if process_group.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    reduce()

def test_skip(process_group):
    pytest.skip("not today")

def test_skip_beside_a_waiting_rank(process_group):
    if process_group.rank == 1:
        pytest.skip("not today")
    reduce()

def test_skip_beside_a_failure(process_group):
    if process_group.rank == 0:
        pytest.skip("not today")
    time.sleep(1.5)
    assert process_group.rank == 0

def test_unpicklable(process_group):
    if process_group.rank == 1:
        raise Unpicklable(lock=threading.Lock())

def test_flood(process_group):
    if process_group.rank == 1:
        os.write(1, b"first words\\n")
        for _ in range(500):
            sys.stdout.buffer.write(b"\\xff\\xfe\\x00\\x1b[2J" + b"x" * 99_993)
        os.write(1, b"last words\\n")
        segfault()

def test_size_mismatch(process_group):
    if process_group.rank == 0:
        dist.send(torch.ones(8), 1)
    else:
        dist.recv(torch.ones(4), 0)
    reduce()

def test_grandchild(process_group):
    script = "trap '' TERM; sleep 600 & echo $! >> grandchildren"
    subprocess.run(["sh", "-c", script], start_new_session=True)
    assert process_group.rank == 0

def test_own_group_killed(process_group):
    if process_group.rank == 1:
        os.killpg(0, signal.SIGKILL)

def healthy(process_group):
    reduce()
    pids = Path("grandchildren").read_text().split() if Path("grandchildren").exists() else []
    assert not [pid for pid in pids if os.path.exists(f"/proc/{pid}")]

for name in [name for name in globals() if name.startswith("test_")]:
    globals()[name] = globals().pop(name)
    globals()[f"{name}_is_over"] = lambda process_group: healthy(process_group)
"""
EXPECTED = {
    "test_assertion": ("failed", "wrong-result", 1, "assert 1 == 0"),
    "test_segfault_before": ("failed", "crash", 1, r"rank 1: crash \(SIGSEGV\) in test_it.py:\d+"),
    "test_segfault_after": ("failed", "crash", 0, "SIGSEGV"),
    "test_crash_in_teardown": ("error", "crash", 1, "in crash_in_teardown"),
    "test_error_in_setup": ("error", "wrong-result", 1, r"rank 1: wrong-result in test_it.py:\d+"),
    "test_exit_zero": ("failed", "crash", 1, "exit code 0"),
    "test_sys_exit": ("failed", "crash", 1, "SystemExit"),
    "test_sigkill": ("failed", "crash", 1, "SIGKILL"),
    "test_hang_holding_the_gil": (
        "failed",
        "hang",
        1,
        "(?s)stack of rank 1.*never returns.*stack of rank 0",
    ),
    "test_stopped": ("failed", "hang", 1, "rank 1 gave no stack"),
    "test_skip": ("skipped", None, None, "not today"),
    "test_skip_beside_a_waiting_rank": ("skipped", None, None, "not today"),
    "test_skip_beside_a_failure": ("failed", "wrong-result", 1, "assert 1 == 0"),
    "test_unpicklable": ("failed", "exception", 1, "cannot cross processes"),
    "test_flood": ("failed", "crash", 1, "SIGSEGV"),
    "test_size_mismatch": (
        "failed",
        "crash",
        None,
        r"(?s)seen by rank 1, SIGABRT.*op.preamble.length.*rank 0 called send",
    ),
    "test_grandchild": ("failed", "wrong-result", 1, "assert 1 == 0"),
    "test_own_group_killed": ("failed", "crash", 1, "SIGKILL"),
}


@pytest.fixture(
    scope="module",
    params=[
        "fast",
        thorough("plain"),
        pytest.param("reuse", marks=pytest.mark.slow),
    ],
)
def run(new_project, request):
    project = new_project().write(f"REUSE = {request.param == 'reuse'}\n{SOURCE}")
    return project.run("-o", f"cudarepro_fast_path={request.param != 'plain'}")


@pytest.mark.parametrize("name", EXPECTED)
def test_outcome_kind_and_rank(run, name):
    *expected, pattern = EXPECTED[name]
    test = run[name]
    assert [test.outcome, test.kind, test.rank] == expected, test.text
    assert re.search(pattern, test.text), test.text
    assert run[f"{name}_is_over"].outcome == "passed"


def test_a_waiting_peer_does_not_cost_the_timeout(run):
    test = run["test_assertion"]
    assert "timeout" not in test.text
    assert "stack of rank 0" in test.text


def test_the_echo_is_listed_under_the_cause(run):
    assert re.search(r"\n  then rank 0: peer-lost", run["test_segfault_before"].text)


def test_output_is_cut_and_kept_whole_on_disk(run):
    output = run["test_flood"].output
    assert len(output) < 50_000
    assert "first words" in output and "last words" in output
    assert "\x1b" not in output and "\x00" not in output
    whole = Path(re.search(r"the whole is in (\S+)", output)[1])
    assert whole.stat().st_size == 50_000_000 + len("first words\nlast words\n")
    assert any(part.startswith(".temp") for part in whole.parts)
    whole.unlink()


def test_each_phase_has_one_report(run):
    assert [when for when, _ in run["test_segfault_before"].phases] == ["setup", "call", "teardown"]
    assert [when for when, _ in run["test_error_in_setup"].phases] == ["setup", "teardown"]
