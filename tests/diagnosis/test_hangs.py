from dataclasses import replace

import pytest
from outcomes import (
    TIMED_OUT,
    call,
    failure_of,
    numbered,
    passed,
    raised,
    running,
    skipped,
    waiting,
)

from pytest_cudarepro._diagnosis import hangs
from pytest_cudarepro._explain.text import explain
from pytest_cudarepro._isolation.protocol.messages import WATCHDOG_ALARM, Group

TP, OTHER_TP, DP = Group("1", "tp", (0, 1)), Group("2", "tp", (2, 3)), Group("3", "dp", (1, 3))
UNRECORDED = {"recorded": False}
CULPRITS = {
    "one rank": ([waiting()], 0),
    "one is busy": ([waiting(), running(), waiting()], 1),
    "one has finished": ([waiting(), passed()], 1),
    "two are busy": ([waiting(), running(), running()], None),
    "none waits, and one has not finished": ([passed(), passed(), running()], 2),
    "none waits, and two have not finished": ([passed(), running(), running(5)], None),
    "two disagree": ([waiting(), waiting("broadcast")], None),
    "all agree": ([waiting()] * 3, None),
    "one calls another collective": ([waiting(), waiting("broadcast"), waiting()], 1),
    "each calls another": ([waiting(), waiting("broadcast"), waiting("barrier")], None),
    "two against two": ([waiting(), waiting("barrier")] * 2, None),
    "one gives another size": ([waiting(inputs="a"), waiting(inputs="a"), waiting(inputs="b")], 2),
    "one uses another dimension": (
        [waiting(group=TP), waiting(group=TP), waiting(group=OTHER_TP), waiting(group=DP)], 3,
    ),
    "a ring of receives": ([waiting("recv 0<-1"), waiting("recv 1<-2"), waiting("send 2->1")], 2),
    "the stacks tell": ([waiting("barrier", **UNRECORDED), *[waiting(**UNRECORDED)] * 2], 0),
}  # fmt: skip


@pytest.mark.parametrize("case", CULPRITS)
def test_culprit(case):
    outcomes, rank = CULPRITS[case]
    culprit = hangs.culprit(numbered(outcomes))
    assert (culprit and culprit.rank) == rank


@pytest.mark.parametrize(
    ("outcomes", "headline"),
    [
        ([waiting(), running(7)], "rank 1: hang (timeout after 5 s) in test_it.py:7"),
        ([running(7)], "rank 0: hang (timeout after 5 s) in test_it.py:7"),
        ([running(7), running(7)], "all ranks: hang (timeout after 5 s) in test_it.py:7"),
        ([running(7), running(8)], "hang (timeout after 5 s) in test_it.py:7"),
        ([running(7), running(7), passed()], "hang (timeout after 5 s) in test_it.py:7"),
        ([waiting(), waiting()], "hang (timeout after 5 s) in test_it.py:2"),
        ([waiting(), passed()], "rank 1: hang (timeout after 5 s) in test_it.py"),
        ([skipped(), waiting(), running(7)], "rank 2: hang (timeout after 5 s) in test_it.py:7"),
        ([waiting(), running(7), running(8)], "hang (timeout after 5 s) in test_it.py:7"),
    ],
)
def test_headline(outcomes, headline):
    assert failure_of(*outcomes, timeout=5).headline == headline


def test_an_alarm_gives_the_kind_although_the_watchdog_has_not_yet_aborted():
    alarmed = replace(waiting(), output=f"[Rank 0] {WATCHDOG_ALARM}")
    failure = failure_of(alarmed, running(7), timeout=5)
    assert failure.headline == "rank 1: collective-timeout (timeout after 5 s) in test_it.py:7"
    assert not failure.is_collateral, "or a rejected example would excuse it"


def test_the_message():
    alarm = f"[Rank 0] {WATCHDOG_ALARM}"
    assert failure_of(running(output=f"noise\n{alarm}"), timeout=5).message == alarm
    assert failure_of(running(output="noise"), timeout=5).message == ""
    assert failure_of(waiting(), passed(), timeout=5).message.startswith("it finished")


@pytest.mark.parametrize(
    ("outcomes", "line"),
    [
        ([*[waiting()] * 3, running()], "ranks 0-2 wait in all_reduce #1; rank 3 never called it"),
        ([waiting(), passed(call(pending=False))], "rank 0 waits in all_reduce #1; rank 1 called it"),
        ([waiting(), passed(call("gather", pending=False))], "rank 0 waits in all_reduce #1; rank 1 called gather in its place"),
        ([waiting(number=2), passed(call(pending=False))], "rank 0 waits in all_reduce #2; rank 1 never called it"),
        ([waiting(inputs="a"), waiting(inputs="b")], "rank 0 waits in all_reduce #1 of a; rank 1 waits in all_reduce #1 of b"),
        ([waiting("recv", number=None), running()], "rank 0 waits in recv"),
        ([waiting(group=TP), running(), running()], "tp [0, 1]: rank 0 waits in all_reduce #1; rank 1 never called it"),
        ([waiting(), running(7)], "rank 0: called all_reduce at test_it.py:2"),
        ([waiting(), running(7)], "rank 1: still running at test_it.py:7"),
        ([waiting(**UNRECORDED), running()], "rank 0: waiting in all_reduce at test_it.py:2"),
    ],
)  # fmt: skip
def test_a_repro_can_match_what_the_report_shows(outcomes, line):
    failure = failure_of(*outcomes, timeout=5)
    assert line in failure.text.splitlines()
    assert line in explain(failure).splitlines()


def test_one_rank_waits_for_nobody():
    assert not failure_of(waiting(), timeout=5).scenes[0].waits.groups
    assert failure_of(waiting(), raised(TIMED_OUT)).scenes[0].waits.groups
