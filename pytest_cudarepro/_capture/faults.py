"""How each rank has failed, by its own records and by the job's output."""

from __future__ import annotations

import math
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_cudarepro._capture.folder import Recording
from pytest_cudarepro._capture.records import Ending
from pytest_cudarepro._diagnosis import reading
from pytest_cudarepro._diagnosis.evidence import Evidence
from pytest_cudarepro._diagnosis.signatures import cause_among
from pytest_cudarepro._facts.calls import Call, Op
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.raised import Raised
from pytest_cudarepro._inprocess import ring
from pytest_cudarepro._isolation.protocol import stacks
from pytest_cudarepro._logs.cause import Triage
from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._util import places

_OF_CHECKS = ("ValueError", "TypeError", "AssertionError")
_ABORT_DELAY = 0.5
"""An abort is often the echo of a crash, and deaths are not dated finely."""


@dataclass(frozen=True)
class Fault:
    kind: Kind
    rank: int | None
    at: float
    text: str
    signal: str = ""
    where: str | None = None
    op: Op | None = None
    call: Call | None = None
    is_an_echo: bool = False
    """It arose while the rank was handling a timeout or a lost peer."""

    @property
    def evidence(self) -> Evidence:
        return Evidence(self.kind, self.rank, self.at, follows_a_peer=self.is_an_echo)

    @property
    def is_own(self) -> bool:
        return not (self.kind.is_collateral or self.is_an_echo or self.kind is Kind.STOPPED)


def of_rank(rank: int, recording: Recording, events: Sequence[Event]) -> Fault | None:
    """`events` are all that the job's output tells."""
    ending, own = recording.ending, [each for each in events if each.rank == rank and each.kind]
    if ending and ending.code and (ending.is_sure or recording.host.state.status != 0):
        return _of_ending(rank, recording, ending, own)
    number = stacks.fatal_signal(recording.dump)
    if number and (recording.gone_at or not recording.host.state.cut):
        return _of_death(rank, recording, signal.Signals(number).name, events)
    deaths = [each for each in own if each.is_a_death]
    if name := next(filter(None, (each.signal for each in deaths)), None):
        return _of_death(rank, recording, name, events)
    if (
        deaths and ending and not ending.is_sure
    ):  # nothing shows a `raise SystemExit` to the recorder
        return Fault(Kind.CRASH, rank, ending.at, deaths[0].text)
    return None


def of_another_process(recording: Recording) -> Fault | None:
    """Of one that is no rank, such as the script that goes on after its ranks have ended."""
    fault = of_rank(0, recording, ())
    return replace(fault, rank=None) if fault and not recording.is_a_launcher else None


def of_the_output(log_cause: Triage, ranks: dict[int, Recording]) -> Fault:
    recording = None if log_cause.rank is None else ranks.get(log_cause.rank)
    at = recording.gone_at if recording and not log_cause.cause.is_plain else None
    cause = log_cause.cause
    return Fault(
        log_cause.kind,
        log_cause.rank,
        at or math.inf,
        cause.text,
        cause.signal,
        log_cause.place.where,
    )


def of_vanished(rank: int, recording: Recording, status: int | None) -> Fault:
    """`status` is the process's own, if it is known."""
    if status is not None and status < 0:
        return _of_death(rank, recording, reading.describe_status(status), ())
    text = "it ended without an error or a normal exit, as after SIGKILL or os._exit"
    op = open_op(recording, None)
    return Fault(
        Kind.CRASH, rank, recording.gone_at or math.inf, text, "", op.where if op else None, op
    )


def open_op(recording: Recording, where: str | None) -> Op | None:
    """The op that it had begun and not finished. Other threads may have been in ops too."""
    begun = [op for entry, op in recording.ops if entry.mark == ring.OPEN]
    here = [op for op in begun if where is None or op.where in (where, None)]
    return here[-1] if here else None


def line_in_dump(dump: str, *, of_crash: bool) -> str | None:
    """The line of the thread that has crashed, or else of the main thread."""
    current = dump[dump.find("Current thread") :].partition("\n\n")[0] if of_crash else ""
    for text in (current, dump):
        for frames in stacks.threads(text)[:1]:
            if found := places.location((frame.file, frame.line) for frame in frames):
                return found
    return None


def _of_ending(rank: int, recording: Recording, ending: Ending, own: Sequence[Event]) -> Fault:
    errors = ending.errors
    if not errors:
        return Fault(Kind.CRASH, rank, ending.at, f"it exited with {ending.code}", "", ending.where)
    if errors[-1].type == "KeyboardInterrupt":
        return Fault(Kind.STOPPED, rank, ending.at, "KeyboardInterrupt", "SIGINT", errors[-1].where)
    chain = tuple(
        Raised(
            type=each.type,
            message=each.message,
            where=each.where,
            is_assertion=each.is_assertion,
            was_handled=each.was_handled,
        )
        for each in errors
    )
    failure = reading.from_errors([chain], rank, "\n".join(each.text for each in own))
    there = [each for each in errors if each.where == failure.location and not each.was_handled]
    there = there or [each for each in errors if each.where == failure.location]
    positions, indices = {each.op for each in there}, {each.call for each in there}
    ops = [op for entry, op in recording.ops if entry.position in positions]
    calls = [call for call in recording.calls if call.index in indices]
    # A collective's error comes from the wait that follows it.
    waited = failure.is_collateral or failure.kind is Kind.NCCL_ERROR
    waited |= any(each.in_distributed for each in there)
    last = [call for call in recording.calls[-1:] if call.where == failure.location]
    # The call may have been refused before it was recorded, on a line that had worked before.
    is_its_own = failure.is_collateral or not any(each.type in _OF_CHECKS for each in there)
    calls += last if waited and is_its_own else []
    return Fault(
        failure.kind,
        rank,
        ending.at,
        failure.message,
        where=failure.location,
        op=ops[0] if ops else None,
        call=calls[0] if calls else None,
        is_an_echo=failure.follows_a_peer,
    )


def _of_death(rank: int, recording: Recording, name: str, events: Sequence[Event]) -> Fault:
    own = [each for each in events if each.rank == rank and each.kind]
    printed = (each.place.where for each in own if each.place and each.signal == name)
    where = line_in_dump(recording.dump, of_crash=True) or next(filter(None, printed), None)
    op = open_op(recording, where)
    at = (recording.gone_at or math.inf) + _ABORT_DELAY * (name == "SIGABRT")
    fault = Fault(
        Kind.CRASH, rank, at, f"it died of {name}", name, where or (op.where if op else None), op
    )
    if not op and recording.calls and recording.calls[-1].where == where and not recording.ending:
        fault = replace(fault, call=recording.calls[-1])
    # Libraries print an error and then abort, and Linux or Slurm says why it has killed.
    reasons = [
        each
        for each in events
        if each.kind not in (None, Kind.CRASH, Kind.STOPPED) and not each.is_plain
        if (name == "SIGABRT" and (each.rank == rank or _may_be_last_words(each)))
        or (name == "SIGKILL" and each.kind is Kind.HOST_OUT_OF_MEMORY)
    ]
    if kinds := [each.kind for each in reasons if each.kind]:
        position = cause_among(kinds)
        return replace(fault, kind=kinds[position], text=reasons[position].text)
    return fault


def _may_be_last_words(event: Event) -> bool:
    """What C++ prints before it aborts has no rank. A peer's traceback may have none either."""
    return event.rank is None and "what():" in event.text
