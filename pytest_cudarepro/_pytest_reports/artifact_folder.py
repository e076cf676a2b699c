"""The folder of one failed test under `--cudarepro-artifacts`: its name, and who may replace it."""

from __future__ import annotations

import hashlib
import re
import shutil
import time
from itertools import count
from pathlib import Path

_LIST = ".cudarepro"
"""It has the time at which the folder was made, and then the name of each file that we wrote."""
_START_OF_ID = 40
_END_OF_ID = 70


def name_for(nodeid: str) -> str:
    """A name that any file system and any uploader accepts. Its checksum keeps like ids apart."""
    words = re.sub(r"[^\w.]+", "-", nodeid, flags=re.ASCII).strip(".-")
    if len(words) > _START_OF_ID + _END_OF_ID:
        words = f"{words[:_START_OF_ID]}-{words[-_END_OF_ID:]}"
    checksum = hashlib.sha256(nodeid.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{words}-{checksum}".lstrip("-")


class ArtifactFolder:
    """A new folder for a test, which lists the files that are put into it.

    It replaces the test's folder from an earlier run, if that holds only listed files. It takes
    the next free name, such as `NAME-2`, where the folder holds anything else, or is younger than
    this run and so belongs to another pytest that runs the same test.
    """

    def __init__(self, parent: Path, nodeid: str, run_began: float) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        name = name_for(nodeid)
        self.path = parent / name
        numbers = count(2)
        while not _claim(self.path, run_began):
            self.path = parent / f"{name}-{next(numbers)}"
        self._add_to_list(repr(time.time()))

    def append(self, name: Path, text: str) -> None:
        with self._prepare(name).open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)

    def copy(self, name: Path, source: Path) -> None:
        shutil.copyfile(source, self._prepare(name))

    def has(self, name: Path) -> bool:
        return (self.path / name).exists()

    def _prepare(self, name: Path) -> Path:
        self._add_to_list(str(name))
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _add_to_list(self, line: str) -> None:
        with (self.path / _LIST).open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{line}\n")


def _claim(path: Path, run_began: float) -> bool:
    if _is_left_from_an_earlier_run(path, run_began):
        shutil.rmtree(path, ignore_errors=True)
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True


def _is_left_from_an_earlier_run(path: Path, run_began: float) -> bool:
    try:
        made_at, *names = (path / _LIST).read_text(encoding="utf-8").splitlines()
        if path.is_symlink() or float(made_at) >= run_began:
            return False
    except (OSError, ValueError):
        return False
    ours = {Path(_LIST)}
    for name in map(Path, names):
        ours.update([name, *name.parents])
    return all(entry.relative_to(path) in ours for entry in path.rglob("*"))
