"""Having `faulthandler` write the stacks of all threads, which it can do without the GIL."""

from __future__ import annotations

from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util.unpatched import faulthandler


def send_to(descriptor: int, *, with_crashes: bool) -> None:
    """Write the stacks there on `names.DUMP_SIGNAL`, and on a fatal signal if `with_crashes`."""
    faulthandler.register(names.DUMP_SIGNAL, descriptor)
    if with_crashes:
        faulthandler.enable(descriptor)


def withdraw(*, with_crashes: bool) -> None:
    """Undo `send_to`, before its descriptor is closed."""
    faulthandler.unregister(names.DUMP_SIGNAL)
    if with_crashes:
        faulthandler.disable()
