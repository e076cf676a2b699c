"""Following a hang from a process that waits to the one that keeps it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from pytest_cudarepro._capture.family import Circle
from pytest_cudarepro._capture.trail import Trail, explaining
from pytest_cudarepro._diagnosis.diagnose import diagnose, is_deadlocked
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.rank_state import RankStates
from pytest_cudarepro._facts.situation import Situation


class HangTrail:
    """The part of a trail that leads through processes that wait for others."""

    def __init__(self, trail: Trail, clock: RankStates) -> None:
        """`clock` says how the time has run out."""
        self._trail = trail
        self._family = trail.family
        self._clock = clock

    def follow_hang(self, hang: Failure) -> Failure:
        """The failure or the hang that lies behind this one, or else this one."""
        self._trail.visit(hang)
        number = hang.rank
        if number is None:
            return hang
        stacks, cause = self._family.states[number].stacks, None
        if stacks.awaits_a_task:
            cause = self._trail.error_of_the_last_task(number)
        elif stacks.waits_for_a_process:
            cause = self.behind_a_wait(number)
        if cause is None:
            return hang
        return explaining(cause, hang)

    def behind_a_wait(self, waiter: int | None) -> Failure | None:
        """What keeps a process that waits for another. With `None`, what keeps the whole job."""
        for scope in self._scopes_of_a_wait(waiter):
            leads = [
                lead
                for lead in self._trail.open_leads(scope)
                if not self._trail.leads.is_passed_over(lead)
            ]
            if leads:
                return self._trail.follow(min(leads, key=self._trail.weight).failure)
            if hang := self._hang_in(scope, waiter):
                return self.follow_hang(hang)
        awaited = self._only_one_awaited(waiter)
        if awaited is None or self._may_keep_itself(waiter):
            return None
        return self.follow_hang(self._hang_of(awaited))

    def stuck_ranks(self) -> Failure | None:
        """The cause, if ranks wait for one that has not made their call."""
        hang = self._likeliest_of_stuck(self._family.current_circles)
        if hang is None:
            return None
        return self.follow_hang(hang)

    def hang_of_circle(self, circle: Circle) -> Failure:
        return self._diagnosed(circle.situation)

    def _scopes_of_a_wait(self, waiter: int | None) -> Iterator[Collection[int]]:
        """From the likeliest processes to all."""
        family = self._family
        if waiter is not None:
            child = self._awaited_child(waiter)
            if child is not None:
                yield {child, *family.below(child)}
            yield family.below(waiter)
        yield self._family.all_but_those_above(waiter)

    def _awaited_child(self, waiter: int) -> int | None:
        """One that runs a command to its end waits for the last that it has started."""
        family = self._family
        frames = [frame for thread in family.states[waiter].stacks.threads[:1] for frame in thread]
        if not any(frame.file.endswith(("/subprocess.py", "_jobs/job.py")) for frame in frames):
            return None
        live = list(filter(self._family.is_running, family.children_of(waiter)))
        return next(reversed(live), None)

    def _only_one_awaited(self, waiter: int | None) -> int | None:
        """Where no process is seen to be busy, as with one that is not Python."""
        if waiter is None:
            return None
        family = self._family
        child = self._awaited_child(waiter)
        live = list(filter(self._family.is_running, family.children_of(waiter)))
        if child is None and len(live) == 1:
            [only] = live
            if not family.recordings[only].is_watched or family.states[only].stacks.has_no_source:
                child = only
        if child in self._trail.visited:
            return None
        return child

    def _hang_in(self, scope: Collection[int], waiter: int | None) -> Failure | None:
        family = self._family
        circles = [
            circle
            for circle in family.current_circles
            if self._trail.visited.isdisjoint(circle.numbers)
            and any(number in scope and family.is_running(number) for number in circle.numbers)
        ]
        if stuck := self._likeliest_of_stuck(circles):
            return stuck
        for circle in circles:
            busy = [number for number in circle.numbers if self._is_busy(number)]
            if busy or circle.situation.waits:
                hang = self.hang_of_circle(circle)
                if hang.rank is None and len(busy) == 1 and not circle.situation.states.missing:
                    return replace(self._hang_of(busy[0]), situations=hang.situations)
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
            return self._hang_of(loners[0])
        return None

    def _likeliest_of_stuck(self, circles: list[Circle]) -> Failure | None:
        """The ranks of a healthy world beside it may have been caught between two calls."""
        stuck = [one.situation for one in circles if _is_stuck(one.situation)]
        deadlocked = [one for one in stuck if is_deadlocked(one, one.states.standing_still)]
        standing = [one for one in stuck if not one.states.all_go_on]
        hangs = map(self._diagnosed, deadlocked or standing or stuck)
        return min(hangs, key=self._idleness, default=None)

    def _may_keep_itself(self, waiter: int | None) -> bool:
        """Then a child that is merely busy, as a healthy one is, does not explain its hang."""
        if waiter is None or self._awaited_child(waiter) is not None:
            return False
        stacks = self._family.states[waiter].stacks
        return stacks.busy_at is not None or stacks.only_polls

    def _hang_of(self, number: int) -> Failure:
        state = self._family.states[number]
        stacks = replace(state.stacks, where=state.stacks.busy_at or state.stacks.where)
        alone = self._family.situation_of({number: replace(state, stacks=stacks)})
        return self._diagnosed(alone)

    def _idleness(self, hang: Failure) -> int:
        """The ranks of a healthy engine also wait for one of them, which waits for requests."""
        if hang.rank is None:
            return 0
        stacks = self._family.states[hang.rank].stacks
        if stacks.awaits_a_task:
            return 1
        return 2 if stacks.waits_for_a_process else 0

    def _is_busy(self, number: int) -> bool:
        is_new = number not in self._trail.visited and self._family.is_running(number)
        return is_new and self._family.states[number].stacks.busy_at is not None

    def _awaits_peers(self, number: int) -> bool:
        """Whether it is still making its group, and so is no rank yet."""
        is_new = number not in self._trail.visited and self._family.is_running(number)
        return is_new and self._family.states[number].stacks.collective is not None

    def _diagnosed(self, situation: Situation) -> Failure:
        states = replace(
            situation.states,
            timed_out_after=self._clock.timed_out_after,
            stalled_after=self._clock.stalled_after,
            has_stalled_in_a_cycle=self._clock.has_stalled_in_a_cycle,
        )
        hang = diagnose(replace(situation, states=states))
        assert hang is not None
        return hang


def _is_stuck(situation: Situation) -> bool:
    mismatch = situation.mismatch
    has_met_wrongly = mismatch is not None and bool(mismatch.calls.keys() & situation.waits.keys())
    return has_met_wrongly or situation.as_difference() is not None
