"""`cudarepro triage`: name the cause in logs, or in a capture."""

from __future__ import annotations

import os
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from pytest_cudarepro._capture import folder
from pytest_cudarepro._capture import report as capture_report
from pytest_cudarepro._capture.inquiry import QUIET_SECONDS, Inquiry, investigate, quiet_seconds
from pytest_cudarepro._capture.picture import page
from pytest_cudarepro._commands.console import print_json, print_lines, warn
from pytest_cudarepro._triage import folders, report
from pytest_cudarepro._triage.cause import Triage, triage
from pytest_cudarepro._triage.errors import LogErrors
from pytest_cudarepro._triage.scan import Log, NotText
from pytest_cudarepro._util import html
from pytest_cudarepro._util.errors import BadInput

_NO_ERROR_FOUND = 1
_MOST_WARNINGS = 10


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
    document["look_alikes"] = _look_alikes(options, found, errors) if found else []
    if options.json:
        print_json(document)
    else:
        print_lines(
            report.as_text(document, name_files=len(options.files) > 1 or errors.is_a_folder)
        )
    return 0 if found else _NO_ERROR_FOUND


def examine_capture(
    paths: Sequence[Path], logs: Sequence[str], options: Namespace
) -> tuple[Inquiry, dict[str, Any]]:
    """What is known of it, and its report as JSON."""
    capture = folder.read(paths)
    own = [str(path) for host in capture.hosts for path in host.logs]
    errors = _Shelf().read(own)
    errors.merge(read_logs(logs))
    inquiry = investigate(capture, errors)
    document = capture_report.to_json(inquiry, errors)
    found = capture_report.as_triage(inquiry, errors)
    document["look_alikes"] = _look_alikes(options, found, errors) if found else []
    return inquiry, document


def await_a_sign_of_life(paths: Sequence[Path]) -> None:
    """A running job is watched until it goes on, or has been quiet for long enough to hang."""
    before, deadline = -1.0, time.monotonic() + QUIET_SECONDS + 2
    # What a host last saved may be from a pause that has ended since.
    stale = {(host.folder, host.state.at) for host in folder.read_hosts(paths).hosts}
    while time.monotonic() < deadline:
        capture = folder.read_hosts(paths)
        if any(host.is_live and (host.folder, host.state.at) in stale for host in capture.hosts):
            time.sleep(0.1)
            continue
        quiet = quiet_seconds(capture)
        if not (any(host.is_live for host in capture.hosts) and before <= quiet < QUIET_SECONDS):
            return
        if quiet == 0:  # it has no group yet
            return
        before = quiet
        time.sleep(0.2)


def _is_a_capture(name: str) -> bool:
    return os.path.isdir(name) and bool(folder.host_folders(Path(name)))


def _run_on_a_capture(paths: Sequence[Path], logs: Sequence[str], options: Namespace) -> int:
    await_a_sign_of_life(paths)
    inquiry, document = examine_capture(paths, logs, options)
    if options.html:
        html.PAGE.write(options.html, page(inquiry, document))
    if options.json:
        print_json(document)
    else:
        print_lines([capture_report.headline(document), *capture_report.explanation(document)])
    return 0 if inquiry.finding else _NO_ERROR_FOUND


def read_logs(names: Sequence[str]) -> LogErrors:
    """What cannot be read gets a warning, unless nothing can."""
    shelf, errors = _Shelf(), LogErrors()
    for name in names:
        if name != "-" and os.path.isdir(name):
            runs = folders.runs_in(name, shelf.note)
            read = {run: shelf.read(files, in_folder=True) for run, files in runs.items()}
            errors.merge(folders.last_failed(read.pop("", LogErrors()), list(read.items())))
            errors.is_a_folder = True
            shelf.empty.append(f"{name} holds no log")
        else:
            errors.merge(shelf.read([name]))
    # One empty file among several is just a silent rank.
    if names and not shelf.has_text:
        *others, problem = shelf.problems or shelf.empty[:1]
        shelf.problems = others
        shelf.warn()
        raise BadInput(problem)
    shelf.warn()
    return errors


class _Shelf:
    """Reads files, and keeps account of those that give nothing."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.empty: list[str] = []
        self.has_text = False

    def read(self, names: Sequence[str], *, in_folder: bool = False) -> LogErrors:
        errors = LogErrors(is_a_folder=in_folder)
        for name in names:
            label = "standard input" if name == "-" else name
            try:
                opened: Any = nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb")  # noqa: SIM115
                with opened as stream:
                    errors.add(log := Log(stream), label)
            except OSError as error:
                self.problems.append(f"{label}: {error.strerror}")
            except BadInput as error:
                if not (in_folder and isinstance(error, NotText)):
                    self.problems.append(f"{label} {error}")
            else:
                self.has_text |= bool(log.head.strip())
                self.empty += [] if in_folder else [f"{label} is empty"]
        return errors

    def note(self, error: OSError) -> None:
        self.problems.append(f"{error.filename}: {error.strerror}")

    def warn(self) -> None:
        for problem in self.problems[:_MOST_WARNINGS]:
            warn(f"cudarepro: left out: {problem}")
        if (more := len(self.problems) - _MOST_WARNINGS) > 0:
            warn(f"cudarepro: left out {more} more")


def _look_alikes(options: Namespace, found: Triage, errors: LogErrors) -> list[dict[str, str]]:
    from pytest_cudarepro._catalogue.listing import look_alikes
    from pytest_cudarepro._commands import listing

    lines = dict.fromkeys(f"{event.signal} {event.text}" for event in [found.cause, *found.echoes])
    text = "\n".join(islice(lines, 200))
    clues = " ".join([found.cause.context, *errors.facts.variables.values()])
    catalogues = map(listing.read_catalogue, reversed(listing.folders(options)))
    known = {entry.url: entry for catalogue in catalogues for entry in catalogue}
    return [
        {"name": each.name, "url": each.url, "file": each.file, "symptom": each.symptom}
        for each in look_alikes(list(known.values()), found.kind, text, clues)
    ]
