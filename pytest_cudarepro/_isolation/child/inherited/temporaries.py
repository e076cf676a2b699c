"""Temporary files and folders that were made on import.

Each rank's exit handlers remove them, as in any process. So the next fork gets them back.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import pytest

from pytest_cudarepro._compat import python_api
from pytest_cudarepro._util.unpatched import os


class Temporaries:
    """The temporary files and folders of the imports, with a copy of each.

    A template and its collector each import within `watching_imports`, at whose end the copies are
    made. Each rank calls `restore` when it starts, to get back what an earlier rank has removed.
    """

    def __init__(self) -> None:
        self._copies: dict[str, Path] = {}
        self.latest: tuple[str, ...] = ()
        """The paths that this very process has made, unlike the one that it was forked from."""

    @contextmanager
    def watching_imports(self, folder: Path) -> Iterator[None]:
        """Note what `tempfile` makes, and then keep copies in `folder` of what still exists."""
        made: list[str] = []

        def noting(make: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(make)
            def make_and_note(*args: object, **kwargs: object) -> object:
                result = make(*args, **kwargs)
                name = result
                if isinstance(result, tuple):  # a file comes as its descriptor and its name
                    name = result[1]
                made.append(os.path.abspath(os.fsdecode(name)))
                return result

            return make_and_note

        with pytest.MonkeyPatch.context() as patch:
            for name in python_api.TEMPFILE_MAKERS:
                patch.setattr(tempfile, name, noting(getattr(tempfile, name)))
            yield
        self.latest = tuple(filter(os.path.exists, made))
        for number, path in enumerate(self.latest):
            folder.mkdir(parents=True, exist_ok=True)
            self._copies[path] = folder / str(number)
            _copy(path, self._copies[path])

    def restore(self) -> None:
        for path, copy in self._copies.items():
            _copy(copy, path)

    def holds(self, path: str) -> bool:
        """Whether `restore` would bring this path back."""
        return any(Path(path).is_relative_to(original) for original in self._copies)


def _copy(source: str | Path, target: str | Path) -> None:
    """Copy a file or a tree, but only what is missing from the target."""
    if os.path.isdir(source):
        shutil.copytree(
            source, target, copy_function=_copy, ignore_dangling_symlinks=True, dirs_exist_ok=True
        )
    elif os.path.isfile(source) and not os.path.exists(target):
        shutil.copy2(source, target)
