"""All processes of a job or below a test: their numbers, their names, and who has started whom."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from pytest_cudarepro._capture import states as process_states
from pytest_cudarepro._capture.recording import Recording
from pytest_cudarepro._capture.states import Printed
from pytest_cudarepro._capture.world import World
from pytest_cudarepro._diagnosis import teams
from pytest_cudarepro._diagnosis.diagnose import diagnose, survey
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.rank_state import Progress, RankState, RankStates
from pytest_cudarepro._facts.roster import Roster, Who
from pytest_cudarepro._facts.situation import Situation
from pytest_cudarepro._inprocess.captured import labels
from pytest_cudarepro._util.text import one_line


@dataclass(eq=False)
class Circle:
    """A world, with all that share a group with it. Calls are compared only within a circle."""

    worlds: list[World]
    situation: Situation

    @property
    def numbers(self) -> Collection[int]:
        return self.situation.states.ranks.keys()

    @property
    def was_restarted(self) -> bool:
        return bool(self.worlds) and all(world.was_restarted for world in self.worlds)


class Family:
    """The processes, each under a number that `roster` names.

    A test's own ranks keep their numbers. The ranks of the other worlds follow, with a number for
    each missing rank too, and then the processes that are no ranks. So in a job with one world a
    number is a rank.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        worlds: Sequence[World],
        printed: Printed,
        of_test: Mapping[Recording, RankState] | None = None,
    ) -> None:
        """`of_test` has the states of a test's own ranks, which its parent knows best."""
        self._of_test = of_test or {}
        self.worlds = sorted(worlds, key=lambda world: world.was_restarted)
        self.current_worlds = [world for world in self.worlds if not world.was_restarted]
        self.test_ranks = {state.rank for state in self._of_test.values()}
        self._numbers = {recording: state.rank for recording, state in self._of_test.items()}
        self.numbers_in = self._give_numbers(recordings)
        """For each world, the number of each of its ranks."""
        self.recordings = {number: recording for recording, number in self._numbers.items()}
        self._by_name = {recording.name: number for number, recording in self.recordings.items()}
        self._has_one_clock = len({recording.host for recording in recordings}) <= 1
        self._entries = self._who_is_who()
        self.roster = Roster(self._entries)
        self.states = self._read_states(printed)
        self._shared = teams.shared_teams(self._of_current_worlds())
        self._line_up()
        self.circles = list(self._make_circles())
        """Those that were restarted come last."""
        self.current_circles = [circle for circle in self.circles if not circle.was_restarted]
        self._circles = {number: circle for circle in self.circles for number in circle.numbers}

    @cached_property
    def loners(self) -> list[int]:
        """The processes that are in no circle, and are not the test's own."""
        return sorted(self.states.keys() - self._circles.keys() - self.test_ranks)

    @property
    def incomplete_groups(self) -> list[str]:
        """The ids of the shared groups of which some members were not recorded."""
        incomplete = [team for team in self._shared if not teams.numbers_of(team)]
        return [next(iter(team.seats.values())).membership.group or "" for team in incomplete]

    @property
    def has_one_world(self) -> bool:
        """Whether a rank in the job's output can mean only one process."""
        return len(self._unfinished_worlds or self._worlds_of_children) == 1

    def number_for_unseen_rank(self, rank: int) -> int:
        """A new number, for a rank of which only the job's output tells."""
        number = max(self._entries) + 1
        self._entries[number] = Who(rank=rank)
        return number

    def number_of(self, name: str) -> int | None:
        return self._by_name.get(name)

    def circle_of(self, number: int | None) -> Circle | None:
        if number is None:
            return None
        return self._circles.get(number)

    def world_of(self, number: int | None) -> World | None:
        return next((world for world in self.worlds if number in self.numbers_in[world]), None)

    def above(self, number: int) -> list[int]:
        """Its known ancestors, the nearest first."""
        names = self.recordings[number].process.ancestors
        return [self._by_name[name] for name in names if name in self._by_name]

    def below(self, number: int) -> set[int]:
        return self._descendants.get(number, set())

    def is_of_job(self, number: int, first: str) -> bool:
        """False for what a test has started beside this command, unless Ray runs the job there."""
        lineage = [self.recordings[link] for link in (number, *self.above(number))]
        own = lineage[0]
        if first == own.name or first in own.process.ancestors:
            return True
        return any(one.is_of_ray for one in lineage) or not any(one.is_a_test for one in lineage)

    def all_but_those_above(self, number: int | None) -> Collection[int]:
        everyone = self.states.keys()
        if number is None or number not in everyone:
            return everyone
        return everyone - set(self.above(number))

    def is_running(self, number: int) -> bool:
        return self.states[number].progress is Progress.RUNNING

    def failure_of(self, state: RankState) -> Failure | None:
        """The diagnosis of its circle, or of it alone, with this state in place of its own."""
        circle = self.circle_of(state.rank)
        if circle is None:
            return diagnose(self.situation_of({state.rank: state}))
        states = circle.situation.states
        ranks = {**states.ranks, state.rank: state}
        return diagnose(self.situation_of(ranks, states.missing))

    def children_of(self, number: int) -> list[int]:
        """The oldest first."""
        children = [other for other in self.below(number) if self.above(other)[0] == number]
        return sorted(children, key=lambda child: self.recordings[child].process.began)

    def situation_of(
        self, states: Mapping[int, RankState], missing: Sequence[int] = ()
    ) -> Situation:
        ranks = dict(sorted(states.items()))
        return survey(
            RankStates(
                ranks=ranks, missing=missing, has_one_clock=self._has_one_clock, roster=self.roster
            )
        )

    @cached_property
    def _descendants(self) -> dict[int, set[int]]:
        below: dict[int, set[int]] = {}
        for number in self.recordings:
            for ancestor in self.above(number):
                below.setdefault(ancestor, set()).add(number)
        return below

    def _give_numbers(self, recordings: Sequence[Recording]) -> dict[World, list[int]]:
        free = count(max(self.test_ranks, default=-1) + 1)
        numbers_in: dict[World, list[int]] = {}
        for world in self.worlds:
            numbers_in[world] = []
            for rank in range(world.size):
                recording = world.ranks.get(rank)
                number = self._numbers[recording] if recording in self._numbers else next(free)
                numbers_in[world].append(number)
                if recording:
                    self._numbers[recording] = number
        for recording in sorted(recordings, key=lambda recording: recording.process.began):
            if recording not in self._numbers:
                self._numbers[recording] = next(free)
        return numbers_in

    def _who_is_who(self) -> dict[int, Who]:
        entries: dict[int, Who] = {}
        for world in self.worlds:
            name = one_line(world.name, 80) if self._needs_its_name(world) else ""
            for rank, number in enumerate(self.numbers_in[world]):
                entries[number] = Who(rank=rank, world=name)
        for number in self.test_ranks:
            if len(self.test_ranks) > 1:
                entries[number] = Who(rank=number)
            elif not any(self._is_shared_with_children(number, world) for world in self.worlds):
                entries[number] = Who(words=labels.TEST)
        of_ranks = Roster(dict(entries))
        for number, recording in self.recordings.items():
            if number in entries:
                continue
            words = f"{one_line(recording.label, 80) or 'a process'} (pid {recording.pid})"
            entries[number] = Who(words=words)
            owner = next(iter(self.above(number)), -1)
            # A loader worker is a part of its rank, and has that rank's group.
            if recording.label == labels.LOADER_WORKER and owner in of_ranks.entries:
                words = f"a {words} of {of_ranks.one(owner)}"
                entries[number] = Who(rank=of_ranks[owner].rank, words=words)
        return entries

    def _is_shared_with_children(self, number: int, world: World) -> bool:
        return number in self.numbers_in[world] and world.size > 1

    def _needs_its_name(self, world: World) -> bool:
        """Among worlds that have finished, the one that has not is `the` world."""
        if world.is_of_actors or len(self.test_ranks) > 1:
            return True
        if len(self._worlds_of_children) <= 1:
            return False
        return len(self._unfinished_worlds) > 1 or world not in self._unfinished_worlds

    @cached_property
    def _worlds_of_children(self) -> list[World]:
        """A world that a test has made only for itself is not in the way of any other's name."""
        current = self.current_worlds
        return [world for world in current if set(self.numbers_in[world]) - self.test_ranks]

    @cached_property
    def _unfinished_worlds(self) -> list[World]:
        return [world for world in self._worlds_of_children if not world.has_finished]

    def _read_states(self, printed: Printed) -> dict[int, RankState]:
        in_output: dict[Recording, int] = {}
        if self.has_one_world:
            [world] = self._unfinished_worlds or self._worlds_of_children
            in_output = {recording: rank for rank, recording in world.ranks.items()}
        states = {}
        for number, recording in self.recordings.items():
            if recording in self._of_test:
                states[number] = self._of_test[recording]
                continue
            state = process_states.of_process(number, recording, printed, in_output.get(recording))
            if state.errors or state.death:
                state = process_states.with_ops(state, recording)
            states[number] = state
        return states

    def _of_current_worlds(self) -> dict[int, RankState]:
        restarted = [world for world in self.worlds if world.was_restarted]
        over = {number for world in restarted for number in self.numbers_in[world]}
        return {number: state for number, state in self.states.items() if number not in over}

    def _line_up(self) -> None:
        """Rewrite the calls, so that they name each process by its number."""
        shared = teams.shared_numbers(self._shared)
        tables: dict[int, Sequence[int]] = dict.fromkeys(shared, ())
        for world, numbers in self.numbers_in.items():
            known = [number for number in numbers if number in self.states]
            if not self._is_numbered_by_rank(world, numbers):
                tables |= dict.fromkeys(known, numbers)
        for number, table in tables.items():
            numbering = teams.Numbering(table, shared.get(number, {}))
            self.states[number] = teams.renumbered(self.states[number], numbering)

    def _is_numbered_by_rank(self, world: World, numbers: Sequence[int]) -> bool:
        states = [self.states[number] for number in numbers if number in self.states]
        if list(numbers) != list(range(world.size)) or not teams.are_numbered_by_rank(states):
            return False
        # One that had a world before the youngest began counts its worlds differently.
        youngest = max((recording.process.began for recording in world.ranks.values()), default=0)
        return all(old.at >= youngest for state in states for old in state.memberships[:-1])

    def _make_circles(self) -> Iterator[Circle]:
        parts = [set(self.numbers_in[world]) for world in self.worlds]
        for team in self._shared:
            members = set(team.holders.values())
            touched = [part for part in parts if part & members]
            position = parts.index(touched[0]) if touched else len(parts)
            parts = [part for part in parts if not part & members]
            parts.insert(position, members.union(*touched))
        for part in parts:
            if part <= self.test_ranks:
                continue
            worlds = [world for world in self.worlds if part.issuperset(self.numbers_in[world])]
            states = {number: self.states[number] for number in part if number in self.states}
            yield Circle(worlds, self.situation_of(states, sorted(part - states.keys())))
