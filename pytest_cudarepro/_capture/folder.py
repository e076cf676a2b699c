"""Reading the folders of a capture. What is damaged is left out, and noted."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from pytest_cudarepro._capture.records import Ending, Job, Note, Process, Stack, State
from pytest_cudarepro._facts.calls import Call, Op
from pytest_cudarepro._inprocess import names, ring
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.json_files import NewerFormat, read_versioned
from pytest_cudarepro._util.text import in_natural_order

_MOST_BYTES = 4 << 20
_OF_LAUNCHERS = ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError")
_SILENT_HOST_SECONDS = 120
"""Its clock may differ from ours."""
_DECODERS: dict[str, Any] = {
    ending: msgspec.json.Decoder(kind)
    for ending, kind in {
        names.NOTES: Note,
        names.CALLS: Call,
        names.STOPPED: Call,
        names.OPS: Op,
    }.items()
}


@dataclass(frozen=True, eq=False)
class Host:
    """The folder of one `capture` command."""

    folder: Path
    job: Job
    state: State

    @property
    def is_live(self) -> bool:
        if self.state.status is not None or names.has_died(self.job.watcher):
            return False
        is_local = names.local_pid(self.job.watcher) is not None
        return is_local or time.time() - self.state.at < _SILENT_HOST_SECONDS

    @property
    def logs(self) -> list[Path]:
        end = self.state.cut.output if self.state.cut else float("inf")
        return [path for number, path in outputs_in(self.folder) if number < end]

    def is_in_time(self, at: float) -> bool:
        return self.state.cut is None or at <= self.state.cut.at


@dataclass(frozen=True, eq=False)
class Recording:
    """What one process has left, up to the moment at which the job was told to end."""

    host: Host
    path: Path
    process: Process
    ending: Ending | None = None
    stack: Stack | None = None
    calls: Sequence[Call] = ()
    flaw: str | None = None
    """Why its last calls may be missing."""

    @property
    def gone_at(self) -> float | None:
        at = self.host.state.gone.get(self.path.stem)
        return at if at is not None and self.host.is_in_time(at) else None

    @property
    def is_a_launcher(self) -> bool:
        errors = self.ending.errors if self.ending else ()
        return self.process.is_launcher or any(each.type in _OF_LAUNCHERS for each in errors)

    @cached_property
    def dump(self) -> str:
        """The stacks that a crash or a stall has made it write."""
        return _content(self.path.with_suffix(names.STACKS)).decode(errors="replace")

    @property
    def ops(self) -> list[tuple[ring.Entry, Op]]:
        return self._ops[0]

    @property
    def lacks_ops(self) -> bool:
        return self.host.job.ops and not self._ops[1] and not self.host.is_live

    @cached_property
    def _ops(self) -> tuple[list[tuple[ring.Entry, Op]], bool]:
        return _records(self.path.with_suffix(names.OPS))


@dataclass
class Capture:
    hosts: list[Host] = field(default_factory=list)
    recordings: list[Recording] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def is_named_like_a_host(path: Path) -> bool:
    return path.is_dir() and bool(re.fullmatch(rf"{names.HOST_PREFIX}\d+", path.name))


def host_folders(folder: Path) -> list[Path]:
    """Empty unless it is a capture, or one host's folder of a capture."""
    found = [
        each
        for each in [folder, *folder.glob(f"{names.HOST_PREFIX}*")]
        if is_named_like_a_host(each) or each is folder
        if any((each / name).exists() for name in (names.MAY_WARN, names.HAS_WARNED))
        or any(each.glob(f"*-*-*{names.NOTES}"))
    ]
    return sorted(found, key=lambda each: in_natural_order(each.name))


def outputs_in(folder: Path) -> list[tuple[int, Path]]:
    pattern = re.compile(names.OUTPUT.format(r"(\d{1,9})"))
    found = ((pattern.fullmatch(path.name), path) for path in folder.iterdir())
    return sorted((int(number[1]), path) for number, path in found if number and path.is_file())


def read_hosts(folders: Sequence[Path]) -> Capture:
    capture = Capture()
    distinct = {each.resolve(): each for folder in folders for each in host_folders(folder)}
    for folder in distinct.values():
        try:
            has_job = (folder / names.JOB).is_file()
            document = read_versioned(folder / names.JOB, names.FORMAT, 4) if has_job else None
            job = msgspec.convert(document, Job)
        except (BadInput, msgspec.ValidationError) as error:
            if isinstance(error, NewerFormat):
                raise BadInput(f"{folder / names.JOB} {error}") from None
            job = Job()
            capture.problems.append(f"{folder / names.JOB} is missing or damaged")
        try:
            state = msgspec.json.decode(_content(folder / names.STATE), type=State)
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            state = State()
            capture.problems.append(f"{folder / names.STATE} is missing or damaged")
        capture.hosts.append(Host(folder, job, state))
    return capture


def read(folders: Sequence[Path]) -> Capture:
    capture = read_hosts(folders)
    for host in capture.hosts:
        capture.recordings += _recordings(host, capture.problems)
    return capture


def _recordings(host: Host, problems: list[str]) -> Iterator[Recording]:
    for path in sorted(host.folder.glob(f"*{names.NOTES}")):
        entries, has_all_notes = _records(path)
        notes = [n for _, n in entries if isinstance(n, Process) or host.is_in_time(n.at)]
        last: dict[type, Any] = {type(note): note for note in notes}
        if Process not in last:
            problems.append(f"{path} does not say which rank it is of, and is left out")
            continue
        calls, flaw = _calls(host, path) if last[Process].backend else ([], None)
        if not (flaw or has_all_notes or host.is_live):
            flaw = "is cut short or damaged"
        stack = last.get(Stack)
        if stack and calls and stack.at < calls[-1].at:
            stack = None
        yield Recording(host, path, last[Process], last.get(Ending), stack, calls, flaw)


def _calls(host: Host, path: Path) -> tuple[list[Call], str | None]:
    has_stopped = path.with_suffix(names.STOPPED).exists()
    entries, is_whole = _records(path.with_suffix(names.STOPPED if has_stopped else names.CALLS))
    calls = {call.index: call for _, call in entries if host.is_in_time(call.at)}
    flaw = None if is_whole else "is cut short or damaged"
    return [calls[index] for index in sorted(calls)], "was turned off" if has_stopped else flaw


def _records(path: Path) -> tuple[list[tuple[ring.Entry, Any]], bool]:
    entries, is_whole = ring.read(_content(path), names.RING_BYTES[path.suffix])
    records = []
    for entry in entries:
        try:
            records.append((entry, _DECODERS[path.suffix].decode(entry.text)))
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            is_whole = False
    return records, is_whole


def _content(path: Path) -> bytes:
    if not path.is_file():  # a pipe would never end
        return b""
    with path.open("rb") as file:
        return file.read(_MOST_BYTES)
