"""Starting pytest for trials: in this process, or in a new one that has its own variables."""

from __future__ import annotations

import io
import os
import resource
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest

from pytest_cudarepro._isolation.parent.spawn import run_guarded
from pytest_cudarepro._trials import subprocess_plugin
from pytest_cudarepro._trials.subprocess_plugin import RESULT_OPTION, SessionResult

_MOST_OUTPUT_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Finished:
    """A program that has run."""

    exit_code: int | None
    """None if its time ran out."""
    output: str


def run_pytest_here(arguments: Sequence[str], plugins: Sequence[object]) -> Finished:
    """Run pytest silently in this process. A `TrialObserver` among the plugins gets the result."""
    output = io.StringIO()
    with _without_core_dumps(), redirect_stdout(output), redirect_stderr(output):
        exit_code = pytest.main(list(arguments), list(plugins))
    return Finished(exit_code=exit_code, output=output.getvalue())


def run_pytest_in_a_subprocess(
    arguments: Sequence[str], environ: Mapping[str, str]
) -> tuple[SessionResult | None, str]:
    """Run one test, and return its result and pytest's output.

    There is no result if pytest did not start.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        command = [sys.executable, "-m", "pytest", f"-p{subprocess_plugin.__name__}"]
        finished = run_program([*command, f"{RESULT_OPTION}={path}", *arguments], environ)
        if not path.exists():
            return None, finished.output
        return msgspec.json.decode(path.read_bytes(), type=SessionResult), finished.output


def run_program(
    command: Sequence[str], environ: Mapping[str, str], timeout: float | None = None
) -> Finished:
    """Run a program so that nothing of it is left afterwards, and keep the end of its output."""
    with tempfile.TemporaryFile() as log, _without_core_dumps():
        exit_code = run_guarded(command, environ, log, timeout)
        size = log.seek(0, os.SEEK_END)
        log.seek(max(0, size - _MOST_OUTPUT_BYTES))
        return Finished(exit_code=exit_code, output=log.read().decode(errors="replace"))


@contextmanager
def _without_core_dumps() -> Iterator[None]:
    """Trials crash on purpose, and many times over."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, (soft_limit, hard_limit))
