"""What training code does with DTensors, in shapes that the sweep draws.

Each entry has the dimensions of its operands, as letters, and a function of those operands.
torch's table has its ops in a few fixed shapes only, and lacks what is no single op.
"""

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.attention import SDPBackend, sdpa_kernel


def labels(like, classes):
    """Indices below `classes`, with the shape and the shards of `like`."""
    return (like.detach() * 4).long().abs() % classes


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def through_view(x, view):
    x = x.clone()
    view(x).mul_(2)
    return x


def moved_to(x, placement):
    if not isinstance(x, DTensor):
        return x.clone()
    return x.redistribute(placements=[placement] * x.device_mesh.ndim)


def attention(query, key, value):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value)


def adam_step(parameter, gradient):
    parameter = parameter.detach().clone()
    parameter.grad = gradient.detach()
    torch.optim.AdamW([parameter], lr=0.5).step()
    return parameter


def clipped(*gradients):
    parameters = [gradient.detach().clone() for gradient in gradients]
    for parameter in parameters:
        parameter.grad = parameter.clone()
    norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    return norm, [parameter.grad for parameter in parameters]


REDUCTIONS = {
    "sum": ("ab", lambda x: (x.sum(), x.sum(0), x.sum(-1, keepdim=True))),
    "mean": ("ab", lambda x: (x.mean(), x.mean(0), x.mean(-1, keepdim=True))),
    "prod": ("ab", lambda x: x.prod(0)),
    "max": ("ab", lambda x: x.max()),
    "max_of_dim": ("ab", lambda x: x.max(0)),
    "amax": ("ab", lambda x: x.amax()),
    "amin_of_dim": ("ab", lambda x: x.amin(1)),
    "argmax": ("ab", lambda x: (x.argmax(), x.argmin(1))),
    "norm": ("ab", lambda x: (x.norm(), x.norm(1, dim=0))),
    "infinity_norm": ("ab", lambda x: x.norm(torch.inf)),
    "var": ("ab", lambda x: x.var(0, correction=0)),
    "logsumexp": ("ab", lambda x: x.logsumexp(1)),
    "cumsum": ("ab", lambda x: x.cumsum(0)),
    "any": ("ab", lambda x: ((x > 0).any(), (x > 0).all(0), (x > 0).sum())),
    "topk": ("ab", lambda x: x.topk(1)),
    "sort": ("ab", lambda x: x.sort(0)),
    "item": ("a", lambda x: x.sum().item()),
    "truth": ("a", lambda x: bool(x.sum() > 0)),
    "equal": ("a a", lambda x, y: (torch.equal(x, y), torch.equal(x, x * 1))),
}
POINTWISE = {
    "add": ("ab b", lambda x, y: x + y),
    "scalars": ("ab", lambda x: (x + 1, 1 - x, x * -2, x / -2, 2 / x)),
    "mul": ("ab ab", torch.mul),
    "div": ("ab b", torch.div),
    "maximum": ("ab ab", lambda x, y: (torch.maximum(x, y), torch.minimum(x, y))),
    "where": ("ab b", lambda x, y: torch.where(x > 0, x, y)),
    "activations": ("ab", lambda x: (x.relu(), F.gelu(x), F.silu(x), x.tanh(), -x, x.abs())),
    "threshold": ("a", lambda x: F.threshold(x, 0, 5)),
    "clamp": ("ab", lambda x: x.clamp(-1, 1)),
    "masked_fill": ("ab b", lambda x, y: x.masked_fill(y > 0, 3)),
    "casts": ("a", lambda x: (x.double(), x.long(), x.bool())),
    "view_as_dtype": ("a", lambda x: x.detach().view(torch.int32)),
    "like": ("ab", lambda x: (torch.ones_like(x), torch.full_like(x, 3), x.new_ones(x.shape))),
}
SHAPES = {
    "reshape": ("abc", lambda x: (x.reshape(-1), x.flatten(1), x.reshape(x.shape[1], -1))),
    "permute": ("abc", lambda x: x.permute(2, 0, 1).contiguous()),
    "squeeze": ("ab", lambda x: (x.squeeze(), x.squeeze(0), x.unsqueeze(1))),
    "transpose_in_place": ("ab", lambda x: x.clone().t_()),
    "expand": ("ab", lambda x: (x.expand(2, -1, -1), x.repeat(2, 1))),
    "slice": ("ab", lambda x: (x[1:], x[:, ::2], x[0], x[:, -1])),
    "chunk": ("ab", lambda x: (x.chunk(2), x.split(2, 1))),
    "cat": ("ab cb", lambda x, y: torch.cat([x, y])),
    "stack": ("ab ab", lambda x, y: torch.stack([x, y], 1)),
    "roll_and_flip": ("ab", lambda x: (x.roll(1, 0), x.flip(1))),
    "pad": ("ab", lambda x: F.pad(x, (1, 0), value=2)),
    "triangle": ("ab", lambda x: (x.tril(), x.triu(1))),
    "gather": ("ab cb", lambda x, y: x.gather(0, labels(y, len(x)))),
    "index": ("ab c", lambda x, y: (x[labels(y, len(x))], x.index_select(0, labels(y, len(x))))),
    "set_item": ("ab", lambda x: written(x, 0, 3)),
    "set_slice": ("ab a", lambda x, y: written(x, (slice(None), -1), y)),
    "write_through_view": ("ab", lambda x: through_view(x, lambda x: x[:, :1])),
    "copy": ("ab ab", lambda x, y: x.clone().copy_(y)),
    "redistribute": ("ab", lambda x: [moved_to(x, to) for to in (Replicate(), Shard(0), Shard(1))]),
}
LAYERS = {
    "matrix_product": ("ab bc", torch.matmul),
    "vector_times_matrix": ("a ab", torch.matmul),
    "matrix_times_vector": ("ab b", torch.matmul),
    "dot": ("a a", torch.dot),
    "batched_product": ("abc acd", torch.matmul),
    "linear": ("abc dc d", F.linear),
    "embedding": ("ab c", lambda x, y: F.embedding(labels(y, len(x)), x)),
    "softmax": ("ab", lambda x: (x.softmax(1), x.log_softmax(0))),
    "layer_norm": ("ab b b", lambda x, *affine: F.layer_norm(x, x.shape[1:], *affine, eps=0.1)),
    "rms_norm": ("ab b", lambda x, weight: F.rms_norm(x, x.shape[1:], weight, eps=0.1)),
    "group_norm": ("abc b b", lambda x, *affine: F.group_norm(x.repeat(1, 1, 2), 1, *affine)),
    "convolution": ("abc dbc", F.conv1d),
    "pooling": ("abcd", lambda x: (F.max_pool2d(x, 1), F.adaptive_avg_pool2d(x, 1))),
    "attention": ("abcd abcd abcd", attention),
}
LOSSES = {
    "mse_loss": ("ab ab", F.mse_loss),
    "summed_mse_loss": ("ab ab", lambda x, y: F.mse_loss(x, y, reduction="sum")),
    "l1_loss": ("ab ab", F.l1_loss),
    "huber_loss": ("ab ab", F.huber_loss),
    "cross_entropy": ("ab a", lambda x, y: F.cross_entropy(x, labels(y, x.shape[1]))),
    "soft_cross_entropy": ("ab ab", lambda x, y: F.cross_entropy(x, y.softmax(1))),
    "binary_cross_entropy": (
        "a a",
        lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    ),
    "kl_div": ("ab ab", lambda x, y: F.kl_div(x, y, reduction="batchmean", log_target=True)),
}
TRAINING = {
    "adam_step": ("ab ab", adam_step),
    "clip_grad_norm": ("ab c", clipped),
}
EXPRESSIONS = REDUCTIONS | POINTWISE | SHAPES | LAYERS | LOSSES | TRAINING
