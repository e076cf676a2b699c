"""One run of one test in a crew: set-up, call and teardown, each diagnosed as it ends."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_cudarepro._diagnosis import sanitizer_log
from pytest_cudarepro._diagnosis.failure import Failure, diagnose
from pytest_cudarepro._isolation.crew import GRACE_SECONDS, Crew
from pytest_cudarepro._isolation.messages import Call, Example, Leave, SetUp, TearDown, TestKey
from pytest_cudarepro._isolation.outcome import Step
from pytest_cudarepro._kinds import Kind
from pytest_cudarepro._pytest_api import Phase

# For tearing down when the test has used up its time, or has lost a rank.
_CLEANUP_SECONDS = 10.0


@dataclass(frozen=True)
class PhaseResult:
    step: Step = field(default_factory=lambda: Step(()))
    failure: Failure | None = None
    error: str | None = None
    """Trouble that is not the test's own."""
    skip: str | None = None
    start: float = field(default_factory=time.time)
    stop: float = field(default_factory=time.time)

    @property
    def passed(self) -> bool:
        return self.step.went_well and not (self.failure or self.error or self.skip)


@dataclass
class Result:
    ranks: int = 1
    phases: dict[Phase, PhaseResult] = field(default_factory=dict)
    output: list[tuple[str, str]] = field(default_factory=list)
    boundary: str | None = None
    example: dict[str, object] | None = None
    """A sweep's failing example, else the last that passed."""
    statistics: str | None = None
    failed_to_start: bool = False
    """A rank died or hung while it imported, before any test was named to it."""

    @property
    def failure(self) -> Failure | None:
        return next((phase.failure for phase in self.phases.values() if phase.failure), None)

    def amend(self, failure: Failure) -> None:
        """Put this in the place of the first failure."""
        when = next(when for when, phase in self.phases.items() if phase.failure)
        self.phases[when] = replace(self.phases[when], failure=failure)


class Attempt:
    def __init__(
        self, crew: Crew, order: SetUp, test_file: Path, sanitizer_logs: list[Path]
    ) -> None:
        self.crew = crew
        self.result = Result(len(crew.ranks))
        self._order = order
        self._test_file = test_file
        self._sanitizer_logs = sanitizer_logs
        self._seconds_left = order.timeout

    def start(self, seconds: float) -> bool:
        began = time.time()
        step = self.crew.wait_until_ready(seconds)
        self.result.failed_to_start = not step.went_well
        return step.went_well or self._record("setup", step, began)

    def order_set_up(self, *, rendezvous: bool) -> None:
        self.crew.order_set_up(self._order, rendezvous=rendezvous)

    def await_set_up(self) -> None:
        began = time.time()
        self._record("setup", self.crew.gather(self._order.timeout), began)

    def call(self) -> bool:
        """In a sweep, this returns as soon as the ranks wait for examples."""
        began = time.time()
        return self._record("call", self._step(Call()), began)

    def example(self, pickled: bytes | None, seconds: float, grace: float = GRACE_SECONDS) -> Step:
        began = self.result.phases["call"].start
        step = self.crew.step(Example(pickled), seconds, grace)
        self._record("call", step, began)
        self._seconds_left = self._order.timeout
        return step

    def finish(self, next_test: TestKey | None = None) -> None:
        """Tear down. The crew is closed unless it is fit for `next_test`."""
        phases = self.result.phases
        intact = self.crew.is_whole
        if not (intact and self._left_no_trace):
            next_test = None
        self._seconds_left = max(
            self._seconds_left if intact else 0, min(_CLEANUP_SECONDS, self._order.timeout)
        )
        began = time.time()
        try:
            if phases["setup"].step.reports:
                self._record("teardown", self._step(TearDown(next_test)), began)
                if next_test is None or not self._left_no_trace:
                    next_test = None
                    self._leave(began)
            self._fold_echoes(intact)
            self._apply_sanitizer()
        except BaseException:
            next_test = None
            raise
        finally:
            if next_test is None:
                self.crew.close()
            self.collect_output()

    @property
    def _left_no_trace(self) -> bool:
        return not self.result.failure and not any(
            # Ranks that went on past a peer's skip may be a collective ahead of it.
            each.failed or each.xfailed or each.spent or each.skipped != reports[0].skipped
            for reports in (phase.step.reports for phase in self.result.phases.values())
            for each in reports
        )

    def collect_output(self) -> None:
        self.result.output = []
        for rank in self.crew.ranks:
            for name in ("stdout", "stderr"):
                rank.outputs[name].close()
                label = f" (rank {rank.index})" if len(self.crew.ranks) > 1 else ""
                if rank.outputs[name].size and not self.crew.streams:
                    self.result.output.append(
                        (f"Captured {name} call{label}", rank.outputs[name].excerpt())
                    )

    def _step(self, order: object) -> Step:
        step = self.crew.step(order, self._seconds_left)
        return (
            step
            if step.timed_out_after is None
            else replace(step, timed_out_after=self._order.timeout)
        )

    def _record(self, when: Phase, step: Step, began: float) -> bool:
        failure = None if step.went_well else diagnose(step, self._test_file)
        self.result.phases[when] = result = PhaseResult(step, failure, start=began)
        if step.reports:
            self._seconds_left -= result.stop - began
        return result.passed

    def _leave(self, began: float) -> None:
        step = self.crew.step(Leave(), max(self._seconds_left, _CLEANUP_SECONDS))
        teardown = self.result.phases["teardown"]
        failure = None if step.went_well else diagnose(step, self._test_file)
        # After a failed teardown, only the error of a fixture that was still kept is news.
        if failure is None or (teardown.failure and not step.reports):
            return
        if teardown.failure:
            failure = teardown.failure.outweighing(failure)
        self.result.phases["teardown"] = PhaseResult(teardown.step, failure, start=began)

    def _fold_echoes(self, intact: bool) -> None:
        """Trouble in teardown that merely follows from an earlier failure or a lost rank."""
        teardown = self.result.phases.get("teardown")
        if teardown is None or teardown.failure is None:
            return
        first, later = self.result.failure, teardown.failure
        its_own = later.kind in (Kind.EXCEPTION, Kind.WRONG_RESULT, Kind.CRASH)
        if not its_own and (first is not later or not intact):
            self.result.phases["teardown"] = PhaseResult(start=teardown.start)
            if first and first is not later:
                self.result.amend(
                    replace(first, echoes=(*first.echoes, f"in teardown, {later.summary}"))
                )

    def _apply_sanitizer(self) -> None:
        phases = self.result.phases
        logs = list(enumerate(map(sanitizer_log.read, self._sanitizer_logs)))
        when: Phase = "call" if "call" in phases else "setup"
        lines = [f"rank {rank}: {finding}" for rank, log in logs for finding in log.findings]
        unchecked = [
            f"compute-sanitizer did not check rank {rank}: {log.unchecked}"
            for rank, log in logs
            if log.unchecked
        ]
        if lines:
            rank, log = next((rank, log) for rank, log in logs if log.findings)
            first = log.findings[0]
            text = "\n".join(finding.text for _, log in logs for finding in log.findings)
            found = Failure(
                Kind.SANITIZER_FINDING, rank, first.kind, first.source, str(first), text
            )
            found = found.noting(
                "findings:",
                *(f"  {line}" for line in lines[:50]),
                f"log: {self._sanitizer_logs[rank]}",
            )
            if earlier := phases[when].failure:
                found = found.outweighing(earlier)
            phases[when] = replace(phases[when], failure=found)
        elif unchecked and phases[when].passed:
            phases[when] = replace(phases[when], error="\n".join(unchecked))
        elif unchecked and (failure := phases[when].failure):
            phases[when] = replace(phases[when], failure=failure.noting(*unchecked))
        teardown = phases.get("teardown")
        # The tool's own exit code says the same again.
        if (
            (lines or unchecked)
            and teardown
            and teardown.failure
            and teardown.failure.detail.startswith("exit code")
        ):
            phases["teardown"] = replace(teardown, failure=None)
