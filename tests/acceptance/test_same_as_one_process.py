"""`assert_same_as_one_process` in real ranks, on functions that are wrong in known ways."""

import re

import pytest
from harness import PRELUDE, TORCH, marked_line, torch_is

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch_is(">=2.5"), reason="DTensor has a public module from 2.5"),
]

IMPORTS = f"""{PRELUDE}{TORCH}
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from pytest_cudarepro.strategies import TensorSpec, dtypes, placements, shapes, tensor_specs
from pytest_cudarepro.testing import Refusal, assert_same_as_one_process as same
"""
CASES = """
pytestmark = pytest.mark.ranks(2, backend="gloo", reuse=True)

@pytest.fixture
def mesh(process_group):
    return init_device_mesh("cpu", (2,))

@pytest.fixture
def x(mesh):
    return distribute_tensor(torch.arange(1.0, 7.0).view(3, 2), mesh, [Shard(0)])

def on_shards(change):
    def function(x):
        if not isinstance(x, DTensor):
            return x * 1
        return DTensor.from_local(change(x.to_local()), x.device_mesh, x.placements, shape=x.shape, stride=x.stride())
    return function

def only_in_ranks(action):
    return lambda x: action(x) if isinstance(x, DTensor) else x * 1

def test_right(x):
    same(lambda x, scale, more: {"a": (x * scale).sum(0), "b": [torch.cat(more), x.shape, None]}, x, 3, [x, x])
    assert x.grad is None and not x.requires_grad

def test_in_place(x):
    same(lambda x: x.mul_(2), x)
    assert x.full_tensor()[0, 0] == 1

def test_without_grad(x):
    with torch.no_grad():
        same(torch.sin, x)

@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_rounding(mesh, dtype):
    torch.manual_seed(0)
    a, b = torch.randn(16, 256).to(dtype), torch.randn(256, 16).to(dtype)
    same(torch.mm, distribute_tensor(a, mesh, [Shard(1)]), distribute_tensor(b, mesh, [Shard(0)]))
    same(torch.sum, distribute_tensor(torch.cat([a, -a.flip(1)]), mesh, [Shard(0)]))

@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1.125), (torch.float32, 1.0001), (torch.float64, 1 + 1e-12)])
def test_slightly_wrong(x, dtype, factor):
    same(on_shards(lambda shard: shard * factor), x.to(dtype))

def test_small_values_wrong(x):
    same(on_shards(lambda shard: shard * 2), x * 1e-20)

def test_wrong_output(x):
    same(on_shards(lambda shard: shard + 10 * dist.get_rank()), x)

def test_wrong_gradient(x):
    same(on_shards(lambda shard: 2 * shard - shard.detach()), x)

def test_gradient_unchecked(x):
    same(on_shards(lambda shard: 2 * shard - shard.detach()), x, backward=False)

def test_lost_gradient(x):
    same(on_shards(lambda shard: shard.detach()), x)

def test_stray_gradient(x):
    same(lambda x: x * 1 if isinstance(x, DTensor) else x.detach(), x)

def test_wrong_shard(x):
    same(on_shards(lambda shard: shard[:1]), x)

def test_wrong_dtype(x):
    same(only_in_ranks(lambda x: x.double()), x)

def test_wrong_replica(mesh):
    same(on_shards(lambda shard: shard + dist.get_rank()), distribute_tensor(torch.ones(1), mesh, [Replicate()]))

def test_wrong_number(x):
    same(lambda x: (x.to_local() if isinstance(x, DTensor) else x).sum().item(), x)

def test_lost_write(x):
    same(lambda x: (x.clone() if isinstance(x, DTensor) else x).zero_().shape, x, backward=False)

def test_stray_write(x):
    same(only_in_ranks(lambda x: [x * 1, x.zero_()][0]), x, backward=False)

@torch.library.custom_op("tests::no_rule", mutates_args=())
def no_rule(x: torch.Tensor) -> torch.Tensor:
    return x * 1

no_rule.register_fake(torch.empty_like)

def test_refused(x):
    same(no_rule, x, backward=False)

def fail_on_rank_1(x, error):
    if dist.get_rank() == 1:
        raise error  # on rank 1
    return x * 1

def test_one_rank_raises(x):
    same(only_in_ranks(lambda x: fail_on_rank_1(x, KeyError("alone"))), x)

def test_one_rank_refuses(x):
    same(only_in_ranks(lambda x: fail_on_rank_1(x, NotImplementedError("alone"))), x)

def test_one_rank_raises_while_its_peer_waits(x):
    same(only_in_ranks(lambda x: fail_on_rank_1(x, KeyError("alone")).full_tensor()), x)

def test_all_ranks_raise(x):
    same(only_in_ranks(lambda x: {}["all"]), x)

def test_named_as_a_refusal(x):
    same(only_in_ranks(lambda x: {}["tests.no_rule"]), x, refused=(KeyError,))

def test_every_rank_is_told(x):
    with pytest.raises(AssertionError, match="on rank 0"):
        same(on_shards(lambda shard: shard[:1]), x)
    same(torch.sin, x)

def test_bad_function(x):
    same(lambda x: x @ x, x)

def test_bad_gradient(x):
    same(lambda x: torch.igamma(x, x), x)

def test_bad_randomness(x):
    same(lambda x: x * torch.rand(()).item(), x)

def test_bad_meshes(x):
    same(torch.add, x, DTensor.from_local(torch.ones(3, 2), init_device_mesh("cpu", (1, 2)), [Replicate()] * 2))

def test_bad_shards(mesh):
    same(torch.sin, DTensor.from_local(torch.ones(2), mesh, [Shard(0)], shape=torch.Size([3]), stride=(1,)))

def test_bad_replicas(mesh):
    same(torch.sin, DTensor.from_local(torch.ones(2) * dist.get_rank(), mesh, [Replicate()]))

def test_bad_plain(process_group):
    same(torch.sin, torch.ones(1))

def test_bad_placement(mesh):
    TensorSpec((2,), torch.float32, (1,)).distribute(mesh, [Shard(1)])

def test_bad_count(mesh):
    TensorSpec((2,), torch.float32, (1,)).distribute(mesh, [Shard(0), Shard(0)])

def test_bad_sort(mesh):
    TensorSpec((2,), torch.int32, (1,)).distribute(mesh, [Partial("avg")])

@given(n=st.integers(0, 9))
def test_sweep_refused_in_part(x, n):
    same(no_rule if n else torch.sin, x, backward=False)

@given(n=st.integers(0, 9))
def test_sweep_refused(x, n):
    same(no_rule, x, backward=False)

@given(n=st.integers(0, 9))
def test_sweep_goes_on_after_a_refusal(x, n):
    same(no_rule if n < 5 else on_shards(torch.neg), x, backward=False)

@given(where=placements(1))
def test_sweep_prints_code(mesh, where):
    assert not where[0].is_partial()

@st.composite
def spread(draw, mesh_ndim):
    spec = draw(tensor_specs(shape=shapes(min_dims=0, max_dims=3, max_side=5), dtype=dtypes(torch.float32, torch.int64, torch.float64), expanded=True, signed=True))
    sorts = ["sum", "max", "min", "product"] + ["avg"] * spec.dtype.is_floating_point
    return spec, draw(placements(len(spec.shape), mesh_ndim, partial=sorts))

def check_distribute(mesh, spec, where):
    tensor, whole = spec.distribute(mesh, where), spec.build()
    assert torch.equal(tensor.full_tensor(), whole) and tensor.placements == where
    if all(one.is_partial() for one in where) and whole.numel() > 8:
        assert not torch.equal(tensor.to_local(), whole)

@pytest.mark.ranks(3, backend="gloo")
@settings(derandomize=True)
@given(spread(1))
def test_distribute_on_three(process_group, drawn):
    check_distribute(init_device_mesh("cpu", (3,)), *drawn)

@pytest.fixture
def square(process_group):
    return init_device_mesh("cpu", (2, 2))

@pytest.mark.ranks(4, backend="gloo")
@settings(derandomize=True)
@given(spread(2))
def test_distribute_on_a_square(square, drawn):
    check_distribute(square, *drawn)

@pytest.mark.ranks(4, backend="gloo")
def test_part_of_the_world(process_group):
    same(torch.sum, TensorSpec((3,), torch.float32, (1,)).distribute(DeviceMesh("cpu", [1, 3]), [Shard(0)]))
"""


@pytest.fixture(scope="module")
def compared(new_project):
    project = new_project()
    project.write(CASES, prelude=IMPORTS)
    return project.run()


@pytest.mark.parametrize(
    "name",
    [
        *("right", "in_place", "without_grad", "gradient_unchecked", "every_rank_is_told"),
        *(f"rounding[dtype{number}]" for number in range(4)),
        *("distribute_on_three", "distribute_on_a_square", "part_of_the_world"),
        "sweep_refused_in_part",
    ],
)
def test_what_is_right_passes(compared, name):
    assert compared[f"test_{name}"].outcome == "passed", compared[f"test_{name}"].text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "wrong_output",
            "output differs in 2 of 6 elements, by up to 10: at [2, 0] it is 15, but in one process 5",
        ),
        ("wrong_gradient", "the gradient of inputs[0] differs in 6 of 6 elements, by up to 6"),
        ("lost_gradient", "the gradient of inputs[0] differs in 6 of 6 elements"),
        ("stray_gradient", "the gradient of inputs[0] differs in 6 of 6 elements"),
        ("wrong_shard", "but a shard of shape (1, 2), not (2, 2) (on rank 0)"),
        ("wrong_dtype", "output has dtype torch.float64, but in one process torch.float32"),
        ("wrong_replica", "it is 2, but in one process 1"),
        ("wrong_number", "output is 10, but in one process 21"),
        ("lost_write", "inputs[0] after the call differs in 6 of 6"),
        ("stray_write", "the ranks write to inputs[0], but one process does not"),
        ("small_values_wrong", "differs in 6 of 6"),
        ("slightly_wrong[dtype0-1.125]", "rounding in torch.bfloat16 explains"),
        ("slightly_wrong[dtype1-1.0001]", "rounding in torch.float32 explains"),
        ("slightly_wrong[dtype2-1.000000000001]", "rounding in torch.float64 explains"),
    ],
)
def test_what_is_wrong_fails_on_all_ranks_and_says_how(compared, name, message):
    test = compared[f"test_{name}"]
    assert test.kind == "wrong-result" and "all ranks: wrong-result in test_it.py" in test.text
    assert message in test.text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("function", "raises in one process too, so the ranks are not to blame"),
        ("gradient", "cannot be differentiated in one process either. Give backward=False"),
        ("randomness", "in one process, output differs from call to call"),
        ("meshes", "distribute all inputs on one mesh"),
        ("shards", "the placements of inputs[0] do not fit it"),
        ("replicas", "the ranks were given different inputs"),
        ("plain", "no input is a DTensor"),
        ("placement", "it has no dimension 1"),
        ("count", "one for each of the mesh's 1 dimensions"),
        ("sort", "a Partial of this dtype is one of sum, max, min, product"),
    ],
)
def test_bad_input_is_no_wrong_result(compared, name, message):
    test = compared[f"test_bad_{name}"]
    assert test.kind == "exception" and "all ranks: " in test.text and message in test.text


@pytest.mark.parametrize("name", ["test_refused", "test_named_as_a_refusal", "test_sweep_refused"])
def test_an_op_that_all_ranks_refuse_is_skipped(compared, name):
    assert compared[name].outcome == "skipped"
    assert re.search("is refused: .*tests.no_rule", compared[name].text)


def test_a_refusal_does_not_end_a_sweep(compared):
    assert compared["test_sweep_goes_on_after_a_refusal"].example == "n=5"


@pytest.mark.parametrize("name", ["raises", "refuses", "raises_while_its_peer_waits"])
def test_the_rank_that_raises_alone_is_blamed(compared, name):
    test = compared[f"test_one_rank_{name}"]
    line = marked_line("on rank 1", compared.folder / "test_it.py")
    assert (test.kind, test.rank) == ("exception", 1) and f"exception in {line}" in test.text


def test_an_error_on_all_ranks_that_is_no_refusal_fails(compared):
    assert "all ranks: exception" in compared["test_all_ranks_raise"].text


def test_a_placement_is_printed_as_code(compared):
    assert compared["test_sweep_prints_code"].example == "where=(Partial('sum'),)"
