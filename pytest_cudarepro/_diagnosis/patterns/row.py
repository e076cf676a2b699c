"""One wording, and what it means."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

from pytest_cudarepro._facts.kinds import Kind

_INNERMOST_GROUP = re.compile(r"\([^()]*\)")


class Source(Enum):
    """How the speaker stands to the failure."""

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


@dataclass(frozen=True)
class MessagePattern:
    pattern: str
    """Searched in a line in lower case, with single spaces. `|` may only be within a group.

    These groups have a meaning: `rank`, `local` (a rank within its node), `task` (Slurm's),
    `absent` (the ranks waited for), `signal` (a number, name or description), `pid` and `code`.
    """
    kind: Kind | None
    """None for a mere notice that something else has failed."""
    source: Source = Source.OWN
    codes: Mapping[int, Kind] = field(default_factory=dict)
    """The kinds for some values of the group `code`."""
    ends_run: bool = False
    """A launcher prints it once all its processes are gone."""
    signal: str = ""

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    @cached_property
    def keyword(self) -> str:
        """Letters that every match holds. They are far quicker to look for than the pattern."""
        text, count = re.sub(r"\\.|\[(?:\\.|[^]])*\]", " ", self.pattern), 1
        while count:
            text, count = _INNERMOST_GROUP.subn(" ", text)
        words: list[str] = re.findall("[a-z=]+", re.sub(r".[?*{]", " ", text))
        return max(words, key=len)


def rows(kind: Kind | None, *patterns: str, **details: Any) -> list[MessagePattern]:
    return [MessagePattern(pattern, kind, **details) for pattern in patterns]


def notices(*patterns: str, **details: Any) -> list[MessagePattern]:
    return rows(None, *patterns, source=Source.INDIRECT, **details)


def harmless(*patterns: str) -> list[MessagePattern]:
    return rows(None, *patterns, source=Source.HARMLESS)
