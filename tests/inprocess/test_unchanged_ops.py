"""torch's own samples of its ops, with and without the dispatch mode.

This takes a seeded sample. `CUDAREPRO_TEST_OPS=1/1` takes every op, and `2/8` the second eighth.
"""

import math
import os
import random
import re
from collections import Counter
from contextlib import nullcontext
from functools import partial
from itertools import islice

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from watched import Error, outcome

pytestmark = [pytest.mark.slow, pytest.mark.cuda_isolated(timeout=1800)]

SAMPLED_OPS = 40
INPUTS_FOR_EACH_DTYPE = 3
MOST_OFFERED = 40
MOST_ELEMENTS = 5000
DTYPES = (torch.float32, torch.complex64, torch.int64)
CONTEXTS = {
    "plain": nullcontext,
    "inference": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu"),
}
UNSET_MEMORY = ("empty", "new_empty", "resize")
KNOWN_DIFFERENCES = {
    ("linalg.pinv", "autocast"),  # it stays in float32
    ("unsafe_split", "inference"),  # its parts are not known to be views
}
NUMBER = re.compile(r"([+-]?\d+(?:\.\d+)?(?:e[+-]\d+)?)")


def chosen_ops():
    from torch.testing._internal import common_methods_invocations as torchs

    of_lists = [op for name, ops in vars(torchs).items() if is_a_foreach_db(name) for op in ops]
    ops = [op for op in [*torchs.op_db, *of_lists] if not op.name.startswith(UNSET_MEMORY)]
    piece = os.environ.get("CUDAREPRO_TEST_OPS")
    if piece is None:
        return random.Random(0).sample(ops, SAMPLED_OPS)
    number, pieces = map(int, piece.split("/"))
    return ops[number - 1 :: pieces]


def is_a_foreach_db(name):
    return name.startswith("foreach_") and name.endswith("_op_db")


def samples_of(op, dtype):
    torch.manual_seed(0)
    needs_grad = op.supports_autograd and dtype != torch.int64
    options = {}
    if op.name.startswith("_foreach"):
        options = {"num_input_tensors": [2]}
    offered = op.sample_inputs("cpu", dtype, requires_grad=needs_grad, **options)
    samples = [sample for sample in islice(offered, MOST_OFFERED) if is_small(sample)]
    return random.Random(0).sample(samples, min(len(samples), INPUTS_FOR_EACH_DTYPE))


def is_small(sample):
    tensors = tensors_in((sample.input, sample.args, sample.kwargs))
    return all(tensor.numel() <= MOST_ELEMENTS for tensor in tensors)


def copies(given, *, with_grad=True):
    def copy(tensor):
        return tensor.detach().clone().requires_grad_(with_grad and tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy, given)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def run(op, sample, variant, context):
    """All that a job could see of one call."""
    function = op.inplace_variant if variant == "in-place" else op
    given = (sample.input, sample.args, sample.kwargs)
    first, args, kwargs = copies(given, with_grad=variant != "out")
    leaves = [tensor for tensor in tensors_in((first, args, kwargs)) if tensor.requires_grad]
    if variant == "in-place":
        first = tree_map_only(torch.Tensor, torch.clone, first)  # a leaf must not be changed
    if variant == "out":
        out = tree_map_only(torch.Tensor, torch.zeros_like, op(first, *args, **kwargs))
        kwargs = {**kwargs, "out": out}
    inputs = tensors_in((first, args, kwargs))
    before = [tensor._version for tensor in inputs]

    with context():
        result = function(first, *args, **kwargs)

    seen = {"result": result, "inputs": inputs}
    seen["versions"] = [tensor._version - old for tensor, old in zip(inputs, before, strict=True)]
    seen["views"] = [
        any(tensor._base is source for source in inputs) for tensor in tensors_in(result)
    ]
    outputs = [tensor for tensor in tensors_in((result, first)) if tensor.grad_fn]
    if outputs and leaves:
        try:
            loss = sum(output.to_dense().abs().sum() for output in outputs)
            seen["gradients"] = torch.autograd.grad(loss, leaves, allow_unused=True)
        except Exception as error:
            seen["gradients"] = Error(error)
    return seen


def calls_of(op):
    variants = ["function"]
    if op.inplace_variant:
        variants.append("in-place")
    if op.supports_out:
        variants.append("out")
    for dtype in DTYPES:
        if not op.supports_dtype(dtype, "cpu"):
            continue
        for sample in samples_of(op, dtype):
            for variant in variants:
                for name, context in CONTEXTS.items():
                    if name == "plain" or dtype == torch.float32:
                        yield (dtype, variant, name), partial(run, op, sample, variant, context)


def errors_of(op):
    if op.error_inputs_func:
        for case in op.error_inputs("cpu"):
            if is_small(case.sample_input):
                yield (
                    (None, "function", "plain"),
                    partial(run, op, case.sample_input, "function", nullcontext),
                )


def test_values_errors_gradients_and_versions_are_the_same():
    torch.set_num_threads(1)
    counts, differences = Counter(), {}
    for op in chosen_ops():
        counts["ops"] += 1
        for (dtype, variant, context), call in [*calls_of(op), *errors_of(op)]:
            alone = outcome(call, is_watched=False)
            watched = outcome(call, is_watched=True)
            counts["errors" if isinstance(alone, Error) else "results"] += 1
            if watched == alone:
                continue
            if differ_only_by_rounding(alone, watched):
                counts["rounded otherwise"] += 1
            elif (op.name, context) in KNOWN_DIFFERENCES:
                counts["known to differ"] += 1
            else:
                differences[f"{op.full_name} {dtype} {variant} {context}"] = alone, watched
    print(counts)
    assert counts["results"] > counts["errors"] > 0
    assert differences == {}


def differ_only_by_rounding(alone, watched):
    """Under any mode, torch computes a few ops by another path, such as the gradient of `prod`."""
    first, second = NUMBER.split(str(alone)), NUMBER.split(str(watched))
    if first[::2] != second[::2]:
        return False
    pairs = zip(first[1::2], second[1::2], strict=True)
    return all(math.isclose(float(one), float(other), rel_tol=1e-3) for one, other in pairs)
