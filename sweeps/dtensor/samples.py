"""torch's own table of ops, and the sample inputs that it has for each."""

import functools
import re
import warnings
from contextlib import contextmanager

import torch
from hypothesis import settings
from hypothesis.internal.entropy import deterministic_PRNG
from torch.utils._pytree import tree_flatten

# Importing torch's test suite loads a Hypothesis profile of its own.
_profile = settings._current_profile
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402

settings.load_profile(_profile)

_INDICES = {id(entry): index for index, entry in enumerate(op_db)}
"""An entry of the table cannot be hashed, as a cache needs."""
_MOST_SAMPLES = 200
_MOST_ELEMENTS = 10_000
_LARGEST_VALUE = 1_000
"""Beside a larger one, the parts of a Partial would round the small values away."""
_WITHOUT_DEFINED_VALUES = re.compile("empty|resize")
_DEPENDING_ON_STORAGE = re.compile("as_strided")
_NOT_ON_DENSE_TENSORS = re.compile("sparse|jiterator")


def ops():
    """Each op's name, its function, and its entry in the table. An in-place form is another op."""
    left_out = (_WITHOUT_DEFINED_VALUES, _DEPENDING_ON_STORAGE, _NOT_ON_DENSE_TENSORS)
    for entry in op_db:
        name = re.sub(r"\W", "_", f"{entry.name}.{entry.variant_test_name}".rstrip("."))
        if any(words.search(name) for words in left_out) or _dtype_of(entry) is None:
            continue
        yield name, entry.op, entry
        if entry.inplace_variant:
            yield f"{name}_in_place", entry.inplace_variant, entry


class Sample:
    """The arguments of one call. They are the same in every process."""

    def __init__(self, sample):
        self.leaves, self._structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def call(self, function, device, *tensors):
        """Call `function` with these tensors in the place of the sample's own."""
        __tracebackhide__ = True
        others, leaves = iter(tensors), []
        for leaf in self.leaves:
            if isinstance(leaf, torch.Tensor):
                leaf = next(others)
            elif isinstance(leaf, str | torch.device) and str(leaf) == "cpu":
                leaf = device
            leaves.append(leaf)
        first, args, kwargs = self._structure.unflatten(leaves)
        return function(first, *args, **kwargs)

    def __str__(self):
        leaves = []
        for leaf in self.leaves:
            if isinstance(leaf, torch.Tensor):
                leaf = f"<{leaf.dtype} {list(leaf.shape)}>"
            leaves.append(leaf)
        first, args, kwargs = self._structure.unflatten(leaves)
        words = [*map(str, (first, *args)), *(f"{name}={value}" for name, value in kwargs.items())]
        return f"({', '.join(words)})"


def samples_of(entry):
    return _samples(_INDICES[id(entry)])


@functools.lru_cache(maxsize=2)
def _samples(index):
    entry = op_db[index]
    dtype = _dtype_of(entry)
    has_gradient = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    with _seeded(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made = entry.sample_inputs(
            "cpu", dtype, requires_grad=has_gradient and dtype.is_floating_point
        )
        samples = [sample for sample in map(Sample, made) if _suits(sample)]
    return samples[:: len(samples) // _MOST_SAMPLES + 1]


@contextmanager
def _seeded():
    """Hypothesis objects to a strategy that leaves a global generator changed."""
    with deterministic_PRNG(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _suits(sample):
    for tensor in sample.tensors:
        if tensor.layout != torch.strided or tensor.numel() > _MOST_ELEMENTS:
            return False
        if (
            tensor.is_floating_point()
            and tensor.numel()
            and tensor.detach().abs().nan_to_num(0, 0).max() > _LARGEST_VALUE
        ):
            return False
    return bool(sample.tensors)


def _dtype_of(entry):
    supported = entry.supported_dtypes("cpu")
    return next((dtype for dtype in (torch.float32, torch.int64) if dtype in supported), None)
