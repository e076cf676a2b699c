"""A group that is made beside the default group, as RL frameworks make theirs to send weights."""

from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def shared_group(path, rank, size):
    store = dist.PrefixStore("weights", dist.FileStore(str(path), size))
    group, _ = c10d._new_process_group_helper(
        size, rank, [], "gloo", store, group_name="weights", timeout=timedelta(minutes=5)
    )
    c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group
