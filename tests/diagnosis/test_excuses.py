import pytest
from states import inside, passed, running, skipped, states_of, waiting

from pytest_cudarepro._diagnosis import excuses
from pytest_cudarepro._facts.stacks import Stacks

PAIR = "all_reduce@pair=0,1"


def synchronizing(made):
    """As with NCCL, whose calls return at once."""
    return running(9, made, on_gpu=True)


# Ranks 0 and 1. Rank 2 has skipped.
COVERED = {
    "both wait for it": [synchronizing("all_reduce")] * 2,
    "through a waiter": [synchronizing(PAIR), waiting("recv>2")],
    "from any source": [waiting("recv"), waiting("recv>0")],
    "in a call that has no group": [inside("new_group"), passed()],
    "through an unknown wait": [waiting("recv>1"), inside("new_group")],
    "on one of several receives": [running(9, "recv>1 recv>2", may_wait=True), waiting("recv>0")],
    "after calls on gloo in another order": [
        inside("new_group", made="all_reduce@a=0,1 all_reduce@b=0,1"),
        inside("new_group", made="all_reduce@b=0,1 all_reduce@a=0,1"),
    ],
    "a receive on NCCL": [passed(), synchronizing("recv>2")],
    "behind an earlier call": [synchronizing(f"all_reduce {PAIR}")] * 2,
    "a broadcast needs only its root": [synchronizing("broadcast>2"), waiting("recv>0")],
}
NOT_COVERED = {
    "one is busy": [waiting("recv>2"), running()],
    "one is busy after a receive for later": [passed(), running(9, "recv>2")],
    "one holds the GIL after a receive for later": [passed(), running(9, "recv>2") | {"stacks": Stacks()}],
    "one is busy after its broadcast has ended": [running(9, "broadcast>0", on_gpu=True, pending_calls=[]), passed()],
    "each for the other": [waiting("recv>1"), waiting("recv>0")],
    "each for the other with NCCL": [synchronizing("recv>1"), synchronizing("recv>0")],
    "for one that has finished": [synchronizing(PAIR), passed()],
    "a send to one that has finished": [synchronizing("send>1"), passed()],
    "for one that has finished, after a receive for later": [waiting(f"recv>2 {PAIR}"), passed()],
    "also for each other": [synchronizing(PAIR), synchronizing("all_reduce")],
}  # fmt: skip


@pytest.mark.parametrize("name", [*COVERED, *NOT_COVERED])
def test_whose_wait_a_skip_covers(name):
    ranks = states_of(*(COVERED | NOT_COVERED)[name], skipped())
    assert excuses.cover(ranks) is (name in COVERED)
