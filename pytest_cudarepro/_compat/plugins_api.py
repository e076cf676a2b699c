"""All use of the private API of other plugins, such as pytest-cov and pytest-timeout.

None of them is imported here. Each function also works where its plugin is not installed.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from pytest_cudarepro._compat import pytest_api


def annotate_at(config: pytest.Config, report: pytest.TestReport, path: str, line: int) -> None:
    """Make pytest-github-actions-annotate-failures mark this line, if it is at work.

    It reads a report's location only if there is no traceback, and otherwise the first entry.
    """
    is_loaded = config.pluginmanager.has_plugin("pytest_github_actions_annotate_failures")
    if is_loaded and os.environ.get("GITHUB_ACTIONS") == "true":
        pytest_api.begin_traceback_at(report, path, line, "the blamed line")


def coverage_arguments(config: pytest.Config) -> dict[str, Any] | None:
    """The arguments with which another process adds to what pytest-cov measures, if it measures.

    They are read from the `cov_controller` of `pytest_cov.plugin.CovPlugin`.
    """
    plugin = config.pluginmanager.get_plugin("_cov")
    controller = getattr(plugin, "cov_controller", None)
    if controller is None:
        return None
    settings = controller.cov.config
    sources = settings.source
    if sources:
        sources = [_from_top(source, controller.topdir) for source in sources]
    config_file = settings.config_file
    if not config_file:
        config_file = False  # which tells coverage.py to look for none
    return {
        "source": sources,
        "branch": settings.branch,
        "config_file": config_file,
        "data_file": os.path.join(controller.topdir, settings.data_file),
        "data_suffix": True,
    }


def _from_top(source: str, top: str) -> str:
    """A source of coverage.py that does not depend on the working folder. It may name a package."""
    if os.path.isdir(source):
        return os.path.join(top, source)
    return source


def _timeout_plugin_settings(item: pytest.Item) -> Any:
    """The result of pytest-timeout's `_get_item_settings`, or `None` if the test has no limit."""
    if not hasattr(item.config, "_env_timeout"):  # the plugin sets this when it is configured
        return None
    settings = sys.modules["pytest_timeout"]._get_item_settings(item)
    if settings.timeout and settings.timeout > 0:
        return settings
    return None


def timeout_plugin_limit(item: pytest.Item) -> float | None:
    settings = _timeout_plugin_settings(item)
    if settings is None:
        return None
    seconds: float = settings.timeout
    return seconds


def timeout_plugin_limits_only_the_call(item: pytest.Item) -> bool:
    settings = _timeout_plugin_settings(item)
    return settings is not None and bool(settings.func_only)


@contextmanager
def timeout_plugin_paused(item: pytest.Item) -> Iterator[None]:
    """Stop pytest-timeout's timer. Afterwards, the rest of the test has its whole limit again."""
    settings = _timeout_plugin_settings(item)
    if settings is None:
        yield
        return
    item.config.hook.pytest_timeout_cancel_timer(item=item)
    try:
        yield
    finally:
        if not settings.func_only:
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)


def rerun_delay(item: pytest.Item, runs: int, error: str) -> float | None:
    """The seconds after which pytest-rerunfailures would run a failed test again, if it would.

    The functions that are called here are those of the module `pytest_rerunfailures`.
    """
    plugin = item.config.pluginmanager.get_plugin("rerunfailures")
    if plugin is None:
        return None
    reruns = plugin.get_reruns_count(item)
    if reruns is None or runs > reruns:
        return None
    only = plugin._get_rerun_filter_regex(item, "only_rerun")
    if only and not _matches_any(only, error):
        return None
    never = plugin._get_rerun_filter_regex(item, "rerun_except")
    if never and _matches_any(never, error):
        return None
    if not plugin.get_reruns_condition(item):
        return None
    return float(plugin.get_reruns_delay(item))


def _matches_any(filters: list[Any], error: str) -> bool:
    """Each filter is a pattern or a class of exceptions, of which a rank sends only the name."""
    for pattern_or_class in filters:
        pattern = getattr(pattern_or_class, "__name__", pattern_or_class)
        if re.search(pattern, error):
            return True
    return False
