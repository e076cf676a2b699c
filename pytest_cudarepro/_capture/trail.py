"""Following a failure from the process that has reported it to the one that has caused it.

A process explains another's failure only if that one has ended in an echo, or hangs while it waits
for a process. The diagnosis has already blamed a rank within each circle. This goes across them.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from pytest_cudarepro._capture import states as process_states
from pytest_cudarepro._capture.family import Circle, Family
from pytest_cudarepro._capture.records import SentError
from pytest_cudarepro._diagnosis import echoes
from pytest_cudarepro._diagnosis.diagnose import diagnose
from pytest_cudarepro._diagnosis.echoes import Echo
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.rank_state import Progress, RankState, RankStates
from pytest_cudarepro._facts.situation import Situation

_MOST_BYSTANDERS, _MOST_OTHER_FAILURES = 16, 5


@dataclass(frozen=True, eq=False)
class Lead:
    """The failure of one circle, or of one process that is in none."""

    failure: Failure
    numbers: Collection[int]


class Trail:
    """One search for the cause. No process is visited twice, so the next needs `again`."""

    def __init__(self, family: Family, *, top: Collection[int] = ()) -> None:
        """What the parents of the `top` processes have done about their failures does not count."""
        self._family = family
        self._top = top
        self.end: Failure | None = None
        """The last failure that it has reached, without the words of its echoes."""
        self._visited: set[int] = set()
        self._senders: set[int | None] = set()
        """The processes whose own errors have been followed."""
        self._handled: dict[Lead, bool] = {}

    def again(self) -> Trail:
        """A new search, which shares what this one has worked out."""
        trail = copy.copy(self)
        trail.leads, trail._visited, trail._senders = self.leads, set(), set()
        return trail

    @cached_property
    def leads(self) -> list[Lead]:
        """All failures, but for those of worlds that were restarted."""
        family, leads = self._family, []
        for circle in family.circles:
            if not circle.was_restarted and (failure := diagnose(circle.situation)):
                leads.append(Lead(failure, circle.numbers))
        for number in family.loners:
            state = family.states[number]
            if (state.errors or state.death) and (failure := self._failure_of(state)):
                leads.append(Lead(failure, [number]))
        return leads

    def follow(self, failure: Failure) -> Failure:
        """The failure that lies behind this one, or else this one."""
        self._visit(failure)
        self._senders.add(failure.rank)
        cause = self._sent_error_in(failure) or self._behind_an_echo(failure)
        if cause is None:
            return failure
        return _explaining(self.follow(cause), failure)

    def follow_hang(self, hang: Failure, clock: RankStates) -> Failure:
        """The same for a hang. `clock` says how the time has run out."""
        self._visit(hang)
        number = hang.rank
        if number is None:
            return hang
        stacks, cause = self._family.states[number].stacks, None
        if stacks.awaits_a_task:
            cause = self._error_of_the_last_task(number)
        elif stacks.waits_for_a_process:
            cause = self.behind_a_wait(number, clock)
        if cause is None:
            return hang
        return _explaining(cause, hang)

    def behind_a_wait(self, waiter: int | None, clock: RankStates) -> Failure | None:
        """What keeps a process that waits for another. With `None`, what keeps the whole job."""
        for scope in self._scopes_of_a_wait(waiter):
            leads = [lead for lead in self._open_leads(scope) if not self.is_passed_over(lead)]
            if leads:
                return self.follow(min(leads, key=self.weight).failure)
            if hang := self._hang_in(scope, waiter, clock):
                return self.follow_hang(hang, clock)
        awaited = self._only_one_awaited(waiter)
        if awaited is None or self._may_keep_itself(waiter):
            return None
        return self.follow_hang(self._hang_of(awaited, clock), clock)

    def stuck_ranks(self, clock: RankStates) -> Failure | None:
        """The cause, if ranks wait for one that has not made their call."""
        circles = [circle for circle in self._family.circles if not circle.was_restarted]
        stuck = [self.hang_of_circle(one, clock) for one in circles if _is_stuck(one.situation)]
        if not stuck:
            return None
        return self.follow_hang(min(stuck, key=self._idleness), clock)

    def hang_of_circle(self, circle: Circle, clock: RankStates) -> Failure:
        return _hang(circle.situation, clock)

    def weight(self, lead: Lead) -> tuple[int, bool, float]:
        """The likeliest cause has the least."""
        failure = self._sent_error_in(lead.failure) or lead.failure
        return self.distance(failure), self.is_passed_over(lead), failure.at

    def distance(self, failure: Failure) -> int:
        """0 for a process's own fault, 1 for a rank that has lost a peer, 2 for other echoes."""
        if self._echo_in(failure) is None:
            return 0
        if failure.is_collateral:
            return 1
        return 2

    def is_handled(self, lead: Lead) -> bool:
        """Whether some process has learned of the failure, and has gone on."""
        if lead not in self._handled:
            is_over = not any(map(self._is_running, lead.numbers))
            self._handled[lead] = is_over and all(map(self._is_handled, self._failed(lead)))
        return self._handled[lead]

    def may_have_given(self, numbers: Collection[int], status: int | None) -> bool:
        """A shell that exits with another code than a helper has not passed that one's on."""
        [number, *others] = numbers
        code = self._family.recordings[number].exit_code
        is_a_helper = not others and self._family.circle_of(number) is None
        return not (is_a_helper and code and status and status > 0 and code != status)

    def is_passed_over(self, lead: Lead) -> bool:
        """Whether a shell has started another process after it, as with `probe || true`."""
        recordings = self._family.recordings
        if any(recordings[number].ended_at is None for number in lead.numbers):
            return False
        number = self._failed(lead)[0]
        for link in (number, *self._family.above(number)):
            own = recordings[link]
            if own.as_child or link in self._top or not own.process.ancestors:
                continue
            if own.is_of_ray:  # Ray starts workers all the time
                return False
            if (own.ended_at or math.inf) < self._last_starts.get(own.process.ancestors[0], 0):
                return True
        return False

    def with_the_rest(self, cause: Failure, *, has_hung: bool) -> Failure:
        """The cause with the other failures listed under it, and all who are still at work."""
        family = self._family
        others = [lead for lead in self.leads if self._visited.isdisjoint(lead.numbers)]
        others = [lead for lead in others if not self._only_passes_a_status_on(lead.failure)]
        others = [lead for lead in others if lead.failure.rank not in self._listed_in(cause)]
        others.sort(key=lambda lead: (self.is_handled(lead), *self.weight(lead)))
        if cause.rank not in family.test_ranks:  # a repro's bug must then be all of them
            faults = [lead.failure for lead in others if self._is_a_fault_of_its_own(lead)]
            cause = replace(cause, others=(*cause.others, *faults))
        for lead in others[:_MOST_OTHER_FAILURES]:
            cause = cause.listing("then" if self.distance(lead.failure) else "also", lead.failure)
        if more := len(others[_MOST_OTHER_FAILURES:]):
            cause = cause.noting(f"At least {more} more processes have failed.")

        situations: list[Situation] = []
        shown: set[int] = set()
        candidates = list(cause.situations)
        if has_hung:
            live = [circle for circle in family.circles if not circle.was_restarted]
            candidates += [one.situation for one in live if one.situation.states.at_work]
        for situation in candidates:
            if situation.states.ranks.keys() - shown:
                shown.update(situation.states.ranks)
                states = replace(situation.states, roster=family.roster)
                situations.append(replace(situation, states=states))
        if has_hung:
            bystanders = [number for number in family.loners if self._stands_in_user_code(number)]
            rest = {n: family.states[n] for n in bystanders[:_MOST_BYSTANDERS] if n not in shown}
            if rest:
                situations.append(family.situation_of(rest))
        return replace(cause, situations=tuple(situations), roster=family.roster)

    def _is_a_fault_of_its_own(self, lead: Lead) -> bool:
        failure = lead.failure
        if failure.line is None or echoes.is_a_bare_exit(failure) or self.weight(lead)[0] > 0:
            return False
        is_open = not (self.is_handled(lead) or self.is_passed_over(lead))
        return is_open and not echoes.is_a_carrier(failure.text)

    # Echoes

    def _echo_in(self, failure: Failure) -> Echo | None:
        if self._only_passes_a_status_on(failure):
            return Echo.STATUS
        return echoes.echo_in(failure)

    def _only_passes_a_status_on(self, failure: Failure) -> bool:
        """Whether it is a script or a launcher that exits because what it has run has failed."""
        number, family = failure.rank, self._family
        if number not in family.recordings or number in family.test_ranks:
            return False
        if not (echoes.is_a_bare_exit(failure) or failure.exit_code) or family.circle_of(number):
            return False
        recordings = family.recordings
        if recordings[number].submissions:
            return True
        return any(recordings[other].has_failed for other in family.below(number))

    def _behind_an_echo(self, failure: Failure) -> Failure | None:
        echo = self._echo_in(failure)
        if echo is None:
            return None
        if echo is Echo.STATUS:
            for scope in self._scopes_of_a_status(failure.rank):
                if leads := self._open_leads(scope):
                    return min(leads, key=self.weight).failure
        leads = self._open_leads(self._all_but_those_above(failure.rank))
        faults = [lead for lead in leads if self.weight(lead)[0] == 0]
        if echo is Echo.CONNECTION:
            faults = [lead for lead in faults if echoes.has_come_first(lead.failure, failure)]
        if faults:
            return min(faults, key=self.weight).failure
        return self._vanished(failure)

    def _scopes_of_a_status(self, number: int | None) -> Iterator[Collection[int]]:
        """The children whose statuses it has got, with all below them, and then any others."""
        family = self._family
        if number is None or number not in family.recordings:
            yield family.states.keys()
            return
        reaped: set[int] = set()
        for child in family.children_of(number):
            note = family.recordings[child].as_child
            if note and note.is_reaped and note.status:
                reaped |= {child, *family.below(child)}
        yield reaped
        yield family.below(number)
        if family.recordings[number].submissions or not family.recordings[number].is_watched:
            yield self._all_but_those_above(number)

    def _sent_error_in(self, failure: Failure) -> Failure | None:
        """A worker's error that this one raises again. Ray sends it through any number of tasks."""
        if not echoes.is_a_carrier(failure.text):
            return None
        carried = []
        for number, recording in self._family.recordings.items():
            if number == failure.rank or number in self._senders:
                continue
            for sent in recording.sent_errors:
                if echoes.carries(failure, sent.errors):
                    is_passed_on = echoes.is_a_carrier("\n".join(map(str, sent.errors)))
                    is_named = echoes.names_pid(failure, recording.pid)
                    carried.append(((is_passed_on, not is_named, -sent.at), number, sent))
        if not carried:
            return None
        _, number, sent = min(carried, key=lambda entry: entry[0])
        return self._failure_in(number, sent)

    def _error_of_the_last_task(self, number: int) -> Failure | None:
        """An idle actor may have left its peers waiting because its last task has raised."""
        recording = self._family.recordings[number]
        last_call = max((call.at for call in recording.calls[-1:]), default=0)
        for sent in recording.sent_errors[-1:]:
            if sent.at > last_call and (failure := self._failure_in(number, sent)):
                return self.follow(failure)
        return None

    def _failure_in(self, number: int, sent: SentError) -> Failure | None:
        if not sent.errors:
            return None
        family = self._family
        state = process_states.with_ops(family.states[number], family.recordings[number])
        state = process_states.with_error(state, family.recordings[number], sent.errors, sent)
        return self._failure_of(state)

    def _vanished(self, failure: Failure) -> Failure | None:
        """A process that the error names, and that has gone without a word."""
        for number, recording in self._family.recordings.items():
            is_silent = recording.gone_at and not (recording.ending or recording.was_ended)
            if number in self._visited or not is_silent or recording.has_finished:
                continue
            if echoes.names_pid(failure, recording.pid):
                state = self._family.states[number]
                return self._failure_of(process_states.as_vanished(state, recording, None))
        return None

    def _failure_of(self, state: RankState) -> Failure | None:
        """The diagnosis of its circle, or of it alone, with this state in place of its own."""
        circle = self._family.circle_of(state.rank)
        if circle is None:
            return diagnose(self._family.situation_of({state.rank: state}))
        states = circle.situation.states
        ranks = {**states.ranks, state.rank: state}
        return diagnose(self._family.situation_of(ranks, states.missing))

    # Hangs

    def _scopes_of_a_wait(self, waiter: int | None) -> Iterator[Collection[int]]:
        """From the likeliest processes to all."""
        family = self._family
        if waiter is not None:
            child = self._awaited_child(waiter)
            if child is not None:
                yield {child, *family.below(child)}
            yield family.below(waiter)
        yield self._all_but_those_above(waiter)

    def _awaited_child(self, waiter: int) -> int | None:
        """One that runs a command to its end waits for the last that it has started."""
        family = self._family
        frames = [frame for thread in family.states[waiter].stacks.threads[:1] for frame in thread]
        if not any(frame.file.endswith(("/subprocess.py", "_jobs/job.py")) for frame in frames):
            return None
        live = list(filter(self._is_running, family.children_of(waiter)))
        return next(reversed(live), None)

    def _only_one_awaited(self, waiter: int | None) -> int | None:
        """Where no process is seen to be busy, as with one that is not Python."""
        if waiter is None:
            return None
        family = self._family
        child = self._awaited_child(waiter)
        live = list(filter(self._is_running, family.children_of(waiter)))
        if child is None and len(live) == 1 and not family.recordings[live[0]].is_watched:
            child = live[0]
        if child in self._visited:
            return None
        return child

    def _hang_in(
        self, scope: Collection[int], waiter: int | None, clock: RankStates
    ) -> Failure | None:
        family = self._family
        circles = [
            circle
            for circle in family.circles
            if not circle.was_restarted
            and self._visited.isdisjoint(circle.numbers)
            and any(number in scope and self._is_running(number) for number in circle.numbers)
        ]
        stuck = [self.hang_of_circle(one, clock) for one in circles if _is_stuck(one.situation)]
        if stuck:
            return min(stuck, key=self._idleness)
        for circle in circles:
            busy = [number for number in circle.numbers if self._is_busy(number)]
            if busy or circle.situation.waits:
                hang = self.hang_of_circle(circle, clock)
                if hang.rank is None and len(busy) == 1 and not circle.situation.states.missing:
                    return replace(self._hang_of(busy[0], clock), situations=hang.situations)
                return hang
        if self._may_keep_itself(waiter):
            return None
        in_scope = [number for number in family.loners if number in scope]
        loners = list(filter(self._is_busy, in_scope)) or list(filter(self._awaits_peers, in_scope))
        if family.circle_of(waiter) and waiter is not None:
            # A rank may well wait for a server outside the job, beside a monitor that sleeps.
            loners = [number for number in loners if number in family.below(waiter)]
        stacks = [family.states[number].stacks for number in loners]
        if len({own.busy_at or own.where for own in stacks}) == 1:
            return self._hang_of(loners[0], clock)
        return None

    def _may_keep_itself(self, waiter: int | None) -> bool:
        """Then a child that is merely busy, as a healthy one is, does not explain its hang."""
        if waiter is None:
            return False
        stacks = self._family.states[waiter].stacks
        return stacks.busy_at is not None or stacks.only_polls

    def _hang_of(self, number: int, clock: RankStates) -> Failure:
        state = self._family.states[number]
        stacks = replace(state.stacks, where=state.stacks.busy_at or state.stacks.where)
        alone = self._family.situation_of({number: replace(state, stacks=stacks)})
        return _hang(alone, clock)

    def _idleness(self, hang: Failure) -> int:
        """The ranks of a healthy engine also wait for one of them, which waits for requests."""
        if hang.rank is None:
            return 0
        stacks = self._family.states[hang.rank].stacks
        if stacks.awaits_a_task:
            return 1
        return 2 if stacks.waits_for_a_process else 0

    def _is_running(self, number: int) -> bool:
        return self._family.states[number].progress is Progress.RUNNING

    def _is_busy(self, number: int) -> bool:
        is_new = number not in self._visited and self._is_running(number)
        return is_new and self._family.states[number].stacks.busy_at is not None

    def _awaits_peers(self, number: int) -> bool:
        """Whether it is still making its group, and so is no rank yet."""
        is_new = number not in self._visited and self._is_running(number)
        return is_new and self._family.states[number].stacks.collective is not None

    def _stands_in_user_code(self, number: int) -> bool:
        return self._is_running(number) and self._family.states[number].stacks.where is not None

    # Which failures are still open

    def _visit(self, failure: Failure) -> None:
        self.end = failure
        for number in (failure.rank, failure.seen_by):
            circle = self._family.circle_of(number)
            if circle:
                self._visited.update(circle.numbers)
            elif number is not None:
                self._visited.add(number)
        if failure.rank is None:
            for situation in failure.situations[:1]:
                self._visited.update(situation.states.ranks)

    def _all_but_those_above(self, number: int | None) -> Collection[int]:
        everyone = self._family.states.keys()
        if number is None or number not in everyone:
            return everyone
        return everyone - set(self._family.above(number))

    def _open_leads(self, scope: Collection[int]) -> list[Lead]:
        leads = []
        for lead in self.leads:
            is_in_scope = any(number in scope for number in lead.numbers)
            if is_in_scope and self._visited.isdisjoint(lead.numbers) and not self.is_handled(lead):
                leads.append(lead)
        return leads

    def _failed(self, lead: Lead) -> list[int]:
        states = self._family.states
        failed = [
            number for number in lead.numbers if states[number].errors or states[number].death
        ]
        return failed or list(lead.numbers)

    def _is_handled(self, number: int) -> bool:
        family = self._family
        chain = [number, *family.above(number)]
        for child, parent in pairwise(chain):
            # Ray's own processes end well, whatever has become of a worker.
            if child in self._top or family.recordings[child].is_of_ray:
                return False
            if self._has_gone_on(parent, after=child):
                return True
        return False

    def _has_gone_on(self, parent: int, *, after: int) -> bool:
        recording, note = self._family.recordings[parent], self._family.recordings[after].as_child
        if not recording.is_watched:  # as a shell is
            return not self.may_have_given([after], recording.exit_code)
        if note is None or not note.is_reaped:
            return False
        if recording.has_finished or note.status == 0 or recording.last_start > note.at:
            return True
        if any(call.at > note.at for call in recording.calls[-1:]):
            return True
        # A server joins a worker that has died, and only then begins to fail.
        has_seen_it = note.was_seen and (note.is_a_subprocess or recording.is_a_test)
        return has_seen_it and not self._suffers_from_a_child(parent)

    def _suffers_from_a_child(self, number: int) -> bool:
        """Whether it reports a status, or still needs what a child was to put in a queue."""
        state = self._family.states[number]
        failure = self._family.situation_of({number: state}).failures.get(number)
        if failure is None:
            files = [frame.file for thread in state.stacks.threads[:1] for frame in thread[:2]]
            is_reading = any(file.endswith("multiprocessing/connection.py") for file in files)
            return is_reading or self._family.recordings[number].is_a_launcher
        if failure.message.startswith("EOFError"):
            return True
        return echoes.is_a_bare_exit(failure) or echoes.echo_in(failure) is Echo.STATUS

    @cached_property
    def _last_starts(self) -> dict[str, float]:
        """When each parent last started a process that is known."""
        starts: dict[str, float] = {}
        for recording in self._family.recordings.values():
            for parent in recording.process.ancestors[:1]:
                starts[parent] = max(starts.get(parent, 0), recording.process.began)
        return starts

    @staticmethod
    def _listed_in(cause: Failure) -> set[int | None]:
        return {cause.rank, *(related.rank for related in cause.related)}


def _hang(situation: Situation, clock: RankStates) -> Failure:
    """The diagnosis of the situation, once its time has run out in the way that `clock` says."""
    states = replace(
        situation.states,
        timed_out_after=clock.timed_out_after,
        stalled_after=clock.stalled_after,
        has_stalled_in_a_cycle=clock.has_stalled_in_a_cycle,
    )
    hang = diagnose(replace(situation, states=states))
    assert hang is not None
    return hang


def _is_stuck(situation: Situation) -> bool:
    mismatch = situation.mismatch
    has_met_wrongly = mismatch is not None and bool(mismatch.calls.keys() & situation.waits.keys())
    return has_met_wrongly or situation.as_difference() is not None


def _explaining(cause: Failure, echo: Failure) -> Failure:
    """Where the cause has no line, as with a program that is not Python, the echo's must do."""
    explained = cause.outweighing(echo)
    if cause.location is None and not any(one.states.size > 1 for one in cause.situations):
        explained = replace(explained, location=echo.location)
    of_its_own = [other for other in echo.others if echoes.echo_in(other) is None]
    others = (*explained.others, *(other for other in of_its_own if other not in explained.others))
    return replace(explained, report=cause.report or echo.report, others=others)
