"""A kernel's error surfaces at some later call. These are the ops that may have caused it."""

from __future__ import annotations

from pytest_cudarepro._capture.analysis import CaptureAnalysis
from pytest_cudarepro._capture.recording import Recording
from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import Device, Op
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._inprocess import ring
from pytest_cudarepro._util.text import counted

_MOST_SUSPECTS = 20
_READ_BY_THE_HOST = ("aten._local_scalar_dense", "aten.nonzero", "aten.equal")


def surfaces_late(analysis: CaptureAnalysis) -> bool:
    """Whether the failure may have been reported after the op that has caused it."""
    if analysis.failure is None:
        return False
    kind, blamed = analysis.failure.kind, analysis.blamed
    if blamed and blamed.process.variables.get("CUDA_LAUNCH_BLOCKING") == "1":
        return False
    is_of_a_kernel = kind.loses_context or kind in (Kind.CUBLAS_ERROR, Kind.CUDNN_ERROR)
    return is_of_a_kernel and kind is not Kind.HARDWARE_FAULT


def suspect_ops(blamed: Recording) -> list[str]:
    """Its GPU ops since the host last got a result back, which would have shown the error."""
    latest_first: dict[str, None] = {}
    for entry, op in reversed(blamed.ops):
        if not _is_on_a_gpu(op):
            continue
        if entry.mark == ring.DONE and _waits_for_the_gpu(op):
            break
        latest_first[f"{call_text.op(op)} at {op.where}"] = None
    lines = list(latest_first)[:_MOST_SUSPECTS]
    if len(latest_first) > _MOST_SUSPECTS:
        lines.append(f"{counted(len(latest_first) - _MOST_SUSPECTS, 'earlier op')}, and then")
    return lines[::-1]


def _is_on_a_gpu(op: Op) -> bool:
    devices = [tensor.device for _, tensor in call_text.tensors_of(op)]
    return "cuda" in devices or Device("cuda") in op.arguments.values()


def _waits_for_the_gpu(op: Op) -> bool:
    is_a_copy = op.name == "aten._to_copy" and op.arguments.get("device") == Device("cpu")
    return op.name in _READ_BY_THE_HOST or (is_a_copy and not op.arguments.get("non_blocking"))
