"""The plugin against real CUDA, NCCL, NVML and compute-sanitizer.

Values are made and checked on the CPU, so that the stand-ins can follow these tests' control flow.
"""

import os
import re

import pytest
import torch
import torch.distributed as dist
from harness import ROOT

from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._hardware.versions import of_torch_build

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not of_torch_build().get("cuda"), reason="needs a CUDA build of torch"),
]

OUT_OF_RANGE = """
def look_up(index, size=8):
    in_range = torch.tensor(index < size).cuda()
    torch._assert_async(in_range)
    return in_range
"""
REDUCE = """
def test_it(process_group):
    total = torch.ones(4).to(process_group.device)
    dist.all_reduce(total)
    assert total.cpu().eq(2).all()
"""


@pytest.mark.cuda_isolated
def test_the_inventory_agrees_with_torch(gpus):
    [gpu], seen = gpus, torch.cuda.get_device_properties(0)
    assert (gpu.name, gpu.capability) == (seen.name, f"{seen.major}.{seen.minor}")
    assert gpu.uuid.endswith(str(getattr(seen, "uuid", "")))
    # NVML reports none where the memory is the host's, as on GB10.
    assert gpu.memory_bytes in (None, pytest.approx(seen.total_memory, rel=0.05))


@pytest.mark.parametrize("size", [pytest.param(n, marks=pytest.mark.ranks(n)) for n in (1, 2)])
def test_an_nccl_group(process_group, gpus, size):
    total = torch.ones(4).to(process_group.device)
    dist.all_reduce(total)
    assert total.cpu().eq(size).all() and torch.cuda.device_count() == len(gpus)


@pytest.mark.filterwarnings("error")
@pytest.mark.ranks(2, eager=True)
def test_an_eager_group(process_group):
    dist.barrier()
    assert process_group.group.bound_device_id == process_group.device


@pytest.mark.starts_two_nccl_ranks
def test_counting_gpus_on_import_keeps_the_fast_path(project):
    project.write(
        "assert torch.cuda.is_available() and torch.cuda.device_count() and torch.cuda.get_device_name()\n"
        + REDUCE
    )
    run = project.run("--share-gpus")
    run.assert_all_passed()
    assert "imports them anew" not in run.output


@pytest.mark.starts_two_nccl_ranks
def test_the_watchdog_does_not_wait_a_minute(project):
    run = project.write("""
        from datetime import timedelta

        @pytest.mark.ranks(2, timeout=55)
        def test_it(cuda_device):
            dist.init_process_group("nccl", timeout=timedelta(seconds=10))
            for _ in range(2):
                dist.all_reduce(total := torch.ones(4).to(cuda_device))
                total.cpu()
                time.sleep(600 * dist.get_rank())
    """).run("--share-gpus")
    assert (run["test_it"].kind, run["test_it"].rank) == ("collective-timeout", 1)


@pytest.mark.gpu(compute_mode="default")
def test_two_nccl_ranks_share_one_gpu(project, pytestconfig):
    if not pytestconfig.getoption("cudarepro_share_gpus"):
        pytest.skip("needs --share-gpus")
    run = project.write(REDUCE).run("--gpus=1", "--share-gpus")
    run.assert_all_passed()
    assert "shared GPUs" in run.output


@pytest.mark.starts_two_nccl_ranks
def test_an_nccl_hang_names_the_collective(project):
    run = project.write("""
        @pytest.mark.ranks(2, timeout=30)
        def test_it(process_group):
            total = torch.ones(4, device=process_group.device)
            dist.all_reduce(total)
            torch.cuda.synchronize()
            if process_group.rank == 1:
                time.sleep(600)
            dist.all_reduce(total)
    """).run("--share-gpus")
    assert (run["test_it"].kind, run["test_it"].rank) == ("hang", 1)
    assert "rank 0 waits in all_reduce #2; rank 1 never called it" in run["test_it"].text
    assert "rank 0: called all_reduce at test_it.py:14" in run["test_it"].text


@pytest.mark.gpu(compute_mode="default")
def test_a_child_can_start_cuda_whatever_was_imported(project):
    project.write("torch.cuda.is_available()", "conftest.py")
    project.write(
        "ON_GPU = torch.ones(1).cuda()\n@pytest.mark.cuda_isolated\ndef test_it(): assert ON_GPU.cpu() == 1"
    )
    run = project.run()
    run.assert_all_passed()
    assert "starts CUDA" in run.output


def test_a_lost_context_stays_in_its_test_and_is_located(project):
    run = project.write(
        OUT_OF_RANGE
        + """
@pytest.mark.cuda_isolated
def test_lost():
    look_up(99)
    torch.cuda.synchronize()

def test_blocking(launch_blocking):
    with pytest.raises(RuntimeError, match="device-side assert"):
        look_up(99)
    os._exit(17)

@pytest.mark.cuda_isolated
def test_next():
    assert look_up(0).item()

@pytest.mark.cuda_isolated
def test_in_teardown(request):
    request.addfinalizer(lambda: look_up(99))
"""
    ).run("--cuda-locate")
    assert run["test_lost"].kind == "device-side-assert"
    assert "surfaced at test_it.py:15\nlaunched at test_it.py:9" in run["test_lost"].text
    assert "exit code 17" in run["test_blocking"].text
    assert run["test_next"].outcome == "passed"
    assert (run["test_in_teardown"].outcome, run["test_in_teardown"].kind) == (
        "error",
        "device-side-assert",
    )


@pytest.mark.gpu(compute_mode="default")
@pytest.mark.parametrize("options", [[], ["--cuda-isolate"]], ids=["probed", "isolated"])
def test_an_unmarked_test_that_loses_its_context(project, options):
    project.write(
        OUT_OF_RANGE
        + "def test_lost(): look_up(99).item()\ndef test_next(): assert look_up(0).item()"
    )
    run = project.run(*options)
    assert (run["test_lost"].kind, run["test_next"].outcome) == ("device-side-assert", "passed")


def test_shrinking_through_a_device_side_assert(project):
    run = project.write(
        OUT_OF_RANGE
        + """
from hypothesis import given
from pytest_cudarepro.strategies import sizes

@pytest.mark.cuda_isolated
@given(index=sizes(0, 128))
def test_it(index):
    look_up(index, size=33)
"""
    ).run()
    assert (run["test_it"].kind, run["test_it"].boundary) == (
        "device-side-assert",
        "fails at index=33, passes at index=32",
    )


@pytest.mark.parametrize("options", [[], ["--cuda-isolate"]], ids=["in-process", "isolated"])
def test_leaks(project, options):
    run = project.write("""
        KEPT = []
        def test_matmul(): torch.ones(64, 64).cuda().matmul(torch.ones(64, 64).cuda())
        def test_leaks(): KEPT.append(torch.ones(2**24, device="cuda"))
    """).run("--cuda-leaks", *options)
    assert run.outcomes == {"test_matmul": "passed", "test_leaks": "failed"}


@pytest.mark.skipif("CUDAREPRO_STAND_IN" in os.environ, reason="needs kernels that really run")
@pytest.mark.skipif(not Machine(os.environ).find_sanitizer(), reason="needs compute-sanitizer")
def test_compute_sanitizer_finds_an_overrun(project):
    run = (
        project.write("""
        from fill_kernel import fill

        @pytest.mark.sanitize
        @pytest.mark.parametrize("threads", [4, 5])
        def test_it(threads):
            fill(torch.zeros(4, dtype=torch.int32, device="cuda"), threads)
    """)
        .write((ROOT / "tests/gpu/fill_kernel.py").read_text(), "fill_kernel.py", "")
        .run()
    )
    if re.search("Device not supported|WDDM|Confidential compute", run["test_it[4]"].text):
        pytest.skip("compute-sanitizer refuses this device")
    assert (run["test_it[4]"].outcome, run["test_it[5]"].kind) == ("passed", "sanitizer-finding")
    assert "sanitizer-finding (invalid-access) in test_it.py:12" in run["test_it[5]"].text
    assert (
        "Invalid __global__ write of size 4 bytes in fill by thread (4,0,0)"
        in run["test_it[5]"].text
    )
