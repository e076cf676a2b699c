"""A description of a tensor. `cudarepro export` copies this class, so it needs only torch."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's layout. It prints as code, and is cheap to send to a rank."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    storage_offset: int = 0
    memory_format: torch.memory_format = torch.contiguous_format

    @property
    def storage_size(self) -> int:
        """The number of elements in its storage."""
        if 0 in self.shape:
            return self.storage_offset
        reach = sum((side - 1) * step for side, step in zip(self.shape, self.strides, strict=True))
        return self.storage_offset + reach + 1

    def build(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """The tensor, over a storage of 1, 2, 3, ... for as far as its dtype counts exactly."""
        if self.dtype == torch.bool:
            period = 2
        elif self.dtype.is_floating_point or self.dtype.is_complex:
            period = int(2 / torch.finfo(self.dtype).eps) - 1
        else:
            period = torch.iinfo(self.dtype).max
        size = self.storage_size
        values = torch.arange(1, min(period, size) + 1, device=device)
        if self.dtype == torch.bool:
            values = values % 2
        values = values.to(self.dtype)
        storage = values
        if size > period:
            storage = values.new_empty(size)
            whole = size - size % period
            storage[:whole].view(-1, period).copy_(values)
            storage[whole:] = values[: size - whole]
        return storage.as_strided(self.shape, self.strides, self.storage_offset)
