"""One row of a table: a message that some program prints, and what it means."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from pytest_cudarepro._facts.kinds import Kind

_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^]])*\]")
_INNERMOST_GROUP = re.compile(r"\([^()]*\)")
_OPTIONAL_CHARACTER = re.compile(r".[?*{]")


class Source(Enum):
    """How the program that prints a message stands to the failure."""

    OWN = auto()
    """The process says what has happened to itself."""
    WAITING = auto()
    """It has waited in vain for another, although the kind does not say so."""
    SUPERVISOR = auto()
    """A launcher, a scheduler or the kernel says how a process has ended."""
    INDIRECT = auto()
    """It is the cause only where nothing else is."""
    HARMLESS = auto()
    """The line only looks like an error."""
    RECOVERY = auto()
    """The process takes back its warning of a hang."""
    SHUTDOWN = auto()
    """A server has been asked to stop, and its processes now lose each other."""


class Message(NamedTuple):
    """A message as a table lists it."""

    pattern: str
    """It is searched in a line in lower case, with single spaces. `|` may only be within a group.

    These groups have a meaning: `rank`, `local` (a rank within its node), `task` (Slurm's),
    `absent` (the ranks waited for), `signal` (a number, name or description), `pid` and `code`.
    """
    example: str
    """A line as the program prints it, or the part that matters, with made-up numbers and names.

    The tests require that the pattern matches it, and that the line is read as its row says.
    """


@dataclass(frozen=True, kw_only=True)
class MessagePattern:
    """A message together with its meaning."""

    pattern: str
    example: str
    kind: Kind | None
    """It is None for a mere notice that something else has failed."""
    source: Source
    codes: Mapping[int, Kind]
    """The kinds for some values of the group `code`."""
    ends_run: bool
    """A launcher prints it once all its processes are gone."""
    signal: str
    """The signal that it stands for, where the line names none."""

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    @cached_property
    def keyword(self) -> str:
        """Letters that every match holds. They are far quicker to look for than the pattern."""
        text = _ESCAPE_OR_CLASS.sub(" ", self.pattern)
        while _INNERMOST_GROUP.search(text):
            text = _INNERMOST_GROUP.sub(" ", text)
        text = _OPTIONAL_CHARACTER.sub(" ", text)
        words: list[str] = re.findall("[a-z=]+", text)
        return max(words, key=len)


def rows(
    kind: Kind | None,
    *messages: Message,
    source: Source = Source.OWN,
    codes: Mapping[int, Kind] | None = None,
    ends_run: bool = False,
    signal: str = "",
) -> list[MessagePattern]:
    """The rows for messages that all mean the same."""
    if codes is None:
        codes = {}
    return [
        MessagePattern(
            pattern=message.pattern,
            example=message.example,
            kind=kind,
            source=source,
            codes=codes,
            ends_run=ends_run,
            signal=signal,
        )
        for message in messages
    ]


def notices(*messages: Message, ends_run: bool = False) -> list[MessagePattern]:
    """The rows for messages that say only that something else has failed."""
    return rows(None, *messages, source=Source.INDIRECT, ends_run=ends_run)


def harmless(*messages: Message) -> list[MessagePattern]:
    """The rows for lines that only look like errors.

    A line that differs from an error only in its digits needs one too, as `exited with code 0`
    does. Without it, the scan of a log would pass over every later line of that shape.
    """
    return rows(None, *messages, source=Source.HARMLESS)
