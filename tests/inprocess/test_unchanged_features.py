"""torch's features, with and without the dispatch mode."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from watched import Error, outcome

pytestmark = pytest.mark.cuda_isolated

QUICK, SLOW = {}, {}


def quick(function):
    QUICK[function.__name__] = function


def slow(function):
    SLOW[function.__name__] = function


def model():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2))


def trained(module, forward=None):
    loss = (forward or module)(torch.randn(3, 4)).float().square().sum()
    loss.backward()
    return loss, [parameter.grad for parameter in module.parameters()]


def error_of(function):
    try:
        function()
    except RuntimeError as error:
        return Error(error)
    return None


@quick
def a_foreach_op_between_the_passes():
    weight = torch.ones(1, requires_grad=True)
    loss = (weight * weight).sum()
    with torch.no_grad():
        torch._foreach_add_([weight], 1)
    return [error_of(loss.backward)]


@quick
def changes_and_views_in_inference_mode():
    tensor = torch.ones(2, 2)
    with torch.inference_mode():
        tensor.multiply_(2)
        tensor.reshape(4).add_(1)
    return tensor, tensor._version


@quick
def the_rank_of_a_matrix_into_a_given_tensor():
    out = torch.zeros((), dtype=torch.int64)
    torch.linalg.matrix_rank(torch.eye(3), out=out)
    return out, out._version


@quick
def tracing():
    def function(x):
        return (x * 2 + 0.5).view(x.size(0) // 2, -1)[torch.tensor([0])] % 3

    traced = torch.jit.trace(function, torch.ones(4))
    return traced(torch.arange(6.0)), [node.kind() for node in traced.graph.nodes()]


@quick
def a_custom_op_whose_kernel_autograd_sees():
    library = torch.library.Library("watched", "FRAGMENT")
    library.define("square(Tensor x) -> Tensor")
    library.impl("square", lambda x: x @ x, "CPU")
    x = torch.randn(2, 2, requires_grad=True)
    try:
        with torch.autocast("cpu"):
            result = torch.ops.watched.square(x)
        return result, torch.autograd.grad(result.sum(), x)
    finally:
        library._destroy()


@quick
def collectives():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        given, gathered, scattered = torch.randn(2), torch.zeros(2), torch.zeros(2)
        dist.all_reduce(given)
        dist.all_gather([gathered], given)
        dist.scatter(scattered, [given])
        return [(tensor, tensor._version) for tensor in (given, gathered, scattered)]
    finally:
        dist.destroy_process_group()


def stepping_between_the_passes(optimizer_class, **options):
    weight = nn.Parameter(torch.ones(2))
    optimizer = optimizer_class([weight], lr=0.1, **options)
    loss = (weight * weight).sum()
    weight.grad = torch.ones(2)
    optimizer.step()
    return weight, weight._version, error_of(loss.backward)


for name in ("SGD", "Adam", "AdamW", "Adagrad"):
    for way in ("foreach", "fused"):
        optimizer_class = getattr(torch.optim, name)
        SLOW[f"{name} {way}"] = partial(stepping_between_the_passes, optimizer_class, **{way: True})


@slow
def clipping_and_scaling():
    module, scaler = model(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.RMSprop(module.parameters(), foreach=True)
    scaler.scale(module(torch.randn(3, 4)).sum()).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(module.parameters(), 0.1, foreach=True)
    scaler.step(optimizer)
    versions = [(weight._version, weight.grad._version) for weight in module.parameters()]
    return module.state_dict(), versions, [buffer._version for buffer in module.buffers()]


@slow
def a_custom_op():
    @torch.library.custom_op("watched::project", mutates_args=["total"])
    def project(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        total.add_(1)
        return x @ x

    total = torch.zeros(1)
    with torch.autocast("cpu"):
        return project(torch.randn(2, 2), total), total._version > 0


@slow
def a_traced_module_saved_and_frozen():
    traced = torch.jit.trace(model().eval(), torch.ones(3, 4))
    file = io.BytesIO()
    torch.jit.save(traced, file)
    file.seek(0)
    frozen = torch.jit.freeze(torch.jit.load(file))
    return trained(traced), [frozen(torch.randn(3, 4)) for _ in range(3)]


def scripted_function(x: torch.Tensor, n: int):
    future = torch.jit.fork(torch.neg, x)
    for step in range(n):
        x = torch.where(x > 0, x * 2, 1.5 - x) ** 2 / (step + 1)
    return x + torch.jit.wait(future)


@slow
def scripting():
    function = torch.jit.script(scripted_function)
    x = torch.randn(3, requires_grad=True)
    gradients = [torch.autograd.grad(function(x, 2).sum(), x) for _ in range(4)]
    return gradients, trained(torch.jit.script(model()))


class WithConstants(nn.Module):
    def forward(self, x):
        return (x * 2 + torch.arange(x.size(1))) / x.size(1) ** 0.5


@slow
def tracing_for_onnx():
    try:
        from torch.onnx._internal.torchscript_exporter import utils
    except ImportError:  # before torch 2.9
        from torch.onnx import utils
    module = nn.Sequential(WithConstants(), model()).eval()
    graph, _, result = utils._model_to_graph(module, (torch.ones(3, 4),))
    return result, [node.kind() for node in graph.nodes()]


@slow
def compiling():
    torch.compiler.reset()
    module = model()
    return trained(module, torch.compile(module, backend="aot_eager", fullgraph=True))


@slow
def exporting():
    program = torch.export.export(model().eval(), (torch.ones(3, 4),))
    return program.module()(torch.randn(3, 4)), str(program.graph)


@slow
def make_fx_and_fake_tensors():
    from torch.fx.experimental.proxy_tensor import make_fx

    modes = ("real", "fake", "symbolic")
    return [make_fx(lambda x: x.sin() * 2, tracing_mode=mode)(torch.ones(2)).code for mode in modes]


@slow
def control_flow():
    torch.compiler.reset()
    x = torch.randn(2)
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))


@slow
def checkpointing():
    results = []
    for is_reentrant in (False, True):
        module, x = model(), torch.randn(3, 4, requires_grad=True)
        checkpoint(module, x, use_reentrant=is_reentrant).square().sum().backward()
        results.append(x.grad)
    return results


@slow
def selective_checkpointing():
    from torch.utils.checkpoint import create_selective_checkpoint_contexts

    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    module = model()
    return trained(module, partial(checkpoint, module, use_reentrant=False, context_fn=contexts))


@slow
def autocast():
    module = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    with torch.autocast("cpu"):
        results = [trained(module)]
        with torch.no_grad():
            results.append(module.eval()(torch.randn(2, 3, 4)))
    return results


@slow
def sparse_gradients():
    embedding = nn.Embedding(5, 2, sparse=True)
    embedding(torch.tensor([1, 1, 3])).sum().backward()
    torch.optim.SparseAdam(embedding.parameters()).step()
    matrix = torch.eye(5).to_sparse_csr()
    return embedding.weight.grad, embedding.weight._version, matrix @ embedding.weight


@slow
def functorch():
    def function(x):
        return (x.sin() * x).clone().mul_(2).sum()

    x = torch.randn(3, 2)
    gradients = torch.func.vmap(torch.func.grad(function))(x)
    return gradients, torch.func.hessian(function)(x), torch.func.functionalize(function)(x)


@slow
def forward_and_double_differentiation():
    x = torch.randn(3, requires_grad=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones(3))
        tangent = forward_ad.unpack_dual((dual * torch.randn(3) + 1).exp()).tangent
    [first] = torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)
    return tangent, torch.autograd.grad(first.sum(), x)


@slow
def inference_mode():
    module = model().eval()
    with torch.inference_mode():
        result = module(torch.randn(3, 4))
    return result, result.is_inference(), error_of(lambda: result.add_(1))


@slow
def dtensor_and_ddp():
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        tensor = distribute_tensor(torch.randn(4, 4), DeviceMesh("cpu", [0]), [Shard(0)])
        torch._foreach_add_([tensor], 1)
        versions = tensor._version, tensor._local_tensor._version
        product = (tensor @ tensor).full_tensor() + 0
        return product, versions, trained(nn.parallel.DistributedDataParallel(model()))
    finally:
        dist.destroy_process_group()


@slow
def a_mode_of_the_jobs_own():
    from torch.utils.flop_counter import FlopCounterMode

    tensor = torch.ones(1)
    with FlopCounterMode(display=False) as counter:
        result = trained(model())
        torch._foreach_add_([tensor], 1)
    return result, counter.get_total_flops(), tensor._version


@slow
def subclasses():
    from torch.testing._internal.two_tensor import TwoTensor

    called = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            called.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    torch.ones(2).as_subclass(Logged).neg().add_(1)
    pair = TwoTensor(torch.randn(2), torch.randn(2))
    torch._foreach_mul_([pair], 2)
    return called, (pair * 2).b, pair._version, pair.a._version


@slow
def nested_quantized_and_meta_tensors():
    jagged = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=torch.jagged)
    quantized = torch.quantize_per_tensor(torch.randn(4), 0.1, 0, torch.qint8)
    shape = model().to("meta")(torch.ones(3, 4, device="meta")).shape
    return nn.Linear(4, 2)(jagged).values(), quantized.relu().dequantize(), shape


@slow
def saving_copying_and_numpy():
    file = io.BytesIO()
    torch.save(copy.deepcopy(model()).state_dict(), file)
    file.seek(0)
    return torch.load(file), torch.from_numpy(torch.randn(2).numpy()), repr(torch.randn(2))


@pytest.mark.parametrize(
    "features",
    [pytest.param(QUICK, id="quick"), pytest.param(SLOW, id="slow", marks=pytest.mark.slow)],
)
def test_a_feature_gives_the_same(features):
    differences = {}
    for name, feature in features.items():
        alone = outcome(feature, is_watched=False)
        watched = outcome(feature, is_watched=True)
        if watched != alone or isinstance(alone, Error):
            differences[name] = alone, watched
    assert differences == {}
