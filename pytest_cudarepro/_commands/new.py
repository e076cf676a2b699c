"""`cudarepro new`: start a repro for an issue, or make one of a command or a capture."""

from __future__ import annotations

import math
from argparse import Namespace
from pathlib import Path

from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._hardware.versions import of_distribution
from pytest_cudarepro._logs.cause import find_cause
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._logs.files import read_logs
from pytest_cudarepro._logs.reports.report import ReportOnCollectives
from pytest_cudarepro._plan.markers import VERSION_KEYS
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
    failure, ranks = _failure_and_ranks(errors)
    if failure is None:
        missing = "found no error in the log" if options.log else "no --log was given"
        warn(f"{missing}, so `expect` is left for you to fill in")
    elif scaffold.expected_kind(failure) is None:
        warn("the log has only echoes of other trouble, so `expect` is left for you to fill in")
    library = scaffold.library_of(address)
    if library and library not in VERSION_KEYS and not of_distribution(library):
        warn(f"{library} is not installed, so the tests skip until it is, or `versions` is changed")
    job = scaffold.LoggedJob(
        ranks=ranks,
        uses_nccl=any("nccl" in event.text.lower() for event in errors.events)
        or bool(_reports_on_nccl(errors)),
        variables=errors.facts.variables,
    )
    path = scaffold.write(catalogue, address, options.name, failure, job)
    print_lines([str(path)])
    return 0


def _failure_and_ranks(errors: LogErrors) -> tuple[Failure | None, int]:
    """The failure as a test would meet it, and how many ranks the job had at least."""
    found = find_cause(errors, any_exception=True)
    sizes = [report.least_world_size for report in _reports_on_nccl(errors)]
    ranks = max([errors.settle().least_size, *sizes])
    if errors.dumps:
        from pytest_cudarepro._dumps import report

        dumped = report.triage(errors, None)
        found = dumped.failure or found
        if dumped.capture:
            ranks = max(ranks, dumped.capture.situation.states.size)
    if found is None:
        return None, ranks
    kind = found.kind
    # Dumps and stacks show the hang itself, and a test's timeout comes before the library's.
    if kind is Kind.COLLECTIVE_TIMEOUT and (found.situations or errors.reports):
        kind = Kind.HANG
    # The lines of the log and of the reporter's code mean nothing in a repro.
    return Failure(kind, found.rank, message=found.message, signal=found.signal), ranks


def _reports_on_nccl(errors: LogErrors) -> list[ReportOnCollectives]:
    reports = [event.report for event in errors.reports]
    return [report for report in reports if isinstance(report, ReportOnCollectives)]
