"""Checks for tests that run in ranks. They need torch 2.5 or later."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytest_cudarepro._facts.refusal import Refusal
from pytest_cudarepro._oracle.comparison import compare
from pytest_cudarepro._oracle.errors import CannotCompare

__all__ = ["CannotCompare", "Refusal", "assert_same_as_one_process"]


def assert_same_as_one_process(
    function: Callable[..., Any],
    *inputs: Any,
    backward: bool = True,
    refused: tuple[type[Exception], ...] = (),
) -> None:
    """Call `function` on the inputs, of which some are DTensors, and on their whole tensors.

    Values, shapes, dtypes, the shapes of local shards and the gradients must agree. Every rank of
    the mesh must make this call, and all get the same outcome:

    - `AssertionError` says which output or gradient differs, and by how much.
    - `Refusal`, which skips the test or the example, says that all ranks have turned the op down:
      with an error that clearly says so, or with one of the types in `refused`.
    - `CannotCompare` says what is wrong with the function or its inputs.

    The inputs themselves are not changed, and get no `grad`.
    """
    __tracebackhide__ = True
    compare(function, inputs, backward=backward, refused=refused)
