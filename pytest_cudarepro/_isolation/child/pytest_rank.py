"""A rank that runs a test with its fixtures, through pytest's own protocol."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_cudarepro._compat import pytest_api, python_api, torch_api
from pytest_cudarepro._hardware import cuda_checks
from pytest_cudarepro._isolation.child import (
    debugger,
    fork_safety,
    rendezvous,
    snapshot,
)
from pytest_cudarepro._isolation.child.ending import threads
from pytest_cudarepro._isolation.child.inherited import exit_handlers
from pytest_cudarepro._isolation.child.phase_log import PhaseLog
from pytest_cudarepro._isolation.child.rank import Rank
from pytest_cudarepro._isolation.protocol import convert, parameters, relay
from pytest_cudarepro._isolation.protocol.messages import (
    Call,
    Connecting,
    NextExample,
    Refused,
    Report,
    Served,
    TearDown,
    TestKey,
)
from pytest_cudarepro._plan.names import RANK_PLUGIN
from pytest_cudarepro._util.unpatched import pickle

Troubles = list[tuple[Path, pytest.CollectReport]]
"""Each file or folder that was skipped, or could not be collected."""


class PytestRank(Rank):
    def __init__(self, descriptors: list[int], inheritance: fork_safety.Inheritance) -> None:
        super().__init__(descriptors, inheritance)
        self._session: pytest.Session
        self._items: dict[TestKey, pytest.Item] = {}
        self._troubles: Troubles = []
        self._teardown_report: pytest.TestReport
        self._group_is_lost: Callable[[], bool] = lambda: False
        self._awaited_before: set[object] = set()
        self.item: pytest.Item

    def serve(
        self, session: pytest.Session, items: dict[TestKey, pytest.Item], troubles: Troubles
    ) -> NoReturn:
        config = session.config
        self._session, self._items, self._troubles = session, items, troubles
        fork_safety.set_variables(self.identity.variables)  # again, whatever the imports have set
        snapshot.dump_stacks_to(self._stacks)  # pytest's own plugin has pointed them at stderr
        pytest_api.move_basetemp(config, self.identity.folder / f"rank{self.identity.rank}")
        relay.divert(config, self._relay)
        self._awaited_before = threads.awaited()
        self._serve()

    def run_phases(self, item: pytest.Item) -> None:
        self.gpu_work.failures = []
        run_phase = self._run_errand if self.test.errand else pytest_api.run_phase
        with pytest_api.fixture_request(item):
            set_up = run_phase(item, "setup")
            if set_up.passed and item.config.getoption("setupshow", False) and not self.test.errand:
                pytest_api.show_test(item)
            self._report(item, set_up)
            order, _ = self._receive()
            if isinstance(order, Call):
                # A rank that has skipped stays out of it, while its peers make the call.
                report = run_phase(item, "call") if set_up.passed else set_up
                while self.test.swept and not set_up.passed and self._sit_out(set_up):
                    pass
                report.when = "call"
                if not self._channel.inbox:  # else a sweep was called off: nobody is asking
                    self._report(item, report)
                order, _ = self._receive()
            assert isinstance(order, TearDown)
            following = self._items.get(order.next_test) if order.next_test else None
            self._teardown_report = run_phase(item, "teardown", nextitem=following)

    def make_group(self) -> Any:
        if self.identity.eager:
            self._send(Connecting(done=False))
        try:
            group = rendezvous.make_group(self.identity, self.test.timeout)
        finally:
            if self.identity.eager:
                self._send(Connecting(done=True))
        self._own_group = group
        if self.identity.backend == "gloo":  # its destructor waits for every call that is unmatched
            python_api.keep_for_ever(group)
        groups = sys.modules["torch.distributed"].group
        self._group_is_lost = lambda: groups.WORLD is not group
        return group

    def next_example(self, served: Served) -> bytes | None:
        self._send(served)
        order, _ = self._receive()
        if isinstance(order, NextExample):
            return order.pickled
        self._channel.inbox.appendleft((order, []))
        return None

    @contextmanager
    def checks(self, *, of_body: bool = False) -> Iterator[None]:
        """Goes around each phase, and around each example of a sweep."""
        __tracebackhide__ = True
        leaks = of_body and self.test.check_leaks
        with cuda_checks.no_leak(self.item) if leaks else nullcontext():  # noqa: SIM117
            with self.gpu_work.finished(self.item):
                try:
                    yield
                except BaseException as error:
                    if type(error).__name__ != "UnsatisfiedAssumption":
                        self.log.date_trouble(self.test.pids)
                    raise

    def _run_test(self) -> None:
        order, items = self.test, self._items
        # An errand needs only some test of its file, to make its reports with.
        same_file = (
            item for key, item in items.items() if order.errand and key[0] == order.test[0]
        )
        if item := items.get(order.test) or next(same_file, None):
            self._run(item)
        else:
            self._do_without_item(self._session.config, self._troubles)

    def _run(self, named: pytest.Item) -> None:
        item = parameters.matching(named, self._items.values(), self.test.parameters)
        if item.name != self.test.name:
            pytest_api.rename(item, self.test.name)
        self.item = item
        if self.test.errand:  # the test's fixtures and hooks have run in the parent
            self.run_phases(item)
        else:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        # Sent only now, as pytest gives up a test's warnings after its teardown.
        self._report(item, self._teardown_report)

    def _run_errand(
        self, item: pytest.Item, when: pytest_api.Phase, **_: object
    ) -> pytest.TestReport:
        def run() -> None:
            __tracebackhide__ = True
            if when == "call" and self.test.errand:
                topology = self.identity.topology
                with self.checks(of_body=True):
                    pickle.loads(self.test.errand)(
                        self.identity.rank, topology.store, topology.port
                    )

        call = pytest.CallInfo.from_call(run, when, (pytest.exit.Exception, KeyboardInterrupt))
        report = _report_of(item, call)
        self.log.note(call, report)
        return report

    def _sit_out(self, skipped: pytest.TestReport) -> bool:
        """Let the peers run one example. False if there are no more."""
        reason = skipped.longrepr[2] if isinstance(skipped.longrepr, tuple) else "xfail in set-up"
        return self.next_example(Served(skip=reason.removeprefix("Skipped: "))) is not None

    def _tear_down(self) -> None:
        if hasattr(self, "item"):
            pytest_api.leave_scopes(self.item, None)

    def _wind_up(self) -> None:
        if not hasattr(self, "item"):
            self._join_threads()
            return
        item = self.item
        # A series that ends early still has the fixtures that it kept for the next test.
        kept = pytest_api.leave_scopes(item, None)
        closing = pytest.CallInfo.from_call(self._join_threads, "teardown")
        self._shutdown.frozen.collect_the_rest()

        def finish_gpu_work() -> None:
            __tracebackhide__ = True
            with self.gpu_work.finished(item):
                pass

        late = pytest_api.collect_late_errors(item)
        on_gpu = pytest.CallInfo.from_call(finish_gpu_work, "teardown")
        calls = [call for call in (late, closing, kept, on_gpu) if call and call.excinfo]
        self.log.errors += [call.excinfo.value for call in calls if call.excinfo]
        if calls or self.log.warnings:
            self._report(item, _report_of(item, (calls or [on_gpu])[-1]))
        # What goes wrong from now on is printed, as it is once pytest has ended.
        sys.unraisablehook = sys.__unraisablehook__

    def _join_threads(self) -> None:
        try:
            if not threads.end_soon(self._awaited_before):
                # A conftest may be the one to stop them. Its hooks may also remove shared files.
                if self.identity.session is None:
                    exit_handlers.watch_removals(self._report_removal)
                pytest_api.run_closing_hooks(self._session, RANK_PLUGIN)
        finally:
            python_api.join_threads()

    def _do_without_item(self, config: pytest.Config, troubles: Troubles) -> None:
        file = Path(self.test.test[0])
        own = [report for path, report in troubles if file.is_relative_to(path)]
        if own and all(report.skipped for report in own):
            self._pass_over(config, own[0].longrepr)
        else:
            self._send(Refused(self._not_found([report.longreprtext for report in own])))

    def _pass_over(self, config: pytest.Config, skip: Any) -> None:
        """The module has skipped itself here, though it did not in the parent."""
        path, line, reason = skip
        skip = path, line, f"{reason} (in the test's process, which sees only its own GPUs and env)"
        skipped = pytest.TestReport("", ("", 0, ""), {}, "skipped", skip, "setup")
        self._send(Report(convert.of_report(config, skipped), spent=True))
        if isinstance(self._receive()[0], Call):
            skipped.when = "call"
            self._send(Report(convert.of_report(config, skipped), spent=True))
            self._receive()
        teardown = pytest.TestReport("", ("", 0, ""), {}, "passed", None, "teardown")
        self._send(Report(convert.of_report(config, teardown)))

    def _report(self, item: pytest.Item, report: pytest.TestReport) -> None:
        self._end_if_forked()
        log, self.log = self.log, PhaseLog()
        self._exit_if_permitted(log.errors)
        self.gpu_work.failures += log.errors
        message = log.to_report(item, report, spent=self._group_is_lost())
        if log.errors and report.failed and self.test.post_mortem:
            debugger.post_mortem(
                self._channel, self.identity.rank, log.errors[-1], report.longreprtext
            )
        self._send(message)

    def _not_found(self, import_errors: list[str]) -> str:
        if import_errors:
            return "could not import the test's module:\n" + "\n".join(import_errors)
        found = [name for file, name in self._items if file == self.test.test[0]]
        return (
            f"did not find {self.test.test[1]}; a test's id must be the same in every process."
            f"\nIt found: {', '.join(found[:50]) or 'no tests'}{', ...' * (len(found) > 50)}"
        )


def _report_of(item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport:
    with torch_api.brief_storages():
        return pytest.TestReport.from_item_and_call(item, call)
