"""Common expressions, by placement, on even, uneven and empty shards.

Unlike those of torch's table, these must work or be clearly refused.
"""

import math
from functools import partial

import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.distributed.tensor import Replicate, Shard

from pytest_cudarepro import strategies
from pytest_cudarepro.testing import assert_same_as_one_process

from ..depth import add_sweep
from .expressions import EXPRESSIONS
from .meshes import distribute, mesh_of, name_of_sweep, on_mesh
from .watching import AroundKnownBugs

EXAMPLES = {(2,): 32, (3,): 6, (2, 2): 4}
LONGEST_SIDE = 6


def operand(shape, number, is_transposed):
    """Values of both signs that are exact in binary. No two are equal, so none tie."""
    count = math.prod(shape)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(number))
    values = (order - count // 2 + (2 * number + 1) / 8) / 2 ** max(count.bit_length() - 3, 0)
    if is_transposed:
        return values.view(shape[::-1]).permute(*reversed(range(len(shape))))
    return values.view(shape)


def each_dimension_sharded(operands):
    """The commonest placements, which a few random examples could miss."""
    for number, letters in enumerate(operands):
        for dim in range(len(letters)):
            placements = [(Replicate(),)] * len(operands)
            placements[number] = (Shard(dim),)
            yield tuple(placements)


def sweep(dimensions, function, shape):
    operands = dimensions.split()
    sides = {letter: st.integers(1, LONGEST_SIDE) for letter in sorted(set("".join(operands)))}
    where = st.tuples(*(strategies.placements(len(letters), len(shape)) for letters in operands))

    @on_mesh(shape)
    @given(placements=where, transposed=st.booleans(), **sides)
    def test(process_group, placements, transposed, **sides):
        mesh, tensors = mesh_of(process_group, shape), []
        for number, letters in enumerate(operands):
            whole = operand([sides[letter] for letter in letters], number, transposed)
            tensors.append(distribute(whole, mesh, placements[number]))
        with AroundKnownBugs():
            assert_same_as_one_process(function, *tensors)

    if shape == (2,):
        for placements in each_dimension_sharded(operands):
            test = example(placements=placements, transposed=False, **dict.fromkeys(sides, 4))(test)
    return test


for _shape, _examples in EXAMPLES.items():
    for _name, _expression in EXPRESSIONS.items():
        _make = partial(sweep, *_expression, _shape)
        add_sweep(globals(), name_of_sweep(_name, _shape), _examples, _make)
