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
from pytest_cudarepro._execution.children import Children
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
from pytest_cudarepro._isolation.parent.outcome import HarnessError
from pytest_cudarepro._isolation.parent.pool import Pool
from pytest_cudarepro._isolation.parent.rank_link import Hosts
from pytest_cudarepro._isolation.parent.rank_set import ParentServices, RankSet
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.protocol import junit
from pytest_cudarepro._isolation.protocol.messages import Selected, SetUp, TestKey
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
    """No ranks exist."""


@dataclass(frozen=True, kw_only=True)
class Running:
    """The ranks are running a test, or have finished it and are kept for the next."""

    ranks: RankSet
    runner: PhaseRunner


@dataclass(frozen=True, kw_only=True)
class SetUpAhead:
    """The ranks of a series have begun to set up this test, while the parent reports the last."""

    ranks: RankSet
    item: pytest.Item
    request: RunRequest
    runner: PhaseRunner


class Executor:
    """Runs the isolated tests of one pytest process, one at a time.

    A test takes three calls: `lease`, then `run`, then `end_series`. Within a series (consecutive
    tests that share their ranks), `set_up_ahead` takes the place of `end_series`, so that the next
    `run` finds the ranks and the lease still there.

    At most one set of ranks exists at a time, and the state says what it is doing. The GPUs are
    given back only when every process that may hold them is gone.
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
        self._started_pool: Pool | None = None
        self._notices: list[str] = []
        self._numbers = count()

    @property
    def ahead(self) -> SetUpAhead | None:
        if isinstance(self._state, SetUpAhead):
            return self._state
        return None

    @cached_property
    def seed(self) -> int:
        """The seed of all ranks of this run. It can be set until the first process starts."""
        return invocation.choose_seed(self._environ)

    @property
    def has_survivors(self) -> bool:
        return self._started_pool is not None and self._started_pool.has_survivors

    def warm_up(self, ranks: int, *, is_plain: bool) -> None:
        self._pool.warm_up(ranks, is_plain=is_plain)

    def survey(self, ranks: int) -> list[Selected]:
        return self._pool.survey(ranks)

    def take_notices(self) -> list[str]:
        notices = list(self._notices)
        self._notices.clear()  # in place, because the pool appends to this very list
        return notices

    def lease(self, nodeid: str, placement: Placement) -> None:
        """Wait for the test's GPUs, and tell the user once if that takes long."""
        announced = False

        def waiting(seconds: float) -> None:
            nonlocal announced
            self.progress.tick()
            if announced or seconds < _ANNOUNCE_WAIT_SECONDS:
                return
            announced = True
            wanted = placement.needs.count if placement.needs else len(placement.pool)
            self.progress.say(f"{nodeid} is waiting for {counted(wanted, 'GPU')}")

        self._allocation.acquire(placement, waiting)

    def run(self, request: RunRequest, next_test: TestKey | None = None) -> RunResult:
        """Run a test through all its phases. The ranks are kept if they are fit for `next_test`."""
        began = time.time()
        harness_call = request.target.harness_call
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
        failure = result.failure
        if failure and failure.kind.loses_context:
            again = replace(request, example=result.example)
            notes = locate(again, failure, self.run)
            result.amend(failure.noting(*notes))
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
        if not isinstance(self._state, Running) or not self._state.ranks.is_whole:
            return
        ranks = self._state.ranks
        order = self._order(request, debug=not request.target.is_swept)
        last, seed = self._state.runner, self._pool.settings.seed
        runner = PhaseRunner(ranks, request, order, seed, last.children, last.sanitizers)
        runner.order_set_up()
        ranks.log_to(order.folder)  # nothing is read before this, so they need not wait
        self._state = SetUpAhead(ranks=ranks, item=item, request=request, runner=runner)

    def end_series(self) -> None:
        """End the ranks and the lease, after tearing down a test that will now not run."""
        try:
            if ahead := self.ahead:
                ahead.runner.await_set_up()
                ahead.runner.finish()
                teardown = ahead.runner.result.phases.get("teardown")
                if teardown and teardown.failure:
                    self.fail_late(teardown.failure.summary)
        except HarnessError as error:
            self.fail_late(str(error))
        finally:
            self._end_ranks()
        self._release()

    def let_ranks_leave(self) -> Failure | None:
        """End ranks in good order that were kept for a test which has not asked for them."""
        try:
            if isinstance(self._state, Running) and self._state.ranks.is_whole:
                return self._state.runner.leave()
            return None
        except HarnessError as error:
            self.fail_late(str(error))
            return None
        finally:
            self.end_series()

    def fail_late(self, trouble: str) -> None:
        """Fail the run for trouble in ranks whose last test has already been reported."""
        self.has_failed_late = True
        self.progress.say(f"after the last reused test: {trouble}")

    def close(self) -> None:
        """End every process at once."""
        self._end_ranks()
        if self._started_pool is not None:
            self._started_pool.close()
        self._release()

    @property
    def _pool(self) -> Pool:
        """The templates. They start on first use, so a run that isolates nothing pays nothing."""
        if self._started_pool is None:
            self._started_pool = invocation.make_pool(
                self._config,
                environ=self._environ,
                lease_file=self._allocation.lease_file,
                notify=self._notices.append,
                seed=self.seed,
            )
        return self._started_pool

    def _run(self, request: RunRequest, next_test: TestKey | None) -> RunResult:
        is_called = not request.settings.set_up_only
        example = request.example
        if is_called and request.target.is_swept and example is None:
            # Only a sweep pays for the import of Hypothesis.
            from pytest_cudarepro._execution.sweeps.swept_test import SweptTest

            return SweptTest(request, partial(self._set_up, request), self.progress).run(next_test)
        runner = self._set_up(request, debug=True)
        if is_called and runner.result.phases["setup"].passed:
            call_went_well = runner.call()
            if call_went_well and example:
                from pytest_cudarepro._execution.sweeps.trial import pack

                runner.example(pack(example), request.settings.example_timeout)
        runner.finish(next_test)
        return runner.result

    def _set_up(self, request: RunRequest, debug: bool) -> PhaseRunner:
        """A runner that has been through set-up, in the ranks of its series if there are any."""
        ahead = self.ahead
        if ahead and ahead.request is request:
            self._state = Running(ranks=ahead.ranks, runner=ahead.runner)
            ahead.runner.await_set_up()
            return ahead.runner
        self._end_ranks()
        order = self._order(request, debug=debug)
        order.folder.mkdir()
        hosts = self._start_hosts(request, order.folder)
        children, sanitizers = Children(order.folder), None
        if request.spec.own_tools:
            from pytest_cudarepro._execution.own_sanitizers import OwnSanitizers

            sanitizers = OwnSanitizers(order.folder, request.spec.own_tools)

        def tick() -> None:
            self.progress.tick()
            children.tick()
            if sanitizers:
                sanitizers.tick()

        services = ParentServices(
            stdin=partial(pytest_api.real_stdin, self._config),
            tick=tick,
            startup_seconds=self._pool.settings.startup_timeout,
            show=self.progress.relay,
        )
        ranks = RankSet(hosts, services, request.spec)
        runner = PhaseRunner(ranks, request, order, self._pool.settings.seed, children, sanitizers)
        self._state = Running(ranks=ranks, runner=runner)
        has_started = runner.start()
        runner.result.pids = dict(hosts.pids)
        if has_started:
            runner.order_set_up()
            if isinstance(hosts, LocalHost):
                self._fork_for_the_next_test(request, hosts, ranks)
            runner.await_set_up()
        return runner

    def _start_hosts(self, request: RunRequest, folder: Path) -> Hosts:
        launch = partial(self._launch, folder=folder)
        if self.other_hosts and request.spec.hosts > 1:
            return self.other_hosts.start(request, folder, launch)
        return launch(request)

    def _fork_for_the_next_test(self, request: RunRequest, host: LocalHost, ranks: RankSet) -> None:
        """Fork spare ranks while these set up, as the next test will probably want the same."""
        if request.target.has_group:
            ranks.stand_by(_HEAD_START_SECONDS)
        else:
            ranks.stand_by(0)
        if request.spec.reuse:
            self._pool.preforked.restock([])
        else:
            self._pool.preforked.restock([rank.server for rank in host.ranks])

    def _launch(self, request: RunRequest, folder: Path) -> LocalHost:
        wrapped, wrappers = sanitizer.wrap(request, folder)
        stream = None
        if self._config.getoption("capture", None) in ("no", "tee-sys"):
            stream = self.progress.stream
        return launcher.start(self._pool, wrapped, folder, wrappers, stream)

    def _order(self, request: RunRequest, *, debug: bool) -> SetUp:
        target, settings = request.target, request.settings
        name = re.sub(r"\W", "_", target.name, flags=re.ASCII)[:40]
        harness_call = None
        if target.harness_call:
            harness_call = target.harness_call.pickled
        return SetUp(
            test=target.key,
            name=target.name,
            case=target.case,
            pids={},
            folder=self._pool.settings.folder / f"{next(self._numbers)}-{name}",
            timeout=settings.timeout,
            swept=target.is_swept,
            check_leaks=settings.check_leaks,
            post_mortem=debug and settings.post_mortem,
            harness_call=harness_call,
            line=target.line,
            absent_from=target.absent_from,
        )

    def _end_ranks(self) -> None:
        """End the ranks. However the last run ended, its processes are gone after this."""
        state = self._state
        self._state = Idle()
        if not isinstance(state, Idle):
            state.ranks.close()

    def _release(self) -> None:
        if not self.has_survivors:
            self._allocation.release()
