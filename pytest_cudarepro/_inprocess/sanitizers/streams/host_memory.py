"""The memory of CPU tensors that a copy or a collective may still be using."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from pytest_cudarepro._inprocess.sanitizers.streams.memory import Block

_FEWEST_BEFORE_A_SWEEP = 64


class HostMemory:
    """A block's history dies with its storage, since the pinned allocator waits before a reuse."""

    def __init__(self) -> None:
        self.blocks: dict[int, tuple[Block, weakref.ref[Any]]] = {}
        """By the address of the storage. While it is empty, no op on the CPU can race."""
        self._sweep_at = _FEWEST_BEFORE_A_SWEEP

    def block_for(self, tensor: torch.Tensor) -> Block:
        """The tensor's block, which is made if it has none."""
        storage = tensor.untyped_storage()
        block = self.block_of(storage)
        if block is None:
            if len(self.blocks) >= self._sweep_at:
                self.sweep()
            block = Block(storage.data_ptr())
            block.end, block.is_on_the_host = block.start + storage.nbytes(), True
            self.blocks[block.start] = block, weakref.ref(storage)
        return block

    def block_of(self, storage: Any) -> Block | None:
        start = storage.data_ptr()
        block = self.block_at(start)
        if block is None and not storage.resizable():  # it may be a part of another, from NumPy
            for other, _ in list(self.blocks.values()):
                if other.start <= start < other.end:
                    return self.block_at(other.start)
        return block

    def block_at(self, start: int) -> Block | None:
        entry = self.blocks.get(start)
        if entry is None:
            return None
        block, reference = entry
        storage = reference()
        if storage is None or storage.data_ptr() != start:
            self.blocks.pop(start, None)
            return None
        return block

    def sweep_if_cheap(self) -> None:
        if len(self.blocks) < _FEWEST_BEFORE_A_SWEEP:
            self.sweep()

    def sweep(self) -> None:
        for start in list(self.blocks):
            block = self.block_at(start)
            # One that has had no use yet is about to get its first.
            if block and block.of_others is not None and block.is_at_rest:
                self.blocks.pop(start, None)
        self._sweep_at = max(2 * len(self.blocks), _FEWEST_BEFORE_A_SWEEP)
