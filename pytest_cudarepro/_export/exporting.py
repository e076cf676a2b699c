"""`cudarepro export`: run a test, write its script, and see that both end alike."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from pytest_cudarepro._export import script_output
from pytest_cudarepro._export.probe import examine
from pytest_cudarepro._export.script import SCRIPT, script
from pytest_cudarepro._trials.result import TrialResult
from pytest_cudarepro._trials.running import Finished, run_program
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import without_secrets
from pytest_cudarepro._util.text import one_line

_STARTUP_SECONDS = 300


def export(nodeid: str, output: Path) -> None:
    SCRIPT.check(output)
    environ = dict(os.environ)  # Importing the test's module may change it.
    try:
        test, result = examine(nodeid)
        text = script(test, output.parent)
    except BadInput as error:
        raise BadInput(f"cannot export {nodeid}: {error}") from None
    SCRIPT.write(output, text)

    if not result.has_run:
        warn(f"the script was not run, as the test cannot be: {result.reason}")
    elif test.plan.bug and test.plan.bug.hazard:
        warn("the script was not run, as the test cannot be: it has a hazard")
    elif not output.is_file():
        warn(f"the script was not run, as {output} is not a file")
    else:
        seconds = _STARTUP_SECONDS + test.timeout * len(test.cases)
        finished = run_program([sys.executable, str(output)], environ, seconds)
        warn(comparison(result, finished, environ))


def comparison(test: TrialResult, finished: Finished, environ: Mapping[str, str]) -> str:
    """A sentence that says whether the script has ended as the test did.

    A mistake in the script fails too, and must not be taken for the test's failure.
    """
    has_script_failed = finished.exit_code != 0
    if has_script_failed:
        error = without_secrets(script_output.first_error(finished), environ)
        script_does = f"the script fails ({one_line(error, 120)})"
    else:
        script_does = "the script passes"

    if any(test.is_like(result) for result in script_output.results(finished, test.error_type)):
        return f"{script_does}, as the test does"
    if test.outcome == "passed":
        return f"warning: the outcomes differ: {script_does}, but the test passes"
    if not has_script_failed:
        return f"warning: the outcomes differ: {script_does}, but the test fails"
    if test.kind is None:
        return f"{script_does}; the test fails too, but it is not known whether in the same way"
    return f"warning: the outcomes differ: {script_does}, but the test fails in another way"
