"""Following the tracebacks of processes that print into each other's."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass, field

from pytest_cudarepro._logs import frames
from pytest_cudarepro._logs.actors import Actor
from pytest_cudarepro._logs.events import Place
from pytest_cudarepro._logs.labels import RankLabel, Scope
from pytest_cudarepro._logs.lines import LogMessage

KEYWORDS = ("traceback", "file", "cell", ".py:", "thread", "recent", "terminated", "exception")
_FRAME = re.compile(
    r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,7})(?:,? in (?P<function>\S+))?'
    r"|^(?:File )?(?P<file2>\S{1,400}\.py):(?P<line2>\d{1,7}),? in (?P<function2>[\w.<>]+)"
    r"|^Cell (?P<file3>In\[\d{1,5}\]), line (?P<line3>\d{1,7})"
)
_SPAWNED = re.compile(r"Process (\d{1,3}) terminated with the following error")
_CLASS = re.compile(
    r"(?!KeyboardInt|SystemExit)(?:\w+\.)*[A-Z][a-z]+[A-Z]\w*(?:: |$)"
    r"|(?:\w+\.)+[a-z]*(?:error|timeout): "
)
_OF_THE_CRASHED_THREAD = ("Current thread 0x", "Stack (most recent call first)")
"""faulthandler prints the second heading where it is to leave out the other threads, as in Ray."""
LINES_OF_A_FRAME = 4
"""Its source, the marks under that, and what other processes print in between."""
_STALE_AFTER_LINES = 2000
_LINES_BETWEEN_WRITERS = 3
"""A heading this soon after a frame is another process's, which is printing at the same time."""
_LINES_AFTER_A_REMOTE_CALL = 10
"""Ray takes its own frames out of an actor's traceback, but leaves the marks under them."""
_MOST_OPEN = 1 << 15
_MOST_TO_SEARCH = 64
_MOST_OWN_LINES = 100

_Process = tuple[RankLabel | None, str]
"""Its label and its id, as far as the prefixes give them."""


@dataclass(kw_only=True)
class Traceback:
    """A traceback, or the stack of a crash, as far as it has been printed."""

    label: RankLabel | None
    line: int
    """The line of the log that has its latest frame."""
    place: Place = field(default_factory=Place)
    actor: Actor | None = None
    """The actor that has raised it, where its caller is printing it."""
    is_ignored: bool = False
    """Python has printed it and gone on."""
    begins_at_the_top: bool | None = None
    """Nothing has caught it, and so it has ended the process. Its first frame tells."""
    is_chained: bool = False
    """It continues the last traceback of its process."""
    is_reversed: bool = False
    """It is the stack of a crash, which begins with the innermost frame."""
    ends_in_a_pipe: bool = False
    """Its latest frame uses one of multiprocessing's connections."""
    writers: int = 1
    """How many processes are printing it. Those without a prefix cannot be told apart."""
    own_lines: Counter[str] = field(default_factory=Counter)
    """How often each line of the user's code has been printed."""

    def add_frame(self, file: str, line: str, function: str) -> None:
        place = self.place
        if self.begins_at_the_top is None:
            self.begins_at_the_top = function in ("<module>", "_run_module_as_main")
        self.ends_in_a_pipe = file.endswith("multiprocessing/connection.py")
        if function == "_bootstrap" and file.endswith("multiprocessing/process.py"):
            place.is_in_a_child = True
        has_innermost_line = self.is_reversed and place.where is not None
        if not has_innermost_line and frames.is_own(file):
            place.where = frames.as_place(file, line)
            place.call = None
            if len(self.own_lines) < _MOST_OWN_LINES:
                self.own_lines[place.where] += 1
        if frames.is_a_collective(file, function) and place.call is None:
            place.call = function


class Tracebacks:
    """The tracebacks that the processes of one log have begun, and not yet ended.

    `follow` is given every line that is read. It opens a traceback at its heading or its first
    frame, and `end` takes it out at its exception. Each process has at most one open. One that gets
    no further frame for long is dropped.
    """

    def __init__(self) -> None:
        self._open: dict[_Process, Traceback] = {}
        self._crashes: dict[_Process, Place] = {}
        """The places that wait for the stack of a crash."""
        self._chained: set[_Process] = set()
        """The processes whose next traceback continues their last."""
        self._ignored_at: int | None = None
        self._given_up_at = -math.inf
        """Hydra leaves the outer frames out of the traceback that has ended its program."""
        self._remote_call: tuple[int, _Process, Actor] | None = None
        """The line on which a process has last announced an actor's traceback."""
        self.next_label: RankLabel | None = None
        """A launcher has said whose traceback follows."""

    def follow(self, number: int, message: LogMessage) -> bool:
        """Take in a line, and return whether it is a part of a traceback."""
        body = message.body
        if spawned := _SPAWNED.search(body):
            self.next_label = RankLabel(Scope.NODE, int(spawned[1]))
        elif body.startswith("Exception ignored"):
            self._ignored_at = number
        elif body.startswith("Error executing job with overrides"):
            self._given_up_at = number
        elif body.startswith(("During handling of the above", "The above exception was")):
            self._chained.add((message.label, message.pid))
        elif "Traceback (most recent" in body:
            self._begin(number, message)
        elif body.startswith((*_OF_THE_CRASHED_THREAD, "Thread 0x")):
            self._begin_thread(number, message)
        elif frame := _FRAME.search(body):
            self._add_frame(number, message, frame)
        else:
            return False
        return True

    def is_at_its_end(self, number: int, message: LogMessage) -> bool:
        """Whether the line has the name of any class of exception, right after a frame."""
        process = self._writer_of(number, message)
        if process is None or number - self._open[process].line > LINES_OF_A_FRAME:
            return False
        return bool(_CLASS.match(message.body))

    def end(self, number: int, message: LogMessage) -> Traceback | None:
        """The traceback that has led to this exception."""
        process = self._writer_of(number, message)
        if process is None or self._open[process].is_reversed:
            return None
        traceback = self._open[process]
        if traceback.writers == 1:
            return self._open.pop(process)
        # Only a line that all of them have printed is sure to be this one's.
        where = traceback.place.where
        if where is None or traceback.own_lines[where] < traceback.writers:
            traceback.place = Place()
        traceback.writers -= 1
        return traceback

    def crash(self, message: LogMessage) -> Place:
        """The place of a crash, which is filled in if a stack follows."""
        place = Place()
        self._crashes[message.label, message.pid] = place
        return place

    def announce(self, number: int, message: LogMessage, actor: Actor) -> None:
        """Note that the frames which follow this line are the actor's."""
        self._remote_call = number, (message.label, message.pid), actor

    def _begin(self, number: int, message: LogMessage) -> None:
        label = message.label
        if label is None:
            label = self.next_label
        self.next_label = None
        process = label, message.pid

        earlier = self._open.get(process)
        if earlier is None and len(self._open) >= _MOST_OPEN:
            return
        if earlier and label is None and not earlier.is_reversed:
            is_still_printed = number - earlier.line < _LINES_BETWEEN_WRITERS
            if is_still_printed:
                earlier.writers += 1
                return
        traceback = Traceback(label=label, line=number, is_ignored=self._ignored_at == number - 1)
        if process in self._chained:
            self._chained.remove(process)
            traceback.is_chained = True
        if number - self._given_up_at <= _LINES_BETWEEN_WRITERS:
            traceback.begins_at_the_top = True
        self._open[process] = traceback

    def _begin_thread(self, number: int, message: LogMessage) -> None:
        """faulthandler prints the stack of every thread, but only the current one has crashed."""
        process = message.label, message.pid
        self._open.pop(process, None)
        if message.body.startswith(_OF_THE_CRASHED_THREAD) and process in self._crashes:
            self._open[process] = Traceback(
                label=message.label, line=number, place=self._crashes.pop(process), is_reversed=True
            )

    def _add_frame(self, number: int, message: LogMessage, frame: re.Match[str]) -> None:
        process = self._writer_of(number, message)
        if process is None:
            if len(self._open) >= _MOST_OPEN:
                return
            process = message.label, message.pid
            self._open[process] = Traceback(label=message.label, line=number)
        # Only the groups of one form of frame have matched, and the function may be missing.
        file, line, *function = filter(None, frame.groups())
        traceback = self._open[process]
        traceback.line = number
        traceback.add_frame(file, line, "".join(function))
        if self._remote_call:
            announced_at, caller, actor = self._remote_call
            if caller == process and number - announced_at <= _LINES_AFTER_A_REMOTE_CALL:
                traceback.actor = actor
                self._remote_call = None

    def _writer_of(self, number: int, message: LogMessage) -> _Process | None:
        """The process whose open traceback the line continues."""
        process = message.label, message.pid
        if process in self._open:
            if number - self._open[process].line <= _STALE_AFTER_LINES:
                return process
            del self._open[process]
        if message.label is not None or len(self._open) > _MOST_TO_SEARCH:
            return None
        # Some loggers prefix only a traceback's first line.
        fitting = []
        for (label, pid), traceback in self._open.items():
            if pid == message.pid and number - traceback.line < _STALE_AFTER_LINES:
                fitting.append((label, pid))
        if len(fitting) != 1:
            return None
        return fitting[0]
