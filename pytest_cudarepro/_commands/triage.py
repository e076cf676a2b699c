"""`cudarepro triage`: name the cause in logs, or in a capture."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from pytest_cudarepro._capture import folder
from pytest_cudarepro._capture import report as capture_report
from pytest_cudarepro._capture.examination import await_a_sign_of_life, examine_capture
from pytest_cudarepro._capture.html import page
from pytest_cudarepro._logs import report
from pytest_cudarepro._logs.cause import triage
from pytest_cudarepro._logs.files import read_logs
from pytest_cudarepro._logs.look_alikes import look_alikes_of
from pytest_cudarepro._util import html
from pytest_cudarepro._util.console import print_json, print_lines
from pytest_cudarepro._util.errors import BadInput

_NO_ERROR_FOUND = 1


def run(options: Namespace) -> int:
    captures = [Path(name) for name in options.files if name != "-" and _is_a_capture(name)]
    if captures:
        logs = [name for name in options.files if Path(name) not in captures]
        return _run_on_a_capture(captures, logs, options)
    if options.html:
        raise BadInput("--html draws a capture, and none was given; see cudarepro capture --help")
    errors = read_logs(options.files or ["-"])
    found = triage(errors)
    document = report.to_json(found, errors)
    document["look_alikes"] = look_alikes_of(options.catalogue, found, errors) if found else []
    if options.json:
        print_json(document)
    else:
        print_lines(
            report.as_text(document, name_files=len(options.files) > 1 or errors.is_a_folder)
        )
    return 0 if found else _NO_ERROR_FOUND


def _is_a_capture(name: str) -> bool:
    return os.path.isdir(name) and bool(folder.host_folders(Path(name)))


def _run_on_a_capture(paths: Sequence[Path], logs: Sequence[str], options: Namespace) -> int:
    await_a_sign_of_life(paths)
    analysis, document = examine_capture(paths, logs, options.catalogue)
    if options.html:
        html.PAGE.write(options.html, page(analysis, document))
    if options.json:
        print_json(document)
    else:
        print_lines([capture_report.headline(document), *capture_report.explanation(document)])
    return 0 if analysis.finding else _NO_ERROR_FOUND
