"""What PyTorch's two harnesses have in common: their skips, exit codes and need for GPUs."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import pytest

from pytest_cudarepro._adapters.interface import (
    Ended,
    HarnessCall,
    Launcher,
    base_named,
    find_misfit,
)
from pytest_cudarepro._hardware.machine import LEASE_VARIABLE

_NEEDS_GPUS = re.compile(r"Need at least (\d+) \w+ devices?")
_OTHER_WORLD = "with its GPUs, the test has a world_size of {}"
NOT_RUN = "the test's body never ran: {}"


class Harness:
    """The base of both adapters. `methods` and `replaced` are as `find_misfit` takes them."""

    name: str
    methods: dict[str, str]
    replaced: tuple[str, ...]

    def recognises(self, item: pytest.Item) -> bool:
        return base_named(getattr(item, "cls", None), self.name) is not None

    def misfit(self, item: Any) -> str | None:
        base = self.base_of(item.cls)
        module = sys.modules[base.__module__]
        if not (hasattr(module, "TEST_SKIPS") and hasattr(module, "get_timeout")):
            return f"{base.__module__} has no TEST_SKIPS or no get_timeout"
        return find_misfit(item.cls, base, self.methods, self.replaced)

    def base_of(self, cls: type) -> Any:
        return base_named(cls, self.name)


def launch(launcher: Launcher, work: HarnessCall) -> Ended:
    """Run the work, and again with more GPUs or other ranks if it skips for want of those.

    An xdist worker sees one GPU, so only the ranks can tell how many the test needs.
    The work's function takes the number of ranks before its other arguments.
    """
    __tracebackhide__ = True
    for _ in range(3):
        ended = launcher.launch(replace(work, function=partial(work.function, work.ranks)))
        if ended.skip is None:
            return ended
        needs = _NEEDS_GPUS.search(ended.skip)
        world = re.search(_OTHER_WORLD.format(r"(\d+)"), ended.skip)
        if needs and work.gpus < int(needs[1]) <= launcher.gpus:
            work = replace(work, gpus=int(needs[1]))
        elif world:
            ranks = int(world[1])
            work = replace(work, ranks=ranks, gpus=max(work.gpus, ranks))
        else:
            break
    return ended


def as_in_its_own_process(
    run: Callable[[], str | None], ranks: int, world_size: Callable[[], int]
) -> str | None:
    """Call `run`, unless the test wants another number of ranks now that it sees its GPUs.

    The result is the reason for a skip, as that of `run` is.
    """
    __tracebackhide__ = True
    own_size = ranks
    if LEASE_VARIABLE in os.environ:
        with suppress(Exception):
            own_size = world_size()
    if own_size != ranks:
        return _OTHER_WORLD.format(own_size)
    # The harness sets TORCH_SHOW_CPP_STACKTRACES, with which each error takes seconds. torch reads
    # that variable only once, so an error from before it is set keeps those stacks away.
    with suppress(RuntimeError):
        sys.modules["torch"].empty(-1)
    return run()


def calling_the_body(
    run: Callable[[], str | None],
    base: type,
    wrapping_method: str,
    on_call: Callable[[], object] = lambda: None,
) -> str | None:
    """Call `run`, and fail if it neither skips nor calls the test that `wrapping_method` wraps."""
    __tracebackhide__ = True
    wrap = getattr(base, wrapping_method)
    was_called = False

    def noting_the_call(case: object, fn: Callable[[], object]) -> object:
        @wraps(fn)
        def call() -> None:
            __tracebackhide__ = True
            nonlocal was_called
            on_call()
            was_called = True
            fn()

        return wrap(case, call)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, wrapping_method, noting_the_call)
        skip = run()
    if skip is None and not was_called:
        pytest.fail(NOT_RUN.format("the harness ended before it"), pytrace=False)
    return skip
