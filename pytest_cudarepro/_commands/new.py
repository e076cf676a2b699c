"""`cudarepro new`: start a repro for an issue or pull request."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._logs.cause import find_cause
from pytest_cudarepro._logs.files import read_logs
from pytest_cudarepro._util.console import print_lines, warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._writing import addresses, scaffold


def run(options: Namespace) -> int:
    if options.capture:
        from pytest_cudarepro._replay.replaying import replay

        return replay(
            options.capture,
            logs=options.log or [],
            url=options.url or "",
            name=options.name or "",
            catalogue=options.catalogue,
            budget=options.budget,
        )
    if options.url is None:
        raise BadInput("give the address of an issue or pull request, or --capture DIR")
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
    path = scaffold.write(options.catalogue or Path("repros"), address, options.name, failure, job)
    print_lines([str(path)])
    return 0
