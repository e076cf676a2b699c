"""DeepSpeed's `DistributedTest` and `DistributedFixture`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_cudarepro._adapters.interface import (
    HarnessCall,
    Launcher,
    Process,
    Surroundings,
    base_named,
    find_misfit,
)
from pytest_cudarepro._compat import pytest_api

_BASE = "DistributedExec"
_METHODS = {
    "_launch_with_file_store": "self request world_size",
    "_dist_run": "self local_rank num_procs master_port init_method",
    "_dist_destroy": "self",
}
_REPLACED = ("_launch_with_file_store", "_launch_procs")


class _DistributedExec:
    """The adapter, which launches our ranks once for each of a test's world sizes."""

    name = "DeepSpeed's DistributedTest"

    def recognises(self, item: pytest.Item) -> bool:
        return bool(_classes_of(item))

    def misfit(self, item: pytest.Item) -> str | None:
        for cls, base in _classes_of(item).items():
            if not hasattr(sys.modules[base.__module__], "get_accelerator"):
                return f"{base.__module__} has no get_accelerator"
            if found := find_misfit(cls, base, _METHODS, _REPLACED):
                return found
        return None

    @contextmanager
    def adopting(self, item: pytest.Item, launcher: Launcher) -> Iterator[None]:
        def launch(test: Any, request: object, world_size: int | list[int]) -> None:
            __tracebackhide__ = True
            if isinstance(world_size, int):
                world_size = [world_size]
            sizes = list(world_size)
            if not sizes:
                pytest.skip("its list of world sizes is empty")
            for size in sizes:
                _launch(test, size, launcher)

        with pytest.MonkeyPatch.context() as patch:
            for base in set(_classes_of(item).values()):
                patch.setattr(base, "_launch_with_file_store", launch)
            yield


def _classes_of(item: pytest.Item) -> dict[type, type]:
    """The class of the test and those of its fixtures, each with its harness."""
    classes: list[Any] = [getattr(item, "cls", None), *pytest_api.fixture_definitions(item)]
    bases = {}
    for cls in classes:
        if base := base_named(cls, _BASE):
            bases[cls] = base
    return bases


def _launch(test: Any, size: int, launcher: Launcher) -> None:
    __tracebackhide__ = True
    base: Any = base_named(type(test), _BASE)
    accelerator = sys.modules[base.__module__].get_accelerator()
    devices = _device_count(accelerator, launcher)
    if accelerator.is_available() and devices < size:
        pytest.skip(f"needs {size} devices; DeepSpeed finds {devices}")
    if test.non_daemonic_procs:
        process = Process(name="SpawnProcess-{}", is_daemon=False, start_method="spawn")
    else:
        process = Process(name="ForkServerPoolWorker-{}", is_daemon=True, start_method="forkserver")
    work = HarnessCall(
        function=partial(_in_a_rank, test, size),
        module=type(test).__module__,
        ranks=size,
        gpus=size,
        timeout=test.exec_timeout,
        surroundings=Surroundings(),
        process=process,
    )
    ended = launcher.launch(work)
    if ended.skip is not None:
        pytest.skip(ended.skip)


def _device_count(accelerator: Any, launcher: Launcher) -> int:
    if accelerator.device_name() == "cuda":
        return launcher.gpus  # an xdist worker sees only one of those that its test can have
    return int(accelerator.device_count())


def _in_a_rank(test: Any, size: int, rank: int, file: Path, port: int) -> str | None:
    __tracebackhide__ = True
    test.non_daemonic_procs = False  # it then returns the reason for a skip
    skip: str | None = test._dist_run(rank, size, port, f"file://{file}", None)
    if skip is None:
        test._dist_destroy()
    return skip


ADAPTERS = (_DistributedExec(),)
