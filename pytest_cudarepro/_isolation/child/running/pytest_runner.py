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
from pytest_cudarepro._isolation.child import (
    rendezvous,
)
from pytest_cudarepro._isolation.child.ending.threads import Threads
from pytest_cudarepro._isolation.child.phase_log import PhaseLog
from pytest_cudarepro._isolation.child.rank import Rank
from pytest_cudarepro._isolation.protocol import convert, junit, parameters, relay
from pytest_cudarepro._isolation.protocol.messages import (
    RANDOMLY_SEED,
    VARIES_SEED,
    Call,
    Connecting,
    NextExample,
    Provisional,
    Refused,
    Report,
    Served,
    TearDown,
    TestKey,
)
from pytest_cudarepro._plan.names import RANK_PLUGIN

Troubles = list[tuple[Path, pytest.CollectReport]]
"""Each file or folder that was skipped, or could not be collected."""
_MOST_PROVISIONAL_REPORTS = 20
"""Each has all the subtests so far."""
_NOT_COLLECTED = "Skipped: some ranks do not collect it"
_SKIPPED_HERE = "in the test's process, which sees only its own GPUs and env"


class PytestRunner:
    def __init__(
        self,
        rank: Rank,
        session: pytest.Session,
        items: dict[TestKey, pytest.Item],
        troubles: Troubles,
    ) -> None:
        self.rank = rank
        self.item: pytest.Item | None = None
        self._session, self._items, self._troubles = session, items, troubles
        self._serialize = partial(convert.of_report, session.config)
        self._teardown_report: pytest.TestReport
        self._group_is_lost: Callable[[], bool] = lambda: False
        self._threads = Threads()
        pytest_api.move_basetemp(session.config, rank.identity.folder / f"rank{rank.identity.rank}")
        relay.divert(session.config, rank.relay)
        if session.config.getoption(VARIES_SEED, False):
            vars(session.config.option)[RANDOMLY_SEED] += rank.identity.run - 1

    def run_test(self) -> None:
        order = self.rank.test
        named = self._items.get(order.test)
        troubles = [
            each for path, each in self._troubles if Path(order.test[0]).is_relative_to(path)
        ]
        if named is None and troubles and all(report.skipped for report in troubles):
            assert isinstance(troubles[0].longrepr, tuple)
            path, line, reason = troubles[0].longrepr
            self._pass_over((path, line, f"{reason} ({_SKIPPED_HERE})"))
        elif self.rank.identity.rank in order.absent_from:
            self._pass_over((order.test[0], (order.line or 0) + 1, _NOT_COLLECTED))
        elif named is None:
            self.rank.send(Refused(self._not_found([each.longreprtext for each in troubles])))
        else:
            self._run(named)

    def run_phases(self, item: pytest.Item) -> None:
        rank = self.rank
        with pytest_api.fixture_request(item):
            set_up = pytest_api.run_phase(item, "setup")
            if set_up.passed and item.config.getoption("setupshow", False):
                pytest_api.show_test(item)
            self._report(item, set_up)
            order = rank.receive()
            if isinstance(order, Call):
                # A rank that has skipped stays out of it, while its peers make the call.
                report = pytest_api.run_phase(item, "call") if set_up.passed else set_up
                while rank.test.swept and not set_up.passed and self._sit_out(set_up):
                    pass
                report.when = "call"
                if not rank.has_an_order:  # else a sweep was called off: nobody is asking
                    self._report(item, report)
                order = rank.receive()
            assert isinstance(order, TearDown)
            following = self._items.get(order.next_test) if order.next_test else None
            self._teardown_report = pytest_api.run_phase(item, "teardown", nextitem=following)

    def make_group(self) -> Any:
        rank = self.rank
        if rank.identity.eager:
            rank.send(Connecting(done=False))
        try:
            rank.own_group = group = rendezvous.make_group(rank.identity, rank.test.timeout)
        finally:
            if rank.identity.eager:
                rank.send(Connecting(done=True))
        if rank.identity.backend == "gloo":  # its destructor waits for every call that is unmatched
            python_api.keep_for_ever(group)
        groups = sys.modules["torch.distributed"].group
        self._group_is_lost = lambda: groups.WORLD is not group
        return group

    def next_example(self, served: Served) -> bytes | None:
        self.rank.send(served)
        order = self.rank.receive()
        if isinstance(order, NextExample):
            return order.pickled
        self.rank.put_back(order)
        return None

    def checks(self, *, of_body: bool = False) -> AbstractContextManager[None]:
        assert self.item is not None
        return self.rank.checks(self.item, of_body=of_body)

    def note_subtest(self, report: pytest.TestReport) -> None:
        log = self.rank.log
        log.subtests.append(report)
        if report.failed and self.item and len(log.errors) <= _MOST_PROVISIONAL_REPORTS:
            self._report_provisionally(
                self.item, log, pytest.CallInfo.from_call(lambda: None, "call")
            )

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
        if (item := self.item) is None:
            self.join_threads()
            return
        # A series that ends early still has the fixtures that it kept for the next test.
        kept = pytest_api.leave_scopes(item, None)
        closing = pytest.CallInfo.from_call(self.join_threads, "teardown")
        on_gpu = self.rank.finish_late_work(item)
        late = pytest_api.collect_late_errors(item)
        calls = [call for call in (late, closing, kept, on_gpu) if call and call.excinfo]
        self.rank.log.errors += [call.excinfo.value for call in calls if call.excinfo]
        if calls or self.rank.log.warnings:
            self._report(item, _report_of(item, (calls or [on_gpu])[-1]))
        # What goes wrong from now on is printed, as it is once pytest has ended.
        sys.unraisablehook = sys.__unraisablehook__

    def _run(self, named: pytest.Item) -> None:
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
        """unittest goes on to `tearDown` and the cleanups, in which the rank may die."""

        def raise_it() -> None:
            __tracebackhide__ = True
            raise error

        if not isinstance(error, SystemExit) and pytest_api.unconditional_xfail(item) is None:
            log = copy.copy(self.rank.log)
            log.errors = [*log.errors, error]
            traceback = error.__traceback__
            self._report_provisionally(item, log, pytest.CallInfo.from_call(raise_it, "call"))
            error.__traceback__ = traceback

    def _report_provisionally(
        self, item: pytest.Item, log: PhaseLog, call: pytest.CallInfo[None]
    ) -> None:
        self.rank.send(Provisional(self._describe(item, _report_of(item, call), log)))

    def _sit_out(self, skipped: pytest.TestReport) -> bool:
        """Let the peers run one example. False if there are no more."""
        reason = skipped.longrepr[2] if isinstance(skipped.longrepr, tuple) else "xfail in set-up"
        return self.next_example(Served(skip=reason.removeprefix("Skipped: "))) is not None

    def _pass_over(self, skip: tuple[str, int, str]) -> None:
        """Stay out of a test that this rank does not have."""
        rank = self.rank
        skipped = pytest.TestReport("", ("", 0, ""), {}, "skipped", skip, "setup")
        rank.send(Report(self._serialize(skipped), spent=True))
        if isinstance(rank.receive(), Call):
            skipped.when = "call"
            rank.send(Report(self._serialize(skipped), spent=True))
            rank.receive()
        teardown = pytest.TestReport("", ("", 0, ""), {}, "passed", None, "teardown")
        rank.send(Report(self._serialize(teardown)))

    def _report(self, item: pytest.Item, report: pytest.TestReport) -> None:
        def describe(log: PhaseLog) -> Report:
            return replace(self._describe(item, report, log), junit=junit.take_entries(item))

        self.rank.report(report, describe)

    def _describe(self, item: pytest.Item, report: pytest.TestReport, log: PhaseLog) -> Report:
        xfail = pytest_api.unconditional_xfail(item)
        spent = self.rank.has_joined_for_peers or self._group_is_lost()
        return log.to_report(report, self._serialize, item.path, xfail=xfail, spent=spent)

    def _not_found(self, import_errors: list[str]) -> str:
        if import_errors:
            return "could not import the test's module:\n" + "\n".join(import_errors)
        own_file, own_name = self.rank.test.test
        found = [name for file, name in self._items if file == own_file]
        return (
            f"did not find {own_name}; a test's id must be the same in every process."
            f"\nIt found: {', '.join(found[:50]) or 'no tests'}{', ...' * (len(found) > 50)}"
        )


def _report_of(item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport:
    with torch_api.brief_storages():
        return pytest.TestReport.from_item_and_call(item, call)
