"""All use of multiprocessing's private API to make a fork what it would have spawned.

Together, these functions do what `spawn._main` and `BaseProcess._bootstrap` do in a real child.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing import process, spawn, util
from pathlib import Path
from typing import Any

from pytest_cudarepro._util.unpatched import os


def preparation() -> dict[str, Any]:
    """What this process would tell a child that it spawns, such as its main module."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    data = spawn.get_preparation_data("")
    multiprocessing.set_start_method(chosen, force=True)  # asking has fixed the default
    return data | {"authkey": bytes(data["authkey"])}  # its own type refuses to be pickled


@contextmanager
def being_spawned(
    of_parent: Mapping[str, Any],
    *,
    name: str,
    method: str,
    folder: Path,
    import_path: Sequence[str],
    argv: Sequence[str],
) -> Iterator[None]:
    """Go around the imports of a new child. `of_parent` is its parent's `preparation`."""
    own = {
        "name": name,
        "start_method": method,
        "dir": str(folder),
        "sys_path": list(import_path),
        "sys_argv": list(argv),
    }
    flags = vars(process.current_process())
    flags["_inheriting"] = True  # multiprocessing then refuses to start processes on import
    try:
        spawn.prepare({**of_parent, **own})
        yield
    finally:
        del flags["_inheriting"]


def become_child(name: str, method: str, *, is_daemon: bool) -> None:
    """Make `current_process()` and `parent_process()` say what they would in a child."""
    context: Any = multiprocessing.get_context(method)
    # The parent counts as alive for as long as this pipe is open.
    sentinel, _never_closed = os.pipe()
    names = vars(process)
    names["_current_process"] = context.Process(name=name, daemon=is_daemon)
    names["_parent_process"] = names["_ParentProcess"]("MainProcess", os.getppid(), sentinel)


def end_as_child() -> None:
    """Do what a child does when its target returns: run its finalizers, and join its children."""
    vars(util)["_exit_function"]()
