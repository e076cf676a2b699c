"""`cudarepro new`: start a repro for an issue, or make one of a command or a capture."""

from __future__ import annotations

import math
from argparse import Namespace
from pathlib import Path

from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._logs.cause import find_cause
from pytest_cudarepro._logs.files import read_logs
from pytest_cudarepro._util.console import print_lines, warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._writing import addresses, scaffold
from pytest_cudarepro._writing.paths import Destination


def run(options: Namespace) -> int:
    _check(options)
    catalogue = options.catalogue or Path("repros")
    destination = Destination(catalogue=catalogue, url=options.url or "", name=options.name or "")
    if options.job:
        from pytest_cudarepro._replay.running import run_and_write

        return run_and_write(options.job, destination, stall=options.stall)
    if options.capture:
        from pytest_cudarepro._replay.replaying import replay

        return replay(
            options.capture,
            destination,
            logs=options.log or [],
            budget=options.budget,
            stall=options.stall,
        )
    return _write_scaffold(options, catalogue)


def _check(options: Namespace) -> None:
    for name, seconds in (("--budget", options.budget), ("--stall", options.stall)):
        if seconds is not None and not 0 < seconds < math.inf:
            raise BadInput(f"{name} {seconds:g}: expected a positive number of seconds")
    if options.job == []:
        raise BadInput("give the job's command after --, as in: new -- torchrun train.py")
    if options.job and (options.capture or options.log):
        raise BadInput("a command is run anew, so it takes neither --capture nor --log")
    if options.job or options.capture:
        return
    if options.url is None:
        raise BadInput("give the address of an issue or pull request, -- COMMAND or --capture DIR")
    if options.stall is not None:
        raise BadInput("--stall needs -- COMMAND or --capture DIR")


def _write_scaffold(options: Namespace, catalogue: Path) -> int:
    address = addresses.parse_url(options.url)
    errors = read_logs(options.log or [])
    failure = find_cause(errors, any_exception=True)
    if options.log and not failure:
        warn("found no error in the log, so the scaffold expects a wrong result")
    if failure and failure.kind in scaffold.ECHOES:
        warn("the log has only echoes of another rank's trouble, so expecting a hang is a guess")
    if failure:  # the lines of the log and of the reporter's code mean nothing in a repro
        failure = Failure(
            failure.kind, failure.rank, message=failure.message, signal=failure.signal
        )
    job = scaffold.LoggedJob(
        ranks=errors.settle().least_size,
        uses_nccl=any("nccl" in event.text.lower() for event in errors.events),
        variables=errors.facts.variables,
    )
    path = scaffold.write(catalogue, address, options.name, failure, job)
    print_lines([str(path)])
    return 0
