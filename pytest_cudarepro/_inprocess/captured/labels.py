"""What a report calls a process that is no rank: its script, its module or its function.

A label holds no other word of a command, since any of those may be a secret.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from pytest_cudarepro._util.unpatched import os

TEST, FORK, LOADER_WORKER, RAY_WORKER = "the test", "a fork", "loader worker", "Ray worker"
_OF_RAYS_WORKERS = ("default_worker.py", "setup_worker.py")
_PYTHON = re.compile(r"python[\d.]*")
_SHELL = re.compile(r"(?:ba|da|z)?sh")
_PLAIN_NAME = re.compile(r"[\w.+-]{1,60}")
_WITH_A_VALUE = ("-W", "-X")


def of_command(command: Sequence[str]) -> str:
    """`serve.py` for `python -u app/serve.py --port 80`."""
    program = _plain(command[0]) or "a program"
    if not (_PYTHON.fullmatch(program) or _SHELL.fullmatch(program)):
        return program
    words = iter(command[1:])
    for word in words:
        if word in _WITH_A_VALUE:
            next(words, None)
        elif _plain(word) in _OF_RAYS_WORKERS:
            return RAY_WORKER
        elif not word.startswith("-"):
            return _plain(word) or program
        elif not word.startswith("--") and word.endswith("c"):
            return f"{program} -c"
    return program


def of_subprocess(args: Any, *, is_a_shell: bool) -> str:
    words = _words(args)
    if is_a_shell or not words:
        return "sh -c"
    return of_command(words)


def program_of(args: Any) -> str:
    return os.path.basename(next(iter(_words(args)), ""))


def of_target(function: str) -> str:
    """For a function or a class, whose name may be a qualified one."""
    if function == "_worker_loop":
        return LOADER_WORKER
    return _plain(function.rpartition(".")[2]) or "process"


def _words(args: Any) -> list[str]:
    """The `args` of a `Popen`. An iterator is left alone, as reading would empty it."""
    if isinstance(args, str | bytes | os.PathLike):
        return [os.fsdecode(args)]
    if not isinstance(args, list | tuple):
        return []
    return [os.fsdecode(word) for word in args if isinstance(word, str | bytes | os.PathLike)]


def _plain(path: str) -> str | None:
    name = os.path.basename(path)
    if _PLAIN_NAME.fullmatch(name):
        return name
    return None
