"""Reading the notes of all processes of one host, of which some tell of each other."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from pytest_cudarepro._capture.recording import Host, Recording, content_of, records_in
from pytest_cudarepro._capture.records import (
    Child,
    Ending,
    Note,
    Process,
    SentError,
    Signalled,
    Stack,
    Submission,
)
from pytest_cudarepro._diagnosis import journal
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util import processes

_DAMAGED = "is cut short or damaged"
_ENDING_SECONDS = 60.0
"""A process that lives for longer after a signal has got over it."""
_MOST_UNWATCHED, _MOST_SENT_ERRORS = 64, 16


@dataclass
class _Notes:
    """Those of one process that are evidence."""

    path: Path
    is_whole: bool
    by_sort: dict[type, list[Any]] = field(default_factory=dict)

    def all_of(self, sort: type) -> list[Any]:
        """A pinned note is written again in each lap of the ring, and stands here once."""
        return sorted(set(self.by_sort.get(sort, ())), key=lambda note: note.at)

    def last(self, sort: type) -> Any:
        return self.by_sort.get(sort, [None])[-1]


def read_recordings(host: Host, folder: Path, problems: list[str]) -> list[Recording]:
    """One for each watched process, and for each other child that has failed or still runs."""
    everyone = []
    for path in sorted(folder.glob(f"*{names.NOTES}")):
        notes = _read_notes(host, path)
        if notes.last(Process):
            everyone.append(notes)
        elif path.exists() and not host.is_live:
            problems.append(f"{path} does not say which rank it is of, and is left out")

    children: dict[str, tuple[Child, _Notes]] = {}
    signals: dict[str, float] = {}
    for notes in everyone:
        for child in notes.by_sort.get(Child, ()):
            children[child.name] = child, notes
        for signalled in notes.all_of(Signalled):
            signals.setdefault(signalled.name, signalled.at)

    recordings = {notes.path.stem: _of_watched(host, notes) for notes in everyone}
    for recording in _of_unwatched(host, children):
        recordings.setdefault(recording.name, recording)
    noted = {name: _with_status_by_now(child, host) for name, (child, _) in children.items()}
    if host.state.first and host.state.status is not None and not host.state.cut:
        state = host.state
        first = Child(at=state.at, began=state.began, name=state.first, status=state.status)
        noted.setdefault(state.first, first)
    told = []
    for name, recording in recordings.items():
        recording = _after_signal(replace(recording, as_child=noted.get(name)), signals.get(name))
        if recording.is_watched or not recording.has_finished:
            told.append(recording)
    return told


def _read_notes(host: Host, path: Path) -> _Notes:
    records, is_whole = records_in(path, Note)
    notes = _Notes(path, is_whole)
    for _, note in records:
        if isinstance(note, Process) or host.is_in_time(note.at):
            notes.by_sort.setdefault(type(note), []).append(note)
    return notes


def _of_watched(host: Host, notes: _Notes) -> Recording:
    process = notes.last(Process)
    made, flaw = _read_calls(notes.path, is_a_rank=bool(process.backend))
    calls = [call for call in made.calls if host.is_in_time(call.at)]
    if not (flaw or notes.is_whole or host.is_live):
        flaw = _DAMAGED
    stack = notes.last(Stack)
    if stack and calls and stack.at < calls[-1].at:  # it has moved on since
        stack = None
    return Recording(
        host=host,
        path=notes.path,
        process=process,
        ending=notes.last(Ending),
        stack=stack,
        sent_errors=notes.all_of(SentError)[-_MOST_SENT_ERRORS:],
        last_start=max((child.began for child in notes.by_sort.get(Child, ())), default=0),
        submissions=notes.all_of(Submission),
        calls=calls,
        memberships=made.memberships,
        flaw=flaw,
    )


def _read_calls(path: Path, *, is_a_rank: bool) -> tuple[journal.CallRecords, str | None]:
    """A process's calls, and why the last ones may be missing."""
    file, flaw = path.with_suffix(names.CALLS), None
    if path.with_suffix(names.STOPPED).exists():
        file, flaw = path.with_suffix(names.STOPPED), "was turned off"
    records = journal.read_calls(content_of(file))
    if not (records.is_whole or flaw) and (is_a_rank or file.exists()):
        flaw = _DAMAGED
    return records, flaw


def _of_unwatched(host: Host, children: dict[str, tuple[Child, _Notes]]) -> Iterator[Recording]:
    telling = [pair for pair in children.values() if pair[0].status != 0]
    live = [pair for pair in telling if pair[0].status is None]
    failed = sorted((pair for pair in telling if pair[0].status), key=lambda pair: pair[0].at)
    for child, parent in live + failed[-_MOST_UNWATCHED:]:
        if "/" in child.name or "." in child.name or not child.name:  # the note is damaged
            continue
        process = Process(
            began=child.began,
            rank=None,
            size=None,
            backend=None,
            label=child.label or "a program",
            ancestors=(parent.path.stem, *parent.last(Process).ancestors),
        )
        path = parent.path.with_stem(child.name)
        yield Recording(host=host, path=path, process=process, is_watched=False)


def _with_status_by_now(child: Child, host: Host) -> Child:
    """A parent that hangs has not reaped its child, but Linux shows the status until it does."""
    pid = names.local_pid(child.name)
    if child.status is not None or pid is None or not (host.is_live or host.test_file):
        return child
    status = None
    if names.name_of_process(pid, dead_or_alive=True) == child.name:
        status = processes.unreaped_status(pid)
    if status is None:
        return child
    at = min(time.time(), host.seen_until)
    return msgspec.structs.replace(child, status=status, at=at)


def _after_signal(recording: Recording, signalled_at: float | None) -> Recording:
    """What a process does once it was told to end is no evidence against it."""
    if signalled_at is None:
        return recording
    ended_at = recording.ended_at or recording.host.seen_until
    if not signalled_at <= ended_at < signalled_at + _ENDING_SECONDS:
        return recording
    sent = [error for error in recording.sent_errors if error.at < signalled_at]
    return replace(recording, was_told_to_end=True, ending=None, sent_errors=sent)
