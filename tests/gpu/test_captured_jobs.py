"""NCCL jobs under `cudarepro capture`. `tox -e cuda` follows these tests' control flow too."""

import sys

import pytest
from captures import answer, capture, triage

from pytest_cudarepro._hardware.versions import of_torch_build

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not of_torch_build().get("cuda"), reason="needs a CUDA build of torch"),
]
JOB = """
    def train(rank, size):
        if torch.cuda.device_count() < size:  # as --share-gpus does
            os.environ |= {"NCCL_HOSTID": f"host{rank}", "NCCL_NET": "Socket"}
        os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
        torch.cuda.set_device(rank % torch.cuda.device_count())
        dist.init_process_group("nccl", f"file://{Path.cwd()}/store{os.getppid()}", rank=rank, world_size=size)
        torch.cuda.set_sync_debug_mode("error")
        dist.all_reduce(total := torch.empty(4, device="cuda"))
        dist.all_gather_into_tensor(torch.empty(4 * size, device="cuda"), total, async_op=True).wait()
        torch.cuda.set_sync_debug_mode("default")
        total.cpu()
        if sys.argv[1] == "assert":
            torch._assert_async(torch.tensor(False).cuda())  # launch
            total.neg()
        elif rank == 1:
            time.sleep(600)  # sleeps
        dist.all_reduce(total)
        total.cpu()

    size = 1 if sys.argv[1] == "assert" else 2
    torch.multiprocessing.start_processes(train, (size,), size, start_method="fork")
"""


def line(project, marker):
    [number] = [n for n, text in enumerate(project.lines("job.py"), 1) if f"# {marker}" in text]
    return f"job.py:{number}"


@pytest.mark.starts_two_nccl_ranks
def test_a_hang_in_nccl(project):
    project.write(JOB, "job.py")
    result = capture(project, "-o", "run", "--stall=15", "--", sys.executable, "job.py", "hang")
    assert result.returncode == 124, result
    assert answer(triage(project, "run")) == ("hang", 1, None, line(project, "sleeps"))


def test_a_late_error_is_found_with_launches_blocked_and_becomes_a_test(project):
    job = ["--ops", "--", sys.executable, "job.py", "assert"]
    project.write(JOB, "job.py")
    capture(project, "-o", "late", *job)
    late, launch = triage(project, "late"), line(project, "launch")
    assert late["kind"] == "device-side-assert", late
    assert "CUDA_LAUNCH_BLOCKING=1 cudarepro capture --ops -- python" in late["next"]
    assert f"aten._assert_async(bool[]) at {launch}" in late["capture"]["suspects"]
    assert not any("aten.empty" in each for each in late["capture"]["suspects"])
    assert "CUDA reported the error late" in project.cli("new", "--capture", "late").stderr

    capture(project, "-o", "blocked", *job, env={"CUDA_LAUNCH_BLOCKING": 1})
    assert answer(triage(project, "blocked")) == (
        "device-side-assert",
        0,
        "aten._assert_async",
        launch,
    )
    made = project.cli("new", "--capture", "blocked", "--budget=20")
    assert "was reproduced in 5 runs of 5" in made.stderr
    without_gpus = {"CUDA_VISIBLE_DEVICES": ""}
    untried = project.cli("new", "--capture", "blocked", "--name=untried", env=without_gpus)
    assert untried.returncode == 1 and "the test has not run" in untried.stderr
