"""`MASTER_PORT` and its store, which outlives every rank as that of torchrun's agent does."""

from __future__ import annotations

from functools import cached_property

from pytest_cudarepro._isolation.parent.fork_server_handle import Template
from pytest_cudarepro._isolation.protocol.messages import Fork
from pytest_cudarepro._isolation.protocol.topology import LOOPBACK
from pytest_cudarepro._util.unpatched import os, raw_socket, socket


class Port:
    """One for the whole run, so that it can be in force when a module is imported."""

    @cached_property
    def number(self) -> int:
        # Bound but never listening: it keeps the port from others, and takes no connection.
        self._reservation = _bound(0)
        return int(self._reservation.getsockname()[1])

    def listen(self) -> int:
        """The descriptor of a new listener, which no earlier test has connected to."""
        listener = _bound(self.number)
        listener.listen(128)
        return listener.detach()

    def close(self) -> None:
        if vars(self).pop("number", None):
            self._reservation.close()


class Store:
    """Its process starts on the first connection.

    Most tests never need it, and starting one looks up host names, which takes seconds where DNS
    is broken.
    """

    def __init__(self, listener: int, template: Template) -> None:
        self.listener = listener
        self._template = template
        self._pid: int | None = None

    def start(self) -> None:
        promise = self._template.order_fork(Fork("store"), [self.listener])
        self._pid = self._template.pid_of(promise)

    def close(self) -> None:
        os.close(self.listener)
        if self._pid and not self._template.closed:
            self._template.clear([self._pid])


def _bound(port: int) -> raw_socket.socket:
    made = raw_socket.socket(socket.AF_INET, socket.SOCK_STREAM)
    made.setblocking(True)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    made.bind((LOOPBACK, port))
    return made
