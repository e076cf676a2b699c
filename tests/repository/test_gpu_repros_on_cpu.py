"""The GPU repros' calls, at small sizes on the CPU, so that no first GPU run ends on a typo.

This says nothing about the bugs. What exists only on a GPU is replaced in the rank.
"""

import re
import runpy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from harness import ROOT, torch_is
from hypothesis import given, settings
from torch.nn.attention import SDPBackend

from pytest_cudarepro._catalogue import source

ONLY_ON_THE_CUDA_BUILD = re.compile(
    r"_sleep|sanitize|Stream|CUDAGraph|ForkingPickler|reduce_tensor|ipc_collect|triton|liger"
)
"""`tox -e cuda` makes these calls as far as the stand-ins and Triton's interpreter go, but Liger's."""
SMALL = {
    **dict.fromkeys(["heads", "batch", "rows", "length", "columns", "width", "tokens"], 3),
    "blocks": 1,
    "context_parallel": 1,
    "dtype": torch.bfloat16,
    "flash": True,
    "launch_blocking": None,
    "lengths": [2, 3],
    "offset": 1,
    "setting": "0",
    "shape": (2, 2, 2, 2),
}
SMALLER_CONSTANTS = {
    "SAMPLE": (2, 4, 4),
    **dict.fromkeys(["BACKEND", "FLASH", "EFFICIENT"], SDPBackend.MATH),
}
FAILS_ON_THE_CPU_TOO = {
    "test_activation_received_first": AssertionError,
    "test_float16_logits": RuntimeError,
    "test_one_past_the_last_token": IndexError,
}
"""These rebuild a project's own mistake, which is one on any device."""


def attention_by_schema(q, k, v, *arguments):
    """The real operator checks the call on the meta device; the values are computed apart."""
    on_meta = [each.to("meta") if torch.is_tensor(each) else each for each in (q, k, v, *arguments)]
    assert FLASH_ATTENTION(*on_meta)[0].shape == q.shape
    return (v.repeat_interleave(q.shape[1] // v.shape[1], dim=1),)


def reduce_with_factor(values, op=dist.ReduceOp.SUM):
    ALL_REDUCE(values)
    if op == dist.ReduceOp.PREMUL_SUM:
        values.mul_(op.__getstate__()[1])


FLASH_ATTENTION, ALL_REDUCE, ZEROS_LIKE = (
    torch.ops.aten._flash_attention_forward,
    dist.all_reduce,
    torch.zeros_like,
)


def zeros_as_if_pinned(*args, pin_memory=False, **kwargs):
    zeros = ZEROS_LIKE(*args, **kwargs)
    zeros.is_pinned = lambda: pin_memory
    return zeros


@pytest.fixture
def without_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1, 2))
    monkeypatch.setattr(torch, "zeros_like", zeros_as_if_pinned)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", attention_by_schema)
    monkeypatch.setattr(dist, "all_reduce", reduce_with_factor)


def gpu_tests():
    for file in source.read_folder(ROOT / "repros")[0]:
        for name, plan in file.tests.items():
            if plan.gpu and not ONLY_ON_THE_CUDA_BUILD.search(file.path.read_text()):
                ranks = pytest.mark.ranks(plan.rank_spec.ranks, backend="gloo", timeout=120)
                yield pytest.param(file.path, name, marks=ranks, id=f"{file.path.stem}-{name}")


@pytest.mark.slow
@pytest.mark.skipif(not torch_is(">=2.13"), reason="older gloo lacks what stands in for NCCL")
@pytest.mark.parametrize(("path", "name"), list(gpu_tests()))
@pytest.mark.thorough
def test_calls(process_group, without_cuda, path, name):
    test = runpy.run_path(path)[name]
    if hasattr(test, "hypothesis"):
        given(**test.hypothesis._given_kwargs)(settings(max_examples=1)(lambda **_: None))()
        test = test.hypothesis.inner_test
    test.__globals__.update(SMALLER_CONSTANTS)
    values = SMALL | {"process_group": process_group, "cuda_device": torch.device("cpu")}
    error = FAILS_ON_THE_CPU_TOO.get(name)
    with pytest.raises(error) if error else nullcontext():
        test(*(values[each] for each in test.__code__.co_varnames[: test.__code__.co_argcount]))
