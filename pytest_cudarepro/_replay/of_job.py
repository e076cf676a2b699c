"""Writing a test that runs a failed job's own command, and telling the user what it holds."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from pytest_cudarepro._capture.analysis import CaptureAnalysis
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._replay import needs
from pytest_cudarepro._util.console import print_lines, warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import HIDDEN, secrets_in
from pytest_cudarepro._util.text import counted
from pytest_cudarepro._writing import paths
from pytest_cudarepro._writing.command_code import CommandCode, command_code
from pytest_cudarepro._writing.job_repro import SCRIPT, FailedJob, job_repro, name_of_job
from pytest_cudarepro._writing.match_pattern import match_of_a_job
from pytest_cudarepro._writing.paths import Destination


def write_from_capture(
    analysis: CaptureAnalysis, failure: Failure, destination: Destination, *, stall: float | None
) -> None:
    """A capture does not say where its job ran, so that is taken to be the current folder."""
    capture = analysis.capture
    command = capture.hosts[0].job.command
    if not command:
        raise BadInput("the capture has lost its command; run cudarepro new -- COMMAND")
    if stall is None and capture.has_stalled:
        stall = max(int(capture.quiet_seconds), 1)
    job = FailedJob(
        command=command,
        failure=failure,
        match=match_of_a_job(failure, secrets_in(os.environ)),
        # Later processes also have what the job sets itself, which a fix may take away.
        variables=needs.variables(needs.first_process(capture)),
        gpus=needs.gpus(analysis, failure),
        seconds=needs.seconds(capture),
        stall=stall,
        ignore=capture.hosts[0].job.sanitize_ignore,
    )
    code = write(job, destination)
    if code.hidden:
        warn("a capture hides more than new -- COMMAND does; put in any value that is no secret")
    if len(analysis.world.ranks) < analysis.world.size:
        warn("the capture lacks some ranks; if they ran on another host, the test will wait for it")
    if script := missing_script(command):
        warn(f"the test runs the job in this folder, which has no {script}; correct its cwd")


def missing_script(command: Sequence[str]) -> str | None:
    """The first script of a command that is not found from the current folder."""
    for word in command:
        if SCRIPT.fullmatch(word) and HIDDEN not in word and not os.path.exists(word):
            return word
    return None


def write(job: FailedJob, destination: Destination) -> CommandCode:
    """Write the test of a job that runs in the current folder."""
    what = name_of_job(job.command)
    path = destination.path(what)
    code = command_code(job.command, folder=Path.cwd(), test_file=Path(os.path.abspath(path)))
    paths.create(path, job_repro(job, code, url=destination.label(what)).render())
    print_lines([str(path)])

    for variable, meaning in code.hidden.items():
        warn(f"{meaning} is hidden, so the test reads it from {variable}, and skips without that")
    for outside in code.paths_of_this_machine:
        warn(f"the test names {outside}, which is outside the project")
    if job.match is None:
        warn(f"the test has no match, so any {job.failure.kind} counts as this bug")
    if job.gpus:
        warn(f"the test asks for {counted(job.gpus, 'GPU')}; raise that if a process uses several")
    warn(f"run it with: pytest {shlex.quote(str(path))}")
    warn("when you fix the job, add fixed_in=True to its marker, so that a relapse fails the test")
    return code
