"""The state of each rank of a capture, from its own files and from the job's output."""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from pytest_cudarepro._capture.folder import Capture, Recording
from pytest_cudarepro._capture.records import Stack
from pytest_cudarepro._capture.world import World
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.raised import Raised
from pytest_cudarepro._facts.rank_state import Death, Progress, RankState, RankStates
from pytest_cudarepro._facts.stacks import Frame, Stacks
from pytest_cudarepro._inprocess import ring
from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._util.privacy import HIDDEN

_ABORT_DELAY_SECONDS = 0.5
"""An abort is often the echo of a crash, and deaths are not dated finely."""
_STALE_STACK_SECONDS = 5.0
_NOTED_FRAME = re.compile(r"(.*):(\d{1,9}) in (.*)")


def of_world(capture: Capture, world: World, events: Sequence[Event]) -> RankStates:
    """`events` are all the errors in the job's output."""
    printed: dict[int | None, list[Event]] = {}
    for event in events:
        if event.kind:
            printed.setdefault(event.rank, []).append(event)
    is_out_of_memory = any(event.kind is Kind.HOST_OUT_OF_MEMORY for event in events)
    # What C++ prints before it aborts has no rank. A peer's traceback may have none either.
    last_words = [event for event in printed.get(None, []) if "what():" in event.text]
    ranks = {}
    for rank, recording in world.ranks.items():
        own = printed.get(rank, [])
        state = of_process(rank, recording, own)
        if state.death and state.death.status == -signal.SIGABRT:
            state = replace(state, output=_output_of([*own, *last_words]))
        elif state.death and state.death.status == -signal.SIGKILL:
            state = replace(state, death=replace(state.death, ran_out_of_memory=is_out_of_memory))
        ranks[rank] = state
    return RankStates(ranks=ranks, missing=world.missing, has_one_clock=len(capture.hosts) == 1)


def of_process(rank: int, recording: Recording, printed: Sequence[Event] = ()) -> RankState:
    """`printed` are the errors that the job's output puts on this rank."""
    variables = recording.process.variables
    state = RankState(
        rank=rank,
        progress=Progress.GAVE_UP,
        calls=[call for call in recording.calls if not call.was_refused],
        refused_calls=[call for call in recording.calls if call.was_refused],
        has_all_calls=not recording.flaw,
        output=_output_of(printed),
        variables={name: HIDDEN if value is None else value for name, value in variables.items()},
    )
    ending, death = recording.ending, _death(recording, printed)
    if ending and recording.was_interrupted:
        return replace(state, progress=Progress.ENDED, stacks=Stacks(where=ending.errors[-1].where))
    if ending and recording.failing_exit_code:
        code = str(recording.failing_exit_code)
        system_exit = Raised(type="SystemExit", message=code, where=ending.where, is_exit=True)
        state = replace(state, errors=[ending.errors or (system_exit,)], failed_at=ending.at)
    elif death:
        state = replace(state, death=death, stacks=_stacks_at_death(recording, printed))
    elif recording.has_finished:
        return replace(state, progress=Progress.FINISHED)
    else:
        state = replace(state, progress=_progress(recording), stacks=_stacks_at_work(recording))
    return state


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
    if recording.gone_at:
        return Progress.ENDED
    if recording.host.is_live or recording.host.state.cut:
        return Progress.RUNNING
    return Progress.LAST_SEEN


def _death(recording: Recording, printed: Sequence[Event]) -> Death | None:
    """By the stacks of its crash, by its launcher's word, or by the exit code that it has noted."""
    at = recording.gone_at or math.inf
    deaths = [event for event in printed if event.is_a_death]
    names = [event.signal for event in deaths if event.signal in signal.Signals.__members__]
    number = None
    if recording.gone_at or not recording.host.state.cut:  # or it has crashed as it was ended
        number = recording.dumped_stacks.fatal_signal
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


def _stacks_at_death(recording: Recording, printed: Sequence[Event]) -> Stacks:
    stacks = recording.dumped_stacks
    if stacks.where:
        return _with_short_paths(stacks)
    # A job that has enabled faulthandler itself prints its stacks.
    lines = [event.place.where for event in printed if event.place and event.signal]
    return replace(_with_short_paths(stacks), where=next(filter(None, lines), None))


def _stacks_at_work(recording: Recording) -> Stacks:
    """From the dump of a stall if there is one, and otherwise from the rank's last note."""
    note, host = recording.stack, recording.host
    now = recording.gone_at or (host.state.cut or host.state).at
    if note and now - note.at > _STALE_STACK_SECONDS:  # it has held the GIL since
        note = None
    dumped = _with_short_paths(recording.dumped_stacks)
    if note is None:
        return dumped
    if dumped.where is None:
        return _of_note(note)
    # Only the rank itself could read the source of its line.
    if note.where == dumped.where:
        return replace(dumped, is_idle=note.is_idle, may_wait=note.may_wait)
    return dumped


def _of_note(note: Stack) -> Stacks:
    frames = []
    for text in note.frames:
        if parts := _NOTED_FRAME.fullmatch(text):
            frames.append(Frame(parts[1], int(parts[2]), parts[3]))
    return Stacks(
        threads=(tuple(frames),),
        where=note.where,
        collective=note.collective,
        is_idle=note.is_idle,
        may_wait=note.may_wait,
    )


def _with_short_paths(stacks: Stacks) -> Stacks:
    """Each file keeps only its own folder, as a capture's report and page are made to be shared."""
    threads = []
    for thread in stacks.threads:
        frames = [replace(frame, file="/".join(frame.file.split("/")[-2:])) for frame in thread]
        threads.append(tuple(frames))
    return replace(stacks, threads=tuple(threads))
