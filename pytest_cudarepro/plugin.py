"""The entry point: options and hooks, wiring only.

A suite that uses none of the plugin must pay nothing for it. So this module imports almost
nothing, and brings in the parts under `_hooks` when a run first needs them.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._hooks import early_options
from pytest_cudarepro._items import usage
from pytest_cudarepro._plan import names, options

if TYPE_CHECKING:
    from pytest_cudarepro._hardware.allocation import GpuAllocation
    from pytest_cudarepro._pytest_reports.summary import Summary
    from pytest_cudarepro._runner.runner import Runner

pytest_plugins = ["pytest_cudarepro.fixtures"]

__all__: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser, early_options.taken_ini(parser))


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    with early_options.around_first_conftests(early_config, parser, args):
        return (yield)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    options.check(config)
    for spelling in sorted(usage.spellings(config)):
        config.addinivalue_line("markers", names.marker_line(spelling))
    if config.pluginmanager.has_plugin(names.RANK_PLUGIN):
        from pytest_cudarepro._hooks.in_rank import InRank

        config.pluginmanager.register(InRank(config))
    else:
        config.pluginmanager.register(_Parent(config), "cudarepro-parent")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    usage.parametrize_ranks(metafunc)


@pytest.hookimpl(wrapper=True, specname="pytest_generate_tests")
def pytest_generate_tests_remembered(metafunc: pytest.Metafunc) -> Generator[None]:
    yield
    pytest_api.remember_cases(metafunc)


class _Parts:
    """The parts of the plugin that cost something, each imported and made on first use.

    They cannot be attributes of `_Parent`. pytest 8 reads every attribute of a plugin when it looks
    for hooks and fixtures, and so would make them all.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.environ = dict(os.environ)
        self._config = config

    @property
    def has_runner(self) -> bool:
        return "runner" in vars(self)

    @cached_property
    def allocation(self) -> GpuAllocation:
        from pytest_cudarepro._hardware.allocation import GpuAllocation

        if pinned := early_options.pinned(self._config):
            return pinned
        return GpuAllocation(self._config, self.environ)

    @cached_property
    def runner(self) -> Runner:
        from pytest_cudarepro._hooks.runtest import RunTestHooks
        from pytest_cudarepro._runner.runner import Runner

        runner = Runner(self._config, self.allocation, self.environ)
        self._config.pluginmanager.register(RunTestHooks(runner))
        return runner

    @cached_property
    def summary(self) -> Summary:
        from pytest_cudarepro._pytest_reports.summary import Summary

        summary = Summary()
        self._config.pluginmanager.register(summary)
        return summary


class _Parent:
    """The hooks that every pytest process has, other than a rank's.

    They look cheaply for a use of the plugin: in the options, in each module's source, in the
    collected tests, and in a failure while CUDA is in use. The first use brings in the runner,
    whose own hooks then see each test.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._pinned = early_options.pinned(config)
        self._parts = _Parts(config)
        self._probe = options.choice(config, "cudarepro_context_probe")
        self._is_worker = hasattr(config, "workerinput")
        self._may_warm_up = sys.platform == "linux" and not config.option.collectonly
        self._warm_templates = 0
        is_pretended = any(map(os.environ.get, ("CUDAREPRO_INVENTORY", names.STAND_IN_VARIABLE)))
        self._shows_hardware = self._pinned is not None or is_pretended
        if self._shows_hardware:
            self._parts.allocation.check()
        if config.getoption("cudarepro_repro_record") and not self._is_worker:
            from pytest_cudarepro._pytest_reports.run_record import RunRecordWriter

            config.pluginmanager.register(RunRecordWriter(config, self._parts.allocation))
        if config.getoption(names.ARTIFACTS_OPTION) is not None:
            from pytest_cudarepro._pytest_reports.artifacts import ArtifactWriter

            config.pluginmanager.register(ArtifactWriter(config))
        if pytest_api.writes_junit(config) and config.getini("junit_logging") != "no":
            from pytest_cudarepro._pytest_reports.junit_output import JunitOutput

            config.pluginmanager.register(JunitOutput())

    def pytest_report_header(self) -> list[str]:
        lines = []
        if self._shows_hardware:
            lines += self._parts.allocation.header()
        lines += usage.taken_names(self._config)
        return [f"cudarepro: {line}" for line in lines]

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        # Children start from what the conftests have set, not from what tests will.
        self._parts.environ.update(os.environ)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if not self._may_warm_up or self._warm_templates == usage.MOST_TEMPLATES:
            return
        wanted = usage.templates_wanted(collector)
        if wanted > self._warm_templates:
            self._warm_templates = wanted
            self._parts.runner.warm_up(wanted, is_plain=usage.may_spawn(collector))

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._pinned:
            self._pinned.check_worker()
        users = usage.users(self._config, items)
        if usage.ranks_for_all(self._config) or options.flag(self._config, "--cuda-isolate-reuse"):
            self._parts.runner.plan(items)
        elif users or self._pinned or usage.applies_to_all(self._config):
            self._parts.runner.plan(users)

    # Last, as each rank has made its own selection.
    @pytest.hookimpl(trylast=True, specname="pytest_collection_modifyitems")
    def pytest_collection_modifyitems_of_other_ranks(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> None:
        ranks = usage.ranks_for_all(self._config)
        if ranks is not None and ranks > 1 and sys.platform == "linux":
            self._parts.runner.add_tests_of_other_ranks(session, items, ranks)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        has_raised = call.excinfo is not None
        is_due = self._probe == "always" or (self._probe == "failed" and has_raised)
        if is_due and (self._parts.has_runner or _torch_has_started_cuda()):
            self._parts.runner.probe_context(item, call, report)
        return report

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        # This pytest may be a rank that a test or a captured job has launched.
        if call.excinfo and "pytest_cudarepro._inprocess.start" in sys.modules:
            from pytest_cudarepro._inprocess import start

            start.note_failed_test(call.excinfo.value)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, names.REPORT_ATTRIBUTE) and not self._is_worker:
            self._parts.summary.add(report)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        if self._pinned:
            self._pinned.assign_slots(specs)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    pinned = early_options.pinned(config)
    if pinned and pinned.usable:
        return len(pinned.usable)
    return None


def _torch_has_started_cuda() -> bool:
    # Neither torch nor `torch_api` may be imported for this, and a test may have patched torch.
    return getattr(sys.modules.get("torch.cuda"), "_initialized", None) is True
