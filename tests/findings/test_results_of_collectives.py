"""Real fingerprints of right and of wrong results, as the judge takes them."""

from functools import reduce

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_cudarepro._findings import results
from pytest_cudarepro._findings.members import Member
from pytest_cudarepro._findings.records import Call, Process, Writer
from pytest_cudarepro._inprocess.sanitizers.collectives import fingerprints
from pytest_cudarepro._inprocess.sanitizers.collectives.results import as_pieces, reading_of

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def pieces(tensor, reduction):
    numbers = [part.tolist() for part in reading_of([tensor], reduction).tensors]
    return as_pieces(numbers, is_reduced=reduction is not None)


def member(rank, size, **fields):
    record = {"is": "call", "at": 0, "join": 1, "channel": "0", "number": 7, "name": "all_reduce"}
    record |= {"dtype": "float32", "item_size": 4, "inputs": [[2, 3]], "where": "job.py:5"}
    call = msgspec.convert(record | fields | {"rank": rank, "size": size}, Call)
    return Member(Writer(f"{rank}-1-a", Process(rank=rank, size=size)), call)


def judged(inputs, result, reduction):
    dtype = result.dtype
    fields = {"dtype": str(dtype)[6:], "item_size": dtype.itemsize, "inputs": [list(result.shape)]}
    if dtype.is_floating_point:
        fields["limits"] = torch.finfo(dtype).eps, torch.finfo(dtype).tiny, torch.finfo(dtype).max
    fields |= {"reduction": reduction, "got": pieces(result, reduction)}
    sent = [pieces(one, reduction) for one in inputs]
    return results.judge([member(n, len(sent), sent=one, **fields) for n, one in enumerate(sent)])


def values(length, dtype, seed, *, mean=0.0, spread=1.0):
    noise = torch.randn(length, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return (mean + spread * noise).to(dtype)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    dtype=st.sampled_from(FLOATS),
    ranks=st.sampled_from([2, 3, 8]),
    length=st.sampled_from([0, 1, 33, 1024, 5000]),
    scale=st.sampled_from([1e-42, 1e-25, 1e-6, 1.0, 1e4, 1e25, 1e38]),
    shape=st.sampled_from([(0, 1), (1 / 3, 0), (1, 0.01)]),
    reduction=st.sampled_from(["SUM", "AVG", "PRODUCT", "MAX"]),
)
def test_rounding_is_never_a_finding(dtype, ranks, length, scale, shape, reduction):
    mean, spread = scale * shape[0], scale * shape[1]
    inputs = [values(length, dtype, rank, mean=mean, spread=spread) for rank in range(ranks)]
    terms = [one / ranks for one in inputs] if reduction == "AVG" else inputs
    fold = {"PRODUCT": torch.mul, "MAX": torch.maximum}.get(reduction, torch.add)
    assert judged(inputs, reduce(fold, terms), reduction).findings == []


MISTAKES = {
    "a rank is left out": lambda total, inputs: total - inputs[0],
    "it is averaged": lambda total, inputs: total / len(inputs),
    "it is permuted": lambda total, inputs: total.view(50, -1).t().flatten(),
    "its end is stale": lambda total, inputs: torch.cat([total[:-1000], inputs[0][-1000:]]),
    "it has a NaN": lambda total, inputs: total.index_fill(0, torch.tensor(77), torch.nan),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_sum(dtype, mistake):
    inputs = [values(5000, dtype, rank) for rank in range(3)]
    if (dtype, mistake) == (torch.float16, "it has a NaN"):
        inputs = [one / 100 for one in inputs]
    right = judged(inputs, sum(inputs), "SUM")
    assert (right.findings, right.counts) == ([], ["results"] * 3)
    [finding] = judged(inputs, MISTAKES[mistake](sum(inputs), inputs), "SUM").findings
    assert finding.message == "all_reduce #7 did not give the sum of the ranks' inputs"


def test_one_wrong_element_among_a_million_of_float32():
    inputs = [values(1 << 20, torch.float32, rank) for rank in range(2)]
    total = sum(inputs)
    total[123457] += 1
    assert judged(inputs, total, "SUM").findings


@pytest.mark.parametrize(
    ("reduction", "dtype", "inputs", "right", "wrong"),
    [
        ("SUM", torch.int8, [[100], [100]], [-56], [127]),
        ("SUM", torch.bool, [[1, 0], [1, 0]], [1, 0], [0, 0]),
        ("BXOR", torch.int64, [[2**62 + 1], [3]], [2**62 + 2], [2**62 + 3]),
        ("MIN", torch.float32, [[1, 5], [2, 4]], [1, 4], [3, 9]),
        ("PRODUCT", torch.float32, [[2, 0], [3, 4]], [6, 0], [5, 4]),
    ],
)
def test_other_reductions(reduction, dtype, inputs, right, wrong):
    *inputs, right, wrong = (torch.tensor(one).to(dtype) for one in (*inputs, right, wrong))
    assert not judged(inputs, right, reduction).findings
    assert judged(inputs, wrong, reduction).findings


def test_an_infinite_input_is_counted_and_not_accused():
    inputs = [torch.tensor([torch.inf, 1]), torch.ones(2)]
    judgement = judged(inputs, sum(inputs), "SUM")
    assert (judgement.findings, judgement.counts) == ([], ["infinite results"] * 2)


@pytest.mark.parametrize("length", [1, 7, 509, 1018, 100_003])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64, torch.complex64])
def test_a_hash_follows_the_values_and_not_their_layout(length, dtype):
    def of(tensor):
        return fingerprints.exact(tensor).item()

    tensor = (values(length + 1, torch.float64, 0).abs() * 50 + 1).to(dtype)[1:]
    assert of(tensor) == of(tensor.clone()) == of(torch.stack([tensor, tensor], 1)[:, 0])
    changed = [-tensor, torch.cat([tensor[:-1], tensor[-1:] * 2])]
    if length > 1:
        changed += [tensor.flip(0), tensor.roll(1)]
    assert of(tensor) not in map(of, changed)


def test_fingerprints_leave_the_random_numbers_alone():
    fingerprints.forget_weights()
    before = torch.get_rng_state()
    fingerprints.linear(torch.ones(5000)), fingerprints.exact(torch.ones(5000))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("usual", "odd", "aspect", "is_certain"),
    [
        ({}, {"dtype": "int32"}, "dtype", True),
        ({"reduction": "SUM"}, {"reduction": "MAX"}, "reduction", True),
        ({"name": "broadcast", "peer": 0}, {"peer": 1}, "root", True),
        ({}, {"name": "broadcast"}, "collective", True),
        ({}, {"inputs": [[3, 2]]}, "shape", True),
        ({}, {"inputs": [[5]]}, "shape", True),
        ({}, {"inputs": [[6]]}, "shape", False),
        (
            {"name": "broadcast"},
            {"dtype": "uint8", "item_size": 1, "inputs": [[24]]},
            "dtype",
            False,
        ),
    ],
)
def test_ranks_that_disagree(usual, odd, aspect, is_certain):
    calls = [member(rank, 3, **usual | (odd if rank == 1 else {})) for rank in range(3)]
    [finding] = results.judge(calls).findings
    assert finding.message.startswith(f"the ranks differ in the {aspect} of")
    assert (finding.is_certain, finding.blamed.process.rank) == (is_certain, 1)
    assert results.judge(calls[:2]).findings[0].blamed is None, "of two, neither is outvoted"


def test_a_reduction_that_torch_does_not_tell_is_no_disagreement():
    calls = [member(0, 2, reduction="unknown"), member(1, 2, reduction="SUM")]
    assert results.judge(calls).findings == []
