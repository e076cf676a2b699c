"""What a test needs in order to run as a captured job did: its GPUs, its variables and its time."""

from __future__ import annotations

from pytest_cudarepro._capture.analysis import CaptureAnalysis
from pytest_cudarepro._capture.folder import Capture
from pytest_cudarepro._capture.recording import Recording
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._writing.variables import relevant_variables

_OF_THE_LAUNCHER = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "CUDA_MODULE_LOADING", "CUDA_DEVICE_ORDER")


def uses_a_gpu(recording: Recording) -> bool:
    """Its calls tell, or else its backend does. A group with NCCL may also have gloo."""
    calls = [call for call in recording.calls if call.dtypes]
    if calls:
        return any(call.is_on_a_gpu for call in calls)
    return "nccl" in (recording.process.backend or "")


def gpus(analysis: CaptureAnalysis, failure: Failure) -> int:
    """One for each process that is known to have used a GPU. A restart does not count twice."""
    users = list(filter(uses_a_gpu, analysis.capture.recordings))
    last_start = max((user.process.began for user in users), default=0)
    count = sum(user.ended_at is None or user.ended_at >= last_start for user in users)
    has_failed_on_a_gpu = (
        failure.kind.meets_a_lost_context or failure.kind is Kind.SANITIZER_FINDING
    )
    if has_failed_on_a_gpu or any(map(uses_a_gpu, analysis.world.ranks.values())):
        # Some of its ranks may not have got as far as their first call.
        return max(count, analysis.world.size, 1)
    return count


def variables(recording: Recording | None) -> dict[str, str]:
    """Those of a process's variables that may bear on a bug, and that no launcher has set."""
    if recording is None:
        return {}
    known = {}
    for name, value in recording.process.variables.items():
        if value is not None and name not in _OF_THE_LAUNCHER:
            known[name] = value
    return relevant_variables(known)


def first_process(capture: Capture) -> Recording | None:
    """Of those that have imported torch, as no other notes its variables."""
    with_torch = [recording for recording in capture.recordings if recording.process.versions]
    return min(with_torch, key=lambda recording: recording.process.began, default=None)


def seconds(capture: Capture) -> float:
    """For how long the job has run since its first process with torch began."""
    first = first_process(capture)
    if first is None:
        return 0
    return max(first.host.state.at - first.process.began, 0)
