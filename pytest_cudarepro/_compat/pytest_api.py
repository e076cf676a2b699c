"""All use of the private API of pytest and of other plugins."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TextIO

import pytest
from _pytest import config as _config
from _pytest import junitxml as _junitxml
from _pytest import runner as _runner
from _pytest import skipping as _skipping
from _pytest import threadexception as _threads
from _pytest import unraisableexception as _unraisable
from _pytest import warnings as _warnings

Phase = Literal["setup", "call", "teardown"]
_CASES: pytest.StashKey[dict[str, list[dict[str, object]]]] = pytest.StashKey()
SUBTEST_CONTEXT = "_subtest.context"
"""Where a subtest's serialized report has its message and its values."""


def has_option(parser: pytest.Parser, name: str) -> bool:
    groups = [*parser._groups, parser._anonymous]
    return any(name in option.names() for group in groups for option in group.options)


def ini_help(parser: pytest.Parser, name: str) -> str | None:
    """The help of the latest registration of an ini option, if it has one."""
    return parser._inidict[name][0] if name in parser._inidict else None


def forget_ini(config: pytest.Config, name: str) -> None:
    config._inicache.pop(name, None)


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


def log_handlers(config: pytest.Config) -> tuple[Any, Any]:
    """Those of the live log and of `--log-file`. The first is `None` where it is off."""
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    if plugin is None:
        return None, None
    return plugin.log_cli_handler if plugin._log_cli_enabled() else None, plugin.log_file_handler


def phase_of_live_log(handler: Any) -> str | None:
    return getattr(handler, "_when", None)


def writes_junit(config: pytest.Config) -> bool:
    return _junitxml.xml_key in config.stash


def junit_suite_properties(config: pytest.Config) -> list[tuple[str, str]]:
    """The JUnit writer's own list, whose values are already escaped."""
    return config.stash[_junitxml.xml_key].global_properties


def junit_attributes(config: pytest.Config, nodeid: str) -> dict[str, str]:
    """The JUnit writer's own attributes of a test, whose values are already escaped."""
    return config.stash[_junitxml.xml_key].node_reporter(nodeid).attrs


def show_fixtures_to(config: pytest.Config, file: Any) -> None:
    """`--setup-show` writes there, and flushes after each of its lines."""
    writer = _config.create_terminal_writer(config, file)
    vars(config)["get_terminal_writer"] = lambda: writer


def show_test(item: pytest.Item) -> None:
    """The line that `--setup-show` has between set-up and teardown."""
    show: Any = _runner.show_test_item
    spaced = {"add_space": False} if "add_space" in show.__code__.co_varnames else {}
    show(item, **spaced)


def run_phase(item: pytest.Item, when: Phase, **arguments: object) -> pytest.TestReport:
    return _runner.call_and_report(item, when, log=False, **arguments)


def run_unlogged(item: pytest.Item) -> list[pytest.TestReport]:
    """All three phases. The scopes above the test stay set up, so that it can run again."""
    above: Any = item.parent
    item._report_sections.clear()
    return _runner.runtestprotocol(item, log=False, nextitem=above)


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


def remember_cases(metafunc: pytest.Metafunc) -> None:
    definition = metafunc.definition
    if definition.parent and (cases := [call.params for call in metafunc._calls]):
        definition.parent.stash.setdefault(_CASES, {})[definition.name] = cases


def all_cases(item: Any) -> list[dict[str, object]]:
    """The parameters of every case of the test's function, also of those that are not selected."""
    return list(item.parent.stash.get(_CASES, {}).get(item.originalname, ()))


def rename(item: Any, name: str) -> None:
    nodeid = item.nodeid.removesuffix(item.name) + name
    if hasattr(item, "_id"):  # from pytest 9.2
        item._id = item._id.parse(nodeid)
    else:
        item._nodeid = nodeid
    item.name = name


def collect_late_errors(item: pytest.Item) -> pytest.CallInfo[None] | None:
    """What pytest does at its end about errors in threads and `__del__`. None if nothing raised."""

    def collect() -> None:
        for plugin, queue, function in (
            (_unraisable, "unraisable_exceptions", "collect_unraisable"),
            (_threads, "thread_exceptions", "collect_thread_exception"),
        ):
            if hasattr(plugin, queue) and item.config.stash.get(getattr(plugin, queue), None):
                with _warnings.catch_warnings_for_item(item.config, item.ihook, "runtest", item):
                    getattr(plugin, function)(item.config)

    call = pytest.CallInfo.from_call(collect, "teardown")
    return call if call.excinfo else None


def run_closing_hooks(session: pytest.Session, own_plugin: str) -> None:
    """End the session for the conftests and for other plugins, but not for pytest's reporters."""
    config, manager = session.config, session.config.pluginmanager
    left_out = [manager.get_plugin(own_plugin), *filter(_reports_the_run, manager.get_plugins())]
    try:
        finish = manager.subset_hook_caller("pytest_sessionfinish", left_out)
        finish(session=session, exitstatus=session.exitstatus)
    finally:
        manager.subset_hook_caller("pytest_unconfigure", left_out)(config=config)
        config._configured = False
        config._ensure_unconfigure()  # which now only calls what `add_cleanup` was given


def abandon_wrappers() -> None:
    """Call this in a hook, so that the wrappers around it never resume. They may write reports."""
    wrappers = sys._getframe(2).f_locals.get("teardowns", [])
    for wrapper in wrappers:
        # From pluggy 1.6, an old-style wrapper has an adapter, which resumes it even when closed.
        frame = getattr(wrapper, "gi_frame", None)
        if frame and frame.f_code.co_name == "run_old_style_hookwrapper":
            frame.f_locals["teardown"].close()
    wrappers.clear()


def _reports_the_run(plugin: object) -> bool:
    module = plugin.__name__ if isinstance(plugin, ModuleType) else type(plugin).__module__
    return module.partition(".")[0] in ("_pytest", "pytest_cov", "xdist")


def on_unittest_failure(item: Any, tell: Callable[[BaseException], object]) -> None:
    """`tell` is called as soon as unittest has caught the error, and not when the phase ends."""

    def telling(add: Callable[[object, Any], None]) -> Callable[[object, Any], None]:
        def add_and_tell(case: object, exc_info: Any) -> None:
            add(case, exc_info)
            if not isinstance(exc_info[1], pytest.skip.Exception | pytest.xfail.Exception):
                tell(exc_info[1])

        return add_and_tell

    for name in ("addError", "addFailure"):
        if hasattr(item, name):
            setattr(item, name, telling(getattr(item, name)))


def traceback_of(
    excinfo: pytest.ExceptionInfo[BaseException], test_file: Path, style: Any, *, shows_locals: bool
) -> Any:
    """What pytest shows of an error in a test, for a process that has no session."""
    if isinstance(excinfo.value, pytest.fail.Exception) and not excinfo.value.pytrace:
        style = "value"
    entries = excinfo.traceback.cut(path=test_file).filter(excinfo)
    if style == "auto":
        between = (entry.with_repr_style("short") for entry in entries[1:-1])
        entries[1:-1] = list(between)
    return excinfo.getrepr(
        showlocals=shows_locals,
        style="long" if style == "auto" else style,
        tbfilter=lambda _: entries,
        funcargs=True,
    )


def serialized(report: pytest.TestReport) -> dict[str, Any]:
    """As `pytest_report_to_serializable` gives it."""
    return report._to_json() | {"$report_type": "TestReport"}


def coverage_arguments(config: pytest.Config) -> dict[str, Any] | None:
    """Those with which another process adds to what pytest-cov measures, if it is measuring."""
    controller = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    if controller is None:
        return None
    settings = controller.cov.config
    sources = settings.source and [
        os.path.join(controller.topdir, each) if os.path.isdir(each) else each
        for each in settings.source
    ]
    return {
        "source": sources,
        "branch": settings.branch,
        "config_file": settings.config_file or False,
        "data_file": os.path.join(controller.topdir, settings.data_file),
        "data_suffix": True,
    }


def label_subtest(report: Any, data: dict[str, Any], label: str | None) -> None:
    """Add to a subtest's message, and undo the second `repr` that reading it has applied."""
    if context := data.get(SUBTEST_CONTEXT):
        parts = [str(each) for each in (context["msg"], label) if each is not None]
        object.__setattr__(report.context, "msg", ", ".join(parts) or None)
        object.__setattr__(report.context, "kwargs", context["kwargs"])


def keep_sections(item: pytest.Item, sections: Sequence[tuple[str, str]]) -> None:
    """Later reports of the test then have them too, as they have pytest's own captured output."""
    for title, text in sections:
        key, _, when = title.removeprefix("Captured ").partition(" ")
        item._report_sections.append((when, key, text))


def skip_reason(item: pytest.Item) -> str | None:
    skip = _skipping.evaluate_skip_marks(item)
    return skip.reason if skip else None


def unconditional_xfail(item: pytest.Item) -> str | None:
    """The reason of an `xfail` mark in force that accepts any failure, as a crash is."""
    xfail = item.stash.get(_skipping.xfailed_key, None)
    if xfail is None or xfail.raises is not None or item.config.getoption("runxfail", False):
        return None
    return xfail.reason


def fixture_functions(
    item: Any, names: Iterable[str] | None = None
) -> dict[str, Callable[..., object] | None]:
    """These fixtures, or those that a test names or gets automatically, less its plain parameters.

    `request` has no function, and nor has a fixture that is not defined.
    """
    info = item._fixtureinfo
    functions = {
        name: info.name2fixturedefs[name][-1].func if name in info.name2fixturedefs else None
        for name in (info.initialnames if names is None else names)
    }
    return {
        name: function
        for name, function in functions.items()
        if function is None or function.__name__ != "get_direct_param_fixture_func"
    }


def fixture_definitions(item: pytest.Item) -> list[object]:
    """The functions of all the fixtures that a test needs, also through other fixtures."""
    info = getattr(item, "_fixtureinfo", None)
    return [each.func for group in info.name2fixturedefs.values() for each in group] if info else []


def _timeout_plugin_settings(item: pytest.Item) -> Any:
    """pytest-timeout's settings for the test, or `None` if it has no limit."""
    if not hasattr(item.config, "_env_timeout"):
        return None
    settings = sys.modules["pytest_timeout"]._get_item_settings(item)
    return settings if settings.timeout and settings.timeout > 0 else None


def timeout_plugin_limit(item: pytest.Item) -> float | None:
    settings = _timeout_plugin_settings(item)
    return settings.timeout if settings else None


def timeout_plugin_limits_only_the_call(item: pytest.Item) -> bool:
    settings = _timeout_plugin_settings(item)
    return bool(settings and settings.func_only)


@contextmanager
def timeout_plugin_paused(item: pytest.Item) -> Iterator[None]:
    """Afterwards, the rest of the test has pytest-timeout's whole limit again."""
    if (settings := _timeout_plugin_settings(item)) is None:
        yield
        return
    item.config.hook.pytest_timeout_cancel_timer(item=item)
    try:
        yield
    finally:
        if not settings.func_only:
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)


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
