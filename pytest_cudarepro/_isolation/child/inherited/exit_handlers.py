"""The exit handlers that a fork has from its server's imports."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pytest_cudarepro._compat import python_api, torch_api
from pytest_cudarepro._util.unpatched import atexit, os

_REMOVALS = ("os.remove", "os.rmdir", "shutil.rmtree")


def drop_idle_finalizers() -> None:
    python_api.skip_finalizers_at_exit(torch_api.is_own_finalizer)


def will_be_finalized(path: str) -> bool:
    """Whether this is a `TemporaryDirectory`, or the like."""
    first_arguments = python_api.first_arguments_of_finalizers()
    return path in (each for each in first_arguments if isinstance(each, str))


def watch_inherited_handlers(on_removal: Callable[[str], None]) -> None:
    """Call this in a new fork, to learn what its server's exit handlers remove at its end."""
    # Handlers run in reverse, so this comes between the test's own and the inherited ones.
    atexit.register(watch_removals, on_removal)
    python_api.register_finalizers_anew()


def watch_removals(on_removal: Callable[[str], None]) -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        # The second argument is a folder's descriptor, for the files within a tree.
        if event in _REMOVALS and arguments[1:] in ((), (None,), (-1,)):
            with suppress(OSError, TypeError):
                path = os.path.abspath(os.fsdecode(arguments[0]))
                if os.path.lexists(path):
                    on_removal(path)

    sys.addaudithook(audit)
