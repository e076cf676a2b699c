"""Judging, in the parent, what the plugin's own sanitizers write in one set of ranks."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from pathlib import Path

from pytest_cudarepro._compat.pytest_api import Phase
from pytest_cudarepro._execution.result import RunResult
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.sanitizers import OwnTools
from pytest_cudarepro._findings import failures
from pytest_cudarepro._findings.judge import Judge
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.sanitizers import asked
from pytest_cudarepro._util.unpatched import time

_LOOK_SECONDS = 0.1


class OwnSanitizers:
    """The judge of the ranks and of all processes below them, for as long as those ranks live.

    A rank never learns of a finding, so it leaves no peer in a collective. The parent calls `tick`
    while it waits, `explain` at the end of each step, and `finish` at the end of each test.
    """

    def __init__(self, folder_of_ranks: Path, tools: OwnTools) -> None:
        self._folder_of_ranks = folder_of_ranks
        self._folder = folder_of_ranks / names.OF_A_TEST
        self._tools = tools.tools
        self._judge = Judge([self._folder])
        self._looked_at = time.monotonic()
        self._own_fault: str | None = None
        self._explained = self._warned = 0
        """How many of the judge's findings have been told of, as failures and as warnings."""
        self._counted: Counter[str] = Counter()

    def tick(self) -> None:
        if time.monotonic() - self._looked_at > _LOOK_SECONDS:
            self._look()

    def explain(self, failure: Failure | None) -> Failure | None:
        """The step's failure, in the light of what has been found since the last step."""
        self._look()
        new = self._judge.findings[self._explained :]
        self._explained += len(new)
        found = failures.of_findings(new)
        if found is None:
            return failure
        return failures.together(found, failure)

    def finish(self, result: RunResult, *, are_ranks_gone: bool) -> None:
        if are_ranks_gone:
            self._take_in_the_rest(result)
        verdict = self._judge.verdict(is_final=are_ranks_gone)
        counts = Counter(verdict.counts)
        result.checked = {**dict.fromkeys(self._tools, 0), **(counts - self._counted)}
        self._counted = counts
        result.warnings = failures.warnings_of(verdict.findings[self._warned :])
        self._warned = len(verdict.findings)

        faults = verdict.faults or [self._own_fault or "the reason could not be written down"]
        if not (verdict.faults or self._own_fault or asked.has_a_fault(self._folder)):
            return
        error = f"the sanitizers have stopped early, so the test was not checked: {faults[0]}"
        if result.failure:
            result.amend(result.failure.noting(error))
        else:
            result.phases["setup"] = replace(result.phases["setup"], error=error)
            result.phases.pop("call", None)

    def _take_in_the_rest(self, result: RunResult) -> None:
        """The ledgers of other hosts come only now. Their findings are counted as the call's."""
        try:
            texts = [path.read_text() for path in self._folder_of_ranks.glob("rank*.ledgers")]
            self._judge.take_from_other_hosts(texts)
        except Exception as error:
            self._own_fault = repr(error)
        when: Phase = "call" if "call" in result.phases else "setup"
        phase = result.phases[when]
        result.phases[when] = replace(phase, failure=self.explain(phase.failure))

    def _look(self) -> None:
        try:
            self._judge.look()
            self._judge.remove_finished_ledgers(of_ranks_too=True)
        except Exception as error:  # it must not end the run, and must not pass for silence
            self._own_fault = repr(error)
        self._looked_at = time.monotonic()
