"""torchrec's `MultiProcessTestBase`."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from pytest_cudarepro._adapters import plain_processes
from pytest_cudarepro._adapters.interface import Launcher, base_named, find_misfit
from pytest_cudarepro._adapters.plain_processes import CannotAdopt

_BASE = "MultiProcessTestBase"
_METHODS = {
    "_run_multi_process_test": "self callable world_size kwargs",
    "_run_multi_process_test_per_rank": "self callable world_size kwargs_per_rank",
}
_DEFAULT_WORLD_SIZE = 2


class _MultiProcessTestBase:
    """The adapter. Each of the harness's two methods calls a function in new processes."""

    name = "torchrec's MultiProcessTestBase"

    def recognises(self, item: pytest.Item) -> bool:
        return base_named(getattr(item, "cls", None), _BASE) is not None

    def misfit(self, item: Any) -> str | None:
        base: Any = base_named(item.cls, _BASE)
        if hasattr(base, "add_mock"):
            return "this release of it applies mocks in its processes"
        return find_misfit(item.cls, base, _METHODS, replaced=())

    @contextmanager
    def adopting(self, item: Any, launcher: Launcher) -> Iterator[None]:
        base: Any = base_named(item.cls, _BASE)

        def adopted(real: Callable[..., None]) -> Callable[..., None]:
            def method(case: Any, **arguments: Any) -> None:
                __tracebackhide__ = True
                try:
                    return _run(case, arguments, item, launcher)
                except CannotAdopt as reason:
                    launcher.leave(
                        f"--adopt-ranks left some processes to {self.name}, because {reason}"
                    )
                return real(case, **arguments)

            return method

        with pytest.MonkeyPatch.context() as patch:
            for name in _METHODS:
                patch.setattr(base, name, adopted(getattr(base, name)))
            yield


def _run(case: Any, arguments: dict[str, Any], item: pytest.Item, launcher: Launcher) -> None:
    __tracebackhide__ = True
    if getattr(case, "_mp_init_mode", None) == "fork":
        raise CannotAdopt("they are forks of the test")
    shared = {"world_size": _DEFAULT_WORLD_SIZE, **arguments}
    function = shared.pop("callable")
    of_each_rank = shared.pop("kwargs_per_rank", None)
    context = multiprocessing.get_context("spawn")
    workers = []
    for rank in range(shared["world_size"]):
        keywords = {**shared, "rank": rank}
        if of_each_rank is not None:
            keywords.update(of_each_rank[rank])
        workers.append(context.Process(target=function, kwargs=keywords))
    failed = plain_processes.run(
        workers, function=function, item=item, launcher=launcher, gpus=len(workers)
    )
    if failed:
        error = case.failureException(failed.summary)
        launcher.pass_on(error)
        raise error


ADAPTERS = (_MultiProcessTestBase(),)
