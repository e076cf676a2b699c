"""Reading an op of c10d: what this rank gives to it and gets from it, and whom it meets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pytest_cudarepro._compat import dispatch_api, work_api
from pytest_cudarepro._inprocess.listeners.base import CollectiveCall
from pytest_cudarepro._inprocess.listeners.c10d_ops import OPS, flattened
from pytest_cudarepro._inprocess.sanitizers import sites
from pytest_cudarepro._inprocess.sanitizers.channels import Channels, Pair
from pytest_cudarepro._inprocess.sanitizers.flight import Flight
from pytest_cudarepro._util.unpatched import BUILTINS

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

_CPU = torch.device("cpu")


def flight_of(call: CollectiveCall, channels: Channels, from_python: Sequence[Any]) -> Flight:
    """`from_python` has the arguments of the call that has led to this op."""
    name, input_place, output_place = OPS[call.op]
    arguments, given = call.arguments, list(call.arguments.values())
    inputs = [] if input_place is None else flattened(given[input_place])
    outputs = [] if output_place is None else flattened(given[output_place])
    device = next((tensor.device for tensor in [*inputs, *outputs, *flattened(given[0])]), _CPU)
    process_group = work_api.unboxed(arguments["process_group"])
    group, backend = (
        work_api.describe(process_group),
        work_api.backend_of(process_group, device),
    )
    peer = next((arguments[key] for key in ("root_rank", "src", "dst") if key in arguments), None)

    pair = None
    if name == "all_reduce" or (name == "reduce" and peer == group.rank):
        outputs = inputs
    elif name == "broadcast" and peer != group.rank:
        inputs, outputs = [], inputs
    elif name == "gather_into_tensor" and peer != group.rank:
        outputs = []
    elif name == "send":
        pair = Pair(group.rank, arguments["dst"], arguments["tag"])
    elif name == "recv":
        pair = Pair(peer, group.rank, arguments["tag"])
    channel, number = channels.next_call(group, backend, pair)
    return Flight(
        op=call.op,
        name=name,
        arguments=arguments,
        inputs=inputs,
        outputs=outputs,
        site=sites.here(),
        backend=backend,
        is_on_cuda=device.type == "cuda",
        group=group.id,
        rank=group.rank,
        size=group.size,
        peer=peer,
        reduction=_reduction_of(arguments, from_python),
        channel=channel,
        number=number,
    )


def _reduction_of(arguments: dict[str, Any], from_python: Sequence[Any]) -> str | None:
    if "reduce_op" not in arguments:
        return None
    name = dispatch_api.name_of_reduction(arguments["reduce_op"])
    return name or work_api.reduction_among(from_python) or "unknown"
