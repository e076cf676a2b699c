import math

import pytest
from captures import calls

from pytest_cudarepro._diagnosis import teams
from pytest_cudarepro._facts.calls import Membership
from pytest_cudarepro._facts.rank_state import Progress, RankState


def seats(text):
    """`a0 b1@h`: each seat with its store, its rank and its site, in the order of joining."""
    for at, word in enumerate(text.split()):
        seat, _, site = word.partition("@")
        membership = Membership(at=at, store=seat[0], rank=int(seat[1]), size=2)
        ended = at + 0.5 if seat.endswith("!") else math.inf
        yield teams.Seat(holder=at, membership=membership, began=at, ended=ended, site=site)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a0 b1 b0 a1", [[0, 3], [2, 1]]),
        ("a0 a1 a1 a0", [[0, 1], [3, 2]]),
        ("a0! a1", [[0], [1]]),
        ("a0@x a1@y a0@x a1@y", [[0, 1], [2, 3]]),
        ("a0@x a1@x a0@y a1@y", [[0, 1], [2, 3]]),
    ],
    ids=[
        "in turns",
        "a restart",
        "one was over",
        "a restart on two hosts",
        "one port on two hosts",
    ],
)
def test_who_has_made_a_group_together(text, expected):
    assert [list(team.holders.values()) for team in teams.gather(seats(text))] == expected


def state(number, text, *memberships):
    made = calls(text, size=memberships[0].size)
    return RankState(rank=number, progress=Progress.RUNNING, calls=made, memberships=memberships)


def world(store, rank, size):
    return Membership(at=0, store=store, rank=rank, size=size)


def shared(rank, size=2):
    return Membership(at=0, store="w", rank=rank, size=size, group="weights=0,1")


def test_calls_name_the_same_processes_in_every_world():
    lined_up = teams.lined_up(
        {
            0: state(0, "barrier", world("t", 0, 2)),
            1: state(1, "send>0 broadcast>0@weights=0,1", world("t", 1, 2), shared(0)),
            2: state(2, "barrier broadcast>0@weights=0,1", world("e", 0, 1), shared(1)),
        }
    )
    found = {
        number: [(list(call.group.members), call.peer) for call in own.calls]
        for number, own in lined_up.items()
    }
    assert found == {
        0: [([0, 1], None)],
        1: [([0, 1], 0), ([1, 2], 1)],
        2: [([2], None), ([1, 2], 1)],
    }


def test_a_group_with_an_unknown_member_is_compared_with_nobody():
    [own] = teams.lined_up(
        {0: state(0, "barrier@weights=0,1", world("t", 0, 1), shared(0))}
    ).values()
    assert [call.group.members for call in own.calls] == [()]
