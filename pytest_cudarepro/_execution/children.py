"""Watching, from the parent, the processes that one set of ranks starts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_cudarepro._diagnosis.echoes import echo_in
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._isolation.parent.outcome import Step
from pytest_cudarepro._util.unpatched import os, time

if TYPE_CHECKING:  # a run whose tests start no process does without these
    from pytest_cudarepro._capture.folder import Capture
    from pytest_cudarepro._capture.run.census import Census

_LOOK_SECONDS = 0.2
_LAST_WORDS_SECONDS = 1.0
"""A server's connections close as its error unwinds, some time before it can note that error."""
_FAILED_JOB = "JobFailed: "


class Children:
    """The processes below one set of ranks, which record themselves in one folder.

    `tick` keeps that folder small while the parent waits. When a step goes wrong, `take_evidence`
    comes before any rank is ended, and `explain` then adds what the processes tell.
    """

    def __init__(self, folder_of_ranks: Path) -> None:
        self._folder = folder_of_ranks / names.OF_A_TEST
        self._looked_at = time.monotonic()
        self._evidence: Capture | None = None

    def tick(self) -> None:
        if time.monotonic() - self._looked_at > _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            if self._are_there_any():
                self._census.look()

    def take_evidence(self, test_file: Path, since: float, *, with_stacks: bool) -> None:
        """`since` is when the test began."""
        self._evidence = None
        if not self._are_there_any():
            return
        from pytest_cudarepro._capture import below_a_test
        from pytest_cudarepro._capture.recording import Host
        from pytest_cudarepro._capture.records import Job, State, Termination
        from pytest_cudarepro._capture.run.stopping import take_stacks

        self._census.look()
        now = time.time()
        state = State(at=now, cut=Termination(now, 0, 0), gone=dict(self._census.gone))
        host = Host(self._folder, Job(), state, test_file)
        if with_stacks:
            take_stacks(self._folder, self._census.alive)
        self._evidence = below_a_test.read(self._folder, host, since)

    def explain(
        self, failure: Failure, step: Step, pids: Mapping[int, int], test_file: Path, since: float
    ) -> Failure:
        if self._evidence is None:
            return failure
        try:
            return self._explain(failure, step, pids, test_file, since)
        except Exception as error:  # the test has failed all the same
            return failure.noting(
                f"What the test's processes have recorded is unreadable: {error!r}"
            )
        finally:
            self._evidence = None

    def _explain(
        self, failure: Failure, step: Step, pids: Mapping[int, int], test_file: Path, since: float
    ) -> Failure:
        from pytest_cudarepro._capture import below_a_test
        from pytest_cudarepro._capture.run.stopping import stop_submitted_jobs

        if _FAILED_JOB in failure.text and failure.rank is not None and failure.rank in pids:
            host = below_a_test.last_failed_job(self._folder, pids[failure.rank], test_file)
            if host and (cause := below_a_test.failure_of_job(self._folder, host)):
                return _in_place_of(cause, failure)
        states = {outcome.rank: outcome.state for outcome in step.ranks if outcome.state}
        test = below_a_test.TestRanks(
            states=states, pids=pids, timed_out_after=step.timed_out_after
        )
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        while True:
            assert self._evidence is not None
            cause = below_a_test.explain(failure, self._evidence, test)
            if step.timed_out_after is not None:
                return cause.noting(*stop_submitted_jobs(self._evidence.recordings))
            is_unexplained = cause.number == failure.rank and echo_in(failure) is not None
            may_yet_tell = any(
                one.ended_at is None and not one.is_a_test for one in self._evidence.recordings
            )
            if not (is_unexplained and may_yet_tell) or time.monotonic() > deadline:
                return cause
            time.sleep(0.1)
            self.take_evidence(test_file, since, with_stacks=False)

    @cached_property
    def _census(self) -> Census:
        from pytest_cudarepro._capture.run.census import Census

        return Census(self._folder)

    def _are_there_any(self) -> bool:
        try:
            return not {names.OWNER, names.SANITIZERS}.issuperset(os.listdir(self._folder))
        except OSError:
            return False


def _in_place_of(cause: Failure, failed_job: Failure) -> Failure:
    """The fixture's error has only repeated the cause, and its traceback shows the test's line."""
    location = failed_job.location
    if location and cause.rank is not None:  # a rank has never been at that line
        location = location.rpartition(":")[0]
    return replace(
        cause,
        location=cause.location or location,
        report=failed_job.report,
        others=(*cause.others, *failed_job.others),
    )
