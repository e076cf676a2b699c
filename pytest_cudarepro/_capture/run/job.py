"""Preparing a capture's folder, running the job, and naming the cause if it fails."""

from __future__ import annotations

import os
import re
import resource
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec

from pytest_cudarepro._capture import folder as folders
from pytest_cudarepro._capture.examination import examine_capture
from pytest_cudarepro._capture.records import Job, State
from pytest_cudarepro._capture.run.output import fill_closed_descriptors
from pytest_cudarepro._capture.run.supervisor import Supervisor
from pytest_cudarepro._capture.world import worlds_of
from pytest_cudarepro._facts.sanitizers import OwnTools
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.sanitizers import asked
from pytest_cudarepro._util import privacy
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import printable

_STALLED = 124
_FINDING = 1
_LOST_OUTPUT = 1
"""Without us in between, the job would have met that error itself."""


def capture_job(
    command: list[str],
    *,
    output: Path | None,
    ops: bool,
    stall: float | None,
    own_tools: OwnTools | None,
) -> int:
    """Run the job to its end, and give the code with which to exit."""
    fill_closed_descriptors()
    _check_program(command)
    folder = output
    if folder is None:
        folder = _new_name()
    host = _make_host_folder(folder, privacy.shown_command(command))
    try:
        _describe(host, command, ops, own_tools)
        supervisor = Supervisor(host, command, _environ(host, ops), stall)
    except OSError:
        shutil.rmtree(host)
        with suppress(OSError):
            folder.rmdir()
        raise
    state = supervisor.watch()
    has_a_finding = supervisor.has_a_finding
    try:
        has_failed = bool(state.status or state.cut)
        has_a_finding |= _tell(folder, supervisor.last_words, has_failed=has_failed)
    except Exception as error:  # the job's exit code matters more than our report
        with suppress(OSError):
            warn(f"cudarepro capture: could not read the capture: {error}")
    _flush_or_drop_our_report()
    if state.cut and state.cut.signal is None:
        return _STALLED
    if state.status:
        return _end_like(state.status)
    if has_a_finding:
        return _FINDING
    if supervisor.has_lost_output:
        return _LOST_OUTPUT
    return 0


def _check_program(command: list[str]) -> None:
    if shutil.which(command[0]):
        return
    problem = f"{privacy.shown_command(command)[0]} is not a program that can run"
    if "=" in command[0]:
        problem += "; set variables before cudarepro"
    raise BadInput(problem)


def _new_name() -> Path:
    while True:
        folder = Path(time.strftime("cudarepro-capture-%Y%m%d-%H%M%S"))
        if not folder.exists():
            return folder
        time.sleep(0.2)


def _make_host_folder(folder: Path, command: list[str]) -> Path:
    """This command's own folder. It may stand beside those of other hosts of a running job."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    content = _what_is_in_the_way(folder, command)
    if content is not None:
        raise BadInput(f"{folder} already holds {content}; give -o a new folder")
    folder.chmod(0o700)
    for number in count():
        host = folder / f"{names.HOST_PREFIX}{number}"
        with suppress(FileExistsError):
            host.mkdir(0o700)
            break
    return host.absolute()


def _what_is_in_the_way(folder: Path, command: list[str]) -> str | None:
    if not all(map(folders.is_named_like_a_host, folder.iterdir())):
        if folders.host_folders(folder):
            return "a capture"
        return "other files"
    capture = folders.read([folder])
    worlds = [world for world in worlds_of(capture.recordings) if not world.was_restarted]
    # A host that is just starting has no state yet.
    has_ended = any(host.job.watcher and not host.is_live for host in capture.hosts)
    neighbours = [host.job for host in capture.hosts if names.local_pid(host.job.watcher)]
    is_another_job = any(_form_of(job.command) != _form_of(command) for job in neighbours)
    has_all_its_ranks = worlds and all(world.backend and not world.missing for world in worlds)
    if has_ended or is_another_job or has_all_its_ranks:
        return "a capture"
    return None


def _form_of(command: Sequence[str]) -> str:
    """Launchers of one job that share a machine differ only in their numbers."""
    return re.sub(r"\d+", "", " ".join(command))


def _describe(host: Path, command: list[str], with_ops: bool, own_tools: OwnTools | None) -> None:
    job = Job(
        format=names.FORMAT,
        command=tuple(privacy.shown_command(command)),
        ops=with_ops,
        watcher=names.name_of_process(os.getpid()) or "",
        sanitize=own_tools.tools if own_tools else (),
        sanitize_ignore=own_tools.ignore if own_tools else (),
    )
    files = {
        names.STATE: msgspec.json.encode(State(at=time.time())),
        names.JOB: msgspec.json.encode(job),
        names.MAY_WARN: b"",
    }
    try:
        for name, content in files.items():
            (host / name).touch(0o600)
            (host / name).write_bytes(content)
        if own_tools:
            asked.ask(host, own_tools)
        names.open_folder(host)
    except OSError as error:
        with suppress(OSError):
            (host / names.MAY_WARN).touch(0o600)
        names.warn_that_recording_is_off(host, str(error.strerror))


def _environ(host: Path, with_ops: bool) -> dict[str, str]:
    own = {names.OPS_VARIABLE: str(int(with_ops)), names.PARENT_VARIABLE: str(os.getpid())}
    return os.environ | names.variables_to_watch(host, os.environ) | own


def _tell(folder: Path, last_words: list[str], *, has_failed: bool) -> bool:
    """On standard error, as standard output is the job's. It says whether there is a finding."""
    analysis, triage = examine_capture([folder], [], None)
    lines = [f"cudarepro: the capture is in {folder}"]
    has_problems = triage.capture is not None and bool(triage.capture.problems)
    is_amiss = has_failed or triage.failure or has_problems or analysis.situation.mismatch
    if is_amiss or triage.sanitizers:
        lines += triage.as_text()
    lines += [f"cudarepro: {line}" for line in last_words]
    print(printable("\n".join(lines)), file=sys.stderr)
    return triage.sanitizers is not None and triage.sanitizers.findings > 0


def _flush_or_drop_our_report() -> None:
    """Python would exit with 120 if it could not flush standard error at its end."""
    try:
        sys.stderr.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _end_like(status: int) -> int:
    """End as the job has. A shell stops its loop only for a program that a signal has ended."""
    if status >= 0:
        return status
    number = -status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    return 128 + number
