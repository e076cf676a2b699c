"""Finding the line of the user's own code to which a failure belongs."""

from __future__ import annotations

import re
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"
_OURS = str(Path(__file__).parents[1]) + "/"
# torch may run from its source tree.
_TORCH = str(Path(getattr(find_spec("torch"), "origin", None) or "</").parent) + "/"
_INSTALLED = re.compile(r"/(?:site|dist)-packages/")
_FRAMEWORK = re.compile(r"/(?:torch|ray|_pytest|pluggy|hypothesis|xdist|execnet|pytest(?:_\w+)?)/")
_OUR_INSTALLED_TESTS = re.compile("/pytest_cudarepro/(?:repros|sweeps)/")
# These also fit the paths of another Python, from which a capture may come.
_NOBODYS = re.compile(r"/lib(?:64)?/python\d|/pytest_cudarepro/_|/torchinductor_|/bin/[\w-]+$")
PROJECT, PACKAGE, FRAMEWORK = range(3)


def location(frames: Iterable[tuple[str, object]], test_file: Path | None = None) -> str | None:
    """The innermost line of the project's own code, as `model.py:14`.

    `frames` are files and lines, innermost first. If none is the project's, it is the innermost
    line of a package that the project uses. The test's file is the project's wherever it lies.
    """
    own_file = str(test_file)
    in_a_package = None
    for file, line in frames:
        distance = distance_from_user(file)
        if distance == PROJECT or file == own_file:
            return _place(file, line)
        if distance == PACKAGE and in_a_package is None:
            in_a_package = _place(file, line)
    return in_a_package


def _place(file: str, line: object) -> str:
    return f"{file.rpartition('/')[2]}:{line}"


def _is_generated(file: str) -> bool:
    """Whether Inductor has written it. It names a file by its hash, wherever its cache lies."""
    return bool(re.search(r"/(\w\w)/c\1[a-z2-7]{49}\.py$", file))


def is_standard_library(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not _INSTALLED.search(file)


def distance_from_user(file: str) -> int:
    """`PROJECT`, `PACKAGE` for what it has installed, or `FRAMEWORK`, as for Python and torch."""
    if _OUR_INSTALLED_TESTS.search(file):
        return PROJECT
    installed = _INSTALLED.search(file)
    if installed and _FRAMEWORK.match(file, installed.end() - 1):
        return FRAMEWORK
    if installed:
        return PACKAGE
    if file.startswith(("<", _STANDARD_LIBRARY, _OURS, _TORCH)) or _NOBODYS.search(file):
        return FRAMEWORK
    if _is_generated(file):
        return FRAMEWORK
    return PROJECT
