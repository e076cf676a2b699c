"""`--gpus` must act before the first conftest is imported, yet give way to a conftest's own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import pytest

from pytest_cudarepro import _names
from pytest_cudarepro._wiring.usage import TAKEN_OPTIONS

if TYPE_CHECKING:
    from pytest_cudarepro._wiring.hardware import Hardware

PINNED: pytest.StashKey[Hardware] = pytest.StashKey()
"""Set in a parent that runs under our `--gpus`."""
_LONG = _names.SHORT_OPTIONS["--gpus"]


@contextmanager
def around_first_conftests(
    config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Iterator[None]:
    is_parent = not config.pluginmanager.has_plugin(_names.RANK_PLUGIN)
    _keep_values_from_paths(config, args)
    early = _pin_early(config, args) if is_parent else None
    yield
    config.stash[TAKEN_OPTIONS] = [
        short for short in _names.SHORT_OPTIONS if _is_taken(parser, short)
    ]
    for short in set(_names.SHORT_OPTIONS).difference(config.stash[TAKEN_OPTIONS]):
        args[:] = _names.respell(args, short)
    choice = _names.option_value(args, _LONG)
    if early and early.choice == choice:
        config.stash[PINNED] = early
        return
    if early:
        early.unpin()
    if is_parent and choice is not None:
        config.stash[PINNED] = _pin(config, choice, None)


def _is_taken(parser: pytest.Parser, option: str) -> bool:
    from pytest_cudarepro._pytest_api import has_option

    return has_option(parser, option)


def _keep_values_from_paths(config: pytest.Config, args: list[str]) -> None:
    """Not knowing `--gpus` yet, pytest has taken the 8 of `--gpus 8` for a path."""
    paths = config.known_args_namespace.file_or_dir
    for short in _names.SHORT_OPTIONS:
        value = _names.option_value(args, short) if short in args else None
        if value in paths and not os.path.exists(str(value).partition("::")[0]):
            paths.remove(value)


def _pin_early(config: pytest.Config, args: list[str]) -> Hardware | None:
    # Popped, so that a pytest which a test starts does not take itself for this worker.
    if seat := os.environ.pop(_names.WORKER_SEAT_VARIABLE, None):
        slot, _, choice = seat.partition(":")
        return _pin(config, choice, int(slot))
    if (certain := _names.option_value(args, _LONG)) is not None:
        return _pin(config, certain, None)
    likely = _names.option_value(args, "--gpus")
    if likely is not None and not _a_conftest_may_take_it(config):
        with suppress(pytest.UsageError):  # raised again once we know that the option is ours
            return _pin(config, likely, None)
    return None


def _a_conftest_may_take_it(config: pytest.Config) -> bool:
    given = config.known_args_namespace.file_or_dir or config.getini("testpaths") or ["."]
    for argument in given:
        path = config.invocation_params.dir / str(argument).partition("::")[0]
        for folder in (path, *path.parents, *(path.glob("test*") if path.is_dir() else ())):
            with suppress(OSError):
                source = (folder / "conftest.py").read_bytes()
                if b"--gpus" in source and b"addoption" in source:
                    return True
    return False


def _pin(config: pytest.Config, choice: str, slot: int | None) -> Hardware:
    from pytest_cudarepro._wiring.hardware import Hardware

    hardware = Hardware(config, os.environ, choice, slot)
    hardware.pin()
    return hardware
