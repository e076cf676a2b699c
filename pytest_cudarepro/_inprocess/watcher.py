"""Intercepting torch's collectives and ops once, for any number of listeners."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from pytest_cudarepro._compat import dispatch_api, python_api
from pytest_cudarepro._compat.dispatch_api import Unobserved
from pytest_cudarepro._inprocess import faults
from pytest_cudarepro._inprocess.listeners.base import (
    CollectiveCall,
    Listener,
    OpCall,
    SharedGroup,
    World,
)
from pytest_cudarepro._util.unpatched import BUILTINS, os

# A test may patch the builtins too.
globals()["__builtins__"] = BUILTINS

__tracebackhide__ = True

_T = TypeVar("_T")


class Watcher:
    """The owner of the process's one set of c10d kernels and of its one dispatch mode.

    `start.prepare` makes it, and it lasts as long as the process. The kernels are registered at
    once, and only pass calls on while there is no listener. The mode is pushed only while a
    listener wants ops: in the thread that has added it, and in threads that start later.

    Listeners get each event in the order in which they were added. They are kept in tuples that
    are replaced whole, so that a call in another thread needs no lock.
    """

    def __init__(self) -> None:
        self._listeners: tuple[Listener, ...] = ()
        self._op_listeners: tuple[Listener, ...] = ()
        self._mode = dispatch_api.Mode(self._around_op)
        self._follows_threads = False
        self._kernels = dispatch_api.watch_c10d(self._around_collective)
        dispatch_api.on_default_group(self._announce_world)
        dispatch_api.on_new_group(self._announce_group)
        os.register_at_fork(after_in_child=self._after_fork)

    def add(self, listener: Listener) -> None:
        self._set_listeners((*self._listeners, listener))
        if listener.wants_ops:
            self._push_mode()
        self.run_for(listener, _tell_of_world, listener)

    def remove(self, listener: Listener) -> None:
        self._set_listeners(tuple(other for other in self._listeners if other is not listener))
        if listener.wants_ops and not self._op_listeners:
            self._mode.leave()

    def run_for(self, listener: Listener, function: Callable[..., _T], *args: Any) -> _T | None:
        """Run a listener's code, if it still listens. A fault ends it, and reaches nobody else."""
        try:
            if listener in self._listeners:
                return function(*args)
        except Exception as error:
            self.handle_fault(listener, error)
        return None

    def _set_listeners(self, listeners: tuple[Listener, ...]) -> None:
        self._listeners = listeners
        self._op_listeners = tuple(listener for listener in listeners if listener.wants_ops)

    def _push_mode(self) -> None:
        if not self._follows_threads:
            self._follows_threads = True
            python_api.around_each_thread(self._mode_in_thread)
        self._mode.enter()

    @contextmanager
    def _mode_in_thread(self) -> Iterator[None]:
        if self._op_listeners:
            self._mode.enter()
        try:
            yield
        finally:
            self._mode.leave()

    def _announce_world(self) -> None:
        for listener in self._listeners:
            self.run_for(listener, _tell_of_world, listener)

    def _announce_group(self, group: object) -> None:
        for listener in self._listeners:
            self.run_for(listener, _tell_of_group, listener, group)

    def _after_fork(self) -> None:
        for listener in self._listeners:
            if not listener.follows_forks:
                self.remove(listener)
        for listener in self._listeners:
            self.run_for(listener, listener.after_fork)

    def _around_collective(
        self, op: str, arguments: dict[str, Any], go_on: dispatch_api.GoOn
    ) -> Any:
        call = CollectiveCall(op, arguments)
        notes = []
        with Unobserved():
            for listener in self._listeners:
                notes.append((listener, self.run_for(listener, listener.before_collective, call)))
        try:
            result = go_on()
        except BaseException as error:
            self._tell_outcome(notes, "collective_raised", call, error)
            raise
        self._tell_outcome(notes, "after_collective", call, result)
        return result

    def _around_op(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], go_on: dispatch_api.GoOn
    ) -> Any:
        """As for a collective, but with the helpers written out, as a job has many more ops."""
        call = OpCall(op, args, kwargs)
        notes = []
        with Unobserved():
            for listener in self._op_listeners:
                try:
                    notes.append((listener, listener.before_op(call)))
                except Exception as error:
                    self.handle_fault(listener, error)
        try:
            result = go_on()
        except BaseException as error:
            self._tell_outcome(notes, "op_raised", call, error)
            raise
        with Unobserved():
            for listener, note in notes:
                try:
                    if listener in self._op_listeners:
                        listener.after_op(call, note, result)
                except Exception as error:
                    self.handle_fault(listener, error)
        return result

    def _tell_outcome(
        self, notes: list[tuple[Listener, Any]], event: str, call: object, outcome: object
    ) -> None:
        with Unobserved():
            for listener, note in notes:
                self.run_for(listener, getattr(listener, event), call, note, outcome)

    def handle_fault(self, listener: Listener, error: Exception) -> None:
        """End a listener whose code has raised this error."""
        if not faults.is_ours(error):
            return
        self._set_listeners(tuple(other for other in self._listeners if other is not listener))
        with suppress(Exception):
            listener.after_fault(error)


def _tell_of_world(listener: Listener) -> None:
    group = dispatch_api.default_group()
    if group is not None:
        rank, size, backend, store = group
        listener.new_world(World(rank=rank, size=size, backend=backend, store=store))


def _tell_of_group(listener: Listener, group: object) -> None:
    seat = dispatch_api.seat_outside_the_world(group)
    if seat is not None:
        identity, rank, size, store = seat
        listener.new_shared_group(SharedGroup(id=identity, rank=rank, size=size, store=store))
