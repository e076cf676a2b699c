"""The dumps of a job's ranks, put together as the states that the diagnosis reads."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from msgspec import structs

from pytest_cudarepro._diagnosis.waits import needs_every_member
from pytest_cudarepro._dumps.loading import load
from pytest_cudarepro._dumps.rank_dump import RankDump
from pytest_cudarepro._facts.calls import Call, Group
from pytest_cudarepro._facts.members import MOST_RANKS, as_members
from pytest_cudarepro._facts.rank_state import Progress, RankState, RankStates
from pytest_cudarepro._facts.stacks import Stacks
from pytest_cudarepro._logs.labels import Scope, label_in_name
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import name_ranks_briefly

# A browser adds ` (1)` to the name of a file that it has saved before.
_LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,6})(?: ?\(\d+\))?(?:\.[A-Za-z]\w*)*$")
_OF_GLOO = (
    "gloo's recorder notes neither sends and receives, nor the members of a group, so only the"
    " ranks whose dumps are here are known"
)


@dataclass(frozen=True, kw_only=True)
class DumpedWorld:
    states: RankStates
    problems: Sequence[str]
    """What is missing in the dumps that were read."""


def read_dumps(paths: Sequence[str]) -> tuple[dict[int, list[RankDump]], list[str]]:
    """Each rank's dumps, and why the other files were left out."""
    dumps: dict[int, list[RankDump]] = defaultdict(list)
    refusals = []
    for path in paths:
        try:
            rank, dump = _rank_of(path), load(path)
        except OSError as error:
            refusals.append(f"{path}: {error.strerror}")
        except BadInput as error:
            refusals.append(f"{path} {error}")
        else:
            dumps[rank].append(dump)
    return dict(sorted(dumps.items())), refusals


def _rank_of(path: str) -> int:
    label = label_in_name(path)
    numbered = _LAST_NUMBER.search(PurePath(path).name)
    rank = int(numbered[1]) if numbered else None
    if label:
        rank = label.number if label.scope is Scope.WORLD else None
    if rank is None or rank >= MOST_RANKS:
        raise BadInput("is a dump, and only its name can give its rank: call it rank_3, say")
    return rank


def put_together(of_ranks: Mapping[int, Sequence[RankDump]], least_size: int) -> DumpedWorld:
    """The world has `least_size` ranks or more, by the job's logs."""
    problems = []
    if repeated := [rank for rank, several in of_ranks.items() if len(several) > 1]:
        problems.append(f"of several dumps of {name_ranks_briefly(repeated)}, the latest was read")
    dumps = {rank: max(several, key=_how_telling) for rank, several in of_ranks.items()}
    size = max(least_size, max(dumps) + 1, *(dump.least_world_size for dump in dumps.values()))
    if any(not call.group.members for dump in dumps.values() for call in dump.calls):
        problems.append(_OF_GLOO)
        size = max(size, 2)  # nobody dumps the only rank
        dumps = _with_guessed_members(dumps, size)
    if not all(dump.is_whole for dump in dumps.values()):
        dumps = {rank: _with_only_pending_messages(dump) for rank, dump in dumps.items()}

    dumps = _without_forgotten_groups(dumps)
    outdated = _outdated(dumps)
    missing = [rank for rank in range(size) if rank not in dumps]
    if missing:
        problems.append(f"there is no dump of {name_ranks_briefly(missing)}")
    if outdated:
        problems.append(
            f"the dump of {name_ranks_briefly(outdated)} lacks a call that others have finished"
            " with it, so it is older than theirs"
        )
    dumps = _with_calls_that_timed_out(dumps, outdated)
    states = {rank: _state(rank, dump, rank in outdated) for rank, dump in dumps.items()}
    return DumpedWorld(states=RankStates(ranks=states, missing=missing), problems=problems)


def _how_telling(dump: RankDump) -> tuple[float, bool]:
    """The later the better. Of two forms of one dump, only the pickle has lines."""
    if not dump.calls:
        return 0, False
    return dump.calls[-1].at, dump.calls[-1].where is not None


def _with_guessed_members(dumps: dict[int, RankDump], size: int) -> dict[int, RankDump]:
    """All ranks are in the default group. In any other are those that have made a call in it."""
    callers: dict[Group, list[int]] = defaultdict(list)
    for rank, dump in dumps.items():
        for group in {call.group for call in dump.calls if not call.group.members}:
            callers[group].append(rank)
    known = {
        group: structs.replace(group, **as_members(range(size) if group.is_default else ranks))
        for group, ranks in callers.items()
    }
    return {
        rank: replace(
            dump,
            calls=[
                structs.replace(call, group=known.get(call.group, call.group))
                for call in dump.calls
            ],
        )
        for rank, dump in dumps.items()
    }


def _with_only_pending_messages(dump: RankDump) -> RankDump:
    """Once a ring has lost its first calls, two ranks can only count from those that are open."""
    counts: Counter[Hashable] = Counter()
    calls = []
    for call in dump.calls:
        if not call.is_between_two:
            calls.append(call)
        elif call.index in dump.pending:
            counts[call.channel] += 1
            calls.append(structs.replace(call, number=counts[call.channel]))
    return replace(dump, calls=calls)


def _finished_by_all(dumps: dict[int, RankDump]) -> dict[Group, int]:
    """For each group, the number of the last collective that every member has surely made."""
    finished: dict[Group, int] = {}
    for dump in dumps.values():
        for call in dump.calls:
            # gloo also retires a call that has failed, but its rank then makes no other.
            has_finished = call.index not in dump.pending and (
                call.is_on_a_gpu or call is not dump.calls[-1]
            )
            if has_finished and needs_every_member(call):
                finished[call.group] = max(finished.get(call.group, 0), call.number)
    return finished


def _without_forgotten_groups(dumps: dict[int, RankDump]) -> dict[int, RankDump]:
    """A ring may have lost all of a group's calls, and its rank would seem never to have come."""
    groups_of = {rank: {call.group for call in dump.calls} for rank, dump in dumps.items()}
    forgotten = {
        group
        for group in set().union(*groups_of.values())
        for rank in group.members
        if rank in dumps and not dumps[rank].is_whole and group not in groups_of[rank]
    }
    return {
        rank: replace(
            dump,
            calls=[
                call
                for call in dump.calls
                if call.group not in forgotten or call.index in dump.pending
            ],
        )
        for rank, dump in dumps.items()
    }


def _counts_of(dumps: dict[int, RankDump]) -> dict[int, Counter[Hashable]]:
    return {
        rank: Counter({call.channel: call.number for call in dump.calls})
        for rank, dump in dumps.items()
    }


def _outdated(dumps: dict[int, RankDump]) -> set[int]:
    made = _counts_of(dumps)
    return {
        rank
        for group, number in _finished_by_all(dumps).items()
        for rank in group.members
        if rank in made and made[rank][group] < number
    }


def _with_calls_that_timed_out(
    dumps: dict[int, RankDump], outdated: set[int]
) -> dict[int, RankDump]:
    """gloo retires those too. A rank's last call is one, if it needs a rank that never made it."""
    made = _counts_of({rank: dump for rank, dump in dumps.items() if rank not in outdated})
    fewest: dict[Group, int] = {}
    amended = dict(dumps)
    for rank, dump in dumps.items():
        for last in filter(needs_every_member, dump.calls[-1:]):
            if last.group not in fewest:
                counts = [made[one][last.group] for one in last.group.members if one in made]
                fewest[last.group] = min(counts, default=last.number)
            if not last.is_on_a_gpu and fewest[last.group] < last.number:
                amended[rank] = replace(dump, pending=dump.pending | {last.index})
    return amended


def _state(rank: int, dump: RankDump, is_outdated: bool) -> RankState:
    pending: list[Call] = []
    if not is_outdated:
        pending = [call for call in dump.calls if call.index in dump.pending]
    return RankState(
        rank=rank,
        progress=Progress.LAST_SEEN,
        stacks=Stacks(is_idle=not pending),
        calls=dump.calls,
        pending_calls=pending,
        has_all_calls=not is_outdated,
    )
