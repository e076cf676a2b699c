"""Everything that the leader and its followers say to each other, and its form as JSON.

Whoever reaches torchrun's store can write to it. So a message is checked against its type, and
holds no code and no process to signal. Of the files that its stacks name, single lines are read for
the report.
"""

from __future__ import annotations

import json
from typing import Any, Literal, TypedDict

import msgspec

from pytest_cudarepro._hosts.orders import Order, Tagged
from pytest_cudarepro._isolation.parent.outcome import Evidence, Vitals
from pytest_cudarepro._isolation.parent.rank_link import RankStage
from pytest_cudarepro._isolation.protocol.messages import (
    LiveText,
    Quit,
    Ready,
    Refused,
    Report,
    Snapshot,
)
from pytest_cudarepro._items.admission import NotRunnable

LogName = Literal["stdout", "stderr", "log", "stacks", "sanitizer", "ledgers"]


# About the whole session.


class Hello(Tagged, frozen=True, kw_only=True):
    """A follower's first message."""

    version: str
    host: int
    local_rank: int
    is_on_loopback: bool
    tests: tuple[str, ...]
    """The tests for several hosts that it has collected."""


class Welcome(Tagged, frozen=True, kw_only=True):
    """The leader's answer, once every follower has said `Hello`."""

    tests: tuple[str, ...]
    """The same tests, in the order in which they will run."""
    seed: int


class Heartbeat(Tagged, frozen=True):
    """A sign that its sender is alive."""


class GiveUp(Tagged, frozen=True):
    """No further test can run on several hosts."""

    reason: str


class Done(Tagged, frozen=True):
    """Its sender has run all the tests that it will run."""

    exit_code: int


class FinalExitCode(Tagged, frozen=True):
    """The exit code for every pytest of the job."""

    exit_code: int


# About one test.


class Arrived(Tagged, frozen=True, kw_only=True):
    """A host has come to a test, and says what it has found for itself."""

    test: str
    obstacle: NotRunnable | None
    traits: dict[str, str]
    """What must be the same on every host, each under the words for it."""
    gpus: tuple[str, ...]
    """The UUIDs of the GPUs that it may use."""


class Reported(Tagged, frozen=True, kw_only=True):
    """The leader's reports of a test, in pytest's serialized form."""

    reports: tuple[dict[str, Any], ...]
    is_last: bool
    """Whether a host has left, so that the session ends here."""


# About one run of a test's ranks.


class Start(Tagged, frozen=True, kw_only=True):
    """The follower is to start its ranks."""

    prefix: str
    is_one_machine: bool
    run: int
    draw: int
    blocks_launches: bool


class Broken(Tagged, frozen=True):
    """The follower cannot run its ranks."""

    error: str


class RankOrder(Tagged, frozen=True, kw_only=True):
    rank: int
    order: Order


class RankStatus(Tagged, frozen=True, kw_only=True):
    """The whole state of a rank. Its times are on its own host's clock."""

    rank: int
    orders_received: int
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


class RankText(Tagged, frozen=True, kw_only=True):
    """A rank has text that is to be shown at once."""

    rank: int
    request: LiveText


class RankQuit(Tagged, frozen=True, kw_only=True):
    """A rank has called `pytest.exit`."""

    rank: int
    request: Quit


class RankEvidence(Tagged, frozen=True, kw_only=True):
    """The answer to `GiveEvidence`."""

    rank: int
    evidence: Evidence


class Close(Tagged, frozen=True):
    """The follower is to end its ranks."""


class RankLogs(Tagged, frozen=True, kw_only=True):
    """What a rank that has ended has printed, and the text of its log files."""

    rank: int
    output: dict[str, str]
    logs: dict[LogName, str]


class Closed(Tagged, frozen=True):
    """The follower's ranks are gone, and their logs are sent."""


AboutRank = RankStatus | RankText | RankQuit | RankEvidence | RankLogs
Message = (
    Hello | Welcome | Heartbeat | GiveUp | Done | FinalExitCode
    | Arrived | Reported
    | Start | Broken | RankOrder | AboutRank | Close | Closed
)  # fmt: skip


class Envelope(msgspec.Struct, frozen=True, kw_only=True):
    """A message, with the times from which two hosts compare their clocks."""

    message: Message
    sent_at: float
    lag: float
    """The sender's `Peer.lag_here` for the receiver."""


class _ReportData(TypedDict):
    """The fields of a serialized report that the plugin reads."""

    outcome: Literal["passed", "failed", "skipped", "rerun"]
    when: str
    longrepr: str | tuple[str, int, str] | dict[str, Any] | None
    user_properties: list[tuple[Any, Any]]


def encode(envelope: Envelope) -> bytes:
    # Unlike msgspec's own JSON, this keeps lone surrogates and infinite times.
    return json.dumps(msgspec.to_builtins(envelope)).encode()


def decode(data: bytes) -> Envelope:
    """Read a message. Anything else raises `ValueError`."""
    try:
        envelope = msgspec.convert(json.loads(data), Envelope)
        msgspec.convert(_reports_in(envelope.message), list[_ReportData])
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(error) from None
    return envelope


def _reports_in(message: Message) -> list[dict[str, Any]]:
    if isinstance(message, Reported):
        return list(message.reports)
    if isinstance(message, RankStatus) and message.report:
        return [message.report.data, *message.report.subtests]
    return []
