"""The state of each process of a capture, from its own files and from the job's output."""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from pytest_cudarepro._capture.recording import Recording
from pytest_cudarepro._capture.records import Ending, SentError
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.raised import Chain, Raised
from pytest_cudarepro._facts.rank_state import A_MOMENT_SECONDS, Death, Progress, RankState
from pytest_cudarepro._facts.stacks import Frame, Stacks, Thread
from pytest_cudarepro._inprocess import ring
from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._util import places
from pytest_cudarepro._util.privacy import HIDDEN

_ABORT_DELAY_SECONDS = 0.5
"""An abort is often the echo of a crash, and deaths are not dated finely."""
_STALE_STACK_SECONDS = 5.0
_NOTED_FRAME = re.compile(r"(.*):(\d{1,9}) in (.*)")


class Printed:
    """What the job's output tells of each process. A line names a rank, but not its world."""

    def __init__(self, events: Sequence[Event] = (), text: str = "") -> None:
        """`text` is a test's own output, which its children share unless they have their own."""
        self._text = text
        self._by_rank: dict[int | None, list[Event]] = {}
        for event in events:
            if event.kind:
                self._by_rank.setdefault(event.rank, []).append(event)
        self.is_out_of_memory = any(event.kind is Kind.HOST_OUT_OF_MEMORY for event in events)

    def of_rank(self, rank: int | None) -> list[Event]:
        if rank is None:
            return []
        return self._by_rank.get(rank, [])

    def before_death(self, recording: Recording, rank: int | None, death: Death) -> str:
        if recording.as_child and recording.as_child.output and not self._text:
            return recording.as_child.output
        events, of_no_rank = self.of_rank(rank), self._by_rank.get(None, [])
        if not (recording.process.backend or rank is not None):
            events = [event for event in of_no_rank if not event.is_a_death]
        elif death.status == -signal.SIGABRT:
            # What C++ prints before it aborts has no rank. A peer's traceback may have none either.
            events = events + [event for event in of_no_rank if "what():" in event.text]
        own = recording.as_child.output if recording.as_child else ""
        return "\n".join(filter(None, [self._text, _output_of(events), own]))


def of_process(number: int, recording: Recording, printed: Printed, rank: int | None) -> RankState:
    """`rank` is what the job's output calls it, if that can mean no other process."""
    variables, events = recording.process.variables, printed.of_rank(rank)
    now = recording.host.seen_until
    state = RankState(
        rank=number,
        progress=Progress.GAVE_UP,
        calls=[call for call in recording.calls if not call.was_refused],
        refused_calls=[call for call in recording.calls if call.was_refused],
        memberships=recording.memberships,
        has_all_calls=not recording.flaw,
        is_making_calls=any(now - call.at < A_MOMENT_SECONDS for call in recording.calls[-1:]),
        output=_output_of(events),
        variables={name: HIDDEN if value is None else value for name, value in variables.items()},
    )
    ending, death = recording.ending, _death(recording, events)
    if ending and recording.was_interrupted:
        return replace(state, progress=Progress.ENDED, stacks=Stacks(where=ending.errors[-1].where))
    # Its peers' launcher may end a pytest while that still writes its report.
    failed_test = recording.failed_test
    if (
        failed_test
        and failed_test.errors
        and recording.exit_code != 0
        and not recording.fatal_signal
    ):
        return with_error(state, recording, failed_test.errors, failed_test)
    if ending and recording.failing_exit_code and recording.has_failed:
        code = str(recording.failing_exit_code)
        system_exit = Raised(type="SystemExit", message=code, where=ending.where, is_exit=True)
        return with_error(state, recording, ending.errors or (system_exit,), ending)
    if death:
        if death.status == -signal.SIGKILL:
            death = replace(death, ran_out_of_memory=printed.is_out_of_memory)
        output = printed.before_death(recording, rank, death)
        stacks = _stacks_at_death(recording, events, output)
        return replace(state, death=death, output=output, stacks=stacks)
    if recording.has_finished:
        return replace(state, progress=Progress.FINISHED)
    return replace(state, progress=_progress(recording), stacks=_stacks_at_work(recording))


def with_error(
    state: RankState, recording: Recording, errors: Chain, note: Ending | SentError
) -> RankState:
    """Below a test, its frames are shown too, as its own traceback may have gone nowhere."""
    stacks = Stacks()
    if recording.host.test_file and note.frames:
        stacks = Stacks.of_threads([_frames_in(note.frames)], recording.host.test_file)
    return replace(
        state, progress=Progress.GAVE_UP, errors=[errors], failed_at=note.at, stacks=stacks
    )


def with_ops(state: RankState, recording: Recording) -> RankState:
    """Reading a rank's ops takes long, so it is done only for those that may be blamed."""
    ops = recording.ops
    return replace(
        state,
        open_ops=[op for entry, op in ops if entry.mark == ring.OPEN],
        failed_ops={entry.position: op for entry, op in ops if entry.mark == ring.RAISED},
    )


def as_vanished(state: RankState, recording: Recording, status: int | None) -> RankState:
    """The state of a rank that was gone first, and has left no word."""
    death = Death(status=status, at=recording.gone_at or math.inf)
    return replace(state, progress=Progress.GAVE_UP, death=death, stacks=Stacks())


def _output_of(events: Sequence[Event]) -> str:
    return "\n".join(event.text for event in events if not event.is_plain)


def _progress(recording: Recording) -> Progress:
    if recording.gone_at or recording.was_told_to_end:
        return Progress.ENDED
    if recording.host.is_live or recording.host.state.cut:
        return Progress.RUNNING
    return Progress.LAST_SEEN


def _death(recording: Recording, printed: Sequence[Event]) -> Death | None:
    """By the stacks of its crash, by its parent's or its launcher's word, or by its exit code."""
    if recording.was_ended:
        return None
    at = recording.gone_at or math.inf
    deaths = [event for event in printed if event.is_a_death]
    names = [event.signal for event in deaths if event.signal in signal.Signals.__members__]
    number = recording.fatal_signal
    if number is None and names:
        number = signal.Signals[names[0]]
    if number == signal.SIGABRT:
        at += _ABORT_DELAY_SECONDS
    if number:
        return Death(status=-number, at=at)
    if recording.exit_code:
        return Death(status=recording.exit_code, at=at)
    # Without glibc, and in a capture by version 0.1.0, only the launcher sees a `raise SystemExit`.
    ending = recording.ending
    if deaths and ending and not ending.is_sure:
        code = re.search(r"code\W{1,4}(\d{1,3})\b", deaths[0].text)
        return Death(status=int(code[1]) if code else None, at=ending.at)
    return None


def _stacks_at_death(recording: Recording, printed: Sequence[Event], output: str) -> Stacks:
    stacks = recording.dumped_stacks
    if stacks.where:
        return _as_shown(stacks, recording)
    # A job that has enabled faulthandler itself prints its stacks.
    in_output = recording.stacks_in(output)
    if in_output.fatal_signal and in_output.fatal_signal == recording.fatal_signal:
        return _as_shown(in_output, recording)
    lines = [event.place.where for event in printed if event.place and event.signal]
    return replace(_as_shown(stacks, recording), where=next(filter(None, lines), None))


def _stacks_at_work(recording: Recording) -> Stacks:
    """From the dump of a stall if there is one, and otherwise from the rank's last note."""
    note, host = recording.stack, recording.host
    now = recording.gone_at or host.seen_until
    if note and now - note.at > _STALE_STACK_SECONDS:  # it has held the GIL since
        note = None
    stacks = recording.dumped_stacks
    if note and stacks.where is None and not stacks.awaits_a_task:
        threads = [_frames_in(note.frames)]
        stacks = replace(
            Stacks.of_threads(threads, host.test_file, is_local=host.test_file is not None),
            where=note.where,
            collective=note.collective,
            busy_at=None if note.collective else note.where,
        )
    # Only the rank itself could read the source of its line.
    if note and note.where == stacks.where:
        stacks = replace(stacks, is_idle=note.is_idle, may_wait=note.may_wait)
        if note.waits_for_a_process and stacks.busy_at == note.where:
            stacks = replace(stacks, waits_for_a_process=True, busy_at=None)
    return _as_shown(stacks, recording)


def _frames_in(lines: Sequence[str]) -> Thread:
    frames = []
    for text in lines:
        if parts := _NOTED_FRAME.fullmatch(text):
            frames.append(Frame(parts[1], int(parts[2]), parts[3]))
    return tuple(frames)


def _has_a_users_frame(thread: Thread) -> bool:
    return any(places.distance_from_user(frame.file) != places.FRAMEWORK for frame in thread)


def _as_shown(stacks: Stacks, recording: Recording) -> Stacks:
    """Each file keeps only its own folder, as a capture's report and page are made to be shared."""
    if not stacks.fatal_signal:  # libraries such as Ray have many idle threads
        others = [thread for thread in stacks.threads[1:] if _has_a_users_frame(thread)]
        stacks = replace(stacks, threads=(*stacks.threads[:1], *others))
    if recording.host.test_file:
        return stacks
    threads = []
    for thread in stacks.threads:
        frames = [replace(frame, file="/".join(frame.file.split("/")[-2:])) for frame in thread]
        threads.append(tuple(frames))
    return replace(stacks, threads=tuple(threads))
