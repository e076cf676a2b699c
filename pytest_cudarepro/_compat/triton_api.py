"""Triton's launches, which pass by torch's dispatcher. This does not import Triton."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from pytest_cudarepro._compat import patching
from pytest_cudarepro._compat.dispatch_api import GoOn

__tracebackhide__ = True

KERNEL_CLASSES = {
    "triton.runtime.jit": "JITFunction",
    "triton.runtime.interpreter": "InterpretedFunction",
}
"""By their modules. The autotuner and the heuristics launch through these."""


def watch_launches(
    module: Any, around: Callable[[FunctionType, dict[str, Any], GoOn], Any]
) -> None:
    """`around` gets the kernel's Python function, and its arguments by their names."""

    def run(original: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
        go_on = partial(original, kernel, *args, **kwargs)
        if kwargs.get("warmup"):  # it is only compiled
            return go_on()
        return around(kernel.fn, dict(zip(kernel.arg_names, args, strict=False), **kwargs), go_on)

    patching.wrap(getattr(module, KERNEL_CLASSES[module.__name__]), "run", run)


def function_of(value: object) -> FunctionType | None:
    """The Python function behind one that has `@triton.jit`."""
    if any(kind.__name__ in KERNEL_CLASSES.values() for kind in type(value).__mro__):
        function: FunctionType = vars(value)["fn"]
        return function
    return None


def tensor_behind(argument: object) -> object:
    """A descriptor, and what `triton.reinterpret` gives, each stand for a tensor."""
    if type(argument).__name__ in ("TensorDescriptor", "TensorWrapper"):
        return vars(argument)["base"]
    return argument
