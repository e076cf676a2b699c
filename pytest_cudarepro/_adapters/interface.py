"""What an adapter does, and what it may ask of the plugin.

Such a harness sets a test up in the pytest process, and then starts processes for its body. An
adapter replaces only that second step. So set-up, fixtures and skips keep their meaning.
"""

from __future__ import annotations

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Protocol

import pytest


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What a process that is spawned now would inherit."""

    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    folder: Path = field(default_factory=Path.cwd)
    import_path: tuple[str, ...] = field(default_factory=lambda: tuple(sys.path))
    argv: tuple[str, ...] = field(default_factory=lambda: tuple(sys.argv))


@dataclass(frozen=True, kw_only=True)
class Process:
    """What `multiprocessing` would have been asked for."""

    name: str
    """With `{}` in the place of the rank."""
    is_daemon: bool
    start_method: str
    is_plain: bool = False
    """Whether it only calls a function of the user's, as `Spawn.is_plain` explains."""


@dataclass(frozen=True, kw_only=True)
class HarnessCall:
    """What a harness would have started processes for."""

    function: Callable[..., str | None]
    """What each rank calls, with its rank, a new file's path and a free port.

    It is pickled. The file and the port are the same for all ranks. It returns the reason for a
    skip, if there is one.
    """
    module: str
    """The name of the test's module, which is imported once for many runs."""
    ranks: int
    gpus: int
    """How many GPUs it needs, if it uses any. With 0, it shares those that the test has."""
    timeout: float | None
    """The harness's own limit, if it has one."""
    surroundings: Surroundings
    process: Process
    may_exit_with: frozenset[int] = frozenset()
    """The exit codes with which a rank may end at any time, and which the adapter judges."""
    may_die: bool = False
    """Whether the ranks may end in any way, so that the adapter judges their exit codes."""
    series: Hashable = None
    """Consecutive tests of one class that give the same value here share their ranks."""
    reset: Callable[[], object] | None = None
    """Called before each run, since `--cuda-locate` runs the work twice."""


class Ended(NamedTuple):
    """How a launch that has not failed has ended."""

    skip: str | None
    exit_codes: Mapping[int, int]
    """The code of each rank that has died with leave to. A signal is a negative number."""


class FailedRank(NamedTuple):
    rank: int
    pid: int
    exit_code: int | None
    """`None` if it has raised an exception, and has not died."""


class RanksFailed(RuntimeError):
    """The ranks' failure on its way through the harness, whose own is a `RuntimeError` too."""

    def __init__(self, summary: str, first: FailedRank | None = None) -> None:
        super().__init__(summary)
        self.first = first
        """The rank whose own error or death has ended the launch. A hang has none."""


class Launcher(Protocol):
    """What an adapter may ask of the plugin."""

    @property
    def gpus(self) -> int:
        """How many GPUs a test can have at most."""

    def launch(self, work: HarnessCall) -> Ended:
        """Run the work in ranks.

        It raises `RanksFailed` if the work fails. The report then shows the ranks' failure, even if
        the test catches that error.
        """

    def pass_on(self, error: BaseException) -> None:
        """Say that the harness raises `error` for the failed launch, and the test may expect it.

        The report then shows the ranks' failure only if the test ends with that error.
        """

    def leave(self, notice: str) -> None:
        """Say that the harness starts some processes of the test itself after all, and why."""


class Adapter(Protocol):
    """What knows one harness. A module of this package lists its adapters in `ADAPTERS`."""

    name: str

    def recognises(self, item: pytest.Item) -> bool: ...

    def misfit(self, item: pytest.Item) -> str | None:
        """How the harness, or the test's class, differs from what this adapter knows."""

    def adopting(self, item: pytest.Item, launcher: Launcher) -> AbstractContextManager[None]:
        """Patch the harness for all three phases of the test, in the pytest process."""


@cache
def adapters() -> list[Adapter]:
    package = __name__.rpartition(".")[0]
    found: list[Adapter] = []
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = import_module(f"{package}.{file.name}")
        found += getattr(module, "ADAPTERS", ())
    return found


def adapter_of(item: pytest.Item) -> Adapter | None:
    for adapter in adapters():
        if adapter.recognises(item):
            return adapter
    return None


def base_named(cls: object, name: str) -> type | None:
    """The furthest base of a class that has this name.

    A harness is known by its name, since projects copy them and nothing here imports one.
    """
    if not isinstance(cls, type):
        return None
    for base in reversed(cls.__mro__):
        if base.__name__ == name:
            return base
    return None


def find_misfit(
    cls: type, base: type, methods: Mapping[str, str], replaced: Iterable[str]
) -> str | None:
    """Say how a harness, or a test's class, differs from what an adapter expects.

    `methods` has the methods that `base` must have, each with the names of its first parameters.
    `cls` must not override those of `replaced`.
    """
    for name, parameters in methods.items():
        method = getattr(base, name, None)
        if not callable(method):
            return f"{base.__name__}.{name} is missing"
        expected = parameters.split()
        found = list(inspect.signature(method).parameters)
        if found[: len(expected)] != expected:
            return f"{base.__name__}.{name} is not as expected"
    for name in replaced:
        if inspect.getattr_static(cls, name, None) is not inspect.getattr_static(base, name, None):
            return f"their class has its own {name}"
    return None
