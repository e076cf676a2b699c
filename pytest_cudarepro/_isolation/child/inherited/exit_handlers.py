"""The exit handlers that a fork has from its server's imports."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pytest_cudarepro._compat import python_api, torch_api
from pytest_cudarepro._util.unpatched import atexit, os

_REMOVALS = ("os.remove", "os.rmdir", "shutil.rmtree")
"""The audit events of a removal. The first argument of each is the path."""
_NO_FOLDER = ((), (None,), (-1,))
"""Their other arguments, unless the path is relative to the descriptor of a folder."""


def drop_idle_finalizers() -> None:
    """Spare each rank the finalizers that would only take torch's operators out of its tables."""
    python_api.skip_finalizers_at_exit(torch_api.is_own_finalizer)


def will_be_finalized(path: str) -> bool:
    """Whether a finalizer has been given this path, as that of a `TemporaryDirectory` has."""
    for argument in python_api.first_arguments_of_finalizers():
        if isinstance(argument, str) and argument == path:
            return True
    return False


def watch_inherited_handlers(on_removal: Callable[[str], None]) -> None:
    """Call this in a new fork, to learn what its server's exit handlers remove at its end."""
    # Handlers run in reverse, so this comes between the test's own and the inherited ones.
    atexit.register(watch_removals, on_removal)
    python_api.register_finalizers_anew()


def watch_removals(on_removal: Callable[[str], None]) -> None:
    """From now on, call `on_removal` before Python code removes a file or a folder."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _REMOVALS:
            return
        if arguments[1:] not in _NO_FOLDER:  # a file within a tree, whose top has been reported
            return
        with suppress(OSError, TypeError):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if os.path.lexists(path):
                on_removal(path)

    sys.addaudithook(audit)
