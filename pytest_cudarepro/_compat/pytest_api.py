"""All use of the private API of pytest and pluggy.

Each function names the module of `_pytest` that it reaches into. Where it names no version, what
it uses there is in both pytest 8.0 and pytest 9.2.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, Literal, TextIO

import pytest
from _pytest import config as _config
from _pytest import junitxml as _junitxml
from _pytest import runner as _runner
from _pytest import skipping as _skipping
from _pytest import threadexception as _threads
from _pytest import unraisableexception as _unraisable
from _pytest import warnings as _warnings
from _pytest._code import code as _code

Phase = Literal["setup", "call", "teardown"]
_CASES: pytest.StashKey[dict[str, list[dict[str, object]]]] = pytest.StashKey()
SUBTEST_CONTEXT = "_subtest.context"
"""Where a subtest's serialized report has its message and values (`subtests`, from pytest 9.0)."""
_LATE_ERRORS = (
    # The module, the stash key of its queue of errors, and the function that raises those.
    (_unraisable, "unraisable_exceptions", "collect_unraisable"),
    (_threads, "thread_exceptions", "collect_thread_exception"),
)


# Options and configuration


def has_option(parser: pytest.Parser, name: str) -> bool:
    """Whether anyone has added this option to the parser (`config.argparsing`)."""
    for group in [*parser._groups, parser._anonymous]:
        for option in group.options:
            if name in option.names():
                return True
    return False


def ini_help(parser: pytest.Parser, name: str) -> str | None:
    """The help of the latest registration of an ini option, if it has one (`config.argparsing`)."""
    if name not in parser._inidict:
        return None
    return parser._inidict[name][0]


def forget_ini(config: pytest.Config, name: str) -> None:
    """Make `getini` read this option anew (`config`)."""
    config._inicache.pop(name, None)


def prepare_config(args: Sequence[str], plugins: Sequence[object]) -> pytest.Config:
    """The first half of `pytest.main`, after which options can still be changed (`config`)."""
    return _config._prepareconfig(list(args), list(plugins))


def temp_factory(config: pytest.Config) -> pytest.TempPathFactory:
    """The factory behind `tmp_path`, or a new one if that plugin is switched off (`tmpdir`)."""
    factory: pytest.TempPathFactory | None = getattr(config, "_tmp_path_factory", None)
    if factory is None:
        return pytest.TempPathFactory.from_config(config, _ispytest=True)
    return factory


def move_basetemp(config: pytest.Config, folder: Path) -> None:
    """Make all later temporary folders as if `--basetemp` had named this one (`tmpdir`)."""
    factory = temp_factory(config)
    factory._given_basetemp = folder
    factory._basetemp = None
    config.option.basetemp = str(folder)


# The terminal, logs and JUnit XML


def redirect_terminal(config: pytest.Config, file: TextIO) -> None:
    """Make the terminal reporter write to this file (`terminal`)."""
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        reporter._tw = _config.create_terminal_writer(config, file)


@contextmanager
def real_stdin(config: pytest.Config) -> Iterator[int]:
    """A descriptor for the standard input that pytest has set aside (`capture`)."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    capture = getattr(manager, "_global_capturing", None)
    capture_of_stdin = getattr(capture, "in_", None)
    descriptor = os.dup(getattr(capture_of_stdin, "targetfd_save", 0))
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def log_handlers(config: pytest.Config) -> tuple[Any, Any]:
    """The handlers of the live log, or `None` if that is off, and of `--log-file` (`logging`)."""
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    if plugin is None:
        return None, None
    if not plugin._log_cli_enabled():
        return None, plugin.log_file_handler
    return plugin.log_cli_handler, plugin.log_file_handler


def capturing_log_handler(config: pytest.Config) -> logging.Handler | None:
    """The handler behind a report's sections of logs, if that plugin is on (`logging`)."""
    return getattr(config.pluginmanager.get_plugin("logging-plugin"), "report_handler", None)


def phase_of_live_log(handler: Any) -> str | None:
    """The phase that the live log names in its headings (`logging`)."""
    return getattr(handler, "_when", None)


def writes_junit(config: pytest.Config) -> bool:
    """Whether this process has a JUnit writer (`junitxml`)."""
    return _junitxml.xml_key in config.stash


def junit_suite_properties(config: pytest.Config) -> list[tuple[str, str]]:
    """The JUnit writer's own list, whose values are already escaped (`junitxml`)."""
    return config.stash[_junitxml.xml_key].global_properties


def junit_attributes(config: pytest.Config, nodeid: str) -> dict[str, str]:
    """The JUnit writer's own attributes of a test, which are already escaped (`junitxml`)."""
    return config.stash[_junitxml.xml_key].node_reporter(nodeid).attrs


def show_fixtures_to(config: pytest.Config, file: Any) -> None:
    """Make `--setup-show` write to this file, which it flushes after each line (`setuponly`)."""
    writer = _config.create_terminal_writer(config, file)
    vars(config)["get_terminal_writer"] = lambda: writer


def show_test(item: pytest.Item) -> None:
    """Write the line that `--setup-show` has between set-up and teardown (`runner`)."""
    show: Any = _runner.show_test_item
    if "add_space" in show.__code__.co_varnames:  # from pytest 9.1
        show(item, add_space=False)
    else:
        show(item)


# Running tests


def run_phase(item: pytest.Item, when: Phase, **arguments: object) -> pytest.TestReport:
    """Run one phase through its hooks, and do not log its report (`runner`)."""
    return _runner.call_and_report(item, when, log=False, **arguments)


def run_unlogged(item: pytest.Item) -> list[pytest.TestReport]:
    """Run all three phases, and do not log their reports (`runner`).

    The scopes above the test stay set up, so that it can run again.
    """
    above: Any = item.parent
    item._report_sections.clear()
    return _runner.runtestprotocol(item, log=False, nextitem=above)


@contextmanager
def fixture_request(item: Any) -> Iterator[None]:
    """Do what `runner.runtestprotocol` does around the phases, so that an item can run again."""
    has_request = hasattr(item, "_request")
    if has_request and not item._request:
        item._initrequest()
    try:
        yield
    finally:
        if has_request:
            item._request = False
            item.funcargs = None


def leave_scopes(item: pytest.Item, nextitem: pytest.Item | None) -> pytest.CallInfo[None] | None:
    """Tear down what is set up in this process and `nextitem` does not need (`runner.SetupState`).

    Returns the call only if it has failed.
    """
    state = item.session._setupstate
    still_needed = set()
    if nextitem:
        still_needed = set(nextitem.listchain())
    if still_needed.issuperset(state.stack):
        return None
    with ExitStack() as capturing:
        if capture := item.config.pluginmanager.get_plugin("capturemanager"):
            capturing.enter_context(capture.item_capture("teardown", item))
        call = pytest.CallInfo.from_call(
            lambda: state.teardown_exact(nextitem),
            "teardown",
            reraise=(pytest.exit.Exception, KeyboardInterrupt),
        )
    return _if_failed(call)


def collect_late_errors(item: pytest.Item) -> pytest.CallInfo[None] | None:
    """Do what pytest does at its end about errors in threads and in `__del__`.

    Returns the call only if it has failed. pytest keeps such errors in queues from 8.4 on
    (`threadexception` and `unraisableexception`). Before that, this does nothing.
    """
    config = item.config

    def collect() -> None:
        for module, key_name, function_name in _LATE_ERRORS:
            if not hasattr(module, key_name):
                continue
            queue = config.stash.get(getattr(module, key_name), None)
            if queue:
                with _warnings.catch_warnings_for_item(config, item.ihook, "runtest", item):
                    getattr(module, function_name)(config)

    return _if_failed(pytest.CallInfo.from_call(collect, "teardown"))


def _if_failed(call: pytest.CallInfo[None]) -> pytest.CallInfo[None] | None:
    if call.excinfo:
        return call
    return None


def on_unittest_failure(item: Any, tell: Callable[[BaseException], object]) -> None:
    """Call `tell` as soon as unittest has caught an error, and not when the phase ends.

    The item is the object to which unittest adds its results (`unittest.TestCaseFunction`).
    """

    def telling(add: Callable[[object, Any], None]) -> Callable[[object, Any], None]:
        def add_and_tell(case: object, exc_info: Any) -> None:
            add(case, exc_info)
            error = exc_info[1]
            if not isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
                tell(error)

        return add_and_tell

    for name in ("addError", "addFailure"):
        if hasattr(item, name):
            setattr(item, name, telling(getattr(item, name)))


# Ending a session


def run_closing_hooks(session: pytest.Session, own_plugin: str) -> None:
    """End the session for the conftests and other plugins, but not for the reporters (`config`)."""
    config = session.config
    manager = config.pluginmanager
    left_out = [manager.get_plugin(own_plugin), *filter(_reports_the_run, manager.get_plugins())]
    try:
        finish = manager.subset_hook_caller("pytest_sessionfinish", left_out)
        finish(session=session, exitstatus=session.exitstatus)
    finally:
        unconfigure = manager.subset_hook_caller("pytest_unconfigure", left_out)
        unconfigure(config=config)
        config._configured = False
        config._ensure_unconfigure()  # which now only calls what `add_cleanup` was given


def _reports_the_run(plugin: object) -> bool:
    module = type(plugin).__module__
    if isinstance(plugin, ModuleType):
        module = plugin.__name__
    package, _, _ = module.partition(".")
    return package in ("_pytest", "pytest_cov", "xdist")


def abandon_wrappers() -> None:
    """Keep the wrappers around the calling hook from ever resuming, as they may write reports.

    Call this directly in the hook, whose caller is pluggy's `_multicall`. That keeps the suspended
    wrappers in its local variable `teardowns`.
    """
    wrappers = sys._getframe(2).f_locals.get("teardowns", [])
    for wrapper in wrappers:
        # From pluggy 1.6, an old-style wrapper has an adapter, which resumes it even when closed.
        frame = getattr(wrapper, "gi_frame", None)
        if frame and frame.f_code.co_name == "run_old_style_hookwrapper":
            frame.f_locals["teardown"].close()
    wrappers.clear()


# Items, their parameters and their fixtures


def remember_cases(metafunc: pytest.Metafunc) -> None:
    """Keep the parameters of each case of a function, for `all_cases` (`python.Metafunc`)."""
    definition = metafunc.definition
    cases = [call.params for call in metafunc._calls]
    if definition.parent and cases:
        definition.parent.stash.setdefault(_CASES, {})[definition.name] = cases


def all_cases(item: Any) -> list[dict[str, object]]:
    """The parameters of every case of the test's function, also of those that are not selected."""
    cases_by_function = item.parent.stash.get(_CASES, {})
    return list(cases_by_function.get(item.originalname, ()))


def rename(item: Any, name: str) -> None:
    """Give an item another name, and the id that goes with it (`nodes`)."""
    nodeid = item.nodeid.removesuffix(item.name) + name
    if hasattr(item, "_id"):  # from pytest 9.2
        item._id = item._id.parse(nodeid)
    else:
        item._nodeid = nodeid
    item.name = name


def skip_reason(item: pytest.Item) -> str | None:
    """The reason of a `skip` or `skipif` mark that is in force (`skipping`)."""
    skip = _skipping.evaluate_skip_marks(item)
    if skip is None:
        return None
    return skip.reason


def unconditional_xfail(item: pytest.Item) -> str | None:
    """The reason of an `xfail` mark in force that accepts any failure or crash (`skipping`)."""
    xfail = item.stash.get(_skipping.xfailed_key, None)
    if xfail is None or xfail.raises is not None or item.config.getoption("runxfail", False):
        return None
    return xfail.reason


def fixture_functions(
    item: Any, names: Iterable[str] | None = None
) -> dict[str, Callable[..., object] | None]:
    """The functions of these fixtures, or of those that a test names or gets automatically.

    Plain parameters are left out. `request` has no function, and nor has a fixture that is not
    defined (`fixtures.FuncFixtureInfo`).
    """
    info = item._fixtureinfo
    if names is None:
        names = info.initialnames
    functions: dict[str, Callable[..., object] | None] = {}
    for name in names:
        if name not in info.name2fixturedefs:
            functions[name] = None
            continue
        function = info.name2fixturedefs[name][-1].func  # the last overrides the others
        # pytest makes a fixture of each plain parameter, with this function.
        if function.__name__ != "get_direct_param_fixture_func":
            functions[name] = function
    return functions


def fixture_definitions(item: pytest.Item) -> list[object]:
    """The functions of all fixtures that a test needs, also indirectly (`fixtures`)."""
    info = getattr(item, "_fixtureinfo", None)
    if info is None:
        return []
    functions = []
    for definitions in info.name2fixturedefs.values():
        for definition in definitions:
            functions.append(definition.func)
    return functions


# Reports


def traceback_of(
    excinfo: pytest.ExceptionInfo[BaseException], test_file: Path, style: Any, *, shows_locals: bool
) -> Any:
    """What pytest shows of an error in a test, for a process that has no session.

    It follows `nodes.Node._repr_failure_py` and `python.Function._traceback_filter`.
    """
    if isinstance(excinfo.value, pytest.fail.Exception) and not excinfo.value.pytrace:
        style = "value"
    entries = excinfo.traceback.cut(path=test_file).filter(excinfo)
    if style == "auto":  # the first and the last entry are long, and those between are short
        style = "long"
        entries[1:-1] = [entry.with_repr_style("short") for entry in entries[1:-1]]
    if style == "native":  # which takes no filter, and shows all that follows the first entry
        excinfo = _with_only(entries, excinfo)
    return excinfo.getrepr(
        showlocals=shows_locals, style=style, tbfilter=lambda _: entries, funcargs=True
    )


def _with_only(
    entries: _code.Traceback, excinfo: pytest.ExceptionInfo[BaseException]
) -> pytest.ExceptionInfo[BaseException]:
    """The same error, with a traceback of just these entries if there are any."""
    traceback = None
    for entry in reversed(entries):
        raw = entry._rawentry
        traceback = TracebackType(traceback, raw.tb_frame, raw.tb_lasti, raw.tb_lineno)
    if traceback is None:
        return excinfo
    return pytest.ExceptionInfo.from_exc_info((excinfo.type, excinfo.value, traceback))


def begin_traceback_at(report: pytest.TestReport, path: str, line: int, why: str) -> None:
    """Put a line before the report's traceback, unless that begins there (`_code.code`)."""
    traceback = getattr(report.longrepr, "reprtraceback", None)
    if traceback is None or not traceback.reprentries:
        return
    first = getattr(traceback.reprentries[0], "reprfileloc", None)
    if first is None or (first.path, first.lineno) == (path, line):
        return
    entry = _code.ReprEntry(
        lines=[],
        reprfuncargs=None,
        reprlocals=None,
        reprfileloc=_code.ReprFileLocation(path, line, why),
        style="short",
    )
    traceback.reprentries = [entry, *traceback.reprentries]


def serialized(report: pytest.TestReport) -> dict[str, Any]:
    """What the hook `pytest_report_to_serializable` gives, without a session (`reports`)."""
    return report._to_json() | {"$report_type": "TestReport"}


def label_subtest(report: Any, data: dict[str, Any], label: str | None) -> None:
    """Add a label to the message of a subtest's report, which has been read from `data`.

    This also undoes the second `repr` of its values: `subtests.SubtestContext`, which is frozen,
    applies one each time that it is made.
    """
    context = data.get(SUBTEST_CONTEXT)
    if not context:
        return
    parts = [str(part) for part in (context["msg"], label) if part is not None]
    message: str | None = ", ".join(parts)
    if not message:
        message = None
    object.__setattr__(report.context, "msg", message)
    object.__setattr__(report.context, "kwargs", context["kwargs"])


def keep_sections(item: pytest.Item, sections: Sequence[tuple[str, str]]) -> None:
    """Give these sections to the test's later reports, as if pytest had captured them (`nodes`)."""
    for title, text in sections:
        key, _, when = title.removeprefix("Captured ").partition(" ")
        item._report_sections.append((when, key, text))


def reason_in(longrepr: object) -> str | None:
    """That of a skip, whose `longrepr` alone is a tuple (see `_pytest.reports`)."""
    if not isinstance(longrepr, tuple):
        return None
    _path, _line, reason = longrepr
    return str(reason).removeprefix("Skipped: ")
