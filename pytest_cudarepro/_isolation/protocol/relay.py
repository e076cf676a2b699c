"""Carrying live logs and `--setup-show` from a rank to the parent, one packet for each text.

They do not take the rank's channel, since any thread or fork of the test may log at any time.
"""

from __future__ import annotations

import io
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import pytest

from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._isolation.protocol.messages import LiveText, Sink
from pytest_cudarepro._util.text import cut, printable
from pytest_cudarepro._util.unpatched import os, raw_socket, socket

HAS_LOG_FILE = "cudarepro_has_log_file"
"""The option through which the parent tells its ranks that it has a `--log-file`."""
_MAX_PACKET = 1 << 17
_MAX_TEXT = _MAX_PACKET // 5
"""In characters. Each takes up to four bytes, and the rest of the packet is for its frame."""
_PACKETS_AT_ONCE = 2_000
"""More than a socket holds. Without a limit, a rank that logs for ever would never time out."""
_ENCODE = json.JSONEncoder(ensure_ascii=False).encode


def pair() -> tuple[int, int]:
    """The parent's descriptor, and the rank's."""
    ours, theirs = raw_socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    theirs.setblocking(True)
    return ours.detach(), theirs.detach()


def receive(descriptor: int) -> Iterator[LiveText]:
    """All that has arrived. Raises `EOFError` once the rank and its forks are gone."""
    with suppress(BlockingIOError):
        for _ in range(_PACKETS_AT_ONCE):
            packet = os.read(descriptor, _MAX_PACKET)
            if not packet:
                raise EOFError
            yield LiveText(*json.loads(packet))


def divert(config: pytest.Config, descriptor: int) -> None:
    """In a rank, send to the parent what pytest would write to the terminal and the log file."""
    live_log, log_file = pytest_api.log_handlers(config)

    def send(sink: Sink, text: str) -> None:
        phase = pytest_api.phase_of_live_log(live_log)
        live = LiveText(sink=sink, when=phase, text=cut(printable(text), _MAX_TEXT))
        with suppress(OSError):
            os.write(descriptor, _ENCODE(live).encode())

    def divert_handler(handler: logging.Handler, sink: Sink) -> None:
        def emit(record: logging.LogRecord) -> None:
            with suppress(Exception):  # pytest's capturing handler reports a faulty record
                send(sink, handler.format(record))

        vars(handler)["emit"] = emit

    if live_log:
        divert_handler(live_log, "live log")
    if log_file and config.getoption(HAS_LOG_FILE, False):
        divert_handler(log_file, "log file")
    if config.getoption("setupshow", False):
        pytest_api.show_fixtures_to(config, _SendingFile(partial(send, "setup show")))


class _SendingFile(io.StringIO):
    """A file that sends what has been written to it each time that it is flushed."""

    def __init__(self, send: Callable[[str], None]) -> None:
        super().__init__()
        self._send = send

    def flush(self) -> None:
        if text := self.getvalue().strip("\n"):
            self._send(text)
        self.seek(0)
        self.truncate()
