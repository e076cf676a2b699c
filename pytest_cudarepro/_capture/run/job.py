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
from pytest_cudarepro._capture import report
from pytest_cudarepro._capture.examination import examine_capture
from pytest_cudarepro._capture.records import Job, State
from pytest_cudarepro._capture.run.supervisor import Supervisor
from pytest_cudarepro._capture.world import world_of
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util import privacy
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import printable

_STALLED = 124
_BOOT = Path(names.__file__).with_name("boot")


def capture_job(command: list[str], *, output: Path | None, ops: bool, stall: float | None) -> int:
    if not shutil.which(command[0]):
        hint = "; set variables before cudarepro" if "=" in command[0] else ""
        raise BadInput(f"{privacy.shown_command(command)[0]} is not a program that can run{hint}")
    folder = output or _new_name()
    host = _claim(folder, privacy.shown_command(command))
    try:
        _describe(host, command, ops)
        supervisor = Supervisor(host, command, _environ(host, ops), stall)
    except OSError:
        shutil.rmtree(host)
        with suppress(OSError):
            folder.rmdir()
        raise
    state = supervisor.watch()
    try:
        _tell(folder, has_failed=bool(state.status or state.cut))
    except Exception as error:  # the job's exit code matters more than our report
        with suppress(OSError):
            warn(f"cudarepro capture: could not read the capture: {error}")
    return _STALLED if state.cut and state.cut.signal is None else _end_like(state.status or 0)


def _new_name() -> Path:
    while (folder := Path(time.strftime("cudarepro-capture-%Y%m%d-%H%M%S"))).exists():
        time.sleep(0.2)
    return folder


def _claim(folder: Path, command: list[str]) -> Path:
    """This command's own folder. It may stand beside those of other hosts of a running job."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not all(map(folders.is_named_like_a_host, folder.iterdir())):
        holds = "a capture" if folders.host_folders(folder) else "other files"
        raise BadInput(f"{folder} already holds {holds}; give -o a new folder")
    capture = folders.read([folder])
    world = world_of(capture)
    # A host that is just starting has no state yet.
    has_ended = any(host.job.watcher and not host.is_live for host in capture.hosts)
    neighbours = [host.job for host in capture.hosts if names.local_pid(host.job.watcher)]
    is_another_job = any(_form_of(each.command) != _form_of(command) for each in neighbours)
    if has_ended or is_another_job or (world.backend and not world.missing):
        raise BadInput(f"{folder} already holds a capture; give -o a new folder")
    folder.chmod(0o700)
    for number in count():
        with suppress(FileExistsError):
            (host := folder / f"{names.HOST_PREFIX}{number}").mkdir(0o700)
            break
    return host.absolute()


def _form_of(command: Sequence[str]) -> str:
    """Launchers of one job that share a machine differ only in their numbers."""
    return re.sub(r"\d+", "", " ".join(command))


def _describe(host: Path, command: list[str], with_ops: bool) -> None:
    watcher = names.name_of_process(os.getpid()) or ""
    job = Job(names.FORMAT, tuple(privacy.shown_command(command)), with_ops, watcher)
    files = {
        names.STATE: msgspec.json.encode(State(time.time())),
        names.JOB: msgspec.json.encode(job),
    }
    try:
        for name, content in (files | {names.MAY_WARN: b""}).items():
            (host / name).touch(0o600)
            (host / name).write_bytes(content)
    except OSError as error:
        with suppress(OSError):
            (host / names.MAY_WARN).touch(0o600)
        names.warn_once(host, f"recording is off, and the job goes on ({error.strerror})")


def _environ(host: Path, with_ops: bool) -> dict[str, str]:
    paths = filter(None, [str(_BOOT), os.environ.get("PYTHONPATH")])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        names.FOLDER_VARIABLE: str(host),
        names.OPS_VARIABLE: str(int(with_ops)),
        names.PARENT_VARIABLE: str(os.getpid()),
    }


def _tell(folder: Path, *, has_failed: bool) -> None:
    """On standard error, as standard output is the job's."""
    _, document = examine_capture([folder], [], None)
    lines = [f"cudarepro: the capture is in {folder}"]
    if has_failed or document["kind"] or document["capture"]["problems"]:
        lines += [report.headline(document), *report.explanation(document)]
    print(printable("\n".join(lines)), file=sys.stderr)


def _end_like(status: int) -> int:
    """A shell tells a program that a signal has ended from one that exits, and stops its loop."""
    if status < 0:
        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    return 128 - status if status < 0 else status
