"""streams, collectives and nan on CUDA and NCCL. `tox -e cuda` runs this over the stand-ins too."""

import os
import re

import pytest
from harness import ROOT, marked_line

from pytest_cudarepro._hardware.versions import of_torch_build

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not of_torch_build().get("cuda"), reason="needs a CUDA build of torch"),
]

PROGRAMS = ROOT / "tests/support/cuda_programs.py"
RACES = {
    "row_of_a_cache": "stream",
    "in_a_thread": "stream",
    "freed_too_early": "reuse",
    "new_memory": "new-block",
    "download_read_early": "pinned",
    "upload_refilled_through_numpy": "pinned",
    "input_of_a_graph_replaced": "graph",
}
CORRECT = [
    *("interleaved_columns", "polled_in_other_ways", "pageable_and_temporary_memory"),
    *("waited_after_the_free", "backward_over_two_streams"),
]
ON_ONE_GPU = f"""
import cuda_programs as programs
# nan waits for the GPU after each op, which must hide nothing from streams.
pytestmark = [pytest.mark.gpu, pytest.mark.sanitize("streams,nan"), pytest.mark.cuda_isolated(reuse=True)]

@pytest.mark.parametrize("name", {list(RACES)})
def test_racy(name):
    getattr(programs, name)(is_fixed=False)

@pytest.mark.parametrize("name", {list(RACES)})
def test_fixed(name):
    getattr(programs, name)(is_fixed=True)

@pytest.mark.parametrize("name", {CORRECT})
def test_correct(name):
    getattr(programs, name)()

def test_slots_of_a_cache():
    cache, row, (low, high) = programs.ones(4, 8), programs.ones(1, 8), torch.tensor([[0], [3]]).cuda()
    side = programs.side_stream()
    cache.index_copy_(0, low, row)
    with torch.cuda.stream(side):
        cache.index_copy_(0, high, row)
    torch.cuda.synchronize()

def test_nan_in_backward():
    weight = torch.nn.Parameter(torch.zeros(4, device="cuda"))
    loss = weight.sqrt().sum()
    loss.backward()
    torch.optim.SGD([weight], lr=0.1).step()

def test_unwritten():
    torch.empty(4, device="cuda").sum().item()
"""
ON_TWO_RANKS = """
import cuda_programs as programs
pytestmark = [pytest.mark.ranks(2, reuse=True), pytest.mark.sanitize("streams,collectives")]

@pytest.mark.parametrize("is_fixed", [False, True])
def test_race(process_group, is_fixed):
    programs.collective_awaited_by_another_stream(is_fixed)

@pytest.mark.parametrize("name", ["training_under_ddp", "training_under_fsdp"])
def test_training(process_group, name):
    getattr(programs, name)()

def test_changed_after_another_wait(process_group):
    first, second = programs.ones(), programs.ones()
    works = [dist.all_reduce(one, async_op=True) for one in (first, second)]
    works[1].wait(), first.add_(1), works[0].wait()

def test_another_layout_on_one_rank(process_group):
    layout = torch.channels_last if process_group.rank else torch.contiguous_format
    dist.broadcast(torch.arange(16.0).view(2, 2, 2, 2).cuda().contiguous(memory_format=layout), 0)
"""
KERNELS = """
import triton
import triton.language as tl
pytestmark = [pytest.mark.gpu, pytest.mark.sanitize("streams,nan"), pytest.mark.cuda_isolated(reuse=True)]

@triton.jit
def divide(x, out, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets)
    tl.store(out + offsets, values / values)

@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan():
    out = torch.empty(8, device="cuda")
    divide[(1,)](torch.zeros(8, device="cuda"), out, BLOCK=8)
    out.sum().item()

@pytest.mark.parametrize("is_fixed", [False, True])
def test_race(is_fixed):
    first, second, third = torch.ones(3, 8, device="cuda")
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    divide[(1,)](first, second, BLOCK=8)
    if is_fixed:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        divide[(1,)](first, third, BLOCK=8)
        divide[(1,)](x=second, out=third, BLOCK=8)
    torch.cuda.synchronize()
"""


def test_on_one_gpu(project):
    run = project.write(ON_ONE_GPU).run()
    for name, sort in RACES.items():
        headline = f"rank 0: race ({sort}) in {marked_line(name, PROGRAMS)}\n"
        assert run[f"test_racy[{name}]"].text.startswith(headline), run
        assert run[f"test_fixed[{name}]"].outcome == "passed", run
    assert {run[f"test_correct[{name}]"].outcome for name in CORRECT} == {"passed"}, run
    assert run["test_slots_of_a_cache"].outcome == "passed", run
    assert run.output.count("possible race") == 1, run

    lines = project.lines("test_it.py")
    [line] = [number for number, text in enumerate(lines, 1) if "weight.sqrt()" in text]
    assert f"(SqrtBackward0) of test_it.py:{line}" in run["test_nan_in_backward"].text, run
    assert "before it was written" in run["test_unwritten"].text, run


@pytest.mark.starts_two_nccl_ranks
def test_on_two_nccl_ranks(project):
    run = project.write(ON_TWO_RANKS).run("--share-gpus", "-ocudarepro_preload=torch._dynamo")
    failed = {name: test.kind for name, test in run.tests.items() if test.outcome != "passed"}
    assert failed == {
        "test_race[False]": "race",
        "test_another_layout_on_one_rank": "wrong-result",
    }, run
    assert "NCCL's stream writes 1,024 bytes in all_reduce" in run["test_race[False]"].text
    assert "did not give what was sent" in run["test_another_layout_on_one_rank"].text
    counts = re.search(r"checked (\d+) results of collectives and (\d+) replicas", run.output)
    assert int(counts[1]) >= 30 and int(counts[2]) == 12, run


def test_kernels_that_triton_launches(project):
    pytest.importorskip("triton")
    # The stand-ins run no kernel, but Triton's interpreter can.
    run = project.write(KERNELS).run(env={"TRITON_INTERPRET": os.getenv("CUDAREPRO_STAND_IN")})
    assert "the Triton kernel divide made a NaN" in run["test_nan"].text, run
    racy = run["test_race[False]"]
    assert racy.kind == "race" and racy.text.count("in the Triton kernel divide") == 2, run
    assert run["test_race[True]"].outcome == "passed", run
