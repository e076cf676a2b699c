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


@dataclass(frozen=True)
class Surroundings:
    """What a process that is spawned now would inherit."""

    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    folder: Path = field(default_factory=Path.cwd)
    import_path: tuple[str, ...] = field(default_factory=lambda: tuple(sys.path))


@dataclass(frozen=True, kw_only=True)
class Process:
    """What `multiprocessing` would have been asked for."""

    name: str
    """With `{}` in the place of the rank."""
    is_daemon: bool
    start_method: str


@dataclass(frozen=True, kw_only=True)
class HarnessCall:
    """What a harness would have started processes for."""

    function: Callable[..., str | None]
    """It is pickled, and called in each rank with the rank, a new file's path and a free port.

    The file and the port are the same for all ranks. It returns the reason for a skip, if any.
    """
    module: str
    """The name of the test's module, which is imported once for many runs."""
    ranks: int
    gpus: int
    """How many it needs, if it uses any."""
    timeout: float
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
    skip: str | None
    exit_codes: Mapping[int, int]
    """Of the ranks that have died, where they may. A signal is given as a negative number."""


class Launcher(Protocol):
    @property
    def gpus(self) -> int:
        """How many GPUs a test can have at most."""

    def launch(self, work: HarnessCall) -> Ended:
        """Raises `RuntimeError` if the work fails. The report then shows the ranks' failure."""


class Adapter(Protocol):
    """A module of this package lists its adapters in `ADAPTERS`."""

    name: str

    def recognises(self, item: pytest.Item) -> bool: ...

    def misfit(self, item: pytest.Item) -> str | None:
        """How the harness, or the test's class, differs from what this adapter knows."""

    def adopting(self, item: pytest.Item, launcher: Launcher) -> AbstractContextManager[None]:
        """Goes around all three phases of the test, in the pytest process."""


@cache
def adapters() -> list[Adapter]:
    package = __name__.rpartition(".")[0]
    files = pkgutil.iter_modules([str(Path(__file__).parent)])
    modules = [import_module(f"{package}.{file.name}") for file in files]
    return [adapter for module in modules for adapter in getattr(module, "ADAPTERS", ())]


def adapter_of(item: pytest.Item) -> Adapter | None:
    return next((adapter for adapter in adapters() if adapter.recognises(item)), None)


def base_named(cls: object, name: str) -> type | None:
    """A harness is known by its name, since projects copy them and nothing here imports one."""
    bases = cls.__mro__ if isinstance(cls, type) else ()
    return next((base for base in reversed(bases) if base.__name__ == name), None)


def find_misfit(
    cls: type, base: type, methods: Mapping[str, str], replaced: Iterable[str]
) -> str | None:
    """`methods` has the first parameters of each. `cls` must not override `replaced`."""
    for name, parameters in methods.items():
        method = getattr(base, name, None)
        found = " ".join(inspect.signature(method).parameters) if callable(method) else None
        if found is None or not f"{found} ".startswith(f"{parameters} "):
            return f"{base.__name__}.{name} is {'missing' if found is None else 'not as expected'}"
    for name in replaced:
        if inspect.getattr_static(cls, name, None) is not inspect.getattr_static(base, name, None):
            return f"their class has its own {name}"
    return None
