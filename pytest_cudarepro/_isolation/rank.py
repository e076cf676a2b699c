"""A rank: runs each phase of a test when the parent says so, and reports it at once.

Phases go in lock-step. No rank calls a test whose set-up failed on a peer, and none closes its
connections while a peer is still in the last collective.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn
from warnings import WarningMessage

import pytest

from pytest_cudarepro import _cuda_checks, _pytest_api, _raised, _torch_api
from pytest_cudarepro._isolation import debugger, freshness, plain_data, side_thread
from pytest_cudarepro._isolation.channel import Channel
from pytest_cudarepro._isolation.messages import (
    Call,
    Example,
    Leave,
    Observations,
    Quit,
    Ready,
    Refused,
    Report,
    Seat,
    Served,
    SetUp,
    TearDown,
    TestKey,
)
from pytest_cudarepro._isolation.stacks import DUMP_SIGNAL

Troubles = list[tuple[Path, pytest.CollectReport]]
"""Each file or folder that was skipped, or could not be collected."""


class Rank:
    def __init__(self, descriptors: list[int]) -> None:
        channel, self._side, stdout, stderr, self._stacks = descriptors
        for descriptor, standard in ((stdout, 1), (stderr, 2)):
            os.dup2(descriptor, standard)
            os.close(descriptor)
        os.set_inheritable(self._stacks, False)
        faulthandler.enable(self._stacks)
        faulthandler.register(DUMP_SIGNAL, self._stacks)
        freshness.forget_inherited_cleanup()
        self._pid = os.getpid()
        self._channel = Channel(channel)
        seat, _ = self._receive()
        assert isinstance(seat, Seat)
        self.seat = seat
        freshness.set_variables(seat.variables)
        self.test: SetUp
        self.group: Any = None
        self.errors: list[BaseException] = []
        self.subtests: list[pytest.TestReport] = []
        self.warnings: list[WarningMessage] = []
        self.observations: Observations | None = None
        self._rendezvous = side_thread.Rendezvous()
        self._items: dict[TestKey, pytest.Item] = {}
        self._teardown_report: pytest.TestReport

    def serve(
        self,
        session: pytest.Session,
        items: dict[TestKey, pytest.Item],
        troubles: Troubles,
    ) -> NoReturn:
        config, self._items = session.config, items
        freshness.set_variables(self.seat.variables)  # again, whatever the imports have set
        faulthandler.enable(self._stacks)  # pytest's own plugin has pointed it at stderr
        _pytest_api.move_basetemp(config, self.seat.folder / f"rank{self.seat.rank}")
        debugger.install(self._channel, self.seat.rank)
        if self.seat.backend:
            side_thread.answer_inspections(Channel(self._side))
        self._send(Ready(self._pid))
        last: pytest.Item | None = None
        while isinstance((message := self._receive())[0], SetUp):
            self.test, listener = message[0], message[1]
            if self.test.port is not None:
                os.environ["MASTER_PORT"] = str(self.test.port)
                self._rendezvous.host(listener, self.test.port)
            if item := items.get(self.test.test):
                self._run(last := item)
            else:
                self._do_without_item(config, troubles)
            self._rendezvous.end_test()
        assert isinstance(message[0], Leave)
        # A series that ends early still has the fixtures that it kept for the next test.
        if last and (failed := _pytest_api.leave_scopes(last, None)):
            self.errors += [failed.excinfo.value] if failed.excinfo else []
            self._report(last, pytest.TestReport.from_item_and_call(last, failed))
        freshness.leave()

    def run_phases(self, item: pytest.Item) -> None:
        with _pytest_api.fixture_request(item):
            self._report(item, _pytest_api.run_phase(item, "setup"))
            order, _ = self._receive()
            if isinstance(order, Call):
                report = _pytest_api.run_phase(item, "call")
                if not self._channel.inbox:  # else a sweep was called off: nobody is asking
                    self._report(item, report)
                order, _ = self._receive()
            assert isinstance(order, TearDown)
            following = self._items.get(order.next_test) if order.next_test else None
            self._teardown_report = _pytest_api.run_phase(item, "teardown", nextitem=following)

    def next_example(self, served: Served) -> bytes | None:
        self._send(served)
        order, _ = self._receive()
        if isinstance(order, Example):
            return order.pickled
        self._channel.inbox.appendleft((order, []))
        return None

    @contextmanager
    def cuda_checks(self) -> Iterator[None]:
        __tracebackhide__ = True
        with _cuda_checks.no_leak() if self.test.check_leaks else nullcontext():
            yield
            _torch_api.synchronize()

    def _run(self, item: pytest.Item) -> None:
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        except pytest.exit.Exception as request:
            self._send(Quit(request.msg, request.returncode))
            freshness.leave()
        except KeyboardInterrupt:
            faulthandler.dump_traceback(self._stacks)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        # Sent only now, as pytest gives up a test's warnings after its teardown.
        self._report(item, self._teardown_report)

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
        setup = pytest.TestReport("", ("", 0, ""), {}, "skipped", skip, "setup")
        self._send(Report(plain_data.of_report(config, setup), spent=True))
        self._receive()
        teardown = pytest.TestReport("", ("", 0, ""), {}, "passed", None, "teardown")
        self._send(Report(plain_data.of_report(config, teardown)))

    def _report(self, item: pytest.Item, report: pytest.TestReport) -> None:
        errors, subtests, self.errors, self.subtests = self.errors, self.subtests, [], []
        failed_subtests = sum(subtest.failed for subtest in subtests)
        if failed_subtests and not report.failed:
            report.outcome, report.longrepr = "failed", f"failed subtests: {failed_subtests}"
        if errors and report.failed and self.test.post_mortem and os.getpid() == self._pid:
            debugger.post_mortem(self._channel, self.seat.rank, errors[-1], report.longreprtext)
        chain = [errors[-1], _cuda_checks.lost_context_behind(errors[-1])] if errors else []
        self._send(
            Report(
                plain_data.of_report(item.config, report),
                _raised.describe(chain, item.path),
                tuple(plain_data.of_report(item.config, subtest) for subtest in subtests),
                _pytest_api.unconditional_xfail(item),
                tuple(map(plain_data.of_warning, self.warnings)),
                self.observations,
                spent=self.group is not None
                and sys.modules["torch.distributed"].group.WORLD is not self.group,
            )
        )
        self.warnings, self.observations = [], None

    def _not_found(self, import_errors: list[str]) -> str:
        if import_errors:
            return "could not import the test's module:\n" + "\n".join(import_errors)
        found = [name for file, name in self._items if file == self.test.test[0]]
        return (
            f"did not find {self.test.test[1]}; a test's id must be the same in every process."
            f"\nIt found: {', '.join(found[:50]) or 'no tests'}{', ...' * (len(found) > 50)}"
        )

    def _send(self, message: object) -> None:
        if os.getpid() != self._pid:  # the test forked, and its child ran on into pytest
            os._exit(0)
        self._channel.send(message)

    def _receive(self) -> tuple[object, list[int]]:
        try:
            return self._channel.receive()
        except EOFError:
            os._exit(1)
