import pytest
from states import (
    ILLEGAL,
    NCCL,
    PEER_LOST,
    TIMED_OUT,
    died,
    error,
    failure_of,
    passed,
    raised,
    running,
    situation_of,
    skipped,
    waiting,
)

from pytest_cudarepro._diagnosis.first_failure import earliest

HANDLED = error(PEER_LOST, was_handled=True)
HEADLINES = {
    "one error": ([passed(), raised("x", line=3)], "rank 1: exception in test_it.py:3"),
    "one rank alone": ([raised("x")], "rank 0: exception in test_it.py:1"),
    "the earlier error": ([raised("x", at=2), raised("y", line=3)], "rank 1: exception in test_it.py:3"),
    "an echo came first": ([raised(PEER_LOST), died(at=2)], "rank 1: crash (SIGSEGV) in test_it.py:1"),
    "a timeout came first": ([raised(TIMED_OUT), raised(NCCL, at=2)], "rank 1: nccl-error in test_it.py:1"),
    "NCCL noticed first": ([raised(NCCL), raised("x", at=2)], "rank 1: exception in test_it.py:1"),
    "the death was noticed": ([raised("x", gone=(1,)), died(3, at=2)], "rank 1: crash (exit code 3) in test_it.py:1"),
    "the death came later": ([raised("x"), died(at=2)], "rank 0: exception in test_it.py:1"),
    "another's death was noticed": (
        [raised("x", gone=(2,), at=1.5), died(at=1.7), died(-9, at=2)], "rank 2: crash (SIGKILL) in test_it.py:1",
    ),
    "an error in the handler of an echo": ([raised(HANDLED, "x"), died(at=2)], "rank 1: crash (SIGSEGV) in test_it.py:1"),
    "all alike": ([raised("a", at=2), raised("b")], "all ranks: exception in test_it.py:1"),
    "all crash alike": ([died(), died()], "all ranks: crash (SIGSEGV) in test_it.py:1"),
    "all die at no known line": ([died(-9, at=2, line=0), died(-9, line=0)], "rank 1: crash (SIGKILL) in test_it.py"),
    "all die otherwise": ([died(at=2), died(-6)], "rank 1: crash (SIGABRT) in test_it.py:1"),
    "alike, but one noticed a death": ([raised("x", at=2, gone=(1,)), raised("x")], "rank 1: exception in test_it.py:1"),
    "some alike": ([raised("x", at=2), passed(), raised("x")], "rank 2: exception in test_it.py:1"),
    "one differs": ([raised("x"), raised("x", at=2, line=5), raised("x")], "rank 1: exception in test_it.py:5"),
    "one differs, but one passed": (
        [raised("x"), raised("x", at=2, line=5), raised("x"), passed()], "rank 0: exception in test_it.py:1",
    ),
    "the one that differs is an echo": (
        [raised(ILLEGAL), raised(ILLEGAL, at=2), raised(NCCL, at=3)], "rank 0: illegal-memory-access in test_it.py:1",
    ),
    "the absent rank": (
        [raised(TIMED_OUT), running(8), waiting()], "rank 1: collective-timeout (seen by rank 0) in test_it.py:8",
    ),
    "the absent rank has finished": ([raised(TIMED_OUT), passed()], "rank 1: collective-timeout (seen by rank 0) in test_it.py"),
    "two are absent": ([raised(TIMED_OUT), running(3), running(4)], "collective-timeout (seen by rank 0) in test_it.py"),
    "all wait": ([raised(PEER_LOST), raised(TIMED_OUT, at=2)], "collective-timeout (seen by rank 1) in test_it.py:1"),
    "no peer to blame": ([raised(TIMED_OUT)], "rank 0: collective-timeout in test_it.py:1"),
}  # fmt: skip


@pytest.mark.parametrize("case", HEADLINES)
def test_headline(case):
    outcomes, headline = HEADLINES[case]
    assert failure_of(*outcomes).headline == headline


def test_no_failure():
    assert failure_of(passed(), skipped(), waiting()) is None


def test_all_ranks_counts_as_the_lowest():
    failure = failure_of(raised("a", at=2), raised("b"), raised("a"))
    assert (failure.rank, failure.message) == (0, "RuntimeError: a")
    assert [(each.link, each.rank) for each in failure.related] == [("also", 1)]


@pytest.mark.parametrize(
    ("second", "link", "is_independent"),
    [
        (raised("x", at=2), "also", True),
        (raised("y", at=2, line=4), "then", True),
        (raised(PEER_LOST, at=2), "then", False),
        (raised(NCCL, at=2), "then", False),
        (raised(HANDLED, error("tpyo", type="NameError", lacks_a_name=True), at=2), "then", True),
    ],
)
def test_only_an_echo_is_no_failure_of_its_own(second, link, is_independent):
    failure = failure_of(raised("x"), second, passed())
    assert [(each.link, each.rank) for each in failure.related] == [(link, 1)]
    assert [each.rank for each in failure.others] == [1] * is_independent


def test_a_second_nccl_error_is_no_echo_of_the_first():
    assert len(failure_of(raised(NCCL), raised(NCCL, at=2, line=2)).others) == 1


def test_a_hang_beside_an_error_is_a_failure_too():
    failure = failure_of(raised("x"), running(), timeout=5)
    assert [each.headline for each in failure.with_others()] == [
        "rank 0: exception in test_it.py:1",
        "rank 1: hang (timeout after 5 s) in test_it.py:1",
    ]
    assert [(each.link, each.rank) for each in failure.related] == [("then", 1)]


@pytest.mark.parametrize(
    ("outcomes", "note"),
    [
        ([raised("x"), raised("y", at=1.0005, line=2)], "ranks 0, 1 failed at the same moment"),
        ([raised("x"), raised("y", at=1.002, line=2)], None),
        ([raised("x", gone=(1,)), died()], None),
        ([raised("x"), raised("x")], None),
        ([raised("x"), raised("x"), raised("x", line=2)], None),
        ([raised(TIMED_OUT), running(), waiting()], "The plugin ended rank 1,"),
        ([raised(TIMED_OUT), passed()], None),
    ],
)
def test_what_the_evidence_does_not_settle_is_said(outcomes, note):
    notes = failure_of(*outcomes).notes
    assert [each.startswith(note or "no note") for each in notes] == [True] * bool(note)


def test_the_first_fault_of_a_ranks_own_comes_before_any_wait():
    errors = [PEER_LOST, TIMED_OUT, NCCL, "x", ILLEGAL]
    failures = situation_of(*(raised(text, at=at) for at, text in enumerate(errors))).failures
    firsts = [earliest(list(failures.values())[:count]).rank for count in range(1, 6)]
    assert firsts == [0, 1, 2, 3, 3]
