"""What any dispatch mode changes about an op, and how to undo that. This imports torch.

Before torch calls a mode, it turns off all dispatch keys above `Python`. They stay off for the ops
that the op's kernel calls in turn. So `_foreach_add_`, which on the CPU leaves the counting of
versions to its inner `add_`, hides a change from autograd (pytorch/pytorch#191154), and the body of
a custom op loses autocast. torch also hands a mode a number in place of a tensor that wraps one.

tests/inprocess/test_unchanged_*.py compare torch with and without the mode.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._library.custom_ops import OPDEFS

_native: Any = torch._C
_KEY = _native.DispatchKey
_OpOverload: Any = torch._ops.OpOverload
_AUTOGRAD_KEYS = (_KEY.AutogradFunctionality, _KEY.AutogradOther, _KEY.AutogradNestedTensor)
_AUTOCAST_INSIDE = (
    "aten::_foreach_mm",
    "aten::_native_multi_head_attention",
    "aten::_transformer_encoder_layer_fwd",
    "aten::_trilinear",
)
"""Their kernels call ops that autocast changes, and no op that turns it off calls them."""
_DTYPE_OF_NUMBER = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}


class Needs(NamedTuple):
    """What must be undone for one op."""

    op: object
    """It is kept, so that no other op gets its id."""
    call: Callable[..., Any]
    keys: tuple[Any, ...] = ()
    """The keys that nothing but the mode turns off on the way to its kernel."""
    tensor_places: tuple[int, ...] = ()
    """The places of its tensor arguments, unless it takes numbers for them."""


known_needs: dict[int, Needs] = {}
"""By the op's id, since its own hash is slow."""


def needs_of(op: Any) -> Needs:
    # Calling a plain op only calls this.
    call = op._op if type(op) is _OpOverload else op
    needs = Needs(op, call)
    if is_in_the_dispatcher(op):
        needs = Needs(op, call, keys=_keys_left_on(op), tensor_places=_tensor_places(op))
    known_needs[id(op)] = needs
    return needs


def active_at_the_call(keys: tuple[Any, ...]) -> list[Any]:
    """Those of the keys that were not turned off when the job called into torch."""
    try:
        with _native._RestorePythonTLSSnapshot():
            return [key for key in keys if not _native._dispatch_tls_is_dispatch_key_excluded(key)]
    except RuntimeError:  # Python code has dispatched the op, and so has turned nothing off
        return []


def with_tensors_for_numbers(args: tuple[Any, ...], places: tuple[int, ...]) -> tuple[Any, ...]:
    """The constants of a traced graph are such numbers."""
    for place in places:
        if place < len(args) and type(args[place]) in _DTYPE_OF_NUMBER:
            args = (*args[:place], _as_tensor(args[place], args), *args[place + 1 :])
    return args


def reroute_ops_that_a_mode_breaks(without_the_mode: Callable[..., Any]) -> object:
    """Have them run through `without_the_mode(function, *args, **kwargs)` while the result is kept.

    Under any mode, `linalg.matrix_rank` of torch 2.13 leaves its `out` unwritten. It is taken apart
    before it reaches the mode, so it needs a kernel higher up.
    """
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    matrix_rank: Any = torch.ops.aten.linalg_matrix_rank
    for overload in matrix_rank.overloads():
        if "out" in overload:
            op = getattr(matrix_rank, overload)
            torchs_own = partial(op._op_dk, _KEY.CompositeImplicitAutograd)
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl(op, partial(without_the_mode, torchs_own), key)
    return library


def _as_tensor(number: Any, args: tuple[Any, ...]) -> torch.Tensor:
    """Python cannot wrap a number, so this has the dtype that the number would be promoted to."""
    dtype = _DTYPE_OF_NUMBER[type(number)]
    for other in args:
        if isinstance(other, torch.Tensor):
            promoted = torch.result_type(other, number)
            # Next to a tensor with dimensions, a wide dtype of the same sort promotes nothing.
            if promoted != other.dtype or other.dim() == 0:
                dtype = promoted
            break
    return torch.tensor(number, dtype=dtype, device="cpu")


def is_in_the_dispatcher(op: Any) -> bool:
    """`torch.cond` is not, and neither is `prim.device`."""
    return isinstance(op, _OpOverload) and bool(_native._dispatch_has_kernel(op.name()))


def _tensor_places(op: Any) -> tuple[int, ...]:
    name = op._schema.name.partition("::")[2]
    if op.namespace == "prims":
        return ()
    if op.namespace == "aten" and _native._should_allow_numbers_as_tensors(name):
        return ()
    places = []
    for place, argument in enumerate(op._schema.arguments):
        if isinstance(argument.type, torch.TensorType) and not argument.kwarg_only:
            places.append(place)
    return tuple(places)


def _keys_left_on(op: Any) -> tuple[Any, ...]:
    """A kernel for a key turns that key off before it passes the op on."""
    has_autograd = any(_has_kernel(op, key) for key in ("Autograd", "AutogradCPU", "AutogradCUDA"))
    keys = []
    passes_autograd = not has_autograd or _autograd_leaves_versions_on(op)
    if passes_autograd and not _has_kernel(op, "ADInplaceOrView"):
        keys.append(_KEY.ADInplaceOrView)
    if op.namespace != "aten" and not has_autograd:
        keys += _AUTOGRAD_KEYS
    # Most of aten's ops may be a step of another, which has turned autocast off since the call.
    if op.namespace != "aten" or op._schema.name in _AUTOCAST_INSIDE:
        for name in ("AutocastCPU", "AutocastCUDA"):
            if not _has_kernel(op, name):
                keys.append(getattr(_KEY, name))
    return tuple(keys)


def _autograd_leaves_versions_on(op: Any) -> bool:
    """Whether its autograd kernel uses `AutoDispatchBelowAutograd`, and not the stronger guard."""
    schema = op._schema
    if op.namespace != "aten":
        return schema.name in OPDEFS
    return schema.name.endswith("_") or any(argument.is_out for argument in schema.arguments)


def _has_kernel(op: Any, key: str) -> bool:
    if not _native._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return False
    return not _native._dispatch_kernel_for_dispatch_key_is_fallthrough(op.name(), key)
