import gc
import os
import resource
import weakref
from contextlib import ExitStack, suppress
from unittest import mock

import msgspec
import pytest
import torch
import torch.distributed as dist
from harness import torch_is

from pytest_cudarepro._facts.calls import Call
from pytest_cudarepro._inprocess import names, ring, start
from pytest_cudarepro._inprocess.listeners import c10d_ops
from pytest_cudarepro._replay import call_code

SCHEMAS = {
    name.removeprefix("c10d::"): torch._C._get_schema(name, "")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("c10d::")
}
WITH_A_GROUP = [name for name, schema in SCHEMAS.items() if "ProcessGroup " in str(schema)]


def test_every_op_of_the_installed_torch_is_recorded():
    assert "allreduce_" in WITH_A_GROUP and set(WITH_A_GROUP) <= c10d_ops.OPS.keys()


@pytest.mark.parametrize("op", WITH_A_GROUP)
def test_the_places_are_those_of_the_ops_tensors(op):
    name, given, gotten = c10d_ops.OPS[op]
    arguments = SCHEMAS[op].arguments
    tensors = {
        n
        for n, argument in enumerate(arguments)
        if "Tensor" in str(argument.type) and "sparse" not in argument.name
    }
    assert {given, gotten} - {None} == (set() if "barrier" in op else tensors)
    assert given is None or "output" not in arguments[given].name
    assert gotten is None or "input" not in arguments[gotten].name
    assert hasattr(dist, name) and name in call_code.FORMS


SIZE = names.RING_BYTES[names.CALLS]


def start_as_a_rank():
    descriptor = os.memfd_create("calls")
    os.ftruncate(descriptor, SIZE)
    start.log_calls_of_rank(descriptor)
    return descriptor


def calls_in(descriptor):
    entries, is_whole = ring.read(os.pread(descriptor, SIZE, 0), SIZE)
    assert is_whole
    of_calls = [entry for entry in entries if b'"membership"' not in entry.text]
    return [msgspec.json.decode(entry.text, type=Call) for entry in of_calls]


def make_world():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


@pytest.mark.cuda_isolated
def test_only_a_sum_is_recorded_as_a_sum():
    descriptor = start_as_a_rank()
    make_world()
    for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist._make_nccl_premul_sum(0.5)):
        with suppress(RuntimeError, ValueError):  # gloo refuses a pre-multiplied sum
            dist.all_reduce(torch.ones(1), op)
    recorded = [call.reduction for call in calls_in(descriptor)]
    is_excused = torch_is("<2.11") and recorded == ["unknown"] * 3
    assert is_excused or recorded == [None, "MAX", "PREMUL_SUM"]


@pytest.mark.cuda_isolated
def test_a_world_from_before_the_start_is_told_from_the_next():
    make_world()
    descriptor = start_as_a_rank()
    dist.barrier()
    dist.broadcast(torch.ones(2, 3), 0)
    dist.destroy_process_group()
    make_world()
    dist.barrier()
    calls = calls_in(descriptor)
    assert [(call.group.world, call.number) for call in calls] == [(0, 1), (0, 2), (1, 1)]
    assert (calls[1].peer, calls[1].input_bytes, calls[1].inputs[0][0].shape) == (0, 24, (2, 3))
    assert calls[1].where.startswith("test_call_log.py:")


@pytest.mark.cuda_isolated
def test_the_patches_of_a_test_are_not_called():
    descriptor = start_as_a_rank()
    make_world()
    tensor = torch.ones(5)
    targets = ["time.time", "json.dumps", "os.pwrite", "zlib.crc32", "sys._getframe"]
    targets += [f"torch.Tensor.{name}" for name in ("numel", "size", "stride", "element_size")]
    targets += ["torch.UntypedStorage.nbytes", "torch.distributed.ProcessGroup.unbox"]
    targets += ["builtins.zip"]
    with ExitStack() as stack:
        mocks = [stack.enter_context(mock.patch(target)) for target in targets]
        dist.group.WORLD.allreduce([tensor]).wait()
    assert [patched for patched in mocks if patched.called] == []
    assert [call.input_bytes for call in calls_in(descriptor)] == [20]


@pytest.mark.cuda_isolated
def test_no_tensor_or_group_is_kept():
    start_as_a_rank()
    make_world()
    gc.disable()
    tensor, group = torch.ones(1), dist.new_group([0])
    with pytest.raises((RuntimeError, ValueError)):
        group.broadcast(tensor, 5)
    dist.destroy_process_group(group)
    references = [weakref.ref(tensor), weakref.ref(group)]
    del tensor, group
    assert [reference() for reference in references] == [None, None]


@pytest.mark.cuda_isolated
def test_a_fork_does_not_write_to_the_ring():
    descriptor = start_as_a_rank()
    if os.fork() == 0:
        make_world()
        dist.barrier()
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
    assert calls_in(descriptor) == []


@pytest.mark.cuda_isolated
def test_a_ring_that_cannot_be_written_is_truncated():
    descriptor = start_as_a_rank()
    make_world()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    dist.barrier()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    assert os.fstat(descriptor).st_size == 0
