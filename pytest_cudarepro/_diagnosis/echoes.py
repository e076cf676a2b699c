"""Whether a process's error only reports what has happened to another process."""

from __future__ import annotations

import math
import re
from enum import Enum

from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.raised import Chain

_WRAPS_A_STATUS = re.compile(
    r"^(?:CalledProcessError|Process(?:Raised|Exited)Exception|ChildFailedError|BrokenProcessPool"
    r"|ActorDiedError|RayActorError|WorkerCrashedError|JobFailed)\b",
    re.MULTILINE,
)
_TELLS_A_STATUS = re.compile(
    r"return[ _]?code|exit[ _]?(?:code|status)|exited (?:with|unexpectedly)|non-zero exit"
    r"|is killed by signal|terminated with|(?:process|server|worker|engine)\b.{0,40}\bdied",
    re.IGNORECASE,
)
_LOST_CONNECTION = re.compile(
    r"^(?:Connection\w*Error|BrokenPipeError|EOFError|RemoteDisconnected|IncompleteRead|URLError"
    r"|ConnectError|ReadError|RemoteProtocolError|ChunkedEncodingError|ServerDisconnectedError"
    r"|ClientConnectorError|APIConnectionError|EngineDeadError|ActorUnavailableError)\b"
    r"|^\w+Error: .*\bb''",  # a read gives nothing once the other end has closed
    re.MULTILINE,
)
_CARRIES_AN_ERROR = re.compile(
    r"^(?:RayTaskError|_?RemoteTraceback)\b|Caught \w+ in DataLoader worker", re.MULTILINE
)
_VALUES_IN_AN_ASSERTION = re.compile(r"^ *\+ +(?:where|and) .*", re.MULTILINE)
"""pytest shows a whole `CompletedProcess`, with its status, for a check of its output."""
_COMPARED_CHARACTERS = 60
_LATE_DEATH_SECONDS, _LATE_ERROR_SECONDS = 5.0, 0.3


class Echo(Enum):
    STATUS = "an exit status, or a launcher's error around one"
    CONNECTION = "a lost connection"


def echo_in(failure: Failure) -> Echo | None:
    if failure.origin is None or failure.signal or failure.exit_code is not None:
        # It is a death, whose text is all that the process has printed.
        return Echo.CONNECTION if failure.is_collateral else None
    text = _VALUES_IN_AN_ASSERTION.sub("", failure.text)
    if failure.is_of_a_status or _WRAPS_A_STATUS.search(text):
        return Echo.STATUS
    if failure.is_collateral or _LOST_CONNECTION.search(text):
        return Echo.CONNECTION
    if _TELLS_A_STATUS.search(text):
        return Echo.STATUS
    return None


def has_come_first(cause: Failure, lost_connection: Failure) -> bool:
    """A death is dated only when it is found, and an error when it has closed its connections."""
    lateness = _LATE_ERROR_SECONDS
    if cause.signal or cause.exit_code is not None:
        lateness = _LATE_DEATH_SECONDS
    elif "refused" in lost_connection.text:
        lateness = 0
    return cause.at == math.inf or cause.at <= lost_connection.at + lateness


def is_a_carrier(text: str) -> bool:
    """Whether an error is one that a worker has sent, raised again."""
    return bool(_CARRIES_AN_ERROR.search(text))


def is_a_bare_exit(failure: Failure) -> bool:
    """Whether the process has exited with a code, and no more is known of why."""
    return failure.kind is Kind.CRASH and not failure.signal


def carries(failure: Failure, sent: Chain) -> bool:
    if not sent or not is_a_carrier(failure.text):
        return False
    first_line = sent[-1].message.strip().partition("\n")[0][:_COMPARED_CHARACTERS]
    return sent[-1].type in failure.text and first_line in failure.text


def names_pid(failure: Failure, pid: str) -> bool:
    pattern = rf"\bpid(?:\(s\))?\W{{1,2}}{re.escape(pid)}\b"
    return bool(re.search(pattern, failure.text, re.IGNORECASE))
