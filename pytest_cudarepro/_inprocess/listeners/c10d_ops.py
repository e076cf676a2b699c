"""The ops of `torch.ops.c10d`, and where their tensors are."""

from __future__ import annotations

from typing import Any

from pytest_cudarepro._util.unpatched import BUILTINS

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

OPS: dict[str, tuple[str, int | None, int | None]] = {
    "allreduce_": ("all_reduce", 0, None),
    "allreduce_coalesced_": ("all_reduce", 0, None),
    "allgather_": ("all_gather", 1, 0),
    "allgather_coalesced_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather_into_tensor", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", 1, 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", 1, 0),
    "alltoall_": ("all_to_all", 1, 0),
    "alltoall_base_": ("all_to_all_single", 1, 0),
    "broadcast_": ("broadcast", 0, None),
    "reduce_": ("reduce", 0, None),
    "gather_": ("gather", 1, 0),
    "gather_into_tensor_": ("gather_into_tensor", 1, 0),
    "scatter_": ("scatter", 1, 0),
    "barrier": ("barrier", None, None),
    "monitored_barrier_": ("monitored_barrier", None, None),
    "send": ("send", 0, None),
    "recv_": ("recv", None, 0),
    "recv_any_source_": ("recv", None, 0),
}
"""For each op of c10d: its name in torch.distributed, and the places of its input and output."""


def flattened(given: Any) -> list[Any]:
    """An argument is a tensor, a list of them, or a list of such lists."""
    if type(given) is not list:
        return [given]
    tensors = []
    for part in given:
        tensors += flattened(part)
    return tensors
