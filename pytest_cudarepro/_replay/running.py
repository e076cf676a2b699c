"""`cudarepro new -- COMMAND`: run a job once under `capture`, and write a test of its failure."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._capture import folder
from pytest_cudarepro._capture.examination import examine_capture
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.settings import settings_in
from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._jobs.command import Command
from pytest_cudarepro._replay import needs, of_job
from pytest_cudarepro._util import privacy, processes
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._writing.job_repro import FailedJob, name_of_job
from pytest_cudarepro._writing.match_pattern import match_of_a_job
from pytest_cudarepro._writing.paths import Destination
from pytest_cudarepro._writing.variables import relevant_variables

_STALL_SECONDS = 60
_SECONDS_AFTER_CTRL_C = 3
_NO_TEST = 1


def run_and_write(command: list[str], destination: Destination, *, stall: float | None) -> int:
    # The job may take long, so all that can be refused is refused before it.
    typed = privacy.typed_command(command, os.environ)
    destination.path(name_of_job(typed.words))
    as_in_a_test = Command.of(command, env=None, cwd=None)
    _check_program(as_in_a_test, shown=typed.words[0])

    limit = stall or _STALL_SECONDS
    warn(f"cudarepro new: running the job, which has hung if it is quiet for {limit:g} s (--stall)")
    capture = Path(tempfile.mkdtemp(prefix="cudarepro-capture-"))
    began = time.monotonic()
    status = _run_captured(as_in_a_test, capture, limit)
    seconds = time.monotonic() - began
    if not folder.is_a_capture(capture):
        raise BadInput("the job could not be started")

    analysis, _ = examine_capture([capture], [], None)
    failure = analysis.failure
    if failure is None and status:  # `job` gives this where no process has told more
        failure = Failure(Kind.CRASH, None, exit_code=status)
    if failure is None:
        warn("cudarepro new: the job has passed, so no test is written")
        return _NO_TEST
    if failure.kind is Kind.STOPPED:
        warn("cudarepro new: the job was stopped from outside, so no test is written")
        return _NO_TEST
    # A script that a launcher looks for elsewhere has run if the failure has a line.
    script = of_job.missing_script(typed.words)
    if script and failure.line is None:
        raise BadInput(f"{script} does not exist, so no test is written")

    if analysis.capture.has_stalled:
        stall = limit
    gpus = needs.gpus(analysis, failure)
    if gpus and (visible := Machine(os.environ).visible):
        gpus = min(gpus, len(visible))  # its processes have shared them
    hidden = {f"SECRET_{number}": value for number, value in enumerate(typed.hidden)}
    job = FailedJob(
        command=typed.words,
        failure=failure,
        match=match_of_a_job(failure, privacy.secrets_in({**os.environ, **hidden})),
        variables=relevant_variables(settings_in(os.environ)),
        gpus=gpus,
        seconds=seconds,
        stall=stall,
    )
    of_job.write(job, destination)
    return 0


def _check_program(command: Command, *, shown: str) -> None:
    name = command.words[0]
    if shutil.which(name, path=command.environ["PATH"]):
        return
    problem = f"{shown} is not a program that can run"
    if "=" in name:
        problem += "; to set a variable, begin the command with env"
    raise BadInput(problem)


def _run_captured(command: Command, capture: Path, stall: float) -> int:
    """Run `capture`, in a process of its own because it ends by the signal that ended the job."""
    options = [f"--output={capture}", f"--stall={stall}"]
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest_cudarepro", "capture", *options, "--", *command.words],
        env=command.environ,
        stdin=subprocess.DEVNULL,
        stdout=2,  # our own standard output has only the test's path
        preexec_fn=lambda: processes.signal_when_orphaned(signal.SIGTERM),
    )
    try:
        return process.wait()
    except KeyboardInterrupt:
        # Ctrl-C has reached the job too, but a signal for this process alone has not.
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_AFTER_CTRL_C)
        process.terminate()
        process.wait()
        raise
