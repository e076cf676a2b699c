import pytest
from states import (
    PEER_LOST,
    TIMED_OUT,
    died,
    failure_of,
    inside,
    passed,
    raised,
    running,
    skipped,
    state_of,
    waiting,
)

from pytest_cudarepro._diagnosis.reading import WATCHDOG_ALARM
from pytest_cudarepro._explain.text import explain

TP0, TP1, DP0, DP1 = (f"all_reduce@{group}" for group in ("tp=0,1", "tp=2,3", "dp=0,2", "dp=1,3"))
UNRECORDED = {"has_all_calls": False, "made": ""}
CUT_SHORT = {"has_all_calls": False}
STUCK = {
    "on_gpu": True,
    "pending_calls": state_of(running(made="all_reduce", on_gpu=True), size=3).calls,
}
ON_NCCL = {"on_gpu": True, "may_wait": True}

# The ranks, and then the rank and the line of the headline.
HANGS = {
    "one rank": ([running(7)], 0, "test_it.py:7"),
    "one is busy": ([waiting(), running(7), waiting()], 1, "test_it.py:7"),
    "through a waiter": ([waiting("recv>1"), waiting("recv>2"), running(7), passed()], 2, "test_it.py:7"),
    "through two groups": ([waiting(TP0), running(7), waiting(f"{TP1} {DP0}"), waiting(f"{TP1} {DP1}")], 1, "test_it.py:7"),
    "through new_group": ([waiting("recv>1"), inside("new_group"), running(7)], 2, "test_it.py:7"),
    "through a receive from any": ([waiting("recv"), waiting("barrier"), running(7)], 2, "test_it.py:7"),
    "one has finished": ([waiting(), passed()], 1, None),
    "one of three has finished": ([waiting(), passed(), waiting()], 1, None),
    "only one has called": ([waiting("barrier"), passed(), passed()], 0, "train.py:1"),
    "one of a pair has finished": ([waiting(TP0), passed(), passed(TP1), passed(TP1)], 1, None),
    "one uses another dimension": ([passed(TP0), passed(TP0), waiting(TP1), waiting(DP1)], 3, "train.py:1"),
    "two are busy": ([waiting(), running(7), running(8)], None, None),
    "two are busy at one line": ([waiting(), running(7), running(7)], None, "test_it.py:7"),
    "none waits, and one has not finished": ([passed(), passed(), running(7)], 2, "test_it.py:7"),
    "none waits, and two have not finished": ([passed(), running(7), running(8)], None, None),
    "a rank that has skipped is not what keeps them": ([skipped(), waiting(), running(7)], 2, "test_it.py:7"),
    "two disagree": ([waiting(), waiting("barrier barrier")], None, "train.py:1"),
    "all agree": ([waiting()] * 3, None, "train.py:1"),
    "one calls another collective": ([waiting(), waiting("broadcast"), waiting()], 1, "train.py:1"),
    "two against two": ([waiting(), waiting("barrier")] * 2, None, "train.py:1"),
    "one gives another size": ([waiting(), waiting(), waiting("all_reduce:2")], 2, "train.py:1"),
    "one gives another dtype": ([waiting(), waiting("all_reduce:1xint32"), waiting()], 1, "train.py:1"),
    "another reduction has completed": ([waiting("all_reduce/MAX barrier"), waiting("all_reduce barrier"), running(7, "all_reduce")], 2, "test_it.py:7"),
    "one uses another group": ([waiting("barrier@m"), waiting("barrier"), waiting("barrier@m")], 1, "train.py:1"),
    "a cycle, beside ranks in a slow step": ([waiting("recv>1"), waiting("recv>0"), waiting(TP1), running(7)], None, "train.py:1"),
    "a cycle that also waits for a busy rank": ([waiting(), waiting("recv>0"), running(7)], 2, "test_it.py:7"),
    "one is busy, beside ranks that go on": (
        [waiting(TP0), running(7), waiting(TP1, is_making_calls=True), running(8, is_making_calls=True)], 1, "test_it.py:7",
    ),
    "a ring of sends": ([waiting("send>1"), waiting("send>2"), waiting("send>0")], None, "train.py:1"),
    "a receive for later, and a busy loop": ([waiting(), waiting(), running(7, "recv>0")], 2, "test_it.py:7"),
    "the same receive is waited for": ([waiting(), waiting(), running(7, "recv>0", may_wait=True)], 2, "train.py:1"),
    "enqueued in another order": (
        [*[running(9, "all_reduce@a all_reduce@b", **ON_NCCL)] * 2, running(9, "all_reduce@b all_reduce@a", **ON_NCCL)], 2, "train.py:1",
    ),
    "the stacks tell": ([waiting("barrier") | UNRECORDED, *[waiting() | UNRECORDED] * 2], 0, "train.py:1"),
    "the stacks tell who is busy": ([waiting() | UNRECORDED, running(7) | UNRECORDED], 1, "test_it.py:7"),
    "a recording that is cut short": ([waiting("barrier barrier"), waiting("barrier") | CUT_SHORT], None, None),
    "two still make calls": ([waiting(f"{TP0} {TP0}", is_making_calls=True), running(7, TP0, is_making_calls=True), passed()], None, None),
    "a call that all have made is stuck": (
        [running(7, "all_reduce", **STUCK), *[waiting("all_reduce barrier", **STUCK)] * 2], None, None,
    ),
    "all still make calls": ([waiting("barrier barrier", is_making_calls=True), running(7, "barrier", is_making_calls=True)], None, None),
}  # fmt: skip


@pytest.mark.parametrize("case", HANGS)
def test_the_rank_and_line_of_a_hang(case):
    ranks, rank, line = HANGS[case]
    failure = failure_of(*ranks, timeout=5)
    assert (failure.kind.value, failure.rank, failure.line) == ("hang", rank, line), explain(
        failure
    )
    assert failure.rank is not None or "(rank unknown: " in explain(failure)


@pytest.mark.parametrize(
    ("ranks", "headline"),
    [
        ([running(7), running(7)], "all ranks: hang (timeout after 5 s) in test_it.py:7"),
        ([running(7), running(7), passed()], "hang (timeout after 5 s) in test_it.py:7"),
        ([waiting(), passed()], "rank 1: hang (timeout after 5 s) in test_it.py"),
        ([waiting("barrier"), passed(), passed()], "rank 0: hang (timeout after 5 s) in train.py:1, which called barrier"),
    ],
)  # fmt: skip
def test_headline(ranks, headline):
    assert failure_of(*ranks, timeout=5).headline == headline


@pytest.mark.parametrize(
    ("ranks", "size"),
    [
        ([waiting(TP0), running(made="barrier@p=1,2", may_wait=True) | {"stacks": waiting("barrier")["stacks"]}], 3),
        ([waiting(), waiting()], 3),
    ],
)  # fmt: skip
def test_a_rank_may_wait_for_one_that_was_not_recorded(ranks, size):
    assert failure_of(*ranks, timeout=5, size=size).rank is None


@pytest.mark.parametrize(
    ("ranks", "rank"),
    [
        ([waiting(), passed()], None),
        ([waiting("recv>1"), passed()], 1),
        ([waiting(), passed(), waiting()], 1),
    ],
)
def test_a_rank_that_was_not_recorded_may_side_with_one_that_has_finished(ranks, rank):
    assert failure_of(*ranks, timeout=5, size=4).rank == rank


@pytest.mark.parametrize(
    ("status", "headline"),
    [
        (-6, "rank 0: crash (seen by rank 1, SIGABRT) in train.py:1, which called all_gather"),
        (-11, "rank 1: crash (SIGSEGV) in test_it.py:1"),
    ],
)
def test_only_the_abort_of_a_mismatch_is_put_on_the_rank_that_differs(status, headline):
    lost = [raised(PEER_LOST, at=2, made=f"all_gather:{size}") for size in (9, 8)]
    assert failure_of(lost[0], died(status, made="all_gather:8"), lost[1]).headline == headline


def test_a_wrong_result_keeps_its_rank_and_shows_the_calls_that_differ():
    failure = failure_of(passed("all_reduce/MAX"), raised("wrong", made="all_reduce"))
    assert (failure.rank, failure.line) == (1, "test_it.py:1")
    assert "  rank 0 called all_reduce #1 of float32[1] by MAX in the default" in explain(failure)


def test_a_timeout_is_put_on_the_end_of_the_waits():
    failure = failure_of(raised(TIMED_OUT, made="recv>1"), waiting("recv>2"), running(7))
    assert failure.headline == "rank 2: collective-timeout (seen by rank 0) in test_it.py:7"


def test_an_alarm_gives_the_kind_although_the_watchdog_has_not_yet_aborted():
    failure = failure_of(waiting(output=f"[Rank 0] {WATCHDOG_ALARM}"), running(7), timeout=5)
    assert failure.headline == "rank 1: collective-timeout (timeout after 5 s) in test_it.py:7"
    assert not failure.is_collateral, "or a rejected example would excuse it"


def test_the_message():
    alarm = f"[Rank 0] {WATCHDOG_ALARM}"
    assert failure_of(running(output=f"noise\n{alarm}"), timeout=5).message == alarm
    assert failure_of(running(output="noise"), timeout=5).message == ""
    assert failure_of(waiting(), passed(), timeout=5).message.startswith("it finished")


@pytest.mark.parametrize(
    ("ranks", "line"),
    [
        ([*[waiting()] * 3, running()], "ranks 0-2 wait in all_reduce #1; rank 3 never called it"),
        ([waiting(), passed("all_reduce")], "rank 0 waits in all_reduce #1; rank 1 called it"),
        ([waiting(), passed("gather")], "rank 0 waits in all_reduce #1; rank 1 called gather in its place"),
        ([waiting("barrier all_reduce"), passed("barrier")], "rank 0 waits in all_reduce #2; rank 1 never called it"),
        ([waiting(), waiting("all_reduce:2")], "rank 0 waits in all_reduce #1 of float32[1]; rank 1 waits in all_reduce #1 of float32[2]"),
        ([waiting("recv>1"), running()], "rank 0 waits in recv #1 of float32[1] from rank 1"),
        ([waiting(TP0), running(), running()], "tp [0, 1]: rank 0 waits in all_reduce #1; rank 1 never called it"),
        ([waiting(), running(7)], "rank 0: called all_reduce at train.py:1, on float32[1]"),
        ([waiting(), running(7)], "rank 1: still running at test_it.py:7"),
        ([waiting(), passed()], "rank 1: finished"),
        ([inside("new_group"), running()], "rank 0: waiting in new_group at test_it.py:2"),
    ],
)  # fmt: skip
def test_a_repro_can_match_what_the_report_shows(ranks, line):
    failure = failure_of(*ranks, timeout=5)
    assert line in failure.text.splitlines()
    assert line in explain(failure).splitlines()


def test_one_rank_waits_for_nobody():
    assert "waits in" not in explain(failure_of(waiting(), timeout=5))
