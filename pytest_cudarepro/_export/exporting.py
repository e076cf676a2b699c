"""`cudarepro export`: run a test, write its script, and see that both end alike."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._export.probe import Probe, examine
from pytest_cudarepro._export.script import SCRIPT, script
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import without_secrets
from pytest_cudarepro._util.text import one_line

_STARTUP_SECONDS = 300
_ERROR = re.compile(
    r"(?m)\b\w*(?:Error|Exception)(?:: .*|$)|Fatal Python error.*|^Timeout.*|^it did not end"
)
_OF_A_BROKEN_SCRIPT = (
    "NameError",
    "ImportError",
    "ModuleNotFoundError",
    "SyntaxError",
    "TypeError",
    "AttributeError",
    "KeyError",
)


def export(nodeid: str, output: Path) -> None:
    SCRIPT.check(output)
    environ = dict(os.environ)  # before the test's module changes it
    try:
        test, probe = examine(nodeid)
        text = script(test, output.parent)
    except BadInput as error:
        raise BadInput(f"cannot export {nodeid}: {error}") from None
    SCRIPT.write(output, text)
    if probe.not_run or (test.plan.bug and test.plan.bug.hazard):
        warn(f"the script was not run, as the test cannot be: {probe.not_run or 'it has a hazard'}")
        return
    if not output.is_file():
        warn(f"the script was not run, as {output} is not a file")
        return
    seconds = _STARTUP_SECONDS + test.timeout * len(test.cases)
    printed = _output_if_failed(output, environ, seconds)
    first = _ERROR.search(printed or "")
    how = one_line(without_secrets(first[0], environ), 120) if first else "a rank has ended early"
    script_does = "passes" if printed is None else f"fails ({how})"
    if (printed is not None and _fails_alike(probe, printed)) or (
        printed is None and not probe.failed
    ):
        warn(f"the script {script_does}, as the test does")
    else:
        test_does = (
            f"fails{' in another way' * (printed is not None)}" if probe.failed else "passes"
        )
        warn(f"warning: the outcomes differ: the script {script_does}, but the test {test_does}")


def _fails_alike(probe: Probe, printed: str) -> bool:
    """The script's own mistake fails too, and must not be taken for the test's failure."""
    raised = re.search(r"^exception.* \((\w+), message", probe.facts.symptom or "")
    signs = {"wrong-result": "AssertionError|Failed", "hang": "Timeout|did not end"}
    if sign := raised[1] if raised else signs.get(probe.facts.kind or ""):
        return bool(re.search(sign, printed))
    return probe.failed and not any(
        e in printed and e not in probe.text for e in _OF_A_BROKEN_SCRIPT
    )


def _output_if_failed(path: Path, environ: dict[str, str], seconds: float) -> str | None:
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, path],
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "it did not end"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(max(log.tell() - (1 << 20), 0))
        return log.read().decode(errors="replace") if process.returncode else None
