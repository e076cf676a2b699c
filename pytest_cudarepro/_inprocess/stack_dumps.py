"""Having `faulthandler` write the stacks of all threads, which it can do without the GIL."""

from __future__ import annotations

from pytest_cudarepro._inprocess import names, native_stack
from pytest_cudarepro._util.unpatched import faulthandler, os

_owner: int | None = None
"""The process that has last called `send_to`. A signal has one handler for the whole process."""


def send_to(descriptor: int, *, with_crashes: bool) -> None:
    """Write the stacks there on `names.DUMP_SIGNAL`, and on a fatal signal if `with_crashes`.

    Native frames follow those of a crash only after `native_stack.install`, as in a rank. A
    captured job does without them. Their handler needs the GIL and the loader's lock, so it can
    turn a crash into a hang, and no parent with a timeout stands by to end such a job.
    """
    global _owner
    _owner = os.getpid()
    faulthandler.register(names.DUMP_SIGNAL, descriptor)
    if with_crashes:
        faulthandler.enable(descriptor)
        native_stack.write_to(descriptor)


def have_a_destination() -> bool:
    return _owner == os.getpid()


def withdraw(*, with_crashes: bool) -> None:
    """Undo `send_to`, before its descriptor is closed."""
    faulthandler.unregister(names.DUMP_SIGNAL)
    if with_crashes:
        faulthandler.disable()
