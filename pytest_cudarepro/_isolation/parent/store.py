"""`MASTER_PORT` and its store, which outlives every rank as that of torchrun's agent does."""

from __future__ import annotations

from pytest_cudarepro._isolation.parent.fork_server_handle import Template
from pytest_cudarepro._isolation.protocol.messages import Fork
from pytest_cudarepro._isolation.protocol.topology import LOOPBACK
from pytest_cudarepro._util.unpatched import os, raw_socket, socket


class Port:
    """The `MASTER_PORT` of a whole run. It never changes, so that a module can read it on import.

    A free port is reserved when its number is first asked for, and stays so until `close`. Each set
    of ranks gets a listener of its own on it.
    """

    def __init__(self) -> None:
        self._reservation: raw_socket.socket | None = None
        self._number = 0

    @property
    def number(self) -> int:
        if self._reservation is None:
            # Bound but never listening: it keeps the port from others, and takes no connection.
            self._reservation = _bound(0)
            _, self._number = self._reservation.getsockname()
        return self._number

    def listen(self) -> int:
        """The descriptor of a new listener, which no earlier test has connected to."""
        listener = _bound(self.number)
        listener.listen(128)
        return listener.detach()

    def close(self) -> None:
        if self._reservation is not None:
            self._reservation.close()
            self._reservation = None


class Store:
    """The parent's end of the store that one set of ranks finds at `MASTER_PORT`.

    At first it is only a listener. `start` is called on the first connection, and forks a process
    that takes the listener over. Most tests never need one, and starting it looks up host names,
    which takes seconds where DNS is broken. `close` comes after the ranks have ended.
    """

    def __init__(self, listener: int, template: Template) -> None:
        self.listener = listener
        self._template = template
        self._pid: int | None = None

    def start(self) -> None:
        fork = self._template.order_fork(Fork("store"), [self.listener])
        self._pid = self._template.pid_of(fork)

    def close(self) -> None:
        os.close(self.listener)
        if self._pid and not self._template.closed:
            self._template.clear([self._pid])


def _bound(port: int) -> raw_socket.socket:
    endpoint = raw_socket.socket(socket.AF_INET, socket.SOCK_STREAM)
    endpoint.setblocking(True)  # whatever default timeout a conftest has set
    # This lets the reservation and a listener have the port at once.
    endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    endpoint.bind((LOOPBACK, port))
    return endpoint
