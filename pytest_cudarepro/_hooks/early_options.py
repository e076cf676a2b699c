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
_LONG_GPUS = names.long_option("--gpus")


@contextmanager
def around_first_conftests(
    config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Iterator[None]:
    """Act on `--gpus` and `--ranks` while the conftests are imported, and then settle the names."""
    args[:] = _with_files_read(args)
    _keep_values_from_paths(config, parser, args)
    if config.pluginmanager.has_plugin(names.RANK_PLUGIN):
        yield
        _settle_names(config, parser, args)
        return
    early_gpus = _pin_early(config, parser, args)
    rank_zero = _act_as_rank_zero(config, _likely_value(config, parser, args, "--ranks"))
    yield
    _settle_names(config, parser, args)
    _settle_ranks(config, args, rank_zero)
    _settle_gpus(config, args, early_gpus)


def pinned(config: pytest.Config) -> GpuAllocation | None:
    """The GPUs of a parent that runs under our `--gpus`."""
    choice = config.getoption("cudarepro_gpus")
    # A plugin that a conftest has brought in was not there for the first conftests.
    if choice is not None and _PINNED not in config.stash:
        config.stash[_PINNED] = _pin(config, choice, slot=None)
    return config.stash.get(_PINNED, None)


def taken_ini(parser: pytest.Parser) -> list[str]:
    """Those of our ini options that someone else has registered."""
    taken = []
    for name, ours in options.INI.items():
        registered_help = pytest_api.ini_help(parser, name)
        if registered_help is not None and registered_help != ours.help:
            taken.append(name)
    return taken


def _settle_names(config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Note the options that the project has taken, and put the others in their long forms."""
    config.stash[TAKEN_OPTIONS] = []
    for short in options.SHORT_OPTIONS:
        if pytest_api.has_option(parser, short):
            config.stash[TAKEN_OPTIONS].append(short)
        else:
            args[:] = names.respell(args, short)
    config.stash[options.TAKEN_INI] = taken_ini(parser)
    for name in config.stash[options.TAKEN_INI]:
        pytest_api.forget_ini(config, name)  # we may have read it, with our type and default


def _settle_ranks(config: pytest.Config, args: list[str], rank_zero: AsRankZero | None) -> None:
    """Put a wrong guess at `--ranks` right."""
    given = names.option_value(args, names.long_option("--ranks"))
    ranks = options.ranks(config, given)
    if rank_zero:
        if rank_zero.ranks == ranks:
            return
        rank_zero.end()
    _act_as_rank_zero(config, given)


def _settle_gpus(config: pytest.Config, args: list[str], early: GpuAllocation | None) -> None:
    """Put a wrong guess at `--gpus` right."""
    choice = names.option_value(args, _LONG_GPUS)
    if early:
        if early.choice == choice:
            config.stash[_PINNED] = early
            return
        early.unpin()
    if choice is not None:
        config.stash[_PINNED] = _pin(config, choice, slot=None)


def _with_files_read(args: list[str]) -> list[str]:
    """Replace each `@FILE` by its lines, as pytest does from 8.2. They may hold our options."""
    read = []
    for arg in args:
        if arg.startswith("@") and os.path.isfile(arg[1:]):
            lines = Path(arg[1:]).read_text(errors="surrogateescape").splitlines()
            read += _with_files_read(lines)
        else:
            read.append(arg)
    return read


def _keep_values_from_paths(config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Take back the 8 of `--gpus 8`, which pytest has taken for a path, not knowing the option."""
    paths = config.known_args_namespace.file_or_dir
    for option, value in pairwise(args):
        if option not in options.WITH_A_VALUE or pytest_api.has_option(parser, option):
            continue
        # A conftest's option of this name may be a flag, and what follows it the way to it.
        if value in paths and not _holds_tests(value):
            paths.remove(value)


def _holds_tests(argument: str) -> bool:
    path = argument.partition("::")[0]
    return os.path.isdir(path) or (path.endswith(".py") and os.path.exists(path))


def _pin_early(
    config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> GpuAllocation | None:
    # Popped, so that a pytest which a test starts does not take itself for this worker.
    if assigned := os.environ.pop(names.WORKER_SLOT_VARIABLE, None):
        slot, _, choice = assigned.partition(":")
        return _pin(config, choice, int(slot))
    certain = names.option_value(args, _LONG_GPUS)
    if certain is not None:
        return _pin(config, certain, slot=None)
    likely = _likely_value(config, parser, args, "--gpus")
    if likely is not None:
        with suppress(pytest.UsageError):  # raised again once we know that the option is ours
            return _pin(config, likely, slot=None)
    return None


def _likely_value(
    config: pytest.Config, parser: pytest.Parser, args: list[str], short: str
) -> str | None:
    """An option's value, before any conftest has had the chance to take its short form."""
    certain = names.option_value(args, names.long_option(short))
    if certain is not None:
        return certain
    value = names.option_value(args, short)
    if value is None or pytest_api.has_option(parser, short) or _a_conftest_may_take(config, short):
        return None
    return value


def _act_as_rank_zero(config: pytest.Config, given: str | None) -> AsRankZero | None:
    if names.TORCHRUN_VARIABLE in os.environ:  # torchrun has set the variables already
        return None
    with suppress(pytest.UsageError):  # raised again once we know that the option is ours
        if ranks := options.ranks(config, given):
            from pytest_cudarepro._hooks.as_rank_zero import AsRankZero

            rank_zero = AsRankZero(config, ranks)
            config.pluginmanager.register(rank_zero)
            return rank_zero
    return None


def _a_conftest_may_take(config: pytest.Config, option: str) -> bool:
    """Guess from the conftests' source, as importing them is what `--gpus` must come before."""
    quoted_option = re.compile(rb"%s[\"']" % option.encode())
    for conftest in _first_conftests(config):
        try:
            source = conftest.read_bytes()
        except OSError:
            continue
        if b"addoption" in source and quoted_option.search(source):
            return True
    return False


def _first_conftests(config: pytest.Config) -> Iterator[Path]:
    """The places where pytest may look for a conftest before it has read its options."""
    arguments = config.known_args_namespace.file_or_dir
    if not arguments:
        arguments = config.getini("testpaths")
    if not arguments:
        arguments = ["."]
    for argument in arguments:
        path = config.invocation_params.dir / str(argument).partition("::")[0]
        folders = [path, *path.parents]
        if path.is_dir():
            folders += path.glob("test*")
        for folder in folders:
            yield folder / "conftest.py"


def _pin(config: pytest.Config, choice: str, slot: int | None) -> GpuAllocation:
    from pytest_cudarepro._hardware.allocation import GpuAllocation

    allocation = GpuAllocation(config, os.environ, choice, slot)
    allocation.pin()
    return allocation
