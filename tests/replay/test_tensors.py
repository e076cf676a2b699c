import math

import pytest
import torch

from pytest_cudarepro._facts.calls import Opaque, Tensor
from pytest_cudarepro._replay import tensors
from pytest_cudarepro._replay.draft import CannotReplay


def built(recorded):
    names = {"torch": torch}
    exec("\n".join(tensors.statements("x", recorded, "gpu")), names)
    return names["x"]


@pytest.mark.parametrize(
    ("recorded", "values"),
    [
        (Tensor("float32", (2,)), [1, 1]),
        (Tensor("int32", (1, 2)), [[0, 0]]),
        (Tensor("bfloat16", ()), 1),
        (Tensor("float32", (0, 3)), []),
        (Tensor("int64", (2,), fill=1), [1, 1]),
        (Tensor("int64", (2,), fill=7), [7, 7]),
        (Tensor("float32", (2,), fill=7), [7, 7]),
        (Tensor("float32", (2,), fill="-inf"), [-math.inf] * 2),
        (Tensor("int64", (), values=(5,)), 5),
        (Tensor("int64", (1, 1), values=(5,)), [[5]]),
        (Tensor("float32", (2,), values=(1, 2)), [1, 2]),
        (Tensor("bool", (2,), values=(1, 0)), [True, False]),
        (Tensor("float64", (2, 2), values=(1, 0.5, "inf", 4)), [[1, 0.5], [math.inf, 4]]),
        (Tensor("int64", (2, 2), strides=(1, 4), values=(1, 2, 3, 4)), [[1, 2], [3, 4]]),
        (Tensor("int64", (2, 2), strides=(0, 1), values=(1, 2, 1, 2)), [[1, 2], [1, 2]]),
        (Tensor("int64", (2, 3), extremes=((4, 9),), fill=8), [[8, 8, 8], [8, 9, 8]]),
        (Tensor("int64", (2,), extremes=((1, 9), (0, -1))), [-1, 9]),
        (Tensor("int64", (2,), extremes=((2, 9),)), [0, 0]),
        (Tensor("int64", (64,), values=tuple(range(1000, 1064))), list(range(1000, 1064))),
    ],
)
def test_the_code_builds_the_recorded_tensor(recorded, values):
    tensor = built(recorded)
    assert (tensor.dtype, tensor.shape) == (getattr(torch, recorded.dtype), recorded.shape)
    assert tensor.tolist() == values
    if recorded.strides:
        assert tensor.stride() == recorded.strides
    assert max(map(len, tensors.statements("x", recorded, "gpu"))) <= 96


def test_a_freed_storage_is_freed_again():
    assert built(Tensor("float32", (3,), storage=0)).untyped_storage().nbytes() == 0


@pytest.mark.parametrize(
    ("recorded", "code"),
    [
        (Tensor("float32", (2, 3)), "x = torch.ones(2, 3)"),
        (Tensor("int64", (2,), values=(3, 4)), "x = torch.tensor([3, 4])"),
        (Tensor("float16", (2,), "cuda"), "x = torch.ones(2, dtype=torch.float16, device=gpu)"),
    ],
)
def test_a_dtype_and_a_device_are_named_only_where_needed(recorded, code):
    assert tensors.statements("x", recorded, "gpu") == [code]


@pytest.mark.parametrize(("strides", "elements"), [(None, 6), ((0, 0), 6), ((100, 1), 103)])
def test_a_size_counts_the_storage_that_strides_skip(strides, elements):
    assert tensors.elements(Tensor("float32", (2, 3), strides=strides)) == elements


@pytest.mark.parametrize(
    ("recorded", "reason"),
    [(Opaque("a sparse tensor"), "a sparse tensor"), (Tensor("int8", (), "xpu"), "device xpu")],
)
def test_what_a_test_cannot_build_is_refused(recorded, reason):
    with pytest.raises(CannotReplay, match=reason):
        tensors.dense(recorded)
