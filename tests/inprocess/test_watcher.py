import threading

import pytest
import torch
import torch.distributed as dist

from pytest_cudarepro._inprocess import start
from pytest_cudarepro._inprocess.listeners.base import Listener, World

pytestmark = pytest.mark.cuda_isolated


class Spy(Listener):
    def __init__(self, *, wants_ops=False):
        self.wants_ops = wants_ops
        self.events = []
        start.prepare().add(self)

    def new_world(self, world):
        self.events.append(world)

    def before_collective(self, call):
        return call.arguments["tensors"][0].tolist()

    def after_collective(self, call, note, result):
        self.events.append((call.op, note, len(result)))

    def collective_raised(self, call, note, error):
        self.events.append((call.op, note, error))

    def before_op(self, call):
        return call.args[0]

    def after_op(self, call, note, result):
        self.events.append((call.op, note, result))

    op_raised = after_op

    def after_fault(self, error):
        self.events.append(str(error))


class Faulty(Spy):
    def before_collective(self, call):
        raise ValueError("a fault")

    before_op = before_collective


def make_world():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return World(rank=0, size=1, backend="gloo", store="")


def test_two_listeners_get_the_real_arguments_results_and_errors():
    first = Spy()
    world = make_world()
    second = Spy()
    dist.all_reduce(torch.tensor([3]))
    with pytest.raises((RuntimeError, ValueError)) as refusal:
        dist.group.WORLD.broadcast(torch.tensor([4]), 5)
    expected = [world, ("allreduce_", [3], 2), ("broadcast_", [4], refusal.value)]
    assert first.events == second.events == expected


def test_one_mode_is_pushed_while_a_listener_wants_ops():
    tensor, deaf = torch.ones(2), Spy()
    assert torch._C._len_torch_dispatch_stack() == 0
    listeners = [Spy(wants_ops=True), Spy(wants_ops=True)]
    assert torch._C._len_torch_dispatch_stack() == 1
    negated = tensor.neg()
    with pytest.raises(RuntimeError) as refusal:
        tensor.view(3)
    thread = threading.Thread(target=tensor.zero_)
    thread.start()
    thread.join()
    for listener in listeners:
        start.prepare().remove(listener)
    assert torch._C._len_torch_dispatch_stack() == 0
    aten = torch.ops.aten
    expected = [
        (aten.neg.default, tensor, negated),
        (aten.view.default, tensor, refusal.value),
        (aten.zero_.default, tensor, tensor),
    ]
    assert [listener.events for listener in (deaf, *listeners)] == [[], expected, expected]


def test_a_fault_reaches_neither_the_job_nor_the_other_listener():
    faulty, healthy = Faulty(), Spy()
    world = make_world()
    for _ in range(2):
        dist.all_reduce(torch.tensor([3]))
    assert faulty.events == [world, "a fault"]
    assert healthy.events == [world, ("allreduce_", [3], 2), ("allreduce_", [3], 2)]
