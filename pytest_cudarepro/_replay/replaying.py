"""`cudarepro new --capture`: write a short replay of a job's failure, or else a test of the job."""

from __future__ import annotations

import sys
from pathlib import Path

from pytest_cudarepro._capture import folder
from pytest_cudarepro._capture.examination import await_a_sign_of_life, examine_capture
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._replay import of_job, search
from pytest_cudarepro._replay.draft import MOST_LINES, CannotReplay, Draft, source
from pytest_cudarepro._replay.trials import DraftTester
from pytest_cudarepro._util.console import print_lines, warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import printable
from pytest_cudarepro._writing import paths
from pytest_cudarepro._writing.paths import Destination

_NOT_REPRODUCED = 1
_ONLY_QUIET = "It is only quiet, as in a slow step; capture --stall SECONDS ends a hang"


def replay(
    captures: list[Path],
    destination: Destination,
    *,
    logs: list[str],
    budget: float,
    stall: float | None,
) -> int:
    for path in captures:
        if not folder.is_a_capture(path):
            raise BadInput(f"{path} is not a capture; make one with cudarepro capture -o DIR")
    await_a_sign_of_life(captures)
    analysis, triage = examine_capture(captures, logs, None)
    failure = analysis.failure
    if failure is None or failure.kind is Kind.STOPPED:
        reason = f"there is no failure to make a test of: {triage.headline}"
        if analysis.quiet_seconds is not None:
            reason += f". {_ONLY_QUIET}"
        if failure is None:
            raise BadInput(reason)
        warn(f"cudarepro new: {reason}")
        return _NOT_REPRODUCED

    warn(triage.headline)
    try:
        if failure.found_by:
            raise CannotReplay(f"{failure.found_by} has found it in the job's own run")
        found = search.plan(analysis, failure, destination)
        return _try_and_write(found, destination.path(found.what), budget)
    except CannotReplay as reason:
        warn(f"there is no short replay: {reason}")
    if len(analysis.capture.hosts) > 1:
        warn("cudarepro new: the job ran on several hosts, and a test of its command has only one")
        return _NOT_REPRODUCED
    of_job.write_from_capture(analysis, failure, destination, stall=stall)
    return 0


def _try_and_write(found: search.Search, path: Path, seconds: float) -> int:
    progress = sys.stderr  # pytest is about to replace it
    trials = DraftTester(
        found.bug,
        found.run,
        seconds,
        lambda line: print(printable(line), file=progress, flush=True),
    )
    result = trials.run()
    if result.draft:
        _write(path, source(result.draft, found.bug), result.draft)
        control = "its control passed" if result.draft.control else "no control could be derived"
        warn(f"the test was reproduced in {result.runs} runs of {result.runs}, and {control}")
        if result.is_out_of_time:
            warn("the time ran out, and a larger --budget may shrink it further")
        return 0
    untried = source(found.first, found.bug, has_run=False)
    if result.lacks_hardware and untried.count("\n") <= MOST_LINES:
        _write(path, untried, found.first)
        warn(f"the test has not run, as {result.reason}")
        return _NOT_REPRODUCED
    if result.is_out_of_time and not result.lacks_hardware:
        raise CannotReplay(f"{result.reason}; a larger --budget may help")
    raise CannotReplay(result.reason)


def _write(path: Path, text: str, draft: Draft) -> None:
    paths.create(path, text)
    print_lines([str(path)])
    if draft.holds_values:
        warn("the test holds values from the job's data; read it before you share it")
