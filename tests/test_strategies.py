import itertools
import math

import pytest
import torch
from harness import torch_is
from hypothesis import Phase, example, given, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from pytest_cudarepro.strategies import (
    TensorSpec,
    dtypes,
    placements,
    shapes,
    sizes,
    splits,
    tensor_specs,
)

seeded = settings(derandomize=True, deadline=None)


def drawn(strategy, number):
    values = []

    @seed(number)
    @settings(database=None, phases=[Phase.generate], deadline=None)
    @given(strategy)
    def collect(value):
        values.append(value)

    collect()
    return values


@seeded
@given(st.data(), st.integers(0, 2**40), st.integers(0, 2**40))
def test_sizes_stay_in_bounds(data, low, extra):
    assert low <= data.draw(sizes(low, low + extra)) <= low + extra


@pytest.fixture(scope="module")
def twenty_runs():
    return [drawn(sizes(1, 100_000), number) for number in range(20)]


@pytest.mark.parametrize("edge", [1, 33, 4096, 65_535, 65_537, 100_000])
def test_an_edge_size_is_found_on_nearly_every_seed(twenty_runs, edge):
    assert sum(edge in values for values in twenty_runs) >= 19


@seeded
@given(
    st.data(), st.integers(0, 4), st.integers(0, 2), st.integers(1, 2**17), st.integers(1, 2**22)
)
def test_shapes_keep_to_their_budget(data, dims, more, side, numel):
    shape = data.draw(shapes(min_dims=dims, max_dims=dims + more, max_side=side, max_numel=numel))
    assert dims <= len(shape) <= dims + more
    assert max(shape, default=0) <= side and math.prod(shape) <= numel


def test_every_dimension_gets_to_be_large():
    found = drawn(shapes(min_dims=3, max_dims=3), 0)
    assert all(any(shape[dim] >= 1024 for shape in found) for dim in range(3))


@seeded
@example(TensorSpec((32_736,), torch.float16, (1,), 17))
@given(tensor_specs(max_bytes=2**16))
def test_a_spec_builds_what_it_says_and_prints_as_code(spec):
    tensor = spec.build("cpu")
    assert (tensor.shape, tensor.dtype, tensor.stride()) == (spec.shape, spec.dtype, spec.strides)
    assert tensor.storage_offset() == spec.storage_offset
    assert tensor.untyped_storage().nbytes() <= 2**16
    again = eval(repr(spec), {"torch": torch, "TensorSpec": TensorSpec})
    assert again == spec and torch.equal(again.build(), tensor)


@seeded
@given(tensor_specs(shape=shapes(max_numel=2**12), dtype=dtypes(torch.float32, torch.int32)))
def test_values_are_distinct(spec):
    assert spec.build().unique().numel() == math.prod(spec.shape)


def test_specs_cover_the_layouts():
    specs = drawn(tensor_specs(shape=(2, 3, 4, 5)), 0)
    assert {spec.strides for spec in specs} == {
        (60, 20, 5, 1),
        (120, 40, 10, 2),
        (1, 2, 6, 24),
        (60, 1, 15, 3),
    }
    assert any(spec.storage_offset % 2 for spec in specs)


@seeded
@given(st.data(), st.integers(0, 10**5), st.integers(1, 8))
def test_splits_add_up(data, total, parts):
    split = data.draw(splits(total, parts))
    assert (sum(split), len(split)) == (total, parts) and min(split) >= 0


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (sizes(5, 1), "swap them"),
        (sizes(-1, 1), "whole number from 0"),
        (shapes(min_dims=3, max_dims=2), "no shape has"),
        (dtypes("float32"), "not a torch.dtype"),
        (tensor_specs(shape=(2**20, 2**20)), "raise max_bytes"),
        (splits(4, 0), "at least 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_impossible_arguments(strategy, message):
    with pytest.raises(InvalidArgument, match=message):
        drawn(strategy, 0)


def test_a_spec_that_was_stored_before_it_had_a_sign_builds_and_prints_as_it_did():
    spec = TensorSpec((2, 2), torch.int8, (1, 2), 1)
    del vars(spec)["signed"]  # as in an older pickle
    assert spec.build().tolist() == spec.build(rank=0).tolist() == [[2, 4], [3, 5]]
    assert "signed" not in repr(spec) and eval(repr(spec)) == spec


@seeded
@given(tensor_specs(shape=shapes(min_side=1, max_numel=600), signed=True, expanded=True))
def test_each_rank_gets_other_values_in_every_place(spec):
    for one, other in itertools.combinations([spec.build(rank=rank) for rank in range(8)], 2):
        assert (one != other).all()
    assert eval(repr(spec)) == spec


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.complex64])
def test_signed_values_have_both_signs_and_the_same_magnitudes(dtype):
    plain, signed = (TensorSpec((300,), dtype, (2,), signed=sign).build() for sign in (False, True))
    assert signed.real.min() < 0 < signed.real.max() and torch.equal(signed.real.abs(), plain.real)
    assert not dtype.is_complex or signed.imag.all()


def test_only_on_request_do_elements_share_memory():
    def is_expanded(spec):
        return 0 in spec.strides

    assert any(map(is_expanded, drawn(tensor_specs(expanded=True), 0)))
    assert not any(map(is_expanded, drawn(tensor_specs(), 0)))


@pytest.mark.skipif(not torch_is(">=2.5"), reason="DTensor has a public module from 2.5")
def test_placements_are_all_that_fit_and_mix_no_sorts_of_partial():
    from torch.distributed.tensor import Partial, Replicate, Shard

    others = [Replicate(), Shard(0)]
    partials = [Partial(sort) for sort in ("sum", "avg", "max", "min", "product")]
    pairs = {pair for one in partials for pair in itertools.product([*others, one], repeat=2)}
    assert set(drawn(placements(1, 2), 0)) == pairs
    assert set(drawn(placements(0, partial=["max"]), 0)) == {(Replicate(),), (Partial("max"),)}


@pytest.mark.parametrize("options", [{"ndim": -1}, {"mesh_ndim": 0}, {"partial": "sum"}])
def test_placements_names_a_bad_argument(options):
    with pytest.raises(InvalidArgument, match=rf"placements\(\): {next(iter(options))}"):
        drawn(placements(**{"ndim": 1, **options}), 0)
