"""Reading the logs that the user has named, and saying which of them gave nothing."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from io import BufferedReader
from typing import cast

from pytest_cudarepro._logs import folders
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._logs.scan import LogScanner
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput

_STANDARD_INPUT = "-"
_ELF = "\x7fELF"
_MOST_WARNINGS = 10


def read_logs(names: Sequence[str]) -> LogErrors:
    """The errors in these files and folders.

    What cannot be read gets a warning. If nothing can, that is an error.
    """
    log_files = LogFiles()
    errors = LogErrors()
    for name in names:
        if name != _STANDARD_INPUT and os.path.isdir(name):
            errors.merge(log_files.read_folder(name))
            errors.is_a_folder = True
        else:
            errors.merge(log_files.read([name]))
    if names:
        log_files.report()
    return errors


class LogFiles:
    """Reads files, and keeps account of those that give nothing.

    No file stops the reading of the others. After the last one, `report` tells the user of them.
    """

    def __init__(self) -> None:
        self._problems: list[str] = []
        self._if_empty: list[str] = []
        """What to say of each name, should it turn out that none of them holds any text."""
        self._has_text = False

    def read(self, names: Sequence[str], *, in_folder: bool = False) -> LogErrors:
        errors = LogErrors(is_a_folder=in_folder)
        for name in names:
            self._read_file(name, errors, in_folder=in_folder)
        return errors

    def read_folder(self, folder: str) -> LogErrors:
        """The errors of the folder's last run that has failed."""
        runs = {}
        for run, names in folders.runs_in(folder, self._note).items():
            runs[run] = self.read(names, in_folder=True)
        common = runs.pop(folders.NO_RUN, LogErrors())
        self._if_empty.append(f"{folder} holds no log")
        return folders.last_failed(common, runs)

    def report(self) -> None:
        """Warn of what was left out, and raise if nothing was left."""
        # One empty file among several is just a silent rank.
        if self._has_text:
            _warn_of(self._problems)
        elif self._problems:
            _warn_of(self._problems[:-1])
            raise BadInput(self._problems[-1])
        else:
            raise BadInput(self._if_empty[0])

    def _read_file(self, name: str, errors: LogErrors, *, in_folder: bool) -> None:
        shown_name = name
        if name == _STANDARD_INPUT:
            shown_name = "standard input"
        try:
            with _open(name) as stream:
                log = LogScanner(stream)
                is_binary = _is_binary(name, log)
                if not is_binary:
                    errors.add(log, shown_name)
        except OSError as error:
            self._problems.append(f"{shown_name}: {error.strerror}")
            return
        except BadInput as error:
            self._problems.append(f"{shown_name} {error}")
            return

        if is_binary:
            if not in_folder:
                self._problems.append(f"{shown_name} is a binary file, not a log")
        elif log.head.strip():
            self._has_text = True
        elif not in_folder:
            self._if_empty.append(f"{shown_name} is empty")

    def _note(self, error: OSError) -> None:
        self._problems.append(f"{error.filename}: {error.strerror}")


def _open(name: str) -> AbstractContextManager[BufferedReader]:
    if name == _STANDARD_INPUT:
        return nullcontext(cast(BufferedReader, sys.stdin.buffer))
    return open(name, "rb")


def _is_binary(name: str, log: LogScanner) -> bool:
    """A program or a core dump can have any name, and holds the words of errors that never were."""
    return bool(folders.BINARY_NAME.search(name)) or log.head.startswith(_ELF)


def _warn_of(problems: Sequence[str]) -> None:
    for problem in problems[:_MOST_WARNINGS]:
        warn(f"cudarepro: left out: {problem}")
    if len(problems) > _MOST_WARNINGS:
        warn(f"cudarepro: left out {len(problems) - _MOST_WARNINGS} more")
