"""Where in the job's code something happens. This file does not import torch."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from sys import _current_frames, _getframe
from types import FrameType

from pytest_cudarepro._util import places
from pytest_cudarepro._util.unpatched import BUILTINS, thread, threading

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

Site = tuple[tuple[str, int], ...]
"""Files and lines, innermost first. For each thread there is at most one of torch's parallel
training, one of an installed package, and one of the project."""

_PROJECT, _PACKAGE, _TORCHS_TRAINING, _PLUMBING = range(4)
_TRAINING = re.compile(
    r"/torch/(distributed/(?!distributed_c10d|c10d_logger|_functional_coll)|nn/parallel/)"
)
_PLUMBING_PACKAGES = re.compile(r"-packages/(typing_extensions\.py|numpy/|triton/)")
_MAIN_THREAD = threading.main_thread().ident
_sorts: dict[str, int] = {}


def here(own_frames: int = 0) -> Site:
    """The site of the call that a tool is being told of. Looking at a frame takes time."""
    try:
        frame = _getframe(own_frames + 1)
    except ValueError:  # a thread of autograd's has no other frames than ours
        return _site_of_a_backward_pass()
    file = frame.f_code.co_filename
    if _sorts.get(file) == _PROJECT:
        return ((file, frame.f_lineno),)
    site = _site_of(frame)
    if (site and _sorts[site[-1][0]] == _PROJECT) or thread.get_ident() == _MAIN_THREAD:
        return site
    return site + _site_of_a_backward_pass()


def _site_of_a_backward_pass() -> Site:
    """On CUDA, autograd runs one in a thread of its own, while the caller's thread waits."""
    for frame in _current_frames().values():
        if frame.f_code.co_name == "_engine_run_backward":
            return _site_of(frame)
    return ()


def _site_of(frame: FrameType | None) -> Site:
    site: Site = ()
    wanted = _TORCHS_TRAINING
    while frame is not None:
        file = frame.f_code.co_filename
        sort = _sorts.get(file)
        if sort is None:
            sort = _sorts[file] = _sort_of(file)
        if sort <= wanted:
            site += ((file, frame.f_lineno),)
            if sort == _PROJECT:
                break
            wanted = sort - 1
        frame = frame.f_back
    return site


def _sort_of(file: str) -> int:
    distance = places.distance_from_user(file)
    if distance == places.PROJECT:
        return _PROJECT
    if distance == places.PACKAGE and not _PLUMBING_PACKAGES.search(file):
        return _PACKAGE
    if _TRAINING.search(file):
        return _TORCHS_TRAINING
    return _PLUMBING


def location(site: Site) -> str | None:
    """The user's line, as `train.py:14`."""
    return places.location(site)


def in_words(site: Site) -> str:
    """Such as `offload.py:210, called from train.py:14`."""
    lines = [f"{file.rpartition('/')[2]}:{line}" for file, line in site]
    return ", called from ".join(lines) or "no line of Python"


def is_ignored(sites: Iterable[Site], patterns: Sequence[str]) -> bool:
    """A pattern may name a file or a folder, by the whole path or by its last parts."""
    for site in sites:
        for file, _ in site:
            if any(_matches(file, pattern) for pattern in patterns):
                return True
    return False


def _matches(file: str, pattern: str) -> bool:
    pattern = pattern.removeprefix("./").rstrip("/")
    if not pattern.startswith("/"):
        pattern = f"*/{pattern}"
    return fnmatchcase(f"/{file.lstrip('/')}/", f"{pattern}/*")
