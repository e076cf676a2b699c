"""Starting other programs so that nothing of theirs outlives them."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import BinaryIO

from pytest_cudarepro._compat import python_api


def python_command(module: str, function: str, sys_path: Sequence[str]) -> list[str]:
    """A command that starts this interpreter afresh, and calls `function` in it.

    The words that are appended to the command become the function's arguments.
    """
    code = (
        "import json, sys; "
        "sys.path[:] = json.loads(sys.argv[1]); "
        f"from {module} import {function}; "
        f"{function}(*sys.argv[2:])"
    )
    flags = python_api.interpreter_flags()
    # Unbuffered, so that a crash loses no output.
    return [sys.executable, *flags, "-u", "-c", code, json.dumps(list(map(str, sys_path)))]


def run_guarded(
    argv: Sequence[str], environ: Mapping[str, str], output: BinaryIO, timeout: float | None
) -> int | None:
    """Run a command under a guardian, and return its exit code; `None` if it timed out."""
    command = python_command(
        "pytest_cudarepro._isolation.child.guardian", "guard_command", sys.path
    )
    guardian = subprocess.Popen(
        [*command, str(os.getpid()), *argv],
        env=environ,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    try:
        return guardian.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        guardian.terminate()
        guardian.wait()
