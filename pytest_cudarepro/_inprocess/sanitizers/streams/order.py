"""What has been ordered after what, as vector clocks. This needs no torch."""

from __future__ import annotations

from itertools import count

Clock = dict["Actor", int]
"""For each actor, the last of its ticks that is known to be over."""


class Actor:
    """What touches memory: a stream, the host, or the thread of gloo's that runs one collective."""

    __slots__ = ("clock", "device", "name", "seen_by_the_host")

    def __init__(self, name: str, device: int | None = None) -> None:
        self.name = name
        self.device = device
        self.clock: Clock = {}
        """What its next work will come after, its own last tick included."""
        self.seen_by_the_host = 0
        """What the host knows to be over is over for all work that it asks for later."""

    def comes_after(self, other: Actor, tick: int) -> bool:
        """Whether the work that this actor gets next must wait for that tick of the other's."""
        return tick <= other.seen_by_the_host or tick <= self.clock.get(other, 0)


class Order:
    """The streams and events of one process.

    Autograd's threads and the garbage collector call in at any time, and there is no lock, as torch
    may hold its allocator's while it calls. So each loop runs over a copy.
    """

    def __init__(self) -> None:
        self.host = Actor("the host")
        self._streams: dict[int, Actor] = {}
        """By their handles. The default stream of device n has the key -1 - n."""
        self._events: dict[int, Clock] = {}
        self._ticks = count(1)
        self._side_streams = count(1)

    def stream(self, device: int, handle: int) -> Actor:
        stream = self._streams.get(handle or -1 - device)
        if stream is None:
            name = "the default stream"
            if handle:
                name = f"side stream {next(self._side_streams)}"
            if device:
                name += f" of cuda:{device}"
            stream = self._streams[handle or -1 - device] = Actor(name, device)
        return stream

    def tick(self, actor: Actor) -> int:
        """The actor gets new work, which has this number."""
        tick = actor.clock[actor] = next(self._ticks)
        return tick

    def record(self, event: int, stream: Actor) -> None:
        self._events[event] = stream.clock.copy()

    def forget(self, event: int) -> None:
        self._events.pop(event, None)

    def wait(self, event: int, stream: Actor) -> None:
        clock = stream.clock
        for actor, tick in self._events.get(event, {}).items():
            if tick > clock.get(actor, 0):
                clock[actor] = tick

    def synchronize(self, clock: Clock) -> None:
        """The host has waited for all that this clock has."""
        for actor, tick in list(clock.items()):
            if tick > actor.seen_by_the_host:
                actor.seen_by_the_host = tick

    def synchronize_event(self, event: int) -> None:
        self.synchronize(self._events.get(event, {}))

    def synchronize_device(self, device: int) -> None:
        for stream in list(self._streams.values()):
            if stream.device == device:
                self.synchronize(stream.clock)
