"""What is read off a Triton kernel's source. These functions are never run."""

from types import FunctionType, SimpleNamespace

import pytest

from pytest_cudarepro._inprocess.sanitizers.extents import FIRST, MAYBE, SOME
from pytest_cudarepro._inprocess.sanitizers.kernel_source import touches_of

tl = SimpleNamespace()


def scale(x, out, n, BLOCK):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, 2 * tl.load(x + offsets, mask=offsets < n), mask=offsets < n)


def by_rows(x, out, stride, width):
    row = tl.program_id(axis=0)
    x += row * stride
    for start in range(0, width, 64):
        columns = start + tl.arange(0, 64)[None, :]
        tl.atomic_add(pointer=out + row, val=tl.sum(tl.load(x + columns)))


def into_slots(values, slots, cache):
    token = tl.program_id(0)
    slot = tl.load(slots + token)
    tl.store(cache + slot * 64 + tl.arange(0, 64), tl.load(values + token))


def into_a_layer(cache, layer):
    tl.store(cache + layer * 64, 0)


def with_a_bias(out, bias, unused, HAS_BIAS):
    value = 0
    if HAS_BIAS:
        value = tl.load(bias)
    tl.store(out, value)


def put(value, pointer):
    tl.store(pointer, value)


def through_a_helper(x, out):
    put(tl.load(x), pointer=out)


def through_a_block_pointer(x, out):
    source, target = tl.make_block_ptr(base=x), tl.make_tensor_descriptor(out)
    target.store([0], tl.load(tl.advance(source, (1,))))


def either(first, second):
    tl.store(tl.where(tl.program_id(0) > 0, first, second), 0)


READ, WRITE = False, True


@pytest.mark.parametrize(
    ("kernel", "touches"),
    [
        (scale, {("x", READ): FIRST, ("out", WRITE): FIRST}),
        (by_rows, {("x", READ): FIRST, ("out", READ): FIRST, ("out", WRITE): FIRST}),
        (into_slots, {("slots", READ): FIRST, ("values", READ): FIRST, ("cache", WRITE): SOME}),
        (into_a_layer, {("cache", WRITE): SOME}),
        (with_a_bias, {("bias", READ): MAYBE, ("out", WRITE): FIRST}),
        (through_a_helper, {("x", READ): FIRST, ("out", WRITE): FIRST}),
        (through_a_block_pointer, {("x", READ): SOME, ("out", WRITE): SOME}),
        (either, {("first", WRITE): MAYBE, ("second", WRITE): MAYBE}),
        (eval("lambda x: None"), {("x", WRITE): MAYBE}),
    ],
)
def test_touches(kernel, touches):
    assert (
        touches_of(kernel, lambda value: value if type(value) is FunctionType else None) == touches
    )
