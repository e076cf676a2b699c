"""Everything that members say to each other, and its form as JSON.

Whoever reaches torchrun's store can write to it. So a letter is checked against its type, and
holds no code, no path to open and no process to signal.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

import msgspec

from pytest_cudarepro._isolation.parent.rank_link import RankStage
from pytest_cudarepro._isolation.protocol.messages import (
    LiveText,
    Quit,
    Ready,
    Refused,
    Report,
    Snapshot,
)
from pytest_cudarepro._isolation.protocol.outcome import Vitals

LogName = Literal["stdout", "stderr", "stacks", "sanitizer"]
Order = Literal[
    "set up", "call", "tear down", "leave", "join", "hang up",
    "look", "inspect", "dump stacks", "give evidence", "kill", "dismiss",
]  # fmt: skip


# About the run.


@dataclass(frozen=True)
class Hello:
    version: str
    host: int
    local_rank: int
    is_on_loopback: bool
    tests: tuple[str, ...]
    """Those for several hosts that it has collected."""


@dataclass(frozen=True)
class Welcome:
    tests: tuple[str, ...]
    """In the order in which they will run."""
    seed: int


@dataclass(frozen=True)
class Heartbeat:
    """Says only that its sender is alive."""


@dataclass(frozen=True)
class GiveUp:
    reason: str


@dataclass(frozen=True)
class Done:
    exit_code: int


@dataclass(frozen=True)
class FinalExitCode:
    exit_code: int
    """For every member."""


# About one test.


@dataclass(frozen=True)
class Obstacle:
    outcome: Literal["skipped", "error", "failed"]
    reason: str
    missing_hardware: tuple[str, str] | None = None
    """What is needed, and what was found."""


@dataclass(frozen=True)
class Arrived:
    test: str
    obstacle: Obstacle | None
    traits: dict[str, str]
    """What must be the same on every host, each under the words for it."""
    gpus: tuple[str, ...]
    """The UUIDs of those that it may use."""


@dataclass(frozen=True)
class Reported:
    reports: tuple[dict[str, Any], ...]
    is_last: bool
    """A host has left, so the run ends here."""


# About one run of a test's ranks.


@dataclass(frozen=True)
class Start:
    prefix: str
    is_one_machine: bool
    run: int
    draw: int
    blocks_launches: bool


@dataclass(frozen=True)
class Broken:
    """The follower cannot run its ranks."""

    error: str


@dataclass(frozen=True)
class Command:
    rank: int
    deed: Order


@dataclass(frozen=True)
class RankStatus:
    """The whole state of a rank. Its times are on its own host's clock."""

    rank: int
    commands: int
    """How many of them it has had."""
    state: RankStage
    vitals: Vitals
    ready: Ready | None
    report: Report | None
    refused: Refused | None
    snapshot: Snapshot | None
    alarm_at: float
    may_yet_abort: bool
    stack_bytes: int
    hash_seed: str


@dataclass(frozen=True)
class Asked:
    rank: int
    text: LiveText | None = None
    quit: Quit | None = None


@dataclass(frozen=True)
class Evidence:
    rank: int
    stacks: str
    output: str
    variables: dict[str, str]


@dataclass(frozen=True)
class Close:
    pass


@dataclass(frozen=True)
class RankLogs:
    rank: int
    output: dict[str, str]
    logs: dict[LogName, str]


@dataclass(frozen=True)
class Closed:
    pass


Letter = (
    Hello | Welcome | Heartbeat | GiveUp | Done | FinalExitCode
    | Arrived | Reported
    | Start | Broken | Command | RankStatus | Asked | Evidence | Close | RankLogs | Closed
)  # fmt: skip
_TYPES: dict[str, Any] = {each.__name__: each for each in get_args(Letter)}


@dataclass(frozen=True)
class Envelope:
    letter: Letter
    sent_at: float
    lag: float = math.inf
    """The least by which the sender's clock has been ahead of `sent_at` in a letter to it."""


class _OnTheWire(TypedDict):
    type: str
    body: dict[str, Any]
    sent_at: float
    lag: float


class _ReportData(TypedDict):
    outcome: Literal["passed", "failed", "skipped", "rerun"]
    when: str
    longrepr: str | tuple[str, int, str] | dict[str, Any] | None
    user_properties: list[tuple[Any, Any]]


def encode(envelope: Envelope) -> bytes:
    letter = envelope.letter
    body = msgspec.to_builtins(letter)
    whole = _OnTheWire(
        type=type(letter).__name__, body=body, sent_at=envelope.sent_at, lag=envelope.lag
    )
    # Unlike msgspec's own JSON, this keeps lone surrogates and infinite times.
    return json.dumps(whole).encode()


def decode(data: bytes) -> Envelope:
    """Raises `ValueError` for anything but a letter."""
    try:
        whole = msgspec.convert(json.loads(data), _OnTheWire)
        if whole["type"] not in _TYPES:
            raise ValueError("its type is unknown")
        letter = msgspec.convert(whole["body"], _TYPES[whole["type"]])
        if isinstance(letter, Reported):
            msgspec.convert(letter.reports, tuple[_ReportData, ...])
        elif isinstance(letter, RankStatus) and letter.report:
            msgspec.convert([letter.report.data, *letter.report.subtests], list[_ReportData])
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(error) from None
    return Envelope(letter, whole["sent_at"], whole["lag"])
