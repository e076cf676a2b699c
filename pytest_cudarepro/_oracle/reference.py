"""What the function gives in one process."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from pytest_cudarepro._facts.refusal import Refusal
from pytest_cudarepro._oracle import differences, operands
from pytest_cudarepro._oracle.errors import CannotCompare
from pytest_cudarepro._oracle.evaluation import Evaluation, Named
from pytest_cudarepro._util.text import one_line

_NEARBY_INPUTS = 3


class Reference:
    """The results on the whole tensors. `CannotCompare` says why there are none."""

    def __init__(
        self, call: Callable[[Named], Any], inputs: Named, differentiated: Sequence[str]
    ) -> None:
        __tracebackhide__ = True
        self.inputs = inputs
        self._call = call
        self._differentiated = differentiated
        trouble = "the function raises in one process too, so the ranks are not to blame"
        try:
            first = Evaluation(call, inputs)
            self.changed = first.changed
            if differentiated:
                trouble = (
                    "the function cannot be differentiated in one process either. Give"
                    " backward=False, or call requires_grad_() on the inputs that have a gradient"
                )
            if differentiated or self.changed:
                self.outputs, self.gradients = self._results_for(inputs)
            else:
                self.outputs, self.gradients = first.outputs, {}
        except Refusal:
            raise
        except Exception as error:
            said = one_line(f"{type(error).__name__}: {error}", 300)
            raise CannotCompare(f"{trouble}. On the whole tensors it gives {said}") from error

    def difference(self, name: str, got: Any) -> str | None:
        """How the whole of an output or a gradient differs by more than rounding, if it does."""
        __tracebackhide__ = True
        wanted = (self.outputs | self.gradients)[name]

        def nearby() -> list[Any]:
            return [results[name] for results in self._nearby if results.get(name) is not None]

        difference = differences.of_values(got, wanted, self.inputs.values(), nearby)
        if difference is None:
            return None
        outputs, gradients = self._results_for(self.inputs)
        again = (outputs | gradients)[name]
        if differences.of_form(again, wanted) or differences.of_values(again, wanted, [], list):
            raise CannotCompare(
                f"in one process, {name} differs from call to call; compare a function that draws"
                " no random numbers, keeps no state and reads no uninitialised memory"
            )
        return f"{name} {difference}"

    def _results_for(self, inputs: Named) -> tuple[Named, Named]:
        __tracebackhide__ = True
        evaluation = Evaluation(
            self._call, inputs, differentiated=self._differentiated, changed=self.changed
        )
        return evaluation.outputs, evaluation.differentiate()

    @cached_property
    def _nearby(self) -> list[Named]:
        """The results for inputs of which each element is up to a rounding away."""
        epsilon = torch.finfo(differences.coarsest_dtype(self.inputs.values())).eps
        nearby, variants = [], itertools.count()
        for _ in range(_NEARBY_INPUTS):
            inputs = dict(self.inputs)
            with suppress(Exception):  # an input may have left the function's domain
                for name, value in self.inputs.items():
                    if operands.is_inexact(value):
                        inputs[name] = _nudged(value.detach(), epsilon, next(variants))
                outputs, gradients = self._results_for(inputs)
                nearby.append(outputs | gradients)
        return nearby


def _nudged(value: torch.Tensor, epsilon: float, variant: int) -> torch.Tensor:
    """Each element a rounding up, or down, or as it is, in a pattern that follows no dimension."""
    counts = torch.arange(value.numel(), device=value.device) + 7 * variant
    steps = (counts * counts % 1009) % 3 - 1
    return value + value * (steps.view(value.shape).to(value.dtype) * epsilon)
