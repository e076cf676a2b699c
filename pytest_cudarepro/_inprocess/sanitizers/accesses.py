"""What an op does with each of its arguments, as far as its schema and its name tell."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_cudarepro._compat import dispatch_api
from pytest_cudarepro._compat.dispatch_api import Signature
from pytest_cudarepro._inprocess.sanitizers.extents import ALL, MAYBE, SOME

_EMPTY = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
}
_NO_DATA = {
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "record_stream"),
    *("resize_", "resize_as_", "set_", "set_data", "resize_storage_bytes_", "wait_tensor"),
    "_wrap_tensor_autograd",
}
"""Their schemas promise more than they do."""
_READERS = {"_local_scalar_dense", "item", "equal", "allclose", "is_nonzero", "_assert_async"}
"""They read their arguments, though they write nothing and return no tensor."""
_INDEXED = {
    *("index", "_unsafe_index", "index_select", "gather", "take", "take_along_dim", "embedding"),
    *("_embedding_bag", "_embedding_bag_forward_only", "embedding_bag", "put_", "index_put_"),
    *("_index_put_impl_", "index_copy_", "index_add_", "index_fill_", "index_reduce_"),
    *("scatter_", "scatter_add_", "scatter_reduce_", "embedding_renorm_"),
}
"""The indices decide which elements of the first argument they touch."""
_MASKED = {"masked_fill_", "masked_scatter_", "_amp_foreach_non_finite_check_and_unscale_"}
_OVERWRITING = {
    *("copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_", "normal_", "uniform_"),
    *("bernoulli_", "random_", "exponential_", "cauchy_", "log_normal_", "geometric_"),
}
_COPIES = {"copy_", "_foreach_copy_", "_to_copy", "to", "type_as"}
_WELL_KNOWN = ("aten", "prims", "fsdp", "_c10d_functional", "_dtensor")
"""A custom op of another namespace may touch only a part of a tensor, or none of it."""


class Access(NamedTuple):
    place: int
    name: str
    reads: bool
    writes: bool
    extent: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    op: object
    """It is kept, so that no other op gets its id."""
    name: str = ""
    touches_data: bool = False
    accesses: tuple[Access, ...] = ()
    written: tuple[Access, ...] = ()
    updated: tuple[Access, ...] = ()
    """Those that it both reads and writes."""
    new_results: tuple[bool, ...] = ()
    """For each result, whether it may be new memory that the op has written."""
    may_be_a_view: bool = False
    """Under `inference_mode`, an op such as `to` comes whole, and may or may not copy."""
    is_a_copy: bool = False
    is_empty: bool = False
    """It returns memory that nothing has written."""
    is_a_collective: bool = False
    is_for_each: bool = False
    """It has lists of tensors, of which those at the same place belong together."""
    may_return_an_input: bool = False
    """Even where its schema does not say so."""

    def new_ones(self, result: Any) -> list[Any]:
        if len(self.new_results) == 1:
            return [result] if self.new_results[0] else []
        pairs = zip(self.new_results, result or (), strict=False)
        return [value for is_new, value in pairs if is_new]


known_plans: dict[int, Plan] = {}
"""By the op's id, since its own hash is slow."""


def plan_of(op: Any) -> Plan:
    plan = known_plans.get(id(op))
    if plan is None:
        plan = known_plans[id(op)] = _make_plan(op)
    return plan


def _make_plan(op: Any) -> Plan:
    signature = dispatch_api.signature_of(op)
    if signature is None or signature.namespace in ("c10d", "prim", "profiler"):
        return Plan(op=op)
    name = f"{signature.namespace}.{signature.name}"
    if name.removeprefix("aten.") in _EMPTY:
        return Plan(op=op, name=name, is_empty=True)
    if _touches_no_data(signature):
        return Plan(op=op, name=name)
    is_a_collective = signature.namespace == "_c10d_functional"
    accesses = _accesses_of(signature)
    written = tuple(access for access in accesses if access.writes)
    new_results = []
    for result in signature.results:
        is_new = not result.is_an_alias or (signature.is_composite and not result.is_written)
        new_results.append(result.is_a_tensor and is_new and not is_a_collective)
    return Plan(
        op=op,
        name=name,
        touches_data=bool(accesses) or any(new_results),
        accesses=accesses,
        written=written,
        updated=tuple(access for access in written if access.reads),
        new_results=tuple(new_results),
        may_be_a_view=signature.is_composite and not written,
        may_return_an_input=signature.is_composite or signature.namespace != "aten",
        is_a_copy=name.removeprefix("aten.") in _COPIES,
        is_a_collective=is_a_collective,
        is_for_each=signature.name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_amp_")),
    )


def _touches_no_data(signature: Signature) -> bool:
    if signature.name in _NO_DATA or signature.changes_only_a_view:
        return True
    if signature.namespace != "aten" or signature.name in _READERS:
        return False
    if any(argument.is_written for argument in signature.arguments):
        return False
    tensors = [result for result in signature.results if result.is_a_tensor]
    if signature.is_composite:
        return not tensors
    return all(result.is_an_alias for result in tensors)


def _accesses_of(signature: Signature) -> tuple[Access, ...]:
    name = signature.name
    accesses = []
    for place, argument in enumerate(signature.arguments):
        gives_only_a_shape = (
            (place == 0 and (name.endswith("_like") or name.startswith("new_")))
            or (place == 1 and name.endswith("_as"))
            or (name == "to" and argument.name == "other")
        )
        if not argument.is_a_tensor or (gives_only_a_shape and not argument.is_written):
            continue
        is_overwritten = argument.is_out or (place == 0 and name in _OVERWRITING)
        extent = ALL
        if signature.namespace not in _WELL_KNOWN or (place == 0 and name in _MASKED):
            extent = MAYBE
        elif place == 0 and name in _INDEXED:
            extent = SOME
        accesses.append(
            Access(place, argument.name, not is_overwritten, argument.is_written, extent)
        )
    return tuple(accesses)
