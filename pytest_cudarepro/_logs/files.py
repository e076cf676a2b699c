"""Reading the logs that the user has named, and saying which of them gave nothing."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from pytest_cudarepro._logs import folders
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._logs.scan import LogScanner, NotText
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput

_MOST_WARNINGS = 10


def read_logs(names: Sequence[str]) -> LogErrors:
    """What cannot be read gets a warning, unless nothing can."""
    log_files, errors = LogFiles(), LogErrors()
    for name in names:
        if name != "-" and os.path.isdir(name):
            runs = folders.runs_in(name, log_files.note)
            read = {run: log_files.read(files, in_folder=True) for run, files in runs.items()}
            errors.merge(folders.last_failed(read.pop("", LogErrors()), list(read.items())))
            errors.is_a_folder = True
            log_files.empty.append(f"{name} holds no log")
        else:
            errors.merge(log_files.read([name]))
    # One empty file among several is just a silent rank.
    if names and not log_files.has_text:
        *others, problem = log_files.problems or log_files.empty[:1]
        log_files.problems = others
        log_files.warn()
        raise BadInput(problem)
    log_files.warn()
    return errors


class LogFiles:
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
                    errors.add(log := LogScanner(stream), label)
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
