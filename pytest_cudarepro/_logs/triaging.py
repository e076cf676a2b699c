"""All that `triage` says of a failure, from the logs in which it or its echoes stand."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from pathlib import Path

from pytest_cudarepro._explain import advice
from pytest_cudarepro._explain.steps import Clue, fitted
from pytest_cudarepro._explain.triage import LookAlike, Triage
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs.cause import find_cause, log_lines
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._logs.reports.analyser import Analysis
from pytest_cudarepro._logs.reports.stacks import PrintedStacks

_MOST_COMPARED_LINES = 200
_TO_BLOCK_LAUNCHES = ("CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_KERNEL")


def triage(failure: Failure | None, errors: LogErrors, catalogue: Path | None) -> Triage:
    """`catalogue` is where to look for similar bugs, if not in the usual folders."""
    seen = errors.facts
    if failure and (first := _first_failure(errors)):
        failure = failure.noting(f"the first run that failed: {first.summary}")
    found = Triage(
        failure=failure,
        earlier_failures=errors.earlier_failures,
        versions=seen.versions,
        gpu=seen.gpu,
        variables=dict(seen.variables),
    )
    if failure is None:
        found.stray_errors = log_lines(errors.events, errors)
    else:
        found.next_step = _next_step(failure, errors)
        found.look_alikes = _look_alikes(failure, list(seen.variables.values()), catalogue)
    return found


def _first_failure(errors: LogErrors) -> Failure | None:
    """A restart often fails only for what the first attempt has left, so that one is told too."""
    if errors.first_failed is None:
        return None
    first = replace(
        errors.first_failed,
        is_a_folder=errors.is_a_folder,
        is_of_many_files=errors.is_of_many_files,
    )
    return find_cause(first)


def _next_step(failure: Failure, errors: LogErrors) -> str:
    if errors.reports and failure.kind in (Kind.HANG, Kind.COLLECTIVE_TIMEOUT):
        return fitted_to(errors, advice.after_the_reports(failure))
    return fitted_to(errors, advice.next_step(failure, errors.facts.proposed))


def fitted_to(errors: LogErrors, next_step: str) -> str:
    """The advice without the steps that these logs make pointless."""
    clues = set(errors.facts.clues)
    for event in errors.reports:
        if isinstance(event.report, PrintedStacks):
            clues.add(Clue.STACKS)
        if isinstance(event.report, Analysis):
            clues.add(Clue.ANALYSIS_OF_DUMPS)
    variables = errors.facts.variables
    if any(variables.get(name, "0") != "0" for name in _TO_BLOCK_LAUNCHES):
        clues.add(Clue.BLOCKING_LAUNCHES)
    return fitted(next_step, clues, variables)


def _look_alikes(failure: Failure, clues: list[str], catalogue: Path | None) -> list[LookAlike]:
    # Reading the catalogue takes imports that a log with no error does without.
    from pytest_cudarepro._catalogue import loading
    from pytest_cudarepro._catalogue.look_alikes import look_alikes

    lines = [f"{failure.signal or ''} {failure.message}"]
    lines += [f"{echo.signal} {echo.text}" for echo in failure.echoes]
    text = "\n".join(islice(dict.fromkeys(lines), _MOST_COMPARED_LINES))
    if failure.printed:
        clues = [failure.printed.context, *clues]
    entries = {}
    for folder in reversed(loading.folders(catalogue)):
        for entry in loading.read_catalogue(folder):
            entries[entry.url] = entry
    return [
        LookAlike(name=entry.name, url=entry.url, file=entry.file, symptom=entry.symptom)
        for entry in look_alikes(list(entries.values()), failure.kind, text, " ".join(clues))
    ]
