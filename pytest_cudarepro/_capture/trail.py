"""Following a failure from the process that has reported it to the one that has caused it.

A process explains another's failure only if that one has ended in an echo. The diagnosis has
already blamed a rank within each circle. This goes across them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from pytest_cudarepro._capture import states as process_states
from pytest_cudarepro._capture.family import Family
from pytest_cudarepro._capture.leads import Lead, Leads
from pytest_cudarepro._capture.records import SentError
from pytest_cudarepro._diagnosis import echoes
from pytest_cudarepro._diagnosis.echoes import Echo
from pytest_cudarepro._facts.failure import Failure


class Trail:
    """One search for the cause, in which no process is visited twice."""

    def __init__(self, family: Family, leads: Leads) -> None:
        self.family = family
        self.leads = leads
        self.visited: set[int] = set()
        self.end: Failure | None = None
        """The last failure that it has reached, without the words of its echoes."""
        self._senders: set[int | None] = set()
        """The processes whose own errors have been followed."""

    def follow(self, failure: Failure) -> Failure:
        """The failure that lies behind this one, or else this one."""
        self.visit(failure)
        self._senders.add(failure.rank)
        cause = self._sent_error_in(failure) or self._behind_an_echo(failure)
        if cause is None:
            return failure
        return explaining(self.follow(cause), failure)

    def visit(self, failure: Failure) -> None:
        self.end = failure
        for number in (failure.rank, failure.seen_by):
            circle = self.family.circle_of(number)
            if circle:
                self.visited.update(circle.numbers)
            elif number is not None:
                self.visited.add(number)
        if failure.rank is None:
            for situation in failure.situations[:1]:
                self.visited.update(situation.states.ranks)

    def open_leads(self, scope: Collection[int]) -> list[Lead]:
        leads = []
        for lead in self.leads:
            is_in_scope = any(number in scope for number in lead.numbers)
            if (
                is_in_scope
                and self.visited.isdisjoint(lead.numbers)
                and not self.leads.is_handled(lead)
            ):
                leads.append(lead)
        return leads

    def weight(self, lead: Lead) -> tuple[int, bool, float]:
        """The likeliest cause has the least."""
        failure = self._sent_error_in(lead.failure) or lead.failure
        return self.distance(failure), self.leads.is_passed_over(lead), failure.at

    def distance(self, failure: Failure) -> int:
        """0 for a process's own fault, 1 for a rank that has lost a peer, 2 for other echoes."""
        if self._echo_in(failure) is None:
            return 0
        if failure.is_collateral:
            return 1
        return 2

    def only_passes_a_status_on(self, failure: Failure) -> bool:
        """Whether it is a script or a launcher that exits because what it has run has failed."""
        number, family = failure.rank, self.family
        if number not in family.recordings or number in family.test_ranks:
            return False
        if not (echoes.is_a_bare_exit(failure) or failure.exit_code) or family.circle_of(number):
            return False
        recordings = family.recordings
        if recordings[number].submissions:
            return True
        return any(recordings[other].has_failed for other in family.below(number))

    def error_of_the_last_task(self, number: int) -> Failure | None:
        """An idle actor may have left its peers waiting because its last task has raised."""
        recording = self.family.recordings[number]
        last_call = max((call.at for call in recording.calls[-1:]), default=0)
        for sent in recording.sent_errors[-1:]:
            if sent.at > last_call and (failure := self._failure_in(number, sent)):
                return self.follow(failure)
        return None

    def _echo_in(self, failure: Failure) -> Echo | None:
        if self.only_passes_a_status_on(failure):
            return Echo.STATUS
        return echoes.echo_in(failure)

    def _behind_an_echo(self, failure: Failure) -> Failure | None:
        echo = self._echo_in(failure)
        if echo is None:
            return None
        if echo is Echo.STATUS:
            for scope in self._scopes_of_a_status(failure.rank):
                if leads := self.open_leads(scope):
                    return min(leads, key=self.weight).failure
        leads = self.open_leads(self.family.all_but_those_above(failure.rank))
        faults = [lead for lead in leads if self.weight(lead)[0] == 0]
        if echo is Echo.CONNECTION:
            faults = [lead for lead in faults if echoes.has_come_first(lead.failure, failure)]
        if faults:
            return min(faults, key=self.weight).failure
        return self._vanished(failure)

    def _scopes_of_a_status(self, number: int | None) -> Iterator[Collection[int]]:
        """The children whose statuses it has got, with all below them, and then any others."""
        family = self.family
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
            yield self.family.all_but_those_above(number)

    def _sent_error_in(self, failure: Failure) -> Failure | None:
        """A worker's error that this one raises again. Ray sends it through any number of tasks."""
        if not echoes.is_a_carrier(failure.text):
            return None
        carried = []
        for number, recording in self.family.recordings.items():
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

    def _failure_in(self, number: int, sent: SentError) -> Failure | None:
        if not sent.errors:
            return None
        family = self.family
        state = process_states.with_ops(family.states[number], family.recordings[number])
        state = process_states.with_error(state, family.recordings[number], sent.errors, sent)
        return self.family.failure_of(state)

    def _vanished(self, failure: Failure) -> Failure | None:
        """A process that the error names, and that has gone without a word."""
        for number, recording in self.family.recordings.items():
            is_silent = recording.gone_at and not (recording.ending or recording.was_ended)
            if number in self.visited or not is_silent or recording.has_finished:
                continue
            if echoes.names_pid(failure, recording.pid):
                state = self.family.states[number]
                return self.family.failure_of(process_states.as_vanished(state, recording, None))
        return None


def explaining(cause: Failure, echo: Failure) -> Failure:
    """Where the cause has no line, as with a program that is not Python, the echo's must do."""
    explained = cause.outweighing(echo)
    if cause.location is None and not any(one.states.size > 1 for one in cause.situations):
        explained = replace(explained, location=echo.location)
    of_its_own = [other for other in echo.others if echoes.echo_in(other) is None]
    others = (*explained.others, *(other for other in of_its_own if other not in explained.others))
    return replace(explained, report=cause.report or echo.report, others=others)
