"""`cudarepro triage`: name the cause in logs, in the flight recorder's dumps, or in a capture."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from pytest_cudarepro._capture import folder
from pytest_cudarepro._explain import page
from pytest_cudarepro._explain.triage import Triage
from pytest_cudarepro._logs import triaging
from pytest_cudarepro._logs.cause import find_cause
from pytest_cudarepro._logs.files import read_logs
from pytest_cudarepro._util.console import print_json, print_lines
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.pages import PAGE

_NO_CAUSE_FOUND = 1


def run(options: Namespace) -> int:
    captures = [Path(name) for name in options.files if name != "-" and folder.is_a_capture(name)]
    logs = [name for name in options.files if Path(name) not in captures]
    if captures:
        from pytest_cudarepro._capture.examination import await_a_sign_of_life, examine_capture

        await_a_sign_of_life(captures)
        _, triage = examine_capture(captures, logs, options.catalogue)
    else:
        triage = _of_logs(logs, options.catalogue)
    if options.html and triage.capture is None:
        raise BadInput(
            "--html draws a capture or the flight recorder's dumps, and neither was given; see"
            " cudarepro capture --help"
        )
    if options.html:
        PAGE.write(options.html, page.as_html(triage))
    if options.json:
        print_json(triage.as_json())
    else:
        print_lines(triage.as_text())
    if triage.failure is None:
        return _NO_CAUSE_FOUND
    return 0


def _of_logs(names: list[str], catalogue: Path | None) -> Triage:
    errors = read_logs(names or ["-"])
    errors.is_of_many_files = len(names) > 1
    if errors.dumps:
        from pytest_cudarepro._dumps import report

        return report.triage(errors, catalogue)
    return triaging.triage(find_cause(errors), errors, catalogue)
