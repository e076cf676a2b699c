"""Writing a file that the user has named, without losing one that we did not write."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pytest_cudarepro._util.errors import BadInput

_READ_CHARACTERS = 2**20


@dataclass(frozen=True)
class OwnFile:
    """A sort of file that we write, and may therefore replace."""

    description: str
    """Such as `a run record`."""
    recognises: Callable[[Path], bool]

    def check(self, path: Path) -> None:
        """Refuse a path that `write` would refuse. Call it before the work that fills the file."""
        if path.is_dir():
            raise BadInput(f"{path} is a folder; give the name of a file")
        if _is_a_stream(path):
            return
        if not can_write_in(_target(path).parent):
            raise BadInput(f"{path} is not in a folder that exists and is writable")
        if not path.exists():
            return
        # An empty file, such as mktemp makes, has nothing to lose.
        is_replaceable = path.is_file() and (path.stat().st_size == 0 or self.recognises(path))
        if not is_replaceable:
            raise BadInput(f"{path} exists and is not {self.description}; choose another file")
        if not os.access(path, os.W_OK):
            raise BadInput(f"{path} is read-only; choose another file")

    def write(self, path: Path, text: str) -> None:
        """Write the file, which either appears whole or stays as it was."""
        self.check(path)
        try:
            if _is_a_stream(path):
                path.write_text(text, encoding="utf-8")
            else:
                replace_atomically(_target(path), text.encode(), sync=True)
        except BrokenPipeError:  # The reader has had enough, as with `| head`.
            raise
        except OSError as error:
            raise BadInput(f"{path} could not be written: {error.strerror}") from None


def replace_atomically(
    path: Path, content: bytes, *, mode: int = 0o666, sync: bool = False
) -> None:
    """Write a file so that a reader sees either all of the old content or all of the new.

    A new file gets `mode`, less the umask, and an existing one keeps its own. With `sync`, the
    content is on the disk before it replaces the old.
    """
    draft = path.with_name(f".cudarepro-{uuid.uuid4().hex}")
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(content)
            if sync:
                file.flush()
                os.fsync(descriptor)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def can_write_in(folder: Path) -> bool:
    return folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)


def start_of(path: Path) -> str:
    """The first part of a text, whichever line ends or byte-order mark an editor has given it."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(_READ_CHARACTERS)


def _is_a_stream(path: Path) -> bool:
    """Whether it is /dev/stdout, a named pipe or the like, which must never be replaced."""
    return path.is_char_device() or path.is_fifo()


def _target(path: Path) -> Path:
    """The file to write. A symbolic link stays, and the file behind it is written."""
    return Path(os.path.realpath(path))
