import pytest
import torch
import torch.distributed as dist
from harness import torch_is

from pytest_cudarepro._compat import dispatch_api
from pytest_cudarepro._inprocess import collectives
from pytest_cudarepro._replay import of_calls

SCHEMAS = {
    name.removeprefix("c10d::"): torch._C._get_schema(name, "")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("c10d::")
}
WITH_A_GROUP = [name for name, schema in SCHEMAS.items() if "ProcessGroup " in str(schema)]


def test_every_op_of_the_installed_torch_is_recorded():
    assert "allreduce_" in WITH_A_GROUP and set(WITH_A_GROUP) <= collectives._OPS.keys()


@pytest.mark.parametrize("op", WITH_A_GROUP)
def test_the_places_are_those_of_the_ops_tensors(op):
    name, given, gotten = collectives._OPS[op]
    arguments = SCHEMAS[op].arguments
    tensors = {
        n
        for n, each in enumerate(arguments)
        if "Tensor" in str(each.type) and "sparse" not in each.name
    }
    assert {given, gotten} - {None} == (set() if "barrier" in op else tensors)
    assert given is None or "output" not in arguments[given].name
    assert gotten is None or "input" not in arguments[gotten].name
    assert hasattr(dist, name) and name in of_calls._SIDES


@pytest.mark.ranks(1, backend="gloo")
def test_only_a_sum_is_recorded_as_a_sum(process_group):
    recorded = []

    def around(name, arguments, go_on):
        recorded.append(collectives._details(arguments, [0]).get("reduction"))
        raise InterruptedError  # gloo would refuse a pre-multiplied sum

    _watching = dispatch_api.watch_c10d(["allreduce_"], around)
    for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist._make_nccl_premul_sum(0.5)):
        with pytest.raises(InterruptedError):
            dist.all_reduce(torch.ones(1), op)
    is_excused = torch_is("<2.11") and recorded == ["unknown"] * 3
    assert is_excused or recorded == [None, "MAX", "PREMUL_SUM"]
