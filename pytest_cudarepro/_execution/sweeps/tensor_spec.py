"""A description of a tensor. `cudarepro export` copies this class, so it needs only torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's layout. It prints as code, and is cheap to send to a rank."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    storage_offset: int = 0
    memory_format: torch.memory_format = torch.contiguous_format
    signed: bool = False
    """Whether every third value is negative, and a complex one has an imaginary part."""

    def __repr__(self) -> str:
        shown = dict(vars(self))
        if not self.signed:
            shown.pop("signed", None)
        return f"TensorSpec({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    @property
    def storage_size(self) -> int:
        """The number of elements in its storage."""
        if 0 in self.shape:
            return self.storage_offset
        reach = sum((side - 1) * step for side, step in zip(self.shape, self.strides, strict=True))
        return self.storage_offset + reach + 1

    def build(self, device: torch.device | str = "cpu", rank: int = 0) -> torch.Tensor:
        """The tensor, over a storage of 1, 2, 3, ... for as far as its dtype counts exactly.

        Each further rank begins to count 101 later, a prime that divides no dtype's period.
        """
        if self.dtype == torch.bool:
            period = 2
        elif self.dtype.is_floating_point or self.dtype.is_complex:
            period = int(2 / torch.finfo(self.dtype).eps) - 1
        else:
            period = torch.iinfo(self.dtype).max
        size = self.storage_size
        values = torch.arange(1, min(period, size) + 1, device=device)
        if rank:
            values = (values + (101 * rank - 1)) % period + 1
        values = self._as_elements(values)
        storage = values
        if size > period:
            storage = values.new_empty(size)
            whole = size - size % period
            storage[:whole].view(-1, period).copy_(values)
            storage[whole:] = values[: size - whole]
        return storage.as_strided(self.shape, self.strides, self.storage_offset)

    def distribute(self, mesh: Any, placements: Sequence[Any]) -> Any:
        """The DTensor whose whole is `build()`. No rank waits for another to make it.

        Its shards are dense, with their dimensions in memory in the same order as the whole's.
        """
        __tracebackhide__ = True
        from torch.distributed.tensor import DTensor

        if misfit := self._misfit(mesh, placements):
            raise ValueError(
                f"distribute(): the placements {placements} do not fit a {self.dtype} tensor of"
                f" shape {self.shape}: {misfit}"
            )
        whole = local = self.build(mesh.device_type).clone()
        positions = mesh.get_coordinate()
        if positions is None:  # this rank is not in the mesh
            local = whole.new_empty(0)
        else:
            for placement, position, ranks in zip(placements, positions, mesh.shape, strict=True):
                local = self._share(local, placement, position, ranks)
            local = local.clone()
        return DTensor.from_local(
            local, mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
        )

    def _as_elements(self, counts: torch.Tensor) -> torch.Tensor:
        if self.dtype == torch.bool:
            return counts % 2 == 1
        if not (self.signed and self.dtype.is_signed):
            return counts.to(self.dtype)
        values = torch.where(counts % 3 == 1, -counts, counts).to(self.dtype)
        if self.dtype.is_complex:
            values.imag.copy_(counts % 4 + 1)
        return values

    def _misfit(self, mesh: Any, placements: Sequence[Any]) -> str | None:
        from torch.distributed.tensor import Partial, Replicate, Shard

        if not isinstance(placements, Sequence) or len(placements) != mesh.ndim:
            return f"give a sequence with one for each of the mesh's {mesh.ndim} dimensions"
        sorts = ["sum", "max", "min", "product"]
        if self.dtype.is_floating_point:
            sorts.append("avg")
        elif self.dtype.is_complex:
            sorts = ["sum", "avg"]
        elif self.dtype == torch.bool:
            sorts = ["max", "min"]
        for placement in placements:
            if type(placement) not in (Replicate, Shard, Partial):
                return f"{placement!r} is no Replicate, Shard or Partial"
            if placement.is_shard() and not -len(self.shape) <= placement.dim < len(self.shape):
                return f"it has no dimension {placement.dim}"
            if placement.is_partial() and placement.reduce_op not in sorts:
                return f"a Partial of this dtype is one of {', '.join(sorts)}"
        if len({placement.reduce_op for placement in placements if placement.is_partial()}) > 1:
            return "with two sorts of Partial, the whole would depend on the order of reduction"
        return None

    def _share(self, whole: torch.Tensor, placement: Any, position: int, ranks: int) -> Any:
        """What the rank at this position of one mesh dimension holds."""
        if placement.is_replicate() or ranks == 1:
            return whole
        if placement.is_shard():
            side = whole.shape[placement.dim]
            length = -(-side // ranks)
            start = min(position * length, side)
            return whole.narrow(placement.dim, start, min(length, side - start))
        # The ranks take the roles in turn, element by element, so that none holds the whole.
        index = torch.arange(whole.numel(), device=whole.device).view(whole.shape)
        role = (index + position) % ranks
        first, second, rest = self._parts(whole, placement.reduce_op)
        parts = torch.where(role == 0, first, torch.where(role == 1, second, rest))
        return torch.empty_like(whole).copy_(parts)

    def _parts(self, whole: torch.Tensor, sort: str) -> tuple[torch.Tensor, ...]:
        """The parts of two ranks, and that of any further one. They have both signs."""
        ones = torch.ones_like(whole)
        if self.dtype == torch.bool:
            neutral = torch.full_like(whole, sort == "min")
            return whole, neutral, neutral
        if sort == "sum":
            return 2 * whole, -whole, 0 * whole
        if sort == "avg":
            return 4 * whole, -2 * whole, whole
        if sort == "product":
            return -whole, -ones, ones
        gap = whole.abs() + 1 if self.dtype.is_signed else ones
        # An integer may wrap around.
        if sort == "max":
            loser = torch.minimum(whole, whole - gap)
        else:
            loser = torch.maximum(whole, whole + gap)
        return whole, loser, loser
