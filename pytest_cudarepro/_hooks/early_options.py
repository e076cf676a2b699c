"""Our options give way to a project's own, which are known once its first conftests are imported.

`--gpus` and `--ranks` must act before that, and are undone if they turn out to be the project's.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._items.usage import TAKEN_OPTIONS
from pytest_cudarepro._plan import names, options

if TYPE_CHECKING:
    from pytest_cudarepro._hardware.allocation import GpuAllocation
    from pytest_cudarepro._hooks.as_rank_zero import AsRankZero

_PINNED: pytest.StashKey[GpuAllocation] = pytest.StashKey()
_LONG = names.long_option("--gpus")


@contextmanager
def around_first_conftests(
    config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Iterator[None]:
    is_parent = not config.pluginmanager.has_plugin(names.RANK_PLUGIN)
    args[:] = _with_files_read(args)
    _keep_values_from_paths(config, parser, args)
    early, posing = None, None
    if is_parent:
        early = _pin_early(config, parser, args)
        posing = _pose(config, _likely_value(config, parser, args, "--ranks"))
    yield
    config.stash[TAKEN_OPTIONS] = []
    for short in options.SHORT_OPTIONS:
        if pytest_api.has_option(parser, short):
            config.stash[TAKEN_OPTIONS].append(short)
        else:
            args[:] = names.respell(args, short)
    config.stash[options.TAKEN_INI] = taken_ini(parser)
    for name in config.stash[options.TAKEN_INI]:
        pytest_api.forget_ini(config, name)  # we may have read it, with our type and default
    given = names.option_value(args, names.long_option("--ranks"))
    if is_parent and options.ranks(config, given) != (posing.ranks if posing else None):
        if posing:
            posing.end()
        _pose(config, given)
    choice = names.option_value(args, _LONG)
    if early and early.choice == choice:
        config.stash[_PINNED] = early
        return
    if early:
        early.unpin()
    if is_parent and choice is not None:
        config.stash[_PINNED] = _pin(config, choice, None)


def pinned(config: pytest.Config) -> GpuAllocation | None:
    """The GPUs of a parent that runs under our `--gpus`."""
    choice = config.getoption("cudarepro_gpus")
    # A plugin that a conftest has brought in was not there for the first conftests.
    if choice is not None and _PINNED not in config.stash:
        config.stash[_PINNED] = _pin(config, choice, None)
    return config.stash.get(_PINNED, None)


def taken_ini(parser: pytest.Parser) -> list[str]:
    """Those of our ini options that someone else has registered."""
    return [
        name
        for name, ours in options.INI.items()
        if pytest_api.ini_help(parser, name) not in (None, ours.help)
    ]


def _with_files_read(args: list[str]) -> list[str]:
    """From pytest 8.2, `@FILE` stands for the lines of that file, which may hold our options."""
    read = []
    for arg in args:
        if arg.startswith("@") and os.path.isfile(arg[1:]):
            read += _with_files_read(Path(arg[1:]).read_text(errors="surrogateescape").splitlines())
        else:
            read.append(arg)
    return read


def _keep_values_from_paths(config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Not knowing `--gpus` yet, pytest has taken the 8 of `--gpus 8` for a path."""
    paths = config.known_args_namespace.file_or_dir
    for option, value in pairwise(args):
        if (
            option in options.WITH_A_VALUE
            and value in paths
            and not pytest_api.has_option(parser, option)
        ):
            # A conftest's option of this name may be a flag, and what follows it the way to it.
            path = value.partition("::")[0]
            holds_tests = os.path.isdir(path) or (path.endswith(".py") and os.path.exists(path))
            if not holds_tests:
                paths.remove(value)


def _pin_early(
    config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> GpuAllocation | None:
    # Popped, so that a pytest which a test starts does not take itself for this worker.
    if assigned := os.environ.pop(names.WORKER_SLOT_VARIABLE, None):
        slot, _, choice = assigned.partition(":")
        return _pin(config, choice, int(slot))
    if (certain := names.option_value(args, _LONG)) is not None:
        return _pin(config, certain, None)
    if (likely := _likely_value(config, parser, args, "--gpus")) is not None:
        with suppress(pytest.UsageError):  # raised again once we know that the option is ours
            return _pin(config, likely, None)
    return None


def _likely_value(
    config: pytest.Config, parser: pytest.Parser, args: list[str], short: str
) -> str | None:
    """An option's value, before any conftest has had the chance to take its short form."""
    if (certain := names.option_value(args, names.long_option(short))) is not None:
        return certain
    value = names.option_value(args, short)
    if value is None or pytest_api.has_option(parser, short) or _a_conftest_may_take(config, short):
        return None
    return value


def _pose(config: pytest.Config, given: str | None) -> AsRankZero | None:
    with suppress(pytest.UsageError):  # raised again once we know that the option is ours
        # Under torchrun, the variables are set already.
        if (ranks := options.ranks(config, given)) and names.TORCHRUN_VARIABLE not in os.environ:
            from pytest_cudarepro._hooks.as_rank_zero import AsRankZero

            config.pluginmanager.register(posing := AsRankZero(config, ranks))
            return posing
    return None


def _a_conftest_may_take(config: pytest.Config, option: str) -> bool:
    given = config.known_args_namespace.file_or_dir or config.getini("testpaths") or ["."]
    for argument in given:
        path = config.invocation_params.dir / str(argument).partition("::")[0]
        for folder in (path, *path.parents, *(path.glob("test*") if path.is_dir() else ())):
            with suppress(OSError):
                source = (folder / "conftest.py").read_bytes()
                if re.search(rb"%s[\"']" % option.encode(), source) and b"addoption" in source:
                    return True
    return False


def _pin(config: pytest.Config, choice: str, slot: int | None) -> GpuAllocation:
    from pytest_cudarepro._hardware.allocation import GpuAllocation

    allocation = GpuAllocation(config, os.environ, choice, slot)
    allocation.pin()
    return allocation
