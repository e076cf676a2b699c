"""What the three tools have in common: their events, and how they keep out of each other's way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from pytest_cudarepro._compat import dispatch_api
from pytest_cudarepro._inprocess.listeners.base import Listener
from pytest_cudarepro._inprocess.sanitizers.ledger import Ledger
from pytest_cudarepro._inprocess.watcher import Watcher
from pytest_cudarepro._util.unpatched import threading

if TYPE_CHECKING:
    from pytest_cudarepro._inprocess.sanitizers.flight import Flight
    from pytest_cudarepro._inprocess.sanitizers.kernels import Launch


class _Hidden(threading.local):
    """What the tools are not to take for the job's doing, in this thread."""

    ops = False
    device_calls = False


hidden = _Hidden()


@contextmanager
def hiding_ops(*, and_device_calls: bool = False) -> Iterator[None]:
    """For a step of torch's or Triton's that the tools take as one whole."""
    before = hidden.ops, hidden.device_calls
    hidden.ops, hidden.device_calls = True, and_device_calls or hidden.device_calls
    try:
        yield
    finally:
        hidden.ops, hidden.device_calls = before


@contextmanager
def own_work() -> Iterator[None]:
    """For a tool's own ops. `streams` must not take their waits for the job's."""
    before, hidden.device_calls = hidden.device_calls, True
    try:
        with dispatch_api.unseen_by_the_job():
            yield
    finally:
        hidden.device_calls = before


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    watcher: Watcher
    ledger: Ledger
    ignore: Sequence[str]
    on_fault: Callable[[Exception], None]


class Part(Listener):
    """A listener that belongs to the sanitizers. A fault in one ends them all."""

    follows_forks = True

    def __init__(self, surroundings: Surroundings) -> None:
        self.watcher = surroundings.watcher
        self.ledger = surroundings.ledger
        self.ignore = surroundings.ignore
        self.is_listening = True
        self._on_fault = surroundings.on_fault

    def stop(self) -> None:
        self.is_listening = False
        self.watcher.remove(self)

    def install_hooks(self) -> None:
        """Patch what the watcher does not intercept. The patches last as long as the process."""

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For such a patch to call. It does nothing once this listener has been removed."""
        return partial(self.watcher.run_for, self, function)

    def flush(self) -> None:
        """Write down all that is known. A phase of a test has ended, or the process ends."""

    def after_fault(self, error: Exception) -> None:
        self._on_fault(error)


class Tool(Part):
    """One sanitizer. Beyond the watcher's events, it gets those of `flights.py` and `kernels.py`.

    What a `before_` method returns comes back as `note`. With `None`, no more is told of that call.
    """

    def before_flight(self, flight: Flight) -> Any:
        """A collective is about to be handed to its backend."""

    def after_flight(self, flight: Flight, note: Any) -> None:
        """The backend has taken it. Only until this returns does the flight have its tensors."""

    def flight_awaited(self, note: Any, *, by_the_host: bool) -> None:
        """The job has waited for it, or may have. This can come from a garbage collection."""

    def flight_ended(self, flight: Flight, note: Any, *, has_result: bool) -> None:
        """It comes once. With a result, the current stream may now read the outputs."""

    def before_launch(self, launch: Launch) -> Any:
        """Triton is about to launch a kernel."""

    def after_launch(self, launch: Launch, note: Any) -> None:
        """The kernel is in the current stream."""
