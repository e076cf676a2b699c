"""Letting a module ask about the GPUs on import, without starting CUDA in the collector.

Even `torch.cuda.is_available()` starts the driver, after which no fork can use it. So the collector
has a short-lived fork ask in its place. Each rank then starts what the import would have started.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps

import pytest

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._isolation.child import fork_safety
from pytest_cudarepro._util.unpatched import os, pickle

_Settings = tuple[tuple[str, str], ...]
"""The names and values of the variables that can change the answer to a query."""
_SETTING_PREFIXES = ("CUDA_", "PYTORCH_")


class DeviceQueries:
    """The questions about GPUs that a collector's imports have asked, and their answers.

    The collector imports within `answered_by_forks`, and each of its ranks calls `catch_up` first.
    A query goes straight to torch after the imports, and wherever no fork could answer it. If that
    starts CUDA, the collector is found to be unfit, and the ranks import for themselves.
    """

    def __init__(self, can_fork: Callable[[], bool]) -> None:
        self._can_fork = can_fork
        self._is_importing = False
        self._answers: dict[object, object] = {}
        self._put_off: dict[Callable[[], object], _Settings] = {}
        """What has not been started, with the variables that it would have read."""

    @contextmanager
    def answered_by_forks(self) -> Iterator[None]:
        self._is_importing = True
        with pytest.MonkeyPatch.context() as patch:
            for owner, name, start in torch_api.device_queries():
                patch.setattr(owner, name, self._by_fork(getattr(owner, name), start))
            yield
        self._is_importing = False

    def catch_up(self) -> None:
        """Start what the imports' queries would have started, with the variables of that time."""
        for start, settings in self._put_off.items():
            with _in_force(settings):
                start()

    def _by_fork(
        self, query: Callable[..., object], start: Callable[[], object] | None
    ) -> Callable[..., object]:
        """The stand-in for a query. `start` starts what the real query would start."""

        @wraps(query)
        def ask(*args: object, **kwargs: object) -> object:
            if not self._can_ask_a_fork():
                return query(*args, **kwargs)
            settings = _settings()
            if start:
                self._put_off.setdefault(start, settings)
                # CUDA reads its variables only once, so those of the first query stay in force.
                settings = next(iter(self._put_off.values()))
            key = query, repr((args, kwargs)), settings
            if key not in self._answers:
                with _in_force(settings):
                    self._answers[key] = self._in_a_fork(partial(query, *args, **kwargs))
            return self._answers[key]

        return ask

    def _can_ask_a_fork(self) -> bool:
        return self._is_importing and self._can_fork() and not fork_safety.cuda_started()

    def _in_a_fork(self, query: Callable[[], object]) -> object:
        reader, writer = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the idle BLAS thread that importing torch leaves
            pid = os.fork()
            if pid == 0:
                try:
                    self._is_importing = False
                    os.write(writer, pickle.dumps(query()))
                finally:
                    os._exit(0)
        os.close(writer)
        answer = os.read(reader, 4096)
        os.close(reader)
        os.waitpid(pid, 0)
        if answer:
            return pickle.loads(answer)
        # The fork has met an error. Asking here raises the same one in the user's module.
        self._is_importing = False
        self._put_off.clear()
        return query()


def _settings() -> _Settings:
    settings = []
    for name, value in os.environ.items():
        if name.startswith(_SETTING_PREFIXES):
            settings.append((name, value))
    return tuple(sorted(settings))


@contextmanager
def _in_force(settings: _Settings) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        for name, _ in set(_settings()).difference(settings):
            patch.delenv(name)
        for name, value in settings:
            patch.setenv(name, value)
        yield
