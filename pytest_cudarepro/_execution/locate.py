"""`--cuda-locate`: finding the launch of a kernel that has lost its process's context."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from pytest_cudarepro._execution.result import RunResult
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._isolation.parent.request import RunRequest

_LATE = "CUDA reports errors late, so the faulty kernel may have been launched at an earlier line"


def locate(
    request: RunRequest, failure: Failure, run: Callable[[RunRequest], RunResult]
) -> list[str]:
    """Notes on where the kernel was launched, or on how to find out."""
    blocking = request.spec.with_variable("CUDA_LAUNCH_BLOCKING", "1")
    if blocking == request.spec or failure.kind is Kind.HARDWARE_FAULT:
        return []
    if request.bug and request.bug.hazard:
        return [f"{_LATE}; this repro is a hazard, so it is not run again"]
    if not request.settings.locate:
        return [f"{_LATE}; --cuda-locate finds the launch"]
    result = run(replace(request, spec=blocking))
    again = result.failure
    trouble = result.phases["setup"].error
    if trouble and not again:
        return [f"--cuda-locate: {trouble}"]
    if again is None:
        return ["with CUDA_LAUNCH_BLOCKING=1 the test did not fail, which suggests a race"]
    if not again.kind.loses_context:
        return [f"with CUDA_LAUNCH_BLOCKING=1 the test gave {again.summary}"]
    return [
        f"surfaced at {failure.location}",
        f"launched at {again.location} (rank {again.rank}, run again with CUDA_LAUNCH_BLOCKING=1)",
    ]
