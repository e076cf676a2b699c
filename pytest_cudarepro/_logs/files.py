"""Reading the logs that the user has named, and saying which of them gave nothing."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from io import BufferedReader
from itertools import groupby
from typing import cast

from pytest_cudarepro._logs import folders
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._logs.runs import shape_of
from pytest_cudarepro._logs.scan import LogScanner
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput

_STANDARD_INPUT = "-"
_ELF = "\x7fELF"
_EMPTY = "is empty"
_NAME_OF_A_PICKLE = re.compile(r"(?i)\.(?:pkl|pickle)$")
_PICKLE = re.compile("\ufffd[\x02-\x05]")
_IN_A_PICKLED_DUMP = re.compile("pg_config|collective_seq_id|profiling_name")
_DUMP_AS_JSON = re.compile(
    r'\s*\{\s*"(?:\w+_version|version|entries|nccl_comm_state|pg_config|pg_status)"'
    r'.*?"(?:pg_config|collective_seq_id|profiling_name)"',
    re.DOTALL,
)
_MOST_WARNINGS = 10


def read_logs(names: Sequence[str]) -> LogErrors:
    """The errors in these files and folders.

    What cannot be read gets a warning. If nothing can, that is an error.
    """
    log_files = LogFiles()
    errors = LogErrors()
    for is_a_folder, alike in groupby(names, key=_is_a_folder):
        if not is_a_folder:
            errors.merge(log_files.read(list(alike)))
            continue
        for folder in alike:
            errors.merge(log_files.read_folder(folder))
        errors.is_a_folder = True
    if names:
        log_files.report()
    return errors


def report_left_out(problems: Sequence[str], *, is_anything_left: bool) -> None:
    """Warn of the files that were left out, and raise if they were all."""
    warnings = problems if is_anything_left else problems[:-1]
    for problem in warnings[:_MOST_WARNINGS]:
        warn(f"cudarepro: left out: {problem}")
    if len(warnings) > _MOST_WARNINGS:
        warn(f"cudarepro: left out {len(warnings) - _MOST_WARNINGS} more")
    if not is_anything_left:
        raise BadInput(problems[-1])


class LogFiles:
    """Reads files, and keeps account of those that give nothing.

    No file stops the reading of the others. After the last one, `report` tells the user of them.
    """

    def __init__(self) -> None:
        self._problems: list[str] = []
        self._if_empty: list[str] = []
        """What to say of each name, should it turn out that none of them holds any text."""
        self._has_found_any = False

    def read(self, names: Sequence[str], *, in_folder: bool = False) -> LogErrors:
        errors = LogErrors(is_a_folder=in_folder)
        passed_over = {}
        for name in names:
            if reason := self._read_file(name, errors):
                passed_over[name] = reason
        # A dump that was cut short shows what it is only by a name like those of the others.
        names_of_dumps = set(map(shape_of, errors.dumps))
        for name, reason in passed_over.items():
            if shape_of(name) in names_of_dumps:
                errors.dumps.append(name)
            elif reason == _EMPTY and not in_folder:  # among several, it is just a silent rank
                self._if_empty.append(f"{_shown(name)} {reason}")
            elif not in_folder:
                self._problems.append(f"{_shown(name)} {reason}")
        self._has_found_any |= errors.has_text or bool(errors.dumps)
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
        if not (self._has_found_any or self._problems):
            raise BadInput(self._if_empty[0])
        report_left_out(self._problems, is_anything_left=self._has_found_any)

    def _read_file(self, name: str, errors: LogErrors) -> str | None:
        """Add it to the errors. Return why not, if it is no log."""
        try:
            with _open(name) as stream:
                log = LogScanner(stream)
                if _is_a_dump(log.head) and name == _STANDARD_INPUT:
                    raise BadInput("is a dump: give its file, whose name has its rank")
                if _is_a_dump(log.head):
                    errors.dumps.append(name)
                elif _is_binary(name, log.head):
                    return "is a binary file, not a log"
                else:
                    errors.add(log, _shown(name))
                    return None if log.head.strip() else _EMPTY
        except OSError as error:
            self._problems.append(f"{_shown(name)}: {error.strerror}")
        except BadInput as error:
            self._problems.append(f"{_shown(name)} {error}")
        return None

    def _note(self, error: OSError) -> None:
        self._problems.append(f"{error.filename}: {error.strerror}")


def _is_a_folder(name: str) -> bool:
    return name != _STANDARD_INPUT and os.path.isdir(name)


def _shown(name: str) -> str:
    return "standard input" if name == _STANDARD_INPUT else name


def _open(name: str) -> AbstractContextManager[BufferedReader]:
    if name == _STANDARD_INPUT:
        return nullcontext(cast(BufferedReader, sys.stdin.buffer))
    return open(name, "rb")


def _is_a_dump(head: str) -> bool:
    """Whether it is a file of torch's flight recorder, which can have any name."""
    if _PICKLE.match(head):
        return bool(_IN_A_PICKLED_DUMP.search(head))
    return bool(_DUMP_AS_JSON.match(head))


def _is_binary(name: str, head: str) -> bool:
    """A program or a core dump can have any name, and holds the words of errors that never were."""
    has_a_binary_name = folders.BINARY_NAME.search(name) or _NAME_OF_A_PICKLE.search(name)
    return bool(has_a_binary_name or head.startswith(_ELF) or _PICKLE.match(head))
