"""`cudarepro new --capture`: write a test that replays the failure of a captured job."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from pathlib import Path

from pytest_cudarepro._capture import folder
from pytest_cudarepro._capture.examination import await_a_sign_of_life, examine_capture
from pytest_cudarepro._replay import search
from pytest_cudarepro._replay.draft import MOST_LINES, CannotReplay, Draft, source
from pytest_cudarepro._replay.trials import DraftTester
from pytest_cudarepro._util.console import print_lines, warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import without_credentials
from pytest_cudarepro._util.text import printable
from pytest_cudarepro._writing import addresses, paths

_NOT_REPRODUCED = 1


def replay(
    captures: list[Path],
    *,
    logs: list[str],
    url: str,
    name: str,
    catalogue: Path | None,
    budget: float,
) -> int:
    if not 0 < budget < math.inf:
        raise BadInput(f"--budget {budget:g}: expected a positive number of seconds")
    for path in captures:
        if not folder.is_a_capture(path):
            raise BadInput(f"{path} is not a capture; make one with cudarepro capture -o DIR")
    await_a_sign_of_life(captures)
    analysis, triage = examine_capture(captures, logs, catalogue)
    if analysis.failure is None:
        reason = triage.headline
        if analysis.quiet_seconds is not None:
            reason += ". It is only quiet, as in a slow step; capture --stall SECONDS ends a hang"
        raise BadInput(f"there is nothing to replay: {reason}")
    warn(triage.headline)
    address = addresses.github_address(url)
    url = address.url if address else without_credentials(url.strip())
    try:
        found = search.plan(analysis, analysis.failure, url)
        what = addresses.slug(name) or found.what
        path = paths.free_path(catalogue or Path("repros"), address, what)
        if not url:
            found = replace(found, bug=replace(found.bug, url=what))
        return _try_and_write(found, path, budget)
    except CannotReplay as reason:
        warn(f"cudarepro new: could not make a test that reproduces it: {reason}")
        return _NOT_REPRODUCED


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
