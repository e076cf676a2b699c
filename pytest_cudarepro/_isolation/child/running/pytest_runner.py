"""Running a test in a rank with its fixtures, through pytest's own protocol."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_cudarepro._compat import pytest_api, python_api, torch_api
from pytest_cudarepro._isolation.child import rendezvous
from pytest_cudarepro._isolation.child.ending.threads import Threads
from pytest_cudarepro._isolation.child.phase_log import PhaseLog
from pytest_cudarepro._isolation.child.rank import Rank
from pytest_cudarepro._isolation.child.running import log_file
from pytest_cudarepro._isolation.child.running.reports import Skip, blank_report, skip_at
from pytest_cudarepro._isolation.protocol import convert, junit, parameters, relay
from pytest_cudarepro._isolation.protocol.messages import (
    RANDOMLY_SEED,
    VARIES_SEED,
    Call,
    Connecting,
    NextExample,
    NoMoreExamples,
    Provisional,
    Refused,
    Report,
    Served,
    TearDown,
    TestKey,
)
from pytest_cudarepro._plan.names import RANK_PLUGIN

CollectionProblems = list[tuple[Path, pytest.CollectReport]]
"""Each file or folder that was skipped, or could not be collected."""
_MOST_PROVISIONAL_REPORTS = 20
"""Each has all the subtests so far, so their cost grows with the square of their number."""
_MOST_NAMES_SHOWN = 50
_NOT_COLLECTED = "some ranks do not collect it"
_SKIPPED_HERE = "in the test's process, which sees only its own GPUs and env"


class PytestRunner:
    """The `Runner` of a rank that has a pytest session.

    The rank makes it after the collection, and calls `run_test` for each `SetUp` order. That goes
    through the hook `pytest_runtest_protocol`, so that other plugins' wrappers run, and comes back
    to `run_phases`. After its last test the rank calls `wind_up`, and after an interruption
    `tear_down`.

    A rank answers each order with one report, also where it has skipped or does not have the test,
    so that the ranks stay in step. A provisional report answers no order. It is sent during a
    phase, so that a failure stands if the rank dies or hangs before the phase ends.
    """

    def __init__(
        self,
        rank: Rank,
        session: pytest.Session,
        items: dict[TestKey, pytest.Item],
        problems: CollectionProblems,
    ) -> None:
        self.rank = rank
        self.item: pytest.Item | None = None
        """The test that is running, or that ran last."""
        self._session = session
        self._items = items
        self._problems = problems
        self._serialize = partial(convert.of_report, session.config)
        self._teardown_report: pytest.TestReport
        self._group_is_lost: Callable[[], bool] = lambda: False
        self._threads = Threads()
        identity = rank.identity
        pytest_api.move_basetemp(session.config, identity.folder / f"rank{identity.rank}")
        relay.divert(session.config, rank.relay)
        log_file.keep_records(session.config, rank)
        if session.config.getoption(VARIES_SEED, False):
            # A rerun gets other random numbers from pytest-randomly too.
            vars(session.config.option)[RANDOMLY_SEED] += identity.run - 1

    def run_test(self) -> None:
        """Run the test that the parent has ordered, or say why this rank does not."""
        order = self.rank.test
        file, _ = order.test
        item = self._items.get(order.test)
        problems = [report for path, report in self._problems if Path(file).is_relative_to(path)]
        if item is None and problems and all(report.skipped for report in problems):
            assert isinstance(problems[0].longrepr, tuple)
            path, line, reason = problems[0].longrepr
            self._pass_over((path, line, f"{reason} ({_SKIPPED_HERE})"))
        elif self.rank.identity.rank in order.absent_from:
            self._pass_over(skip_at(file, order.line, _NOT_COLLECTED))
        elif item is None:
            import_errors = [report.longreprtext for report in problems]
            self.rank.send(Refused(self._why_not_found(import_errors)))
        else:
            self._run(item)

    def run_phases(self, item: pytest.Item) -> None:
        """Do what pytest's `runtestprotocol` does, but wait for an order before each phase."""
        rank = self.rank
        with pytest_api.fixture_request(item):
            set_up = pytest_api.run_phase(item, "setup")
            if set_up.passed and item.config.getoption("setupshow", False):
                pytest_api.show_test(item)
            self._report(item, set_up)

            order = rank.receive()
            if isinstance(order, Call):
                if set_up.passed:
                    report = pytest_api.run_phase(item, "call")
                else:
                    # A rank that has skipped stays out of it, while its peers make the call.
                    report = set_up
                    if rank.test.swept:
                        self._sit_out_sweep(set_up)
                report.when = "call"
                if not rank.has_an_order:  # else a sweep was called off: nobody is asking
                    self._report(item, report)
                order = rank.receive()

            assert isinstance(order, TearDown)
            next_item = None
            if order.next_test:
                next_item = self._items.get(order.next_test)
            self._teardown_report = pytest_api.run_phase(item, "teardown", nextitem=next_item)

    def make_group(self) -> Any:
        """Make the default group for the `process_group` fixture."""
        rank = self.rank
        if rank.identity.eager:
            rank.send(Connecting(done=False))
        try:
            group = rendezvous.make_group(rank.identity, rank.test.timeout)
            rank.own_group = group
        finally:
            if rank.identity.eager:
                rank.send(Connecting(done=True))
        if rank.identity.backend == "gloo":  # its destructor waits for every call that is unmatched
            python_api.keep_for_ever(group)
        groups = sys.modules["torch.distributed"].group
        self._group_is_lost = lambda: groups.WORLD is not group
        return group

    def next_example(self, served: Served) -> NextExample | None:
        """Send the results of a sweep's last example, and get the next. `None` if it has ended."""
        self.rank.send(served)
        order = self.rank.receive()
        if isinstance(order, NextExample):
            return order
        if not isinstance(order, NoMoreExamples):
            self.rank.put_back(order)  # the sweep was called off
        return None

    def checks(self, *, of_body: bool = False) -> AbstractContextManager[None]:
        assert self.item is not None
        return self.rank.checks(self.item, of_body=of_body)

    def note_subtest(self, report: pytest.TestReport) -> None:
        log = self.rank.log
        log.subtests.append(report)
        if report.failed and self.item and len(log.errors) <= _MOST_PROVISIONAL_REPORTS:
            call = pytest.CallInfo.from_call(lambda: None, "call")
            self._report_provisionally(self.item, log, call)

    def tear_down(self) -> None:
        if self.item:
            pytest_api.leave_scopes(self.item, None)

    def join_threads(self) -> None:
        try:
            if not self._threads.end_by_themselves():
                # A conftest may be the one to stop them.
                self.rank.watch_removals()
                pytest_api.run_closing_hooks(self._session, RANK_PLUGIN)
        finally:
            python_api.join_threads()

    def wind_up(self) -> None:
        """Do what pytest does at the end of its session, and report any error as a teardown's."""
        item = self.item
        if item is None:
            self.join_threads()
            return
        # A series that ends early still has the fixtures that it kept for the next test.
        kept = pytest_api.leave_scopes(item, None)
        closing = pytest.CallInfo.from_call(self.join_threads, "teardown")
        on_gpu = self.rank.finish_late_work(item)
        late = pytest_api.collect_late_errors(item)
        # The log gets every error, and the report's text is that of the last in this order.
        shown = on_gpu
        for call in (late, closing, kept, on_gpu):
            if call and call.excinfo:
                self.rank.log.errors.append(call.excinfo.value)
                shown = call
        if shown.excinfo or self.rank.log.warnings:
            self._report(item, _report_of(item, shown))
        # What goes wrong from now on is printed, as it is once pytest has ended.
        sys.unraisablehook = sys.__unraisablehook__

    def _run(self, named: pytest.Item) -> None:
        """Run the item of the ordered name, or that case of it which has the parent's values."""
        item = parameters.matching(named, self._items.values(), self.rank.test.case)
        if item is not named:
            pytest_api.rename(item, self.rank.test.name)
        self.item = item
        if self.rank.identity.may_die:
            pytest_api.on_unittest_failure(item, partial(self._note_unittest_failure, item))
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        # Sent only now, as pytest gives up a test's warnings after its teardown.
        self._report(item, self._teardown_report)

    def _note_unittest_failure(self, item: pytest.Item, error: BaseException) -> None:
        """Report at once: unittest goes on to `tearDown` and cleanups, where the rank may die."""
        if isinstance(error, SystemExit) or pytest_api.unconditional_xfail(item) is not None:
            return

        def raise_it() -> None:
            __tracebackhide__ = True
            raise error

        # The rank's own log gets this error when the phase ends.
        log = copy.copy(self.rank.log)
        log.errors = [*log.errors, error]
        traceback = error.__traceback__
        self._report_provisionally(item, log, pytest.CallInfo.from_call(raise_it, "call"))
        error.__traceback__ = traceback  # raising it again has added our frames

    def _report_provisionally(
        self, item: pytest.Item, log: PhaseLog, call: pytest.CallInfo[None]
    ) -> None:
        self.rank.send(Provisional(self._describe(item, _report_of(item, call), log)))

    def _sit_out_sweep(self, skipped: pytest.TestReport) -> None:
        """Answer each example with a skip, while the peers run it."""
        reason = pytest_api.reason_in(skipped.longrepr)
        if reason is None:
            reason = "xfail in set-up"
        while self.next_example(Served(skip=reason)) is not None:
            pass

    def _pass_over(self, skip: Skip) -> None:
        """Stay out of a test that this rank does not have."""
        rank = self.rank
        skipped = blank_report("setup")
        skipped.outcome = "skipped"
        skipped.longrepr = skip
        rank.send(Report(data=self._serialize(skipped), spent=True))
        if isinstance(rank.receive(), Call):
            skipped.when = "call"
            rank.send(Report(data=self._serialize(skipped), spent=True))
            rank.receive()  # the order to tear down
        rank.send(Report(data=self._serialize(blank_report("teardown"))))

    def _report(self, item: pytest.Item, report: pytest.TestReport) -> None:
        def describe(log: PhaseLog) -> Report:
            return replace(self._describe(item, report, log), junit=junit.take_entries(item))

        self.rank.report(report, describe)

    def _describe(self, item: pytest.Item, report: pytest.TestReport, log: PhaseLog) -> Report:
        xfail = pytest_api.unconditional_xfail(item)
        spent = self.rank.has_joined_for_peers or self._group_is_lost()
        return log.to_report(report, self._serialize, item.path, xfail=xfail, spent=spent)

    def _why_not_found(self, import_errors: list[str]) -> str:
        if import_errors:
            return "could not import the test's module:\n" + "\n".join(import_errors)
        wanted_file, wanted_name = self.rank.test.test
        names = [name for file, name in self._items if file == wanted_file]
        if len(names) > _MOST_NAMES_SHOWN:
            names = [*names[:_MOST_NAMES_SHOWN], "..."]
        if not names:
            names = ["no tests"]
        return (
            f"did not find {wanted_name}; a test's id must be the same in every process.\n"
            f"It found: {', '.join(names)}"
        )


def _report_of(item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport:
    with torch_api.brief_storages():
        return pytest.TestReport.from_item_and_call(item, call)
