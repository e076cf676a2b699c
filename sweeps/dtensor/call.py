"""A call of an ATen op on DTensors, in the terms in which known bugs are described."""

import math
from dataclasses import dataclass

from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Call:
    op: object
    args: tuple
    kwargs: dict
    tensors: list
    """Its DTensors, in the order of the arguments."""

    @property
    def name(self):
        """Such as `sum`, or `add_`."""
        return self.op.overloadpacket.__name__

    @property
    def first(self):
        return self.tensors[0]

    @property
    def has_a_rule(self):
        """For any other op, DTensor derives one from the op's decomposition."""
        dispatcher = DTensor._op_dispatcher
        tables = (
            dispatcher.sharding_propagator.op_strategy_funcs,
            dispatcher.sharding_propagator.op_single_dim_strategy_funcs,
            dispatcher.sharding_propagator.op_to_rules,
            dispatcher._custom_op_handlers,
        )
        return any(self.op in table for table in tables)

    def argument(self, name):
        """Its value or its default, or None if the op has no such argument."""
        for position, argument in enumerate(self.op._schema.arguments):
            if argument.name == name and position < len(self.args):
                return self.args[position]
            if argument.name == name:
                return self.kwargs.get(name, argument.default_value)
        return None

    def has(self, quality):
        return any(map(quality, self.tensors))


def is_sharded(tensor):
    return not all(one.is_replicate() or one.is_partial() for one in tensor.placements)


def is_partial(tensor, *sorts):
    """Whether it is a Partial of one of these sorts, or of any if none is given."""
    found = {placement.reduce_op for placement in tensor.placements if placement.is_partial()}
    return bool(found.intersection(sorts) if sorts else found)


def is_spread(tensor):
    return is_sharded(tensor) or is_partial(tensor)


def may_be_uneven(tensor):
    """Whether sharding one of its dimensions over the whole mesh would give unequal shards."""
    return any(side % tensor.device_mesh.size() for side in tensor.shape)


def may_leave_a_rank_empty(tensor):
    """As the shards fill from the first, that happens even to four elements on three ranks."""
    ranks = tensor.device_mesh.size()
    return any(side <= math.ceil(side / ranks) * (ranks - 1) for side in tensor.shape)
