"""The repros that need only Triton, at small sizes in its interpreter, on CPU tensors.

This shows that their calls are sound. It says nothing about what they do on a GPU.
"""

import inspect
import runpy
from contextlib import nullcontext

import pytest
import torch
from harness import ROOT

from pytest_cudarepro._catalogue import source

SMALL = {"FIRST": "cpu", "SECOND": "cpu", "SEQUENCES": 2, "LENGTH": 3, "TOKENS": 3}
# These bugs need neither a GPU nor a large size.
WRONG_HERE_TOO = {
    ("test_781_autotune_in_place", "test_in_place"),
    ("test_2734_cross_entropy_transposed_logits", "test_transposed"),
}


def triton_tests():
    for file in source.read_folder(ROOT / "repros")[0]:
        for name, plan in file.tests.items():
            if plan.libraries == ["triton"] and "@triton.jit" in file.path.read_text():
                yield pytest.param(file.path, name, id=f"{file.path.stem}-{name}")


def run_untimed(self, kernel_call, quantiles):
    kernel_call()
    return [1.0] * len(quantiles)


@pytest.mark.cuda_isolated(env={"TRITON_INTERPRET": "1"}, reuse=True)
@pytest.mark.parametrize(("path", "name"), list(triton_tests()))
def test_calls(monkeypatch, path, name):
    monkeypatch.setattr("triton.runtime.autotuner.Autotuner.do_bench", run_untimed)
    test = runpy.run_path(path)[name]
    test.__globals__.update(SMALL)
    values = {"cuda_device": torch.device("cpu")}
    is_wrong = (path.stem, name) in WRONG_HERE_TOO
    with pytest.raises(AssertionError, match="not close") if is_wrong else nullcontext():
        test(*(values[argument] for argument in inspect.signature(test).parameters))
