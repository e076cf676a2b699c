"""`cudarepro new`: start a repro for an issue or pull request."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from pytest_cudarepro._catalogue import scaffold
from pytest_cudarepro._commands.console import print_lines, warn
from pytest_cudarepro._commands.triage import read_logs
from pytest_cudarepro._diagnosis.failure import Failure
from pytest_cudarepro._triage.cause import triage
from pytest_cudarepro._util.errors import BadInput


def run(options: Namespace) -> int:
    if options.capture:
        from pytest_cudarepro._commands import new_from_capture

        return new_from_capture.run(options)
    if options.url is None:
        raise BadInput("give the address of an issue or pull request, or --capture DIR")
    address = scaffold.parse_url(options.url)
    errors = read_logs(options.log or [])
    found = triage(errors, any_exception=True)
    if options.log and not found:
        warn("found no error in the log, so the scaffold expects a wrong result")
    if found and found.kind in scaffold.ECHOES:
        warn("the log has only echoes of another rank's trouble, so expecting a hang is a guess")
    failure = None
    if found:
        cause = found.cause
        failure = Failure(found.kind, found.rank, message=cause.text, signal=cause.signal or None)
    job = scaffold.Job(
        errors.settle().least_size,
        any("nccl" in event.text.lower() for event in errors.events),
        errors.facts.variables,
    )
    path = scaffold.write(options.catalogue or Path("repros"), address, options.name, failure, job)
    print_lines([str(path)])
    return 0
