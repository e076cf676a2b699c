"""Every op of torch's own table, on its samples, by placement.

These sweeps look for what is silent, and for ranks that part ways. DTensor does not claim to
support all of these ops, so any error on all ranks counts as a refusal here.
"""

from functools import partial

import pytest
from hypothesis import given, note
from hypothesis import strategies as st

pytest.importorskip("numpy", reason="torch's table of ops needs numpy")
pytest.importorskip("expecttest", reason="torch's table of ops needs expecttest")

from pytest_cudarepro.strategies import placements
from pytest_cudarepro.testing import CannotCompare, Refusal, assert_same_as_one_process

from ..depth import add_sweep
from .meshes import distribute, mesh_of, name_of_sweep, on_mesh
from .samples import ops, samples_of
from .watching import AroundKnownBugs

EXAMPLES = {(2,): 4, (3,): 0.3, (2, 2): 0.2}


@st.composite
def cases(draw, entry, mesh_ndim):
    """The number of a sample, and the placements of each of its tensors."""
    samples = samples_of(entry)
    if not samples:
        pytest.skip("no sample has a small, dense tensor")
    number = draw(st.integers(0, len(samples) - 1))
    drawn = []
    for tensor in samples[number].tensors:
        options = {} if tensor.is_floating_point() else {"partial": ()}
        drawn.append(draw(placements(tensor.ndim, mesh_ndim, **options)))
    return number, *drawn


def sweep(name, function, entry, shape):
    @on_mesh(shape)
    @given(case=cases(entry, len(shape)))
    def test(process_group, case):
        number, *where = case
        sample, mesh = samples_of(entry)[number], mesh_of(process_group, shape)
        note(f"{name}{sample}")
        tensors = [distribute(one, mesh, at) for one, at in zip(sample.tensors, where, strict=True)]
        call = partial(sample.call, function, process_group.device)
        backward = any(tensor.requires_grad for tensor in tensors)
        try:
            with AroundKnownBugs(most_mixes=40):
                assert_same_as_one_process(call, *tensors, backward=backward, refused=(Exception,))
        except CannotCompare as error:  # many a sample does not suit the op's in-place form
            raise Refusal(str(error)) from None

    return test


for _shape, _examples in EXAMPLES.items():
    for _name, *_op in ops():
        _make = partial(sweep, _name, *_op, _shape)
        add_sweep(globals(), name_of_sweep(_name, _shape), _examples, _make)
