from dataclasses import replace

import pytest
from outcomes import call, numbered, passed, running, skipped, waiting

from pytest_cudarepro._isolation.protocol import excuses
from pytest_cudarepro._isolation.protocol.messages import BlockingCall, Group, Snapshot

ALL, PAIR, LAST_TWO = Group("", "", (0, 1, 2)), Group("1", "", (0, 1)), Group("2", "", (1, 2))


def receiving(*sources):
    snapshot = Snapshot({}, None, blocked_in=BlockingCall(sources, is_p2p=True))
    return replace(waiting("recv"), snapshot=snapshot)


def synchronizing(*calls):
    """As with NCCL, whose calls return at once."""
    return replace(running(), snapshot=Snapshot({}, calls))


def p2p(name, group=ALL):
    return call(name, group, number=None)


# Ranks 0 and 1. Rank 2 has skipped.
COVERED = {
    "both wait for it": [synchronizing(call(group=ALL))] * 2,
    "through a waiter": [synchronizing(call(group=PAIR)), receiving(2)],
    "from any source": [receiving(0, 1, 2), receiving(0)],
    "in an unknown group": [synchronizing(call()), passed()],
    "in a call that has no group": [waiting("new_group", group=PAIR), passed()],
    "through an unknown wait": [receiving(1), waiting(recorded=False)],
    "a peer by its place": [passed(), synchronizing(p2p("recv 0<-1", LAST_TWO))],
    "behind an earlier call": [synchronizing(call(group=ALL), call(group=PAIR))] * 2,
    "a broadcast needs only its root": [synchronizing(call("broadcast", ALL)), receiving(0)],
}
NOT_COVERED = {
    "one is busy": [receiving(2), running()],
    "each for the other": [receiving(1), receiving(0)],
    "each for the other with NCCL": [synchronizing(p2p("recv 0<-1")), synchronizing(p2p("recv 1<-0"))],
    "for one that has finished": [synchronizing(call(group=PAIR)), passed()],
    "a send to one that has finished": [synchronizing(p2p("send 0->1")), passed()],
    "also for each other": [synchronizing(call(group=PAIR)), synchronizing(call("barrier", ALL))],
}  # fmt: skip


@pytest.mark.parametrize("name", [*COVERED, *NOT_COVERED])
def test_whose_wait_a_skip_covers(name):
    outcomes = numbered([*(COVERED | NOT_COVERED)[name], skipped()])
    stuck = [outcome for outcome in outcomes if outcome.stuck]
    assert excuses.cover(stuck, outcomes) is (name in COVERED)
