"""Reading the folders of a capture. What is damaged is left out, and noted."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pytest_cudarepro._capture.notes import read_recordings
from pytest_cudarepro._capture.recording import Host, Recording, content_of
from pytest_cudarepro._capture.records import Job, State, Termination
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.json_files import NewerFormat, read_versioned
from pytest_cudarepro._util.text import in_natural_order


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

    @property
    def longest_silence(self) -> float:
        return max((host.state.longest_silence for host in self.hosts), default=0)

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


def read_hosts(folders: Sequence[Path]) -> Capture:
    """How the job stands on each host, without what its processes have recorded."""
    capture = Capture()
    distinct = {path.resolve(): path for folder in folders for path in host_folders(folder)}
    for folder in distinct.values():
        job, state = _read_job(folder / names.JOB), read_state(folder / names.STATE)
        if job is None:
            capture.problems.append(f"{folder / names.JOB} is missing or damaged")
        if state is None:
            capture.problems.append(f"{folder / names.STATE} is missing or damaged")
        capture.hosts.append(Host(folder, job or Job(), state or State()))
    return capture


def read(folders: Sequence[Path]) -> Capture:
    capture = read_hosts(folders)
    for host in capture.hosts:
        capture.recordings += read_recordings(host, host.folder, capture.problems)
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


def read_state(path: Path) -> State | None:
    try:
        return msgspec.json.decode(content_of(path), type=State)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None
