"""Trying drafts in the plugin's ranks. One pytest session serves all, so torch is imported once."""

from __future__ import annotations

import io
import os
import re
import resource
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import pytest

from pytest_cudarepro._diagnosis.verdicts import Verdict
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._pytest_reports.facts import ReportFacts
from pytest_cudarepro._replay.draft import MOST_LINES, Draft, ReplayedBug, lines_of_calls, source
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import one_line

_OP_SECONDS = 30
_CONFIRMATIONS, _OF_A_HANG = 5, 2
_MOST_CONFIRMED = 3


class _OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class ReplayResult:
    draft: Draft | None
    runs: int = 0
    """How often in a row it has failed as the job did."""
    reason: str = ""
    """Why there is no draft, as a clause."""
    lacks_hardware: bool = False
    is_out_of_time: bool = False


class DraftTester:
    """A pytest plugin. `search` calls `attempt`, and the last draft that holds is the result."""

    def __init__(
        self,
        bug: ReplayedBug,
        search: Callable[[DraftTester], None],
        seconds: float,
        say: Callable[[str], None],
    ) -> None:
        self._bug, self._search, self._say = bug, search, say
        self._deadline = time.monotonic() + seconds
        self._files: dict[str, Path] = {}
        self._held: list[Draft] = []
        self._tried: dict[Draft, bool] = {}
        self._reports: list[pytest.TestReport] = []
        self._result = ReplayResult(None)
        self._error: Exception | None = BadInput("pytest did not start")

    def run(self) -> ReplayResult:
        output = io.StringIO()
        variables = {
            "PYTEST_ADDOPTS": "",
            "PYTEST_PLUGINS": "",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(patch.dict(os.environ, variables))
            stack.enter_context(redirect_stdout(output))
            stack.enter_context(redirect_stderr(output))
            cores = resource.getrlimit(resource.RLIMIT_CORE)
            resource.setrlimit(resource.RLIMIT_CORE, (0, cores[1]))
            stack.callback(resource.setrlimit, resource.RLIMIT_CORE, cores)
            (self._folder / "pytest.ini").write_text(
                f"[pytest]\ncudarepro_timeout = {_OP_SECONDS}\n"
            )
            options = [
                "-ppytest_cudarepro.plugin",
                "-pno:cacheprovider",
                "--tb=line",
                "--share-gpus",
            ]
            options.append(f"--basetemp={self._folder / 'temp'}")
            if pytest.main([*options, str(self._folder)], [self]) == pytest.ExitCode.INTERRUPTED:
                raise KeyboardInterrupt
        if isinstance(self._error, BadInput):
            raise BadInput(f"{self._error}: {one_line(output.getvalue()[-400:], 400)}")
        if self._error:
            raise self._error
        return self._result

    def attempt(self, draft: Draft, *, needs_control: bool = False) -> bool:
        """Whether it fails as the job did. A control that fails is dropped, unless it is needed."""
        if draft not in self._tried:
            if self._tried and (time.monotonic() > self._deadline or self._result.lacks_hardware):
                raise _OutOfTime
            trouble = self._trouble_of(draft)
            has_control = not trouble and bool(draft.control) and self._control_passes(draft)
            if needs_control and not (trouble or has_control):
                trouble = "fails, but so does its control"
            self._say(
                f"trial {len(self._tried) + 1}: {one_line(draft.shrunk, 120)}:"
                f" {trouble or 'fails alike'}"
            )
            self._tried[draft] = not trouble
            if trouble and not self._held:
                self._result = replace(self._result, reason=f"the replay {trouble}")
            self._held += [] if trouble else [draft if has_control else replace(draft, control=())]
        return self._tried[draft]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._session, self._error = session, None
        try:
            try:
                self._search(self)
            except _OutOfTime:
                self._result = replace(self._result, is_out_of_time=True)
            self._confirm()
        except Exception as error:  # pytest would make it an internal error of its own
            self._error = error
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def _confirm(self) -> None:
        """A crash that rests on a race, or on what memory holds, may not come every time."""
        runs = _OF_A_HANG if self._bug.kind is Kind.HANG else _CONFIRMATIONS
        short = [
            fitting[0]
            for each in reversed(self._held)
            if (fitting := list(filter(self._is_short, [each, replace(each, control=())])))
        ]
        if self._held:
            reason = f"the replay fails alike, but could not be shrunk to {MOST_LINES} lines"
            self._result = replace(self._result, reason=reason)
        for draft in short[:_MOST_CONFIRMED]:
            self._say(f"confirming: {one_line(draft.shrunk, 120)}")
            if not any(self._trouble_of(draft) for _ in range(runs - 1)):
                self._result = replace(self._result, draft=draft, runs=runs)
                return
            self._result = replace(self._result, reason="the replay fails alike only at times")

    def _is_short(self, draft: Draft) -> bool:
        return source(draft, self._bug).count("\n") <= MOST_LINES

    def _trouble_of(self, draft: Draft) -> str | None:
        text = source(draft, self._bug)
        file = self._run(text, "test_replay")
        facts = (
            ReportFacts.of(self._reports[-1])
            if self._reports
            else ReportFacts(reason="it is no valid test")
        )
        if facts.verdict == Verdict.NOT_RUN.value:
            self._result = replace(self._result, lacks_hardware=True)
            return f"cannot run here ({one_line(facts.reason or '')})"
        if facts.verdict == Verdict.NOT_REPRODUCED.value:
            return "passes"
        if facts.verdict != Verdict.REPRODUCED.value:
            return f"fails in another way ({one_line(facts.reason or '', 160)})"
        # A timeout alone does not prove the same hang, and building a tensor can crash too.
        told = "\n".join(
            f"{getattr(each, 'wasxfail', '')}{each.longreprtext}" for each in self._reports
        )
        seen = [re.search(rf"{file}:{line}\b", told) for line in lines_of_calls(draft, text)]
        is_there = all(seen) if self._bug.kind is Kind.HANG else any(seen)
        return None if is_there or self._bug.kind.loses_context else "fails at another line"

    def _control_passes(self, draft: Draft) -> bool:
        self._run(source(draft, self._bug), f"test_{draft.control_name}")
        return bool(self._reports) and all(each.passed for each in self._reports)

    def _run(self, text: str, test: str) -> str:
        path = self._files.get(text) or self._folder / f"test_trial{len(self._files)}.py"
        if text not in self._files:
            path.write_text(text, encoding="utf-8")
            self._files[text] = path
        self._reports = []
        for item in self._session.perform_collect([str(path)]):
            if item.name == test:
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        return path.name
