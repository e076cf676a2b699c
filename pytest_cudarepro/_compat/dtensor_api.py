"""The private API of torch that the comparison with one process uses. Torch 2.5 to 2.14 serve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

# DTensor's first op would import this, which takes each new rank most of a second. Here it is
# imported with the test's module, once for all ranks that are forked from that.
import torch._dynamo
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils import _pytree


def named_leaves(tree: Any, name: str) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]]:
    """The leaves of lists, tuples and dicts, by names such as `output[1]`, and the way back."""
    paths_and_leaves, structure = _pytree.tree_flatten_with_path(tree)
    leaves = {name + _pytree.keystr(path): leaf for path, leaf in paths_and_leaves}
    return leaves, lambda others: _pytree.tree_unflatten(list(others.values()), structure)


def shard_of(tensor: DTensor) -> torch.Tensor:
    """Unlike `to_local`, this is no op that autograd or a mode would see."""
    return tensor._local_tensor


def with_other_shard(tensor: DTensor, shard: torch.Tensor) -> DTensor:
    """Unlike `from_local`, this keeps all that torch knows of the tensor's layout."""
    constructor: Any = DTensor
    return constructor(shard, tensor._spec, requires_grad=False)  # type: ignore[no-any-return]


def count_of_writes(tensor: torch.Tensor) -> int:
    return tensor._version


def unregistered_gloo_group(ranks: Sequence[int]) -> Any:
    """Connections among these ranks. Unlike `new_group`, this leaves torch's tables as they are."""
    c10d: Any = dist.distributed_c10d
    store = c10d.PrefixStore(f"cudarepro/{ranks}", c10d._get_default_store())
    # The test's own timeout must come first.
    position = ranks.index(dist.get_rank())
    return dist.ProcessGroupGloo(store, position, len(ranks), timedelta(days=1))
