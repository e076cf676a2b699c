"""Pickled messages and file descriptors over a private socket pair."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Sequence

from pytest_cudarepro._util.unpatched import BUILTINS, os, pickle, raw_socket, select, socket

# pickle imports each message's class through the `__import__` that it finds here.
globals()["__builtins__"] = BUILTINS

_HEADER = struct.Struct("!IB")
"""The size of a message's pickle, and the number of descriptors that come with it."""
_DESCRIPTOR = struct.Struct("i")
# A peer that has stopped reading must not hang the parent.
_SEND_TIMEOUT = struct.pack("ll", 30, 0)
_ROOM_FOR_DESCRIPTORS = 128
_BYTES_PER_READ = 1 << 16
_LONGEST_POLL_SECONDS = 86_400
"""`poll` takes its milliseconds as a C `int`, which a much longer time would overflow."""


class Channel:
    """One end of a connection between the parent and one of its descendants.

    `pair` makes the parent's end, and the other process makes its own from the descriptor that it
    is handed. No other process has that descriptor, which is why pickles may travel here.

    `send` writes a whole message. `read` takes in whatever bytes have arrived, and puts each
    message that they complete into `inbox`, with its descriptors. The receiver must close those.
    """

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
            # They travel with the first bytes, so they are there once the message is whole.
            packed = b"".join(map(_DESCRIPTOR.pack, descriptors))
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)
            sent = self._socket.sendmsg([data], [rights], socket.MSG_NOSIGNAL)
            data = data[sent:]
        if data:
            self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def has_news(self, within: float = 0) -> bool:
        """Whether there is something to read, or the peer is gone."""
        events = select.poll()
        events.register(self._socket, select.POLLIN)
        return bool(events.poll(poll_timeout(within)))

    def read(self) -> bool:
        """Read once, and move whole messages to the inbox. False once the peer is gone."""
        try:
            data, ancillary, _, _ = self._socket.recvmsg(_BYTES_PER_READ, _ROOM_FOR_DESCRIPTORS)
        except ConnectionError:
            return False
        for _, _, packed in ancillary:
            for descriptor in memoryview(packed).cast("i"):
                os.set_inheritable(descriptor, False)
                self._descriptors.append(descriptor)
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            size, count = _HEADER.unpack_from(self._buffer)
            end = _HEADER.size + size
            if len(self._buffer) < end:
                break
            message = pickle.loads(self._buffer[_HEADER.size : end])
            del self._buffer[:end]
            descriptors = [self._descriptors.popleft() for _ in range(count)]
            self.inbox.append((message, descriptors))
        return bool(data)

    def receive(self) -> tuple[object, list[int]]:
        """Wait for the next message. Raises `EOFError` if the peer is gone."""
        while not self.inbox:
            if not self.read():
                raise EOFError
        return self.inbox.popleft()

    def keep_open(self) -> None:
        """Leave the descriptor open until the process is gone.

        The peer would otherwise take the interpreter's shutdown for the process's death.
        """
        self._socket.detach()

    def close(self) -> None:
        self._socket.close()


def poll_timeout(seconds: float) -> float:
    """The milliseconds to give `poll`, which would take a negative time for no limit."""
    return min(max(seconds, 0), _LONGEST_POLL_SECONDS) * 1000
