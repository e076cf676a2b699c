"""The catalogue's bugs in DTensor. A rule gets a `Call`, and says whether it would meet the bug.

DTensor may shard a Partial on the way, so most rules ask whether a tensor is spread in any way.
"""

import torch

from ..known import KnownBugs
from .call import is_partial, is_sharded, is_spread, may_be_uneven, may_leave_a_rank_empty

KNOWN = KnownBugs()

_MEAN = 1
"""ATen's number for `reduction="mean"`."""
_LOSSES = (
    *("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
_NEED_AN_ELEMENT = ("max", "min", "amax", "amin", "aminmax", "argmax", "argmin")


def _is_an_infinity_norm(call):
    return call.name == "linalg_vector_norm" and abs(call.argument("ord")) == torch.inf


# Reductions and losses.


@KNOWN.rule("unreported_dtensor_loss_gradient")
def _(call):
    is_of_a_loss = call.name.endswith("_backward") and call.name[: -len("_backward")] in _LOSSES
    return is_of_a_loss and call.argument("reduction") == _MEAN and call.has(is_spread)


@KNOWN.rule("unreported_dtensor_loss_uneven_shards")
def _(call):
    is_a_mean = call.name in _LOSSES and call.argument("reduction") == _MEAN
    return is_a_mean and call.has(is_spread) and call.has(may_be_uneven)


@KNOWN.rule("185167_dtensor_weighted_nll_loss")
def _(call):
    is_a_mean = call.name.startswith("nll_loss") and call.argument("reduction") == _MEAN
    return is_a_mean and call.has(is_spread)


@KNOWN.rule("unreported_dtensor_empty_dim_list")
def _(call):
    return call.argument("dim") == [] and call.has(is_spread)


@KNOWN.rule("unreported_dtensor_max_empty_shard")
def _(call):
    needs_one = call.name in _NEED_AN_ELEMENT or "pool" in call.name or _is_an_infinity_norm(call)
    return needs_one and call.has(is_spread) and call.has(may_leave_a_rank_empty)


@KNOWN.rule("unreported_dtensor_infinity_norm_partial_max")
def _(call):
    return _is_an_infinity_norm(call) and is_partial(call.first, "max", "min")


@KNOWN.rule("unreported_dtensor_logsumexp_keepdim")
def _(call):
    return call.name == "logsumexp" and call.argument("keepdim") and is_spread(call.first)


@KNOWN.rule("166638_dtensor_partial_item")
def _(call):
    return call.name == "_local_scalar_dense" and is_spread(call.first)


# Ops that let a Partial through.


@KNOWN.rule("unreported_dtensor_view_dtype_partial")
def _(call):
    return call.op is torch.ops.aten.view.dtype and is_partial(call.first)


@KNOWN.rule("unreported_dtensor_fill_partial")
def _(call):
    return call.name == "fill_" and is_partial(call.first, "sum", "product")


@KNOWN.rule("unreported_dtensor_threshold_partial_max")
def _(call):
    is_not_monotonic = call.name.startswith("threshold") or "modified_bessel_k" in call.name
    return is_not_monotonic and is_partial(call.first, "max", "min")


@KNOWN.rule("unreported_dtensor_cast_partial_max")
def _(call):
    dtype = call.argument("dtype")
    if call.name != "_to_copy" or dtype is None or dtype.is_floating_point:
        return False
    may_change_the_order = dtype.is_complex or dtype.itemsize < 4
    return may_change_the_order and is_partial(call.first, "max", "min", "product")


# Writes.


@KNOWN.rule("unreported_dtensor_inplace_view_shape")
def _(call):
    return torch.Tag.inplace_view in call.op.tags and call.name != "detach_"


@KNOWN.rule("unreported_dtensor_inplace_decomposed")
def _(call):
    return call.name.endswith("_") and not call.has_a_rule and call.has(is_spread)


@KNOWN.rule("139735_dtensor_write_through_slice")
def _(call):
    # The slice may have been gathered, and then nothing tells it from one that was not.
    return call.name.endswith("_") and call.first._is_view() and is_spread(call.first._base)


@KNOWN.rule("unreported_dtensor_running_statistics")
def _(call):
    is_training = "batch_norm" in call.name and call.argument("training")
    return is_training and call.argument("running_mean") is not None and call.has(is_spread)


# Rules that shard what they must not.


@KNOWN.rule("186129_dtensor_convolution_sharded_weight")
def _(call):
    if not call.name.startswith("convolution"):
        return False
    batches = 1 if call.name == "convolution" else 2  # the gradient of the output comes first
    for tensor in call.tensors[:batches]:
        if not all(one.is_replicate() or one.is_shard(0) for one in tensor.placements):
            return True
        if is_sharded(tensor) and len(tensor) % tensor.device_mesh.size():
            return True
    return any(map(is_spread, call.tensors[batches:]))


@KNOWN.rule("184825_dtensor_group_norm_backward")
def _(call):
    return call.name == "native_group_norm_backward" and call.has(is_spread)


@KNOWN.rule("unreported_dtensor_gather_sharded_index")
def _(call):
    if call.name != "gather" or not call.has(is_spread):
        return False
    sides = zip(*(tensor.shape for tensor in call.tensors), strict=False)
    differing = {dim for dim, (one, other) in enumerate(sides) if one != other}
    return differing - {call.argument("dim") % max(call.first.ndim, 1)}


@KNOWN.rule("unreported_dtensor_broadcast_batch")
def _(call):
    is_broadcast = len({tensor.shape for tensor in call.tensors}) > 1
    return call.name == "linalg_cross" and is_broadcast and call.has(is_spread)


@KNOWN.rule("unreported_dtensor_solve_triangular_batch")
def _(call):
    return call.name == "linalg_solve_triangular" and call.first.ndim > 2 and call.has(is_spread)


# Meshes of two dimensions.


@KNOWN.rule("unreported_dtensor_convolution_without_bias")
def _(call):
    is_without_bias = call.name == "convolution_backward" and not call.argument("output_mask")[2]
    return is_without_bias and call.first.device_mesh.ndim > 1


@KNOWN.rule("unreported_dtensor_gather_mask_buffer")
def _(call):
    if call.name != "gather" or call.first.device_mesh.ndim == 1:
        return False
    return is_spread(call.first) and 1 in call.argument("index").shape


@KNOWN.rule("unreported_dtensor_flatten_twice_sharded")
def _(call):
    is_spread_twice = sum(not one.is_replicate() for one in call.first.placements) > 1
    return call.name in ("view", "_unsafe_view") and is_spread_twice and may_be_uneven(call.first)
