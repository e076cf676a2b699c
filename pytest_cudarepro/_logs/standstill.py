"""Whom the reports of other tools blame, where a job has waited or stands still."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_cudarepro._diagnosis import blame
from pytest_cudarepro._diagnosis.diagnose import survey
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.rank_state import Progress, RankState, RankStates
from pytest_cudarepro._facts.roster import Roster, Who
from pytest_cudarepro._facts.stacks import Frame, Stacks
from pytest_cudarepro._logs import frames
from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._logs.reports.report import ReportOnCollectives
from pytest_cudarepro._logs.reports.stacks import PrintedStacks

_OF_A_HELPER = re.compile(
    r"distributed/elastic/agent/|deepspeed/launcher/|accelerate/commands/|resource_tracker\.py"
    r"|_inductor/compile_worker/|data/_utils/worker\.py|multiprocessing/spawn\.py join"
)
"""A file, or a file and a function, that only a launcher or a rank's helper is in."""
_NATIVE_WAIT = re.compile(r"(?i)^cu\w*(?:synchronize|memcpy)|nccl|gloo|c10d::")
_PYTHON_WAIT = re.compile(
    r"torch/cuda/\w+\.py synchronize|/py?nccl\w*\.py |torch/distributed/.* _?\w*wait"
)
_WAIT_ON_THE_HOST = re.compile(
    r"(?:^|/)(?:queue|queues|selectors|socket|ssl|connection|subprocess)\.py"
)
_A_SINGLE_STACK = "one stack shows neither that the job hangs nor for whom it waits"


class _Process(NamedTuple):
    event: Event
    report: PrintedStacks
    who: Who

    def without_a_rank(self) -> _Process:
        words = f"process {self.report.pid}"
        if not self.report.pid:
            words = f"the process of {os.path.basename(self.event.file)}:{self.event.line}"
        return self._replace(who=Who(words=words))


def with_the_culprit(failure: Failure, reports: Sequence[Event]) -> tuple[Failure, Event]:
    """The failure, which is a wait, and the report that tells most of it.

    It keeps its own rank unless the reports know better.
    """
    of_collectives = [
        (event.report.suspect(), event)
        for event in reversed(reports)
        if isinstance(event.report, ReportOnCollectives)
    ]
    naming = [(one, event) for one, event in of_collectives if one.rank is not None or one.process]
    telling = reports[0]
    # After a process has died, the stacks of the others say nothing of it.
    if failure.kind is not Kind.PEER_LOST and (processes := _processes_in(reports)):
        failure = _by_the_stacks(failure, _states_of(processes, _ranks_that_timed_out(failure)))
        blamed = failure.number if failure.number in processes else min(processes)
        telling = processes[blamed].event
    is_open = failure.rank is None and failure.process is None
    for suspect, event in naming:
        if suspect.is_sure or is_open:
            return _blaming(failure, suspect.rank, suspect.process, suspect.note), event
    if of_collectives and is_open:
        failure = replace(failure, rank_note=of_collectives[0][0].note)
    return failure, telling


def _ranks_that_timed_out(failure: Failure) -> set[int | None]:
    lines = filter(None, [failure.printed, *failure.echoes])
    return {line.rank for line in lines if "Watchdog caught" in line.text} - {None}


def _blaming(failure: Failure, rank: int | None, process: str | None, note: str | None) -> Failure:
    if rank is None or rank != failure.rank:  # the line is that of a rank which has only waited
        failure = replace(failure, location=None, called=None)
    return replace(failure, rank=rank, process=process, process_number=None, rank_note=note)


def _by_the_stacks(failure: Failure, states: RankStates) -> Failure:
    situation = survey(states)
    failure = replace(failure, situations=(situation,))
    if len(states.ranks) == 1:
        [(number, state)] = states.ranks.items()
        has_waited = number in situation.waits and states.roster[number].rank == failure.rank
        if failure.rank is None or has_waited:
            failure = _blaming(failure, None, None, _A_SINGLE_STACK)
        elif states.roster[number].rank != failure.rank:
            return failure
        return replace(failure, location=state.stacks.where, called=state.stacks.collective or None)

    found = blame.assign(Failure(Kind.HANG, None), situation)
    if found.rank is None or found.on_all_ranks:
        if failure.rank is not None and failure.kind is not Kind.HANG:
            return failure
        unsettled = _blaming(failure, None, None, "the stacks single out no process")
        return replace(unsettled, location=found.location)
    found = found.named(states.roster)
    note = found.rank_note or f"by the stacks, only {found.who} does not wait"
    return replace(
        _blaming(failure, found.rank, found.process, note),
        location=found.location,
        roster=found.roster,
        process_number=found.process_number,
    )


def _processes_in(reports: Sequence[Event]) -> dict[int, _Process]:
    """Those that may be ranks, each with its latest stacks, by their ranks if these are known."""
    latest: dict[object, _Process] = {}
    for event in reports:
        if isinstance(event.report, PrintedStacks):
            identity = event.file, event.report.pid or event.label or event.report.main_thread_id
            latest[identity] = _Process(event, event.report, Who(rank=event.rank))
    processes = [one for one in latest.values() if not _says_nothing_of_a_rank(one.report)]
    # Beside the ranks run other programs, which never wait for them.
    waiting = [one for one in processes if _as_stacks(one.report).collective is not None]
    programs = {one.report.program for one in waiting or processes}
    processes = [one for one in processes if one.who.rank is not None] or [
        one for one in processes if one.report.program in programs
    ]
    by_rank = {one.who.rank: one for one in processes if one.who.rank is not None}
    if len(by_rank) == len(processes):
        return dict(sorted(by_rank.items()))
    return {number: one.without_a_rank() for number, one in enumerate(processes)}


def _states_of(processes: Mapping[int, _Process], timed_out: set[int | None]) -> RankStates:
    stacks = []
    for process in processes.values():
        own = _as_stacks(process.report)
        stacks.append(_waiting(own) if process.who.rank in timed_out else own)
    states = {
        number: RankState(rank=number, progress=Progress.RUNNING, stacks=own)
        for number, own in zip(processes, _with_the_waits_at_a_shared_line(stacks), strict=True)
    }
    names = {number: one.who for number, one in processes.items() if one.who.words}
    return RankStates(ranks=states, roster=Roster(names))


def _says_nothing_of_a_rank(report: PrintedStacks) -> bool:
    if report.lacks_its_main_thread:
        return True
    return any(_OF_A_HELPER.search(_in_words(frame)) for frame in report.threads[0])


def _in_words(frame: Frame) -> str:
    return f"{frame.file} {frame.function}"


def _as_stacks(report: PrintedStacks) -> Stacks:
    main = report.threads[0]
    own = next(filter(report.is_own, main), None)
    # The backward pass makes its calls in a thread of its own.
    every = [frame for thread in report.threads for frame in thread]
    calls = (
        frame.function for frame in every if frames.is_a_collective(frame.file, frame.function)
    )
    collective = next(calls, None)
    if collective is None and any(map(_is_a_wait_for_a_gpu, main)):
        collective = ""  # a rank with NCCL waits later, and not in the call
    return Stacks(
        threads=(tuple(frame for frame in main if frame.file.endswith((".py", ">"))),),
        where=frames.as_place(own.file, own.line) if own else None,
        collective=collective,
        waits_for_a_process=any(_WAIT_ON_THE_HOST.search(frame.file) for frame in main),
    )


def _is_a_wait_for_a_gpu(frame: Frame) -> bool:
    if frame.file.endswith(".py"):
        return bool(_PYTHON_WAIT.search(_in_words(frame)))
    return bool(_NATIVE_WAIT.search(frame.function))


def _with_the_waits_at_a_shared_line(all_stacks: list[Stacks]) -> list[Stacks]:
    """Without native frames, a wait such as `.item()` looks like any other line.

    It counts as one where all processes share it, but for one that waits for data or a message.
    """
    on_the_host = [stacks for stacks in all_stacks if stacks.waits_for_a_process]
    places = Counter(
        stacks.threads[0][:1] for stacks in all_stacks if not stacks.waits_for_a_process
    )
    if len(on_the_host) != 1 or len(places) != 1 or places.total() < 2:
        return all_stacks
    return [stacks if stacks.waits_for_a_process else _waiting(stacks) for stacks in all_stacks]


def _waiting(stacks: Stacks) -> Stacks:
    return replace(stacks, collective=stacks.collective or "")
