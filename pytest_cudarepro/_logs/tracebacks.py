"""Following the tracebacks of processes that print into each other's."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from pytest_cudarepro._logs.events import Place
from pytest_cudarepro._logs.labels import RankLabel, Scope
from pytest_cudarepro._logs.lines import LogMessage

KEYWORDS = ("traceback", "file", "cell", ".py:", "thread", "terminated", "exception")
_FRAME = re.compile(
    r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,7})(?:,? in (?P<function>\S+))?'
    r"|^(?:File )?(?P<file2>\S{1,400}\.py):(?P<line2>\d{1,7}),? in (?P<function2>[\w.<>]+)"
    r"|^Cell (?P<file3>In\[\d{1,5}\]), line (?P<line3>\d{1,7})"
)
# A log comes from another machine, so only the form of a path can tell.
_NOT_OWN = re.compile(
    r"[/\\](?:site|dist)-?packages[/\\]|[/\\]lib(?:64)?[/\\]python\d|\\Lib\\|^<|^python/ray/|\.pyx$|\.pxi$"
    r"|/bin/[\w-]+$|torchinductor_|/pytest_cudarepro/_|(?:^|/)torch/(?:_\w+|random|amp|autograd|cuda|distributed|fx|multiprocessing"
    r"|nn|optim|utils|functional|serialization)[/.]"
)
_SPAWNED = re.compile(r"Process (\d{1,3}) terminated with the following error")
_COLLECTIVE = re.compile(
    r"_?(?:all_|reduce|broadcast|barrier|gather|scatter|i?send|i?recv|monitored_)"
)
_CLASS = re.compile(r"(?!KeyboardInt|SystemExit)(?:\w+\.)*[A-Z][a-z]+[A-Z]\w*(?:: |$)")
LINES_OF_A_FRAME = 4
"""Its source, the marks under that, and what other processes print in between."""
_STALE_AFTER_LINES = 2000
_MOST_OPEN = 1 << 15

_Process = tuple[RankLabel | None, str]


@dataclass
class Traceback:
    label: RankLabel | None
    line: int
    place: Place = field(default_factory=Place)
    is_ignored: bool = False
    """Python has printed it and gone on."""
    is_uncaught: bool | None = None
    """It begins at the top of the program, and so has ended the process."""
    is_reversed: bool = False
    """It is the stack of a crash, which begins with the innermost frame."""
    writers: int = 1
    """Processes without a prefix cannot be told apart."""
    seen: Counter[str] = field(default_factory=Counter)


class Tracebacks:
    def __init__(self) -> None:
        self._open: dict[_Process, Traceback] = {}
        self._crashes: dict[_Process, Place] = {}
        self._chained: set[_Process] = set()
        self._ignored_at = -2
        self.next_label: RankLabel | None = None
        """A launcher has said whose traceback follows."""

    def follow(self, number: int, message: LogMessage) -> bool:
        """Whether the line is a part of one."""
        body, process = message.body, (message.label, message.pid)
        if spawned := _SPAWNED.search(body):
            self.next_label = RankLabel(Scope.NODE, int(spawned[1]))
        elif body.startswith("Exception ignored"):
            self._ignored_at = number
        elif body.startswith(("During handling of the above", "The above exception was")):
            self._chained.add(process)
        elif "Traceback (most recent" in body:
            self._begin(number, message)
        elif body.startswith(("Current thread 0x", "Thread 0x")):
            self._open.pop(process, None)
            if body.startswith("Current") and (place := self._crashes.pop(process, None)):
                self._open[process] = Traceback(message.label, number, place, is_reversed=True)
        elif frame := _FRAME.search(body):
            key = self._key(number, message) or process
            if key in self._open or len(self._open) < _MOST_OPEN:
                traceback = self._open.setdefault(key, Traceback(message.label, number))
                traceback.line = number
                _add_frame(traceback, *[*filter(None, frame.groups()), ""][:3])
        else:
            return False
        return True

    def is_at_its_end(self, number: int, message: LogMessage) -> bool:
        """Whether the line has the name of any class of exception, right after a frame."""
        key = self._key(number, message)
        is_due = key is not None and number - self._open[key].line <= LINES_OF_A_FRAME
        return is_due and bool(_CLASS.match(message.body))

    def end(self, number: int, message: LogMessage) -> Traceback | None:
        """The traceback that has led to this exception."""
        if (key := self._key(number, message)) is None or self._open[key].is_reversed:
            return None
        traceback = self._open[key]
        place = traceback.place
        if traceback.writers == 1:
            return self._open.pop(key)
        # Only a line that all of them have printed is sure to be this one's.
        is_shared = traceback.seen[place.where or ""] >= traceback.writers
        traceback.writers -= 1
        traceback.place = place if is_shared else Place()
        return traceback

    def crash(self, message: LogMessage) -> Place:
        """It is filled in if a stack follows."""
        place = self._crashes[message.label, message.pid] = Place()
        return place

    def _begin(self, number: int, message: LogMessage) -> None:
        label, self.next_label = message.label or self.next_label, None
        process = label, message.pid
        earlier = self._open.get(process)
        if earlier and label is None and number - earlier.line < 3 and not earlier.is_reversed:
            earlier.writers += 1
        elif earlier or len(self._open) < _MOST_OPEN:
            is_ignored = number - self._ignored_at == 1
            self._open[process] = Traceback(label, number, is_ignored=is_ignored)
            if process in self._chained:
                self._chained.remove(process)
                self._open[process].is_uncaught = False  # or the first has said so already

    def _key(self, number: int, message: LogMessage) -> _Process | None:
        process = message.label, message.pid
        if process in self._open and number - self._open[process].line > _STALE_AFTER_LINES:
            del self._open[process]
        if process in self._open:
            return process
        if message.label is not None or len(self._open) > 64:
            return None
        # Some loggers prefix only a traceback's first line.
        fitting = [
            key
            for key, each in self._open.items()
            if key[1] == message.pid and number - each.line < _STALE_AFTER_LINES
        ]
        return fitting[0] if len(fitting) == 1 else None


def _add_frame(traceback: Traceback, file: str, line: str, function: str) -> None:
    place = traceback.place
    if traceback.is_uncaught is None:
        traceback.is_uncaught = function in ("<module>", "_run_module_as_main")
    if not _NOT_OWN.search(file) and not (traceback.is_reversed and place.where):
        place.where, place.call = re.split(r"[/\\]", file)[-1] + f":{line}", None
        if len(traceback.seen) < 100:
            traceback.seen[place.where] += 1
    if file.endswith("distributed_c10d.py") and _COLLECTIVE.match(function):
        place.call = place.call or function
