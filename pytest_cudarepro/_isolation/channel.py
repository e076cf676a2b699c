"""Pickled messages and file descriptors over a private socket pair."""

from __future__ import annotations

import array
import os
import pickle
import select
import socket
import struct
from collections import deque
from collections.abc import Sequence

_HEADER = struct.Struct("!IB")
_MAX_DESCRIPTORS = 16


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
        self._socket.setblocking(True)  # whatever default timeout a conftest has set
        self._buffer = bytearray()
        self._descriptors: deque[int] = deque()
        self.inbox: deque[tuple[object, list[int]]] = deque()

    @classmethod
    def pair(cls) -> tuple[Channel, int]:
        """Our end, and the descriptor to hand to the other process."""
        ours, theirs = socket.socketpair()
        # A peer that has stopped reading must not hang the parent.
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 30, 0))
        return cls(ours.detach()), theirs.detach()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data = _HEADER.pack(len(body), len(descriptors)) + body
        if descriptors:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
            data = data[self._socket.sendmsg([data], [rights], socket.MSG_NOSIGNAL) :]
        if data:
            self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def has_news(self, within: float = 0) -> bool:
        """Whether there is something to read, or the peer is gone."""
        events = select.poll()
        events.register(self._socket, select.POLLIN)
        return bool(events.poll(min(max(within, 0), 86400) * 1000))

    def read(self) -> bool:
        """Read once, and move whole messages to the inbox. False once the peer is gone."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, 1 << 16, _MAX_DESCRIPTORS)
        except ConnectionError:
            return False
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._descriptors += descriptors
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            size, count = _HEADER.unpack_from(self._buffer)
            end = _HEADER.size + size
            if len(self._buffer) < end:
                break
            message = pickle.loads(self._buffer[_HEADER.size : end])
            del self._buffer[:end]
            self.inbox.append((message, [self._descriptors.popleft() for _ in range(count)]))
        return bool(data)

    def receive(self) -> tuple[object, list[int]]:
        while not self.inbox:
            if not self.read():
                raise EOFError
        return self.inbox.popleft()

    def close(self) -> None:
        self._socket.close()
