"""Pickled messages and file descriptors over a private socket pair."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Sequence

from pytest_cudarepro._util.unpatched import BUILTINS, os, pickle, raw_socket, select, socket

# pickle imports each message's class through the `__import__` that it finds here.
globals()["__builtins__"] = BUILTINS

_HEADER = struct.Struct("!IB")
_DESCRIPTOR = struct.Struct("i")
# A peer that has stopped reading must not hang the parent.
_SEND_TIMEOUT = struct.pack("ll", 30, 0)
_ROOM_FOR_DESCRIPTORS = 128


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        # The built-in type, whose methods cannot be patched.
        self._socket = raw_socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
        self._socket.setblocking(True)  # whatever default timeout a conftest has set
        self._buffer = bytearray()
        self._descriptors: deque[int] = deque()
        self.inbox: deque[tuple[object, list[int]]] = deque()

    @classmethod
    def pair(cls) -> tuple[Channel, int]:
        """Our end, and the descriptor to hand to the other process."""
        ours, theirs = raw_socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        return cls(ours.detach()), theirs.detach()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data = _HEADER.pack(len(body), len(descriptors)) + body
        if descriptors:
            rights = (
                socket.SOL_SOCKET,
                socket.SCM_RIGHTS,
                b"".join(map(_DESCRIPTOR.pack, descriptors)),
            )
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
            data, extras, _, _ = self._socket.recvmsg(1 << 16, _ROOM_FOR_DESCRIPTORS)
        except ConnectionError:
            return False
        descriptors = [each for _, _, rights in extras for each in memoryview(rights).cast("i")]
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

    def keep_open(self) -> None:
        """Until the process is gone, so that the peer does not take its shutdown for its death."""
        self._socket.detach()

    def close(self) -> None:
        self._socket.close()
