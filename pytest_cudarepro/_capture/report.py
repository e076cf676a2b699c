"""All that `triage` says of a capture: its failure, what is missing, and what to do next."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pytest_cudarepro._capture.analysis import CaptureAnalysis
from pytest_cudarepro._capture.folder import Capture
from pytest_cudarepro._capture.late_errors import surfaces_late, suspect_ops
from pytest_cudarepro._capture.world import World
from pytest_cudarepro._diagnosis.diagnose import diagnose
from pytest_cudarepro._diagnosis.reading import describe_status
from pytest_cudarepro._explain.triage import CaptureFacts, Triage, WorldFacts
from pytest_cudarepro._facts.failure import Failure, LogLine
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._logs import triaging
from pytest_cudarepro._logs.cause import log_lines
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._util.privacy import HIDDEN
from pytest_cudarepro._util.text import ranks_by_value

_MOST_PROBLEMS, _MOST_HANDLED_ERRORS, _MOST_WORLDS = 10, 3, 64
_UNSEEN = "No recorder sees CUDA graphs, direct Triton launches, or NCCL called through ctypes."
_MAKE_A_TEST = "cudarepro new --capture makes a test of it."
_ONLY_QUIET = (
    "A slow step looks the same as a hang. If no step takes this long, run the job under cudarepro"
    " capture --stall SECONDS, which ends it and names the cause."
)


def triage(analysis: CaptureAnalysis, errors: LogErrors, catalogue: Path | None) -> Triage:
    """`errors` are those of the job's output."""
    failure, printed, suspects = analysis.failure, None, []
    if failure:
        lines = log_lines(errors.events, errors)
        printed = _printed_line(failure, lines)
        failure = replace(failure, echoes=tuple(line for line in lines if line is not printed))
        if analysis.blamed and surfaces_late(analysis):
            suspects = suspect_ops(analysis.blamed)
    earlier = _earlier_failures(analysis)
    if earlier:  # the recordings tell more of those than the output does
        errors = replace(errors, first_failed=None, earlier_failures=len(earlier))
    found = triaging.triage(failure, errors, catalogue)
    found.next_step = _next_step(analysis) or found.next_step
    if speaker := analysis.blamed or next(iter(analysis.world.ranks.values()), None):
        found.versions = {**found.versions, **speaker.process.versions}
        found.variables |= speaker.process.variables
    found.capture = CaptureFacts(
        situation=analysis.situation,
        world=_facts_of(analysis.world, analysis),
        worlds=worlds_in(analysis),
        state=_state_of_job(analysis.capture),
        quiet_seconds=analysis.quiet_seconds,
        folder=str(analysis.capture.hosts[0].folder),
        printed=printed,
        suspects=suspects,
        problems=list(_problems(analysis, earlier)),
    )
    return found


def worlds_in(analysis: CaptureAnalysis) -> list[WorldFacts]:
    return [_facts_of(world, analysis) for world in analysis.family.current_worlds[-_MOST_WORLDS:]]


def _facts_of(world: World, analysis: CaptureAnalysis) -> WorldFacts:
    numbers = analysis.family.numbers_in.get(world, [])
    situation = analysis.situation
    for circle in analysis.family.circles:
        if world in circle.worlds and circle.numbers != situation.states.ranks.keys():
            return WorldFacts(name=world.name, numbers=numbers, situation=circle.situation)
    return WorldFacts(name=world.name, numbers=numbers, situation=situation)


def _earlier_failures(analysis: CaptureAnalysis) -> list[tuple[int, Failure]]:
    """The failure of each run that was restarted, after the number of that run."""
    failures = []
    for run, world in enumerate(reversed(analysis.world.earlier_runs), 1):
        if failure := diagnose(_facts_of(world, analysis).situation):
            failures.append((run, failure.named(analysis.family.roster)))
    return failures


def command_again(capture: Capture, *, blocking: bool) -> str:
    """The command that captures the job again, with its ops."""
    job = shlex.join(capture.hosts[0].job.command) or "COMMAND"
    command = f"cudarepro capture --ops -- {job}"
    if blocking:
        command = f"CUDA_LAUNCH_BLOCKING=1 {command}"
    if HIDDEN in job:
        command += f" (with your own value for each {HIDDEN})"
    return command


def _printed_line(failure: Failure, lines: tuple[LogLine, ...]) -> LogLine | None:
    alike = [
        line
        for line in lines
        if line.kind is failure.kind
        and (line.text[:80] in failure.message or line.signal == failure.signal)
    ]
    of_its_rank = [line for line in alike if line.rank == failure.rank]
    return next(iter(of_its_rank + alike), None)


def _state_of_job(capture: Capture) -> str:
    if capture.has_stalled:
        return "the job was ended after a stall"
    if capture.is_live:
        return "the job is still running"
    statuses = [host.state.status for host in capture.hosts if host.state.status is not None]
    if len(statuses) < len(capture.hosts):
        return "the capture was cut short, so how the job ended is not known"
    return f"the job ended with {describe_status(max(statuses, key=abs))}"


def _problems(analysis: CaptureAnalysis, earlier: list[tuple[int, Failure]]) -> Iterator[str]:
    capture, family, world = analysis.capture, analysis.family, analysis.world
    name = family.roster.briefly
    yield from capture.problems[:_MOST_PROBLEMS]
    if any((host.folder / names.HAS_WARNED).exists() for host in capture.hosts):
        yield "some recording was turned off, as the warning in the job's output says"
    elif not (world.ranks or any(recording.has_torch for recording in capture.recordings)):
        yield "no process was recorded: none imported torch, or the recorder did not reach it"
    elif not world.ranks:
        yield "no rank was recorded: none got as far as its group, or the recorder did not reach it"
    current = family.current_circles
    if missing := [number for circle in current for number in circle.situation.states.missing]:
        yield (
            f"nothing was recorded of {name(missing)}. Give the folders of all hosts together. On"
            " Ray, each node needs this package and must see the folder"
        )
    for group in family.incomplete_groups[:_MOST_HANDLED_ERRORS]:
        yield f"some members of the group {group} were not recorded, so its calls are not compared"
    ranks = {number: family.recordings[number] for circle in current for number in circle.numbers}
    flaws = {number: recording.flaw for number, recording in ranks.items() if recording.flaw}
    for flaw, numbers in ranks_by_value(flaws).items():
        yield f"the recording of {name(numbers)} {flaw}"
    if analysis.failure and analysis.blamed and analysis.blamed.lacks_ops:
        yield f"the ops of {analysis.failure.who} are cut short or damaged"
    if world.earlier_run:
        run = len(world.earlier_runs) + 1
        yield f"the job started its ranks more than once, and this is run {run}"
    for run, failure in earlier[:_MOST_HANDLED_ERRORS]:
        yield f"run {run} had failed: {failure.summary}"
    if analysis.failure or analysis.quiet_seconds:
        handling = {}
        for number, recording in ranks.items():
            if recording.calls and recording.calls[-1].handling and not recording.ending:
                handling[number] = recording.calls[-1].handling
        for error, numbers in list(ranks_by_value(handling).items())[:_MOST_HANDLED_ERRORS]:
            yield f"{name(numbers)} made its last call while handling {error}"


def _next_step(analysis: CaptureAnalysis) -> str | None:
    """None where the advice for a log with the same failure will do."""
    failure, capture = analysis.failure, analysis.capture
    if failure is None or failure.kind is Kind.STOPPED:
        return _ONLY_QUIET if analysis.quiet_seconds else None
    if failure.found_by:
        return f"Fix this first finding, as the others may follow from it. {_MAKE_A_TEST}"
    if surfaces_late(analysis):
        return (
            "CUDA reports an error later than the launch that has caused it. Run again with"
            f" launches blocked: {command_again(capture, blocking=True)} . {_UNSEEN}"
        )
    if failure.difference and (failure.number is None or failure.call):
        return f"Look for a branch or a size that depends on a rank's own data. {_MAKE_A_TEST}"
    if failure.difference and analysis.blamed and analysis.blamed.has_finished:
        return f"Find out why {failure.who} ended early. The others only wait for it."
    if failure.difference:
        return f"Find out why {failure.who} does not go on. The others only wait for it."
    if failure.kind is Kind.HANG:
        return f"The recorded calls do not explain it. See where each rank is. {_UNSEEN}"
    if failure.op or (failure.call and not failure.is_collateral):
        return _MAKE_A_TEST
    if failure.kind is Kind.CRASH and not failure.signal:
        return "It has exited by itself, or was killed. Read its last lines of output, and dmesg."
    may_be_of_an_op = failure.kind in (Kind.EXCEPTION, Kind.CRASH) and failure.signal != "SIGBUS"
    if not (may_be_of_an_op and failure.location):
        return None
    if capture.has_ops:
        return "No op has failed, so the error lies in Python, in autograd or in compiled code."
    return f"To get the op and its values, run: {command_again(capture, blocking=False)}"
