"""All use of the private API of pytest and of other plugins."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal, TextIO

import pytest
from _pytest import config as _config
from _pytest import runner as _runner
from _pytest import skipping as _skipping

Phase = Literal["setup", "call", "teardown"]


def has_option(parser: pytest.Parser, name: str) -> bool:
    groups = [*parser._groups, parser._anonymous]
    return any(name in option.names() for group in groups for option in group.options)


def prepare_config(args: Sequence[str], plugins: Sequence[object]) -> pytest.Config:
    return _config._prepareconfig(list(args), list(plugins))


def temp_factory(config: pytest.Config) -> pytest.TempPathFactory:
    factory = getattr(config, "_tmp_path_factory", None)
    return factory or pytest.TempPathFactory.from_config(config, _ispytest=True)


def move_basetemp(config: pytest.Config, folder: Path) -> None:
    factory = temp_factory(config)
    factory._given_basetemp, factory._basetemp = folder, None
    config.option.basetemp = str(folder)


def redirect_terminal(config: pytest.Config, file: TextIO) -> None:
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        reporter._tw = _config.create_terminal_writer(config, file)


def run_phase(item: pytest.Item, when: Phase, **arguments: object) -> pytest.TestReport:
    return _runner.call_and_report(item, when, log=False, **arguments)


@contextmanager
def fixture_request(item: Any) -> Iterator[None]:
    """What pytest does around the three phases, so that an item can run again."""
    has_request = hasattr(item, "_request")
    if has_request and not item._request:
        item._initrequest()
    try:
        yield
    finally:
        if has_request:
            item._request, item.funcargs = False, None


def leave_scopes(item: pytest.Item, nextitem: pytest.Item | None) -> pytest.CallInfo[None] | None:
    """Tear down what earlier tests set up in this process. Returns the call only if it failed."""
    state = item.session._setupstate
    if set(state.stack) <= set(nextitem.listchain() if nextitem else ()):
        return None
    capture = item.config.pluginmanager.get_plugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else nullcontext():
        call = pytest.CallInfo.from_call(
            lambda: state.teardown_exact(nextitem),
            "teardown",
            reraise=(pytest.exit.Exception, KeyboardInterrupt),
        )
    return call if call.excinfo else None


def skip_reason(item: pytest.Item) -> str | None:
    skip = _skipping.evaluate_skip_marks(item)
    return skip.reason if skip else None


def unconditional_xfail(item: pytest.Item) -> str | None:
    """The reason of an `xfail` mark in force that accepts any failure, as a crash is."""
    xfail = item.stash.get(_skipping.xfailed_key, None)
    if xfail is None or xfail.raises is not None or item.config.getoption("runxfail", False):
        return None
    return xfail.reason


def fixture_functions(item: Any) -> dict[str, Callable[..., object] | None]:
    """The fixtures that a test names or gets automatically, less its plain parameters.

    `request` has no function, and nor has a fixture that is not defined.
    """
    info = item._fixtureinfo
    functions = {
        name: info.name2fixturedefs[name][-1].func if name in info.name2fixturedefs else None
        for name in info.initialnames
    }
    return {
        name: function
        for name, function in functions.items()
        if function is None or function.__name__ != "get_direct_param_fixture_func"
    }


def timeout_plugin_limit(item: pytest.Item) -> float | None:
    if not hasattr(item.config, "_env_timeout"):
        return None
    seconds: float | None = sys.modules["pytest_timeout"]._get_item_settings(item).timeout
    return seconds if seconds and seconds > 0 else None


def rerun_delay(item: pytest.Item, runs: int, error: str) -> float | None:
    """The seconds after which pytest-rerunfailures would run a failed test again, if it would."""
    plugin = item.config.pluginmanager.get_plugin("rerunfailures")
    if plugin is None or runs > (plugin.get_reruns_count(item) or 0):
        return None

    def matches(name: str) -> list[bool]:
        filters = plugin._get_rerun_filter_regex(item, name) or ()
        return [bool(re.search(getattr(each, "__name__", each), error)) for each in filters]

    only, never = matches("only_rerun"), matches("rerun_except")
    if (only and not any(only)) or any(never) or not plugin.get_reruns_condition(item):
        return None
    return float(plugin.get_reruns_delay(item))


@contextmanager
def real_stdin(config: pytest.Config) -> Iterator[int]:
    """A descriptor for the standard input that pytest's capture has set aside."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    stdin = getattr(getattr(capture, "_global_capturing", None), "in_", None)
    descriptor = os.dup(getattr(stdin, "targetfd_save", 0))
    try:
        yield descriptor
    finally:
        os.close(descriptor)
