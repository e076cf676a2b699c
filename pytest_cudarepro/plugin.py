"""The entry point: options and hooks, wiring only.

A suite that uses none of the plugin must pay nothing for it. So this module imports almost
nothing, and brings in the parts under `_wiring` when a run first needs them.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from pytest_cudarepro import _names, _options
from pytest_cudarepro._wiring import command_line, usage

if TYPE_CHECKING:
    from pytest_cudarepro._wiring.hardware import Hardware
    from pytest_cudarepro._wiring.runner import Runner
    from pytest_cudarepro._wiring.summary import Summary

pytest_plugins = ["pytest_cudarepro.fixtures"]

__all__: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    _options.add(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    with command_line.around_first_conftests(early_config, parser, args):
        return (yield)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    _options.check(config)
    for spelling in sorted(usage.spellings(config)):
        config.addinivalue_line("markers", _names.marker_line(spelling))
    if config.pluginmanager.has_plugin(_names.RANK_PLUGIN):
        from pytest_cudarepro._wiring.in_rank import InRank

        config.pluginmanager.register(InRank(config))
    else:
        config.pluginmanager.register(_Parent(config), "cudarepro-parent")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    usage.parametrize_backends(metafunc)


class _Parts:
    """Made on first use. They cannot be the plugin's own attributes: pytest 8 reads all those."""

    def __init__(self, config: pytest.Config) -> None:
        self.environ = dict(os.environ)
        self._config = config

    @cached_property
    def hardware(self) -> Hardware:
        from pytest_cudarepro._wiring.hardware import Hardware

        return self._config.stash.get(command_line.PINNED, None) or Hardware(
            self._config, self.environ
        )

    @cached_property
    def runner(self) -> Runner:
        from pytest_cudarepro._wiring.runner import Runner

        runner = Runner(self._config, self.hardware, self.environ)
        self._config.pluginmanager.register(runner)
        return runner

    @cached_property
    def summary(self) -> Summary:
        from pytest_cudarepro._wiring.summary import Summary

        summary = Summary()
        self._config.pluginmanager.register(summary)
        return summary


class _Parent:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._parts = _Parts(config)
        self._pinned = config.stash.get(command_line.PINNED, None)
        self._probe = config.getini("cudarepro_context_probe")
        self._is_worker = hasattr(config, "workerinput")
        self._warm = sys.platform != "linux" or config.option.collectonly
        self._shows_hardware = bool(self._pinned or os.environ.get("CUDAREPRO_INVENTORY"))
        if self._shows_hardware:
            self._parts.hardware.check()
        if config.getoption("repro_record") and not self._is_worker:
            from pytest_cudarepro._wiring.recorder import Recorder

            config.pluginmanager.register(Recorder(config, self._parts.hardware))

    def pytest_report_header(self) -> list[str]:
        lines = self._parts.hardware.header() if self._shows_hardware else []
        return [f"cudarepro: {line}" for line in lines + usage.taken_names(self._config)]

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        # Children start from what the conftests have set, not from what tests will.
        self._parts.environ.update(os.environ)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if not self._warm and usage.will_isolate(collector):
            self._warm = True
            self._parts.runner.warm_up()

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._pinned:
            self._pinned.check_worker()
        users = usage.users(self._config, items)
        if users or self._pinned or usage.applies_to_all(self._config):
            self._parts.runner.plan(users)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        due = self._probe == "always" or (self._probe == "failed" and call.excinfo is not None)
        if due and (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
            self._parts.runner.probe_context(item, call, report)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, _names.REPORT_ATTRIBUTE) and not self._is_worker:
            self._parts.summary.add(report)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        if self._pinned:
            self._pinned.seat_workers(specs)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    pinned = config.stash.get(command_line.PINNED, None)
    return (len(pinned.usable) or None) if pinned else None
