"""NCCL only enqueues a call, so its hangs look otherwise than gloo's."""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from captures import answer, capture, triage

from pytest_cudarepro._inprocess import names

SWAPPED = """
    def train(rank):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", f"file://{Path.cwd()}/store", rank=rank, world_size=3)
        groups, total = [dist.new_group(), dist.new_group()], torch.empty(4, device="cuda")
        for step in range(2):
            for group in reversed(groups) if (step, rank) == (1, 2) else groups:
                dist.all_reduce(total, group=group)
            total.cpu()

    torch.multiprocessing.start_processes(train, nprocs=3, start_method="fork")
"""


def test_ranks_that_have_enqueued_the_same_calls_in_another_order(project):
    job = ["-o", "run", "--stall=6", "--", sys.executable, "job.py"]
    assert (
        capture(project.write(SWAPPED, "job.py"), *job, env={"PRETEND_GPUS": 3}).returncode == 124
    )
    assert answer(triage(project, "run")) == ("hang", 2, "all_reduce", "job.py:13")


GATHER = """
    def train(rank):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", f"file://{Path.cwd()}/store", rank=rank, world_size=2)
        part, whole = torch.ones(2, device="cuda"), torch.empty(4, device="cuda")
        for step in range(2):
            time.sleep(600 * rank * step)
            dist.gather_single(part, None if rank else whole, dst=0)
            whole.cpu()

    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


def test_a_gather_into_one_tensor_is_recorded(project):
    capture(
        project.write(GATHER, "job.py"), "-o", "run", "--stall=3", "--", sys.executable, "job.py"
    )
    assert answer(triage(project, "run"))[:2] == ("hang", 1)
    assert "rank 0 waits in gather_into_tensor #2" in project.cli("triage", "run").stdout


@pytest.mark.parametrize("is_swapped", [False, True])
def test_the_nccl_that_is_loaded_is_named(project, is_swapped):
    project.write("int ncclGetVersion(int *version) { *version = 29901; return 0; }", "other.c")
    library = project.folder / "libnccl-other.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", library.with_name("other.c"), "-o", library], check=True
    )
    env = {"LD_PRELOAD": f"{library} {os.environ['LD_PRELOAD']}"} if is_swapped else {}
    expected = "2.99.1" if is_swapped else version("nvidia-nccl-cu13")
    capture(project, "-o", "run", "--", sys.executable, "-c", "import torch; 1 / 0", env=env)
    [notes] = project.folder.glob(f"run/*/*{names.NOTES}")
    assert f'"nccl":"{expected}"'.encode() in notes.read_bytes()
    assert f"nccl: {expected}\n" in project.cli("doctor", env=env).stdout
