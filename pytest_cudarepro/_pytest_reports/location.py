"""The blamed line as a report's location, which JUnit XML and a CI system's annotations show.

A failure knows its line only as `model.py:14`, so the file's folder has to be found again.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

from pytest_cudarepro._compat import plugins_api
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._util import places

_PYTHONS_FRAME = re.compile(r'File "([^"\n]+)", line (\d{1,9})\b')
_PYTESTS_FRAME = re.compile(r"^(\S[^:\n]*):(\d{1,9}):", re.MULTILINE)
_MOST_FOLDERS = 20_000
"""A failure's report must not wait for the search of a huge tree, such as a home folder."""


def point_at_blamed_line(item: pytest.Item, report: pytest.TestReport, failure: Failure) -> None:
    """Move the report's location from the test's definition, if the line is the project's."""
    if failure.line is None:
        return
    name, _, number = failure.line.rpartition(":")
    line = int(number)
    config = item.config
    file = find_file(
        name,
        line,
        frames=list(_frames(report, failure)),
        test_file=item.path,
        working_folder=config.invocation_params.dir,
        root=config.rootpath,
    )
    if file is None:
        return
    path = os.path.relpath(file, config.rootpath)
    _, _, test_name = report.location
    report.location = (path, line - 1, test_name)  # pytest counts these lines from 0
    from_working_folder = os.path.relpath(file, config.invocation_params.dir)
    plugins_api.annotate_at(config, report, from_working_folder, line)


def find_file(
    name: str,
    line: int,
    *,
    frames: list[tuple[str, int]],
    test_file: Path,
    working_folder: Path,
    root: Path,
) -> Path | None:
    """The project's file that `name:line` means, or `None` if that could be several or another.

    `frames` are the files and lines that the failure's stacks and tracebacks show. A frame at that
    very line is the best evidence, and the mere name of a file under `root` is the weakest.
    """
    at_that_line = set()
    of_that_name = set()
    for file, its_line in [*frames, (str(test_file), 0)]:
        if os.path.basename(file) != name:
            continue
        path = os.path.normpath(working_folder / file)
        # The process may have had another working folder.
        if not os.path.isabs(file) and not os.path.isfile(path):
            continue
        of_that_name.add(path)
        if its_line == line:
            at_that_line.add(path)
    candidates = {os.path.realpath(path): path for path in at_that_line or of_that_name}
    found = list(candidates.values())
    if not found:
        found = _files_named(name, root)
    if len(found) != 1:
        return None
    [path] = found
    is_the_projects = path == str(test_file) or places.distance_from_user(path) == places.PROJECT
    if is_the_projects and _has_line(path, line):
        return Path(path)
    return None


def _frames(report: pytest.TestReport, failure: Failure) -> Iterator[tuple[str, int]]:
    # A child's traceback stands in its output, or in the message of its launcher's error.
    texts = [report.longreprtext, failure.text, *(text for _, text in report.sections)]
    for situation in failure.situations:
        for state in situation.states.ranks.values():
            texts.append(state.output)
            for thread in state.stacks.threads:
                for frame in thread:
                    yield frame.file, frame.line
    for text in texts:
        for file, line in _PYTHONS_FRAME.findall(text) + _PYTESTS_FRAME.findall(text):
            yield file, int(line)


def _files_named(name: str, root: Path) -> list[str]:
    """Those under `root`, but for hidden folders and virtual environments."""
    found = []
    for count, (folder, subfolders, files) in enumerate(os.walk(root)):
        if count == _MOST_FOLDERS:
            return []
        if "pyvenv.cfg" in files:
            subfolders.clear()
            continue
        subfolders[:] = [subfolder for subfolder in subfolders if not subfolder.startswith(".")]
        if name in files:
            found.append(os.path.join(folder, name))
    return found


def _has_line(path: str, line: int) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        return 1 <= line <= len(Path(path).read_bytes().splitlines())
    except OSError:
        return False
