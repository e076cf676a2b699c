"""The catalogue's bugs in collectives. A rule gets the form, a rank's `Seat` and the backend."""

import torch

from ..known import KnownBugs

KNOWN = KnownBugs()

_REORDERED = {"transposed", "channels_last"}
_NOT_CONTIGUOUS = {*_REORDERED, "strided", "expanded"}


def _input_layouts(seat):
    return {seat.layout_of(position) for position in range(seat.size)}


def _layouts(seat):
    return {*_input_layouts(seat), seat.case.output_layout, seat.case.gradient_layout}


@KNOWN.rule("192920_gloo_strided_view")
def _(form, seat, backend):
    if backend != "gloo" or form.family == "functional" or not _layouts(seat) & _NOT_CONTIGUOUS:
        return False
    if form.family == "autograd":
        return True
    if form.definition.name in ("all_reduce", "reduce", "broadcast"):
        return len(_input_layouts(seat)) > 1 or not _input_layouts(seat) <= _REORDERED
    return form.definition.name in ("scatter", "reduce_scatter", "all_to_all")


@KNOWN.rule("178844_gloo_stacked_all_gather")
def _(form, seat, backend):
    return backend == "gloo" and form.name == "plain_all_gather_into_stack"


@KNOWN.rule("190007_all_reduce_avg_backward")
def _(form, seat, backend):
    is_an_all_reduce = form.name.startswith("functional_all_reduce")
    return is_an_all_reduce and seat.case.has_gradients and seat.case.reduction != "sum"


@KNOWN.rule("152127_functional_broadcast_gradient")
def _(form, seat, backend):
    return form.name == "functional_broadcast" and seat.case.has_gradients


@KNOWN.rule("165711_functional_permute_matrix")
def _(form, seat, backend):
    return form.name == "functional_permute" and set(seat.case.shape[1:]) - {1}


@KNOWN.rule("179633_reduce_scatter_complex_product")
def _(form, seat, backend):
    is_a_complex_product = seat.case.dtype.is_complex and seat.case.reduction == "product"
    return form.definition.name == "reduce_scatter" and is_a_complex_product


@KNOWN.rule("194856_functional_all_gather_negative_dim")
def _(form, seat, backend):
    return form.definition.name == "all_gather" and seat.dim < 0 and seat.case.shape[0] == 1


@KNOWN.rule("unreported_autograd_all_reduce_max")
def _(form, seat, backend):
    is_linear = seat.case.reduction in ("sum", "avg", "premul_sum")
    return form.name == "autograd_all_reduce" and seat.case.has_gradients and not is_linear


@KNOWN.rule("unreported_autograd_subgroup_ranks")
def _(form, seat, backend):
    mixes_ranks_up = "reduce" not in form.name
    return form.family == "autograd" and mixes_ranks_up and seat.members != list(range(seat.size))


@KNOWN.rule("unreported_autograd_reduce_scatter_avg")
def _(form, seat, backend):
    ignores_the_op = form.name in ("autograd_reduce", "autograd_reduce_scatter")
    return ignores_the_op and seat.case.has_gradients and seat.case.reduction != "sum"


@KNOWN.rule("unreported_functional_complex_gradient")
def _(form, seat, backend):
    return form.family == "functional" and seat.case.has_gradients and seat.case.dtype.is_complex


@KNOWN.rule("unreported_reduce_scatter_conjugated_output")
def _(form, seat, backend):
    is_conjugated = seat.case.dtype.is_complex and seat.case.output_layout == "conjugated"
    return form.definition.name == "reduce_scatter" and is_conjugated


@KNOWN.rule("62283_nccl_send_transposed")
def _(form, seat, backend):
    if backend != "nccl" or form.family == "functional" or not _layouts(seat) & _NOT_CONTIGUOUS:
        return False
    if form.family == "plain" and form.is_in_place:
        return len(_input_layouts(seat)) > 1
    return form.family == "autograd" or _layouts(seat) & _REORDERED


@KNOWN.rule("unreported_nccl_strided_output")
def _(form, seat, backend):
    is_unchecked = form.definition.name in ("gather", "scatter", "reduce_scatter")
    has_gaps = _layouts(seat) & {"strided", "expanded"}
    return backend == "nccl" and form.family == "plain" and is_unchecked and has_gaps


@KNOWN.rule("190745_nccl_premul_sum_bfloat16")
def _(form, seat, backend):
    return seat.case.reduction == "premul_sum" and seat.case.dtype == torch.bfloat16


@KNOWN.rule("unreported_nccl_premul_sum_one_rank")
def _(form, seat, backend):
    is_alone = backend == "nccl" and form.definition.name == "reduce_scatter" and seat.size == 1
    return is_alone and seat.case.reduction == "premul_sum"
