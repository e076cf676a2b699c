"""Reading the folders of a capture. What is damaged is left out, and noted."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from pytest_cudarepro._capture.records import Ending, Job, Note, Process, Stack, State, Termination
from pytest_cudarepro._diagnosis import journal
from pytest_cudarepro._facts.calls import Call, Op
from pytest_cudarepro._facts.stacks import Stacks
from pytest_cudarepro._inprocess import names, ring
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.json_files import NewerFormat, read_versioned
from pytest_cudarepro._util.text import in_natural_order

_MOST_BYTES = 4 << 20
_OF_LAUNCHERS = ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError")
_SILENT_HOST_SECONDS = 120
"""After this long without saving its state, another machine's `capture` counts as gone."""
_DAMAGED = "is cut short or damaged"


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
    def machine(self) -> str:
        return self.job.watcher.rpartition("-")[2]

    @property
    def logs(self) -> list[Path]:
        """The files of the job's output, up to the moment at which it was told to end."""
        cut = self.state.cut
        return [path for number, path in outputs_in(self.folder) if not cut or number < cut.output]

    def is_in_time(self, at: float) -> bool:
        """Whether something happened before the job was told to end, and so is evidence."""
        return self.state.cut is None or at <= self.state.cut.at


@dataclass(frozen=True, eq=False, kw_only=True)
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
        """When it was found dead."""
        at = self.host.state.gone.get(self.path.stem)
        if at is None or not self.host.is_in_time(at):
            return None
        return at

    @property
    def ended_at(self) -> float | None:
        if self.ending:
            return self.ending.at
        return self.gone_at

    @cached_property
    def exit_code(self) -> int | None:
        """As the C library has seen it. None after a signal or `os._exit`, and without glibc."""
        content = _content(self.path.with_suffix(names.EXIT))
        if len(content) != 1 or not (self.gone_at or self.ending or self.host.state.cut is None):
            return None
        return content[0]

    @property
    def failing_exit_code(self) -> int:
        """That of the exception or the `SystemExit` that has ended it, or else 0."""
        ending = self.ending
        if ending is None:
            return 0
        if ending.is_sure:
            return ending.code
        if self.exit_code is not None:
            return self.exit_code
        # It may have caught its `sys.exit`, and gone on. Only the job's own end tells.
        if self.host.state.status == 0:
            return 0
        return ending.code

    @property
    def was_interrupted(self) -> bool:
        errors = self.ending.errors if self.ending else ()
        return bool(errors) and errors[-1].type == "KeyboardInterrupt"

    @property
    def has_failed(self) -> bool:
        return bool(self.failing_exit_code or self.exit_code or self.dumped_stacks.fatal_signal)

    @property
    def has_finished(self) -> bool:
        return self.ending is not None and not self.has_failed

    @property
    def is_a_launcher(self) -> bool:
        errors = self.ending.errors if self.ending else ()
        return self.process.is_launcher or any(error.type in _OF_LAUNCHERS for error in errors)

    @cached_property
    def dumped_stacks(self) -> Stacks:
        """Those that a crash or a stall has made it write."""
        dump = _content(self.path.with_suffix(names.STACKS)).decode(errors="replace")
        return Stacks.of_dump(dump, is_local=False)

    @property
    def ops(self) -> list[tuple[ring.Entry, Op]]:
        return self._ops[0]

    @property
    def lacks_ops(self) -> bool:
        return self.host.job.ops and not self._ops[1] and not self.host.is_live

    @cached_property
    def _ops(self) -> tuple[list[tuple[ring.Entry, Op]], bool]:
        return _records(self.path.with_suffix(names.OPS), Op)


@dataclass
class Capture:
    """The folders of all hosts of one job."""

    hosts: list[Host] = field(default_factory=list)
    recordings: list[Recording] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def is_live(self) -> bool:
        return any(host.is_live for host in self.hosts)

    @property
    def has_ops(self) -> bool:
        return any(host.job.ops for host in self.hosts)

    @property
    def terminations(self) -> list[Termination]:
        return [host.state.cut for host in self.hosts if host.state.cut]

    @property
    def has_stalled(self) -> bool:
        """Whether `--stall` has ended the job."""
        return any(termination.signal is None for termination in self.terminations)

    @property
    def quiet_seconds(self) -> float:
        """For how long no rank had made a call or printed, by now or when the job was ended."""
        if self.has_stalled:
            return max(end.quiet for end in self.terminations if end.signal is None)
        return min((host.state.cut or host.state).quiet for host in self.hosts)

    def recordings_by_host(self) -> dict[Host, list[Recording]]:
        by_host: dict[Host, list[Recording]] = {host: [] for host in self.hosts}
        for recording in self.recordings:
            by_host[recording.host].append(recording)
        return by_host


def is_a_capture(name: str | Path) -> bool:
    """Whether it is a capture, or one host's folder of a capture."""
    return os.path.isdir(name) and bool(host_folders(Path(name)))


def is_named_like_a_host(path: Path) -> bool:
    return path.is_dir() and bool(re.fullmatch(rf"{names.HOST_PREFIX}\d+", path.name))


def host_folders(folder: Path) -> list[Path]:
    """Empty unless it is a capture, or one host's folder of a capture."""
    candidates = [folder, *filter(is_named_like_a_host, folder.glob(f"{names.HOST_PREFIX}*"))]
    return sorted(filter(_has_our_files, candidates), key=lambda path: in_natural_order(path.name))


def outputs_in(folder: Path) -> list[tuple[int, Path]]:
    """The files of the job's output, each after its number."""
    pattern = re.compile(names.OUTPUT.format(r"(\d{1,9})"))
    outputs = []
    for path in folder.iterdir():
        name = pattern.fullmatch(path.name)
        if name and path.is_file():
            outputs.append((int(name[1]), path))
    return sorted(outputs)


def read_hosts(folders: Sequence[Path]) -> Capture:
    """How the job stands on each host, without what its processes have recorded."""
    capture = Capture()
    distinct = {path.resolve(): path for folder in folders for path in host_folders(folder)}
    for folder in distinct.values():
        job, state = _read_job(folder / names.JOB), _read_state(folder / names.STATE)
        if job is None:
            capture.problems.append(f"{folder / names.JOB} is missing or damaged")
        if state is None:
            capture.problems.append(f"{folder / names.STATE} is missing or damaged")
        capture.hosts.append(Host(folder, job or Job(), state or State()))
    return capture


def read(folders: Sequence[Path]) -> Capture:
    capture = read_hosts(folders)
    for host in capture.hosts:
        capture.recordings += _recordings(host, capture.problems)
    return capture


def _has_our_files(folder: Path) -> bool:
    has_a_marker = any((folder / name).exists() for name in (names.MAY_WARN, names.HAS_WARNED))
    return has_a_marker or any(folder.glob(f"*-*-*{names.NOTES}"))


def _read_job(path: Path) -> Job | None:
    if not path.is_file():
        return None
    try:
        return msgspec.convert(read_versioned(path, names.FORMAT, 4), Job)
    except NewerFormat as error:
        raise BadInput(f"{path} {error}") from None
    except (BadInput, msgspec.ValidationError):
        return None


def _read_state(path: Path) -> State | None:
    try:
        return msgspec.json.decode(_content(path), type=State)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None


def _recordings(host: Host, problems: list[str]) -> Iterator[Recording]:
    for path in sorted(host.folder.glob(f"*{names.NOTES}")):
        notes, has_all_notes = _records(path, Note)
        last: dict[type, Any] = {}
        for _, note in notes:
            if isinstance(note, Process) or host.is_in_time(note.at):
                last[type(note)] = note
        if Process not in last:
            problems.append(f"{path} does not say which rank it is of, and is left out")
            continue
        calls: list[Call] = []
        flaw = None
        if last[Process].backend:
            calls, flaw = _calls(host, path)
        if not (flaw or has_all_notes or host.is_live):
            flaw = _DAMAGED
        stack = last.get(Stack)
        if stack and calls and stack.at < calls[-1].at:  # it has moved on since
            stack = None
        yield Recording(
            host=host,
            path=path,
            process=last[Process],
            ending=last.get(Ending),
            stack=stack,
            calls=calls,
            flaw=flaw,
        )


def _calls(host: Host, path: Path) -> tuple[list[Call], str | None]:
    """A rank's calls, and why the last ones may be missing."""
    file, flaw = path.with_suffix(names.CALLS), None
    if path.with_suffix(names.STOPPED).exists():
        file, flaw = path.with_suffix(names.STOPPED), "was turned off"
    calls, is_whole = journal.read_calls(_content(file))
    if not (is_whole or flaw):
        flaw = _DAMAGED
    return [call for call in calls if host.is_in_time(call.at)], flaw


def _records(path: Path, sort: object) -> tuple[list[tuple[ring.Entry, Any]], bool]:
    return journal.read_records(_content(path), names.RING_BYTES[path.suffix], sort)


def _content(path: Path) -> bytes:
    if not path.is_file():  # a pipe would never end
        return b""
    with path.open("rb") as file:
        return file.read(_MOST_BYTES)
