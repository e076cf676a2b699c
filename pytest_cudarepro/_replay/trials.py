"""Trying drafts in the plugin's ranks. One pytest session serves all, so torch is imported once."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from pytest_cudarepro._diagnosis.verdicts import Verdict
from pytest_cudarepro._replay.draft import MOST_LINES, Draft, ReplayedBug, lines_of_calls, source
from pytest_cudarepro._trials.observer import TrialObserver
from pytest_cudarepro._trials.result import TrialResult
from pytest_cudarepro._trials.running import Finished, run_pytest_here
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import one_line

_OP_SECONDS = 30
_RUNS_TO_CONFIRM = 5
_MOST_DRAFTS_TO_CONFIRM = 3
_WITHOUT_THE_USERS_PLUGINS = {
    "PYTEST_ADDOPTS": "",
    "PYTEST_PLUGINS": "",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}


class _StopSearching(Exception):
    """The time has run out, or no draft can run on this machine."""


@dataclass(frozen=True, kw_only=True)
class ReplayResult:
    """What has come of all the drafts that were tried."""

    draft: Draft | None = None
    runs: int = 0
    """How often in a row it has failed as the job did."""
    reason: str = ""
    """Why there is no draft, as a clause."""
    lacks_hardware: bool = False
    is_out_of_time: bool = False


class DraftTester:
    """A pytest plugin that runs drafts of a replay, in place of pytest's own loop over tests.

    `run` starts a session, in which `search` is called once. It offers ever smaller drafts to
    `attempt`, until it has no more or the time runs out. The last draft that has failed as the
    job did, and is short enough, is then run several more times, and is the result if it always
    fails so. Otherwise the drafts before it get their turn.
    """

    def __init__(
        self,
        bug: ReplayedBug,
        search: Callable[[DraftTester], None],
        seconds: float,
        say: Callable[[str], None],
    ) -> None:
        self._bug = bug
        self._search = search
        self._say = say
        self._deadline = time.monotonic() + seconds
        self._expected = TrialResult(outcome="failed", verdict=Verdict.REPRODUCED, kind=bug.kind)
        self._observer = TrialObserver()
        self._session: pytest.Session | None = None
        self._file_of_source: dict[str, Path] = {}
        self._fails_alike: dict[Draft, bool] = {}
        self._accepted: list[Draft] = []
        self._result = ReplayResult()
        self._error: Exception | None = None

    def run(self) -> ReplayResult:
        finished = self._run_session()
        if finished.exit_code == pytest.ExitCode.INTERRUPTED:
            raise KeyboardInterrupt
        if self._session is None:
            self._error = BadInput("pytest did not start")
        if isinstance(self._error, BadInput):
            raise BadInput(f"{self._error}: {one_line(finished.output[-400:], 400)}")
        if self._error:
            raise self._error
        return self._result

    def attempt(self, draft: Draft, *, needs_control: bool = False) -> bool:
        """Whether it fails as the job did. A control that fails is dropped, unless it is needed."""
        if draft in self._fails_alike:
            return self._fails_alike[draft]
        # The first draft is tried however short the time is.
        is_late = time.monotonic() > self._deadline
        if self._fails_alike and (is_late or self._result.lacks_hardware):
            raise _StopSearching

        difference = self._difference_from_the_job(draft)
        if difference is None:
            if draft.control and self._control_passes(draft):
                self._accepted.append(draft)
            elif needs_control:
                difference = "fails, but so does its control"
            else:
                self._accepted.append(replace(draft, control=()))
        if difference and not self._accepted:
            self._result = replace(self._result, reason=f"the replay {difference}")

        self._fails_alike[draft] = difference is None
        title = f"trial {len(self._fails_alike)}: {one_line(draft.shrunk, 120)}"
        if difference:
            self._say(f"{title}: {difference}")
            return False
        self._say(f"{title}: fails alike")
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._session = session
        try:
            self._search_until_stopped()
            self._confirm()
        except Exception as error:  # pytest would make it an internal error of its own.
            self._error = error
        return True

    def _run_session(self) -> Finished:
        with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
            for variable, value in _WITHOUT_THE_USERS_PLUGINS.items():
                patch.setenv(variable, value)
            self._folder = folder = Path(name)
            (folder / "pytest.ini").write_text(f"[pytest]\ncudarepro_timeout = {_OP_SECONDS}\n")
            arguments = [
                "-ppytest_cudarepro.plugin",
                "-pno:cacheprovider",
                "--tb=line",
                "--share-gpus",
                f"--basetemp={folder / 'temp'}",
                str(folder),
            ]
            return run_pytest_here(arguments, [self, self._observer])

    def _search_until_stopped(self) -> None:
        try:
            self._search(self)
        except _StopSearching:
            self._result = replace(self._result, is_out_of_time=True)

    def _confirm(self) -> None:
        """Run the best drafts again, as a crash that rests on a race may not come every time."""
        if not self._accepted:
            return
        reason = f"the replay fails alike, but could not be shrunk to {MOST_LINES} lines"
        for draft in self._short_drafts()[:_MOST_DRAFTS_TO_CONFIRM]:
            self._say(f"confirming: {one_line(draft.shrunk, 120)}")
            # Its first run was the one that had it accepted.
            if not any(self._difference_from_the_job(draft) for _ in range(_RUNS_TO_CONFIRM - 1)):
                self._result = replace(self._result, draft=draft, runs=_RUNS_TO_CONFIRM)
                return
            reason = "the replay fails alike only at times"
        self._result = replace(self._result, reason=reason)

    def _short_drafts(self) -> list[Draft]:
        """The accepted drafts that fit into a repro, if need be without their control.

        The latest comes first, as it is the smallest.
        """
        short = []
        for draft in reversed(self._accepted):
            for candidate in (draft, replace(draft, control=())):
                if source(candidate, self._bug).count("\n") <= MOST_LINES:
                    short.append(candidate)
                    break
        return short

    def _difference_from_the_job(self, draft: Draft) -> str | None:
        """Run the draft, and say in a clause what it does, unless it fails as the job did."""
        text = source(draft, self._bug)
        path = self._file_of(text)
        result = self._run_test(path, "test_replay")
        if result.outcome == "skipped":
            self._result = replace(self._result, lacks_hardware=True)
            return f"cannot run here ({one_line(result.reason)})"
        if result.outcome == "passed":
            return "passes"
        if not result.is_like(self._expected):
            return f"fails in another way ({one_line(result.reason, 160)})"
        # Building a tensor can fail in the same way.
        calls = [f"{path.name}:{line}" for line in lines_of_calls(draft, text)]
        if not result.is_at(calls):
            return "fails at another line"
        return None

    def _control_passes(self, draft: Draft) -> bool:
        path = self._file_of(source(draft, self._bug))
        return self._run_test(path, f"test_{draft.control_name}").outcome == "passed"

    def _file_of(self, text: str) -> Path:
        if text not in self._file_of_source:
            path = self._folder / f"test_trial{len(self._file_of_source)}.py"
            path.write_text(text, encoding="utf-8")
            self._file_of_source[text] = path
        return self._file_of_source[text]

    def _run_test(self, path: Path, name: str) -> TrialResult:
        assert self._session is not None
        self._observer.reset()
        for item in self._session.perform_collect([str(path)]):
            if item.name == name:
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        if self._observer.result is None:
            return TrialResult(outcome="unknown", reason="it is no valid test")
        return self._observer.result
