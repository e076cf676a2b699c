"""torch's own ProcessGroupNCCL, with its watchdog and flight recorder."""

import subprocess
import sys

import pytest
from pretend_kernels import KERNELS, line_of

SOURCE = """
pytestmark = pytest.mark.ranks(2, timeout=60)
short = pytest.mark.ranks(2, timeout=4)

def reduce(**options):
    dist.all_reduce(total := ones(), **options)
    return total.cpu()

def own_group(seconds):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=seconds))
    reduce()

def test_group(process_group):
    assert reduce().eq(2).all() and torch.cuda.current_device() == process_group.rank
    assert process_group.group.bound_device_id is None
    assert dist.distributed_c10d._get_default_store().timeout > timedelta(days=1)

@pytest.mark.ranks(2, reuse=True)
@pytest.mark.parametrize("again", range(2))
def test_reused(process_group, again):
    assert reduce().eq(2).all()

@pytest.mark.filterwarnings("error")
@pytest.mark.ranks(2, eager=True, timeout=3, env={"PRETEND_CONNECT_MS": "4000"})
def test_eager(process_group):
    dist.barrier()
    assert reduce(group=dist.split_group(split_ranks=[[0], [1]])).eq(1).all()

@short
def test_missing_collective(process_group):
    total = reduce().cuda()
    if process_group.rank == 1:
        time.sleep(60)  # sleeps
    dist.all_reduce(total)  # waits
    total.cpu()

@short
def test_left_in_flight(process_group):
    reduce()
    if process_group.rank == 0:
        dist.all_reduce(ones())  # in flight

def test_failure_with_a_collective_under_way(process_group):
    reduce()
    if process_group.rank == 0:
        dist.all_reduce(ones())
        assert False

def test_skip_beside_a_waiting_rank(process_group):
    reduce()
    reduce() if process_group.rank else pytest.skip()

def test_watchdog():
    own_group(3)
    time.sleep(600) if dist.get_rank() else reduce()

def test_times_out_and_then_completes():
    own_group(3)
    time.sleep(3.5 * dist.get_rank())
    reduce()

@given(n=st.integers(0, 20))
def test_swept(process_group, n):
    torch._assert_async(torch.tensor(n < 7 or process_group.rank == 0).cuda())
    reduce()
"""


@pytest.fixture(scope="module")
def ran(new_project):
    project = new_project().write(KERNELS + SOURCE)
    return project, project.run()


@pytest.mark.parametrize(
    ("name", "outcome", "kind", "rank"),
    [
        ("test_group", "passed", None, None),
        ("test_reused[1]", "passed", None, None),
        ("test_eager", "passed", None, None),
        ("test_missing_collective", "failed", "hang", 1),
        ("test_left_in_flight", "failed", "hang", 1),
        ("test_failure_with_a_collective_under_way", "failed", "wrong-result", 0),
        ("test_skip_beside_a_waiting_rank", "skipped", None, None),
        ("test_watchdog", "failed", "collective-timeout", 1),
        ("test_times_out_and_then_completes", "failed", "collective-timeout", 1),
        ("test_swept", "failed", "device-side-assert", 1),
    ],
)
def test_outcome(ran, name, outcome, kind, rank):
    test = ran[1][name]
    assert (test.outcome, test.kind, test.rank) == (outcome, kind, rank), test.text


@pytest.mark.parametrize(
    "name", ["test_missing_collective", "test_left_in_flight", "test_watchdog"]
)
def test_who_waits_in_what(ran, name):
    assert "rank 0 waits in all_reduce #2; rank 1 never called it" in ran[1][name].text


def test_a_hang_is_placed_at_the_collective(ran):
    project, run = ran
    sleeps, waits, in_flight = (
        line_of(project, f"# {x}") for x in ("sleeps", "waits", "in flight")
    )
    text = run["test_missing_collective"].text
    assert f"4 s) in {sleeps}" in text and f"rank 0: called all_reduce at {waits}" in text
    assert f"rank 0: called all_reduce at {in_flight}" in run["test_left_in_flight"].text


def test_a_sweep_finds_its_boundary(ran):
    assert ran[1]["test_swept"].boundary == "fails at n=7, passes at n=6"


def test_ranks_share_a_gpu_only_when_allowed(project):
    project.write(
        KERNELS
        + SOURCE.partition("def test_group")[0]
        + "def test_it(process_group): assert reduce().eq(2).all()"
    )
    assert project.run("--gpus=1").outcomes == {"test_it": "skipped"}
    run = project.run("--gpus=1", "--share-gpus")
    run.assert_all_passed()
    assert "shared GPUs" in run.output


@pytest.mark.thorough
def test_an_exported_eager_group_is_bound_too(project):
    project.write("""
        @pytest.mark.ranks(2, eager=True)
        def test_it(process_group):
            assert process_group.group.bound_device_id == process_group.device
    """)
    assert project.cli("export", "test_it.py::test_it", "-oscript.py").returncode == 0
    assert subprocess.check_output([sys.executable, project.folder / "script.py"]) == b"passed\n"
