"""One call of the function, forward and backward, on DTensors or on plain tensors alike."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from pytest_cudarepro._compat import dtensor_api
from pytest_cudarepro._oracle import operands

Named = dict[str, Any]


class Evaluation:
    """A call on copies of the inputs. Making it is the forward pass.

    Then come `gather`, and `differentiate` if gradients are wanted. They are apart because the
    ranks check the shards of each result before they let a collective loose on them.
    """

    def __init__(
        self,
        call: Callable[[Named], Any],
        inputs: Named,
        *,
        differentiated: Collection[str] = (),
        changed: Collection[str] = (),
    ) -> None:
        """`changed` are the inputs that the function writes to, which therefore are no leaves."""
        __tracebackhide__ = True
        self._arguments = {name: operands.copy_of(value) for name, value in inputs.items()}
        self._leaves = {name: self._arguments[name].requires_grad_() for name in differentiated}
        with torch.enable_grad():
            for name in self._leaves.keys() & changed:
                self._arguments[name] = self._leaves[name].clone()
            versions = self._versions()
            self.outputs, _ = dtensor_api.named_leaves(call(dict(self._arguments)), "output")
        self.changed = [name for name, now in self._versions().items() if now != versions[name]]
        for name in changed:
            self.outputs[f"{name} after the call"] = self._arguments[name]

    def gather(self) -> Named:
        """The whole of each output."""
        __tracebackhide__ = True
        with torch.enable_grad():
            self.outputs = {name: operands.gathered(one) for name, one in self.outputs.items()}
        return self.outputs

    def differentiate(self) -> Named:
        """The gradient of each input. It is zero where the outputs do not depend on that."""
        __tracebackhide__ = True
        outputs = [one for one in self.outputs.values() if getattr(one, "requires_grad", False)]
        gradients: Collection[Any] = [None] * len(self._leaves)
        if outputs and self._leaves:
            weights = list(map(_weights, outputs))
            leaves = list(self._leaves.values())
            gradients = torch.autograd.grad(outputs, leaves, weights, allow_unused=True)
        named = {}
        for (name, leaf), gradient in zip(self._leaves.items(), gradients, strict=True):
            if gradient is None:  # not `zeros_like`, which would be one more op on a DTensor
                gradient = torch.zeros(leaf.shape, dtype=leaf.dtype)
            named[f"the gradient of {name}"] = gradient
        return named

    def _versions(self) -> dict[str, int]:
        tensors = {n: one for n, one in self._arguments.items() if isinstance(one, torch.Tensor)}
        return {name: dtensor_api.count_of_writes(tensor) for name, tensor in tensors.items()}


def _weights(output: torch.Tensor) -> torch.Tensor:
    """1, 2, ... 7, 1, ...: with equal weights, a gradient that went astray would look right."""
    counts = torch.arange(output.numel(), device=output.device) % 7 + 1
    return counts.view(output.shape).to(output.dtype)
