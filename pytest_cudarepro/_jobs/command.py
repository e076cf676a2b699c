"""Checking what a test gives to the `job` fixture, and starting it."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util import privacy
from pytest_cudarepro._util.unpatched import os, subprocess

Word = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Command:
    words: list[str]
    environ: dict[str, str]
    folder: Path

    @classmethod
    def of(
        cls, words: Sequence[Word], env: Mapping[str, object] | None, cwd: Word | None
    ) -> Command:
        """`env` is added to the test's own variables, which give the test its GPUs."""
        __tracebackhide__ = True
        if isinstance(words, str | bytes | os.PathLike) or not isinstance(words, Sequence):
            raise TypeError(
                f"job: expected a list of arguments, and got a {type(words).__name__}; write"
                ' ["torchrun", "train.py"], or ["sh", "-c", LINE] for a line of the shell'
            )
        if not words:
            raise ValueError("job: the command is empty")
        for position, word in enumerate(words):
            if not isinstance(word, str | os.PathLike):
                found = type(word).__name__
                raise TypeError(
                    f"job: argument {position} is of type {found}; expected a str or a path"
                )
        folder = Path(cwd or ".").absolute()
        if not folder.is_dir():
            raise NotADirectoryError(f"job: cwd={str(cwd)!r} is not a folder")
        return cls(
            words=[os.fspath(word) for word in words], environ=_environ(env or {}), folder=folder
        )

    def start(self, recorded_in: Path, output: int | None = None) -> subprocess.Popen[bytes]:
        """It leads a process group of its own, so that all of it can be ended."""
        __tracebackhide__ = True
        return subprocess.Popen(
            [self._program(), *self.words[1:]],
            env=self.environ | names.variables_to_watch(recorded_in, self.environ),
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def _program(self) -> str:
        __tracebackhide__ = True
        name = self.words[0]
        if os.sep in name:
            found = shutil.which(self.folder / name)
        else:
            found = shutil.which(name, path=self.environ.get("PATH"))
        if found is None:
            shown = privacy.shown_command([name])[0]
            raise FileNotFoundError(f"job: {shown} is not a program that can run")
        return str(found)


def _environ(changes: Mapping[str, object]) -> dict[str, str]:
    """The programs beside this Python come first, whether or not its environment is activated."""
    environ = dict(os.environ)
    environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    for name, value in changes.items():
        if value is None:
            environ.pop(name, None)
        else:
            environ[name] = str(value)
    return environ
