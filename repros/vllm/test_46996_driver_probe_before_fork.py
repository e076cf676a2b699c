"""A forked worker cannot start CUDA after its parent has asked Triton whether there is a driver.

Cause: Triton's probe calls `cuInit` in the parent, and torch does not know of it. vLLM probes on
import, and has torch count GPUs through NVML so that it can fork. The report is of a build from
before the release of Triton 3.8.0, which asks torch again. That build calls itself 3.8.0 too, so
only a later version is sure to have the fix.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

pytestmark = [
    pytest.mark.cuda_isolated(env={"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}),
    pytest.mark.gpu(),
    pytest.mark.versions(triton=">=3"),
]


def check_forked_worker(probe):
    from triton.backends import backends

    if probe:
        assert backends["nvidia"].driver.is_active()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
        assert worker.submit(torch.cuda.current_device).result() == 0


@pytest.mark.repro(
    "https://github.com/vllm-project/vllm/issues/46996",
    expect="cuda-error",
    match="CUDA driver initialization failed",
    introduced_in={"triton": "3.8"},
    fixed_in={"triton": "3.8.1"},
)
def test_fork_after_probe():
    check_forked_worker(probe=True)


@pytest.mark.control
def test_fork_without_probe():
    check_forked_worker(probe=False)
