"""Telling the tools of each kernel that Triton launches, which no dispatcher sees."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

import torch

from pytest_cudarepro._compat import dispatch_api, triton_api
from pytest_cudarepro._compat.dispatch_api import GoOn
from pytest_cudarepro._inprocess.imports import after_import
from pytest_cudarepro._inprocess.sanitizers import kernel_source, tensors
from pytest_cudarepro._inprocess.sanitizers.tool import Part, Surroundings, Tool, hiding_ops

__tracebackhide__ = True

_touches_of = lru_cache(maxsize=4096)(kernel_source.touches_of)


class Operand(NamedTuple):
    tensor: torch.Tensor
    writes: bool
    extent: int


class Launch(NamedTuple):
    name: str
    operands: list[Operand]
    """A tensor that is both read and written is here twice."""


class Kernels(Part):
    def __init__(self, surroundings: Surroundings, tools: Sequence[Tool]) -> None:
        super().__init__(surroundings)
        self._tools = tools

    def install_hooks(self) -> None:
        watch = self.guarded(lambda module: triton_api.watch_launches(module, self._around))
        for module in triton_api.KERNEL_CLASSES:
            after_import(module, watch)

    def _around(self, kernel: FunctionType, arguments: dict[str, Any], go_on: GoOn) -> Any:
        begun = self.guarded(self._before)(kernel, arguments)
        # Triton's interpreter copies each tensor to the CPU and back, and waits for both.
        with hiding_ops(and_device_calls=True):
            result = go_on()
        if begun:
            self.guarded(self._after)(*begun)
        return result

    def _before(self, kernel: FunctionType, arguments: dict[str, Any]) -> tuple[Launch, list[Any]]:
        operands = []
        with dispatch_api.Unobserved():
            for touch, extent in _touches_of(kernel, triton_api.function_of).items():
                argument = triton_api.tensor_behind(arguments.get(touch.argument))
                for tensor in filter(tensors.is_readable, tensors.dense_ones(argument)):
                    operands.append(Operand(tensor, touch.writes, extent))
            launch = Launch(f"the Triton kernel {kernel.__name__}", operands)
            return launch, [tool.before_launch(launch) for tool in self._tools]

    def _after(self, launch: Launch, notes: list[Any]) -> None:
        with dispatch_api.Unobserved():
            for tool, note in zip(self._tools, notes, strict=True):
                if note is not None:
                    tool.after_launch(launch, note)
