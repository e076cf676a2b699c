"""Seeing each ATen op that is called on a DTensor, before any rank has begun it.

A bug lies in the rule for an ATen op, which many of torch's functions and gradients come down to.
So the known bugs are recognised here, and not by the function that a sweep calls.
"""

import math

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pytest_cudarepro.testing import Refusal

from ..known import name_in_events
from .call import Call, is_sharded, is_spread
from .known_bugs import KNOWN


class AroundKnownBugs(TorchDispatchMode):
    """It refuses an op that would meet a known bug. All ranks see the same, and refuse together."""

    def __init__(self, most_mixes=math.inf):
        """For an op with no rule, DTensor traces its decomposition for every mix of placements."""
        super().__init__()
        self._most_mixes = most_mixes

    def __enter__(self):
        self._met = set()
        return super().__enter__()

    def __exit__(self, *error):
        name_in_events(self._met)  # not earlier, as a backward pass may run in another thread
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if _draws_random_numbers(op):
            raise Refusal(f"{op} draws random numbers, which differ from those of one process")
        if DTensor in types:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, DTensor)]
            call = Call(op, args, kwargs, tensors)
            if _mixes_to_trace(call) > self._most_mixes:
                raise Refusal(f"DTensor would take many seconds to find a strategy for {op}")
            if call.name == "_conj" and call.has(is_spread):
                raise Refusal(
                    "the collectives refuse a lazily conjugated shard, on some ranks only"
                )
            self._met.update(KNOWN.met_by(call))
        return op(*args, **kwargs)


def _mixes_to_trace(call):
    if call.has_a_rule:
        return 0
    used = {placement for tensor in call.tensors for placement in tensor.placements}
    others = 1 + sum(placement.is_partial() for placement in used)
    shards = [tensor.ndim if call.has(is_sharded) else 0 for tensor in call.tensors]
    return math.prod(count + others for count in shards)


def _draws_random_numbers(op):
    # Attention has the tag for its dropout, which is a separate op on the CPU.
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
