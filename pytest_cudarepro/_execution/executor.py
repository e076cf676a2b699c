"""Running tests in ranks. The executor owns the ranks, and the lease on their GPUs."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Protocol

import pytest

from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._execution import invocation, sanitizer
from pytest_cudarepro._execution.locate import locate
from pytest_cudarepro._execution.phases import PhaseRunner
from pytest_cudarepro._execution.progress import Progress
from pytest_cudarepro._execution.result import PhaseResult, RunResult
from pytest_cudarepro._execution.series import Series
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._hardware.allocation import GpuAllocation
from pytest_cudarepro._hardware.placement import Placement
from pytest_cudarepro._isolation.parent import launcher
from pytest_cudarepro._isolation.parent.local_host import LocalHost
from pytest_cudarepro._isolation.parent.pool import Pool
from pytest_cudarepro._isolation.parent.rank_link import Hosts
from pytest_cudarepro._isolation.parent.rank_set import ParentServices, RankSet
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.protocol import junit
from pytest_cudarepro._isolation.protocol.messages import Selected, SetUp, TestKey
from pytest_cudarepro._isolation.protocol.outcome import HarnessError
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import counted
from pytest_cudarepro._util.unpatched import time


class OtherHosts(Protocol):
    """The pytest processes on other machines, of which this one is the leader."""

    def start(
        self, request: RunRequest, folder: Path, launch: Callable[[RunRequest], LocalHost]
    ) -> Hosts:
        """Start the ranks of every host. `launch` starts those of this one."""


_ANNOUNCE_WAIT_SECONDS = 1.0

_HEAD_START_SECONDS = 0.006
"""Ranks that make a group work for this long, and then sleep in its store. Forks use that gap."""


@dataclass(frozen=True)
class Idle:
    pass


@dataclass(frozen=True)
class Running:
    ranks: RankSet
    runner: PhaseRunner


@dataclass(frozen=True)
class SetUpAhead:
    """The ranks of a series have begun to set up this test, while the parent reports the last."""

    ranks: RankSet
    item: pytest.Item
    request: RunRequest
    runner: PhaseRunner


class Executor:
    """Its life for one test: `lease`, then `run`, then `end_series`.

    Within a series, `set_up_ahead` takes the place of `end_series`, so that the next `run` finds
    the ranks and the lease still there.
    """

    def __init__(
        self, config: pytest.Config, allocation: GpuAllocation, environ: dict[str, str]
    ) -> None:
        self.series = Series(())
        self.progress = Progress(config)
        self.other_hosts: OtherHosts | None = None
        """The other pytest processes, where torchrun has started some on several hosts."""
        self.has_failed_late = False
        self._config = config
        self._allocation = allocation
        self._environ = environ
        self._state: Idle | Running | SetUpAhead = Idle()
        self._notices: list[str] = []
        self._numbers = count()

    @property
    def ahead(self) -> SetUpAhead | None:
        return self._state if isinstance(self._state, SetUpAhead) else None

    @cached_property
    def seed(self) -> int:
        """It can be set until the first process starts."""
        return invocation.choose_seed(self._environ)

    @property
    def has_survivors(self) -> bool:
        return "_pool" in vars(self) and self._pool.has_survivors

    def warm_up(self, ranks: int) -> None:
        self._pool.warm_up(ranks)

    def survey(self, ranks: int) -> list[Selected]:
        return self._pool.survey(ranks)

    def take_notices(self) -> list[str]:
        notices, self._notices[:] = list(self._notices), []
        return notices

    def lease(self, nodeid: str, placement: Placement) -> None:
        announced = False

        def waiting(seconds: float) -> None:
            nonlocal announced
            self.progress.tick()
            if seconds >= _ANNOUNCE_WAIT_SECONDS and not announced:
                announced = True
                wanted = placement.needs.count if placement.needs else len(placement.pool)
                self.progress.say(f"{nodeid} is waiting for {counted(wanted, 'GPU')}")

        self._allocation.acquire(placement, waiting)

    def run(self, request: RunRequest, next_test: TestKey | None = None) -> RunResult:
        """The ranks are kept if they are fit for `next_test`."""
        began, harness_call = time.time(), request.target.harness_call
        try:
            if harness_call and harness_call.reset:
                harness_call.reset()
            result = self._run(request, next_test)
        except (HarnessError, BadInput, OSError) as error:
            self._end_ranks()
            trouble = PhaseResult(error=f"could not run the test: {error}", start=began)
            return RunResult(phases={"setup": trouble})
        for report in (*result.reports, *result.last_reports):
            junit.add_entries(self._config, request.target.nodeid, report.junit)
        if (failure := result.failure) and failure.kind.loses_context:
            again = replace(request, example=result.example)
            result.amend(failure.noting(*locate(again, failure, self.run)))
        if request.bug:
            result.move_bug_to_call(request.bug)
        return result

    def launch_share(self, request: RunRequest) -> tuple[LocalHost, RunRequest, SetUp]:
        """Start this host's ranks of a test that another host leads. The caller ends them."""
        order = self._order(request, debug=False)
        order.folder.mkdir()
        return self._launch(request, order.folder), request, order

    def set_up_ahead(self, item: pytest.Item, request: RunRequest) -> None:
        """Let ranks that are still whole start on this test."""
        if isinstance(self._state, Running) and (ranks := self._state.ranks).is_whole:
            order = self._order(request, debug=not request.target.is_swept)
            runner = PhaseRunner(ranks, request, order, self._pool.settings.seed)
            runner.order_set_up()
            ranks.log_to(order.folder)  # nothing is read before this, so they need not wait
            self._state = SetUpAhead(ranks, item, request, runner)

    def end_series(self) -> None:
        """End the ranks and the lease, after tearing down a test that will now not run."""
        try:
            if ahead := self.ahead:
                ahead.runner.await_set_up()
                ahead.runner.finish()
                if failure := ahead.runner.result.phases.get("teardown", PhaseResult()).failure:
                    self.fail_late(failure.summary)
        except HarnessError as error:
            self.fail_late(str(error))
        finally:
            self._end_ranks()
        self._release()

    def let_ranks_leave(self) -> Failure | None:
        """End ranks in good order that were kept for a test which has not asked for them."""
        try:
            state = self._state
            return (
                state.runner.leave()
                if isinstance(state, Running) and state.ranks.is_whole
                else None
            )
        except HarnessError as error:
            self.fail_late(str(error))
            return None
        finally:
            self.end_series()

    def fail_late(self, trouble: str) -> None:
        """For trouble in ranks whose last test has been reported."""
        self.has_failed_late = True
        self.progress.say(f"after the last reused test: {trouble}")

    def close(self) -> None:
        """End every process at once."""
        self._end_ranks()
        if "_pool" in vars(self):
            self._pool.close()
        self._release()

    @cached_property
    def _pool(self) -> Pool:
        lease_file, notify = self._allocation.lease_file, self._notices.append
        return invocation.make_pool(self._config, self._environ, lease_file, notify, self.seed)

    def _run(self, request: RunRequest, next_test: TestKey | None) -> RunResult:
        is_called, example = not request.settings.set_up_only, request.example
        if is_called and request.target.is_swept and example is None:
            from pytest_cudarepro._execution.sweeps.swept_test import SweptTest

            return SweptTest(request, partial(self._set_up, request), self.progress).run(next_test)
        runner = self._set_up(request, True)
        if is_called and runner.result.phases["setup"].passed and runner.call() and example:
            from pytest_cudarepro._execution.sweeps.trial import pack

            runner.example(pack(example), request.settings.example_timeout)
        runner.finish(next_test)
        return runner.result

    def _set_up(self, request: RunRequest, debug: bool) -> PhaseRunner:
        """A runner that has been through set-up, in the ranks of its series if there are any."""
        if (ahead := self.ahead) and ahead.request is request:
            self._state = Running(ahead.ranks, ahead.runner)
            ahead.runner.await_set_up()
            return ahead.runner
        self._end_ranks()
        pool, order = self._pool, self._order(request, debug=debug)
        order.folder.mkdir()
        launch = partial(self._launch, folder=order.folder)
        others = self.other_hosts if request.spec.hosts > 1 else None
        host = others.start(request, order.folder, launch) if others else launch(request)
        stdin = partial(pytest_api.real_stdin, self._config)
        services = ParentServices(
            stdin, self.progress.tick, pool.settings.startup_timeout, self.progress.relay
        )
        ranks = RankSet(host, services, request.spec)
        runner = PhaseRunner(ranks, request, order, pool.settings.seed)
        self._state = Running(ranks, runner)
        if runner.start():
            runner.order_set_up()
            if isinstance(host, LocalHost):
                ranks.stand_by(_HEAD_START_SECONDS if request.target.has_group else 0)
                pool.preforked.restock([] if request.spec.reuse else [r.server for r in host.ranks])
            runner.await_set_up()
        return runner

    def _launch(self, request: RunRequest, folder: Path) -> LocalHost:
        wrapped, wrappers = sanitizer.wrap(request, folder)
        streams = self._config.getoption("capture", None) in ("no", "tee-sys")
        stream = self.progress.stream if streams else None
        return launcher.start(self._pool, wrapped, folder, wrappers, stream)

    def _order(self, request: RunRequest, *, debug: bool) -> SetUp:
        target, settings = request.target, request.settings
        name = re.sub(r"\W", "_", target.name, flags=re.ASCII)[:40]
        return SetUp(
            target.key,
            target.name,
            target.case,
            {},
            self._pool.settings.folder / f"{next(self._numbers)}-{name}",
            settings.timeout,
            swept=target.is_swept,
            check_leaks=settings.check_leaks,
            post_mortem=debug and settings.post_mortem,
            harness_call=target.harness_call.pickled if target.harness_call else None,
            line=target.line,
            absent_from=target.absent_from,
        )

    def _end_ranks(self) -> None:
        """However the last run ended, its processes are gone after this."""
        state, self._state = self._state, Idle()
        if not isinstance(state, Idle):
            state.ranks.close()

    def _release(self) -> None:
        if not self.has_survivors:
            self._allocation.release()
