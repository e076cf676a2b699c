"""The store at `MASTER_PORT`. Like that of torchrun's agent, it outlives every rank."""

from __future__ import annotations

from pytest_cudarepro._isolation.parent.fork_server_handle import Template
from pytest_cudarepro._isolation.protocol.messages import Fork
from pytest_cudarepro._util.unpatched import os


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
