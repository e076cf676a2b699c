import pytest
from plans import plan_of
from states import PEER_LOST, died, error, failure_of, raised, waiting

from pytest_cudarepro._diagnosis import verdicts
from pytest_cudarepro._diagnosis.verdicts import Verdict

THE_BUG = failure_of(raised("the bug"))
TYPO = error("tpyo", type="NameError", lacks_a_name=True)


def bug(arguments="expect='exception'"):
    return plan_of(f"repro('u', {arguments})").bug


@pytest.mark.parametrize(
    ("when", "outcome", "failure", "unfixed", "fixed"),
    [
        ("call", "failed", THE_BUG, "reproduced", "regressed"),
        ("call", "passed", None, "not-reproduced", "fixed"),
        ("call", "failed", failure_of(died()), "different-failure", "different-failure"),
        ("call", "failed", None, "different-failure", "different-failure"),
        ("setup", "failed", THE_BUG, "different-failure", "different-failure"),
        ("teardown", "failed", THE_BUG, "different-failure", "different-failure"),
        ("setup", "skipped", None, "not-run", "not-run"),
        ("call", "skipped", None, "not-run", "not-run"),
        ("teardown", "skipped", None, None, None),
        ("setup", "passed", None, None, None),
        ("teardown", "passed", None, None, None),
    ],
)
def test_judge(when, outcome, failure, unfixed, fixed):
    judged = [verdicts.judge(bug(), when, outcome, failure, each) for each in (False, True)]
    assert [each and each.value for each in judged] == [unfixed, fixed]


@pytest.mark.parametrize(
    ("arguments", "failure", "is_expected"),
    [
        ("expect=('crash', 'exception'), match='the b.g'", THE_BUG, True),
        ("expect='exception', match='another'", THE_BUG, False),
        ("expect='exception', match='^rank 0: exception in test_it.py:1'", THE_BUG, True),
        ("expect='exception'", failure_of(raised("x"), raised(PEER_LOST)), True),
        ("expect='exception'", failure_of(raised("x"), died(at=2)), False),
        ("expect='exception', match='rank 0:'", failure_of(raised("x"), raised("x")), True),
        ("expect='exception', match='all ranks'", failure_of(raised("x")), False),
        ("expect='exception', match=': a'", failure_of(raised("a"), raised("b")), False),
        ("expect='exception'", failure_of(raised(TYPO)), False),
        ("expect='exception', match='exception in'", failure_of(raised(TYPO)), False),
        ("expect='exception', match='tpyo'", failure_of(raised(TYPO)), True),
        ("expect='exception'", failure_of(raised(error("unfinished scaffold", type="NotImplementedError"))), False),
        ("expect='context-lost'", failure_of(raised("CUDA error: hardware stack error")), True),
        ("expect='cuda-error'", failure_of(raised("CUDA error: hardware stack error")), False),
        ("expect='cuda-error'", failure_of(raised("CUDA error: uncorrectable ECC error")), False),
        ("expect='crash'", failure_of(died(-9, ran_out_of_memory=True)), False),
        ("expect='exception'", failure_of(raised("The server socket has failed to listen")), False),
        ("expect='collective-timeout'", failure_of(raised("client socket has timed out after 9s")), False),
        ("expect='rendezvous-error'", failure_of(raised("client socket has timed out after 9s")), True),
        ("expect='hang', match='^hang'", failure_of(waiting(), waiting(), waiting("barrier"), timeout=1), False),
        ("expect='hang', match='None'", failure_of(waiting(), waiting(), timeout=1), False),
        ("expect='exception', match='^all ranks: '", failure_of(raised("bad"), raised("bad")), True),
        ("expect='hang', match='^rank 2: hang'", failure_of(waiting(), waiting(), waiting("barrier"), timeout=1), True),
    ],
)  # fmt: skip
def test_what_counts_as_the_bug(arguments, failure, is_expected):
    assert verdicts.is_expected(bug(arguments), failure) is is_expected


@pytest.mark.parametrize(
    ("fixed_in", "is_fixed"),
    [(None, False), (True, True), ({"torch": "2.9"}, True), ({"torch": "2.10"}, False), ({"absent": "1", "torch": "2.9.0rc1"}, True), ({"absent": "1"}, False)],
)  # fmt: skip
def test_whether_the_fix_is_here(fixed_in, is_fixed):
    known = bug(f"expect='hang', fixed_in={fixed_in}")
    assert verdicts.is_fixed_here(known, {"torch": "2.9.0+cpu"}.get) is is_fixed


@pytest.mark.parametrize(
    ("earlier", "later", "outweighs"),
    [
        (None, "fixed", True),
        ("fixed", "different-failure", True),
        ("reproduced", "reproduced", True),
        ("reproduced", "different-failure", True),
        ("reproduced", "not-reproduced", False),
        ("demonstrated", "not-reproduced", False),
        ("demonstrated", "different-failure", True),
        ("regressed", "fixed", False),
        ("different-failure", "regressed", False),
    ],
)
def test_no_later_report_takes_back_a_failure(earlier, later, outweighs):
    assert verdicts.outweighs(Verdict(later), earlier and Verdict(earlier)) is outweighs


@pytest.mark.parametrize(
    ("installed", "first", "has_it"),
    [
        ("0.6.3", "0.6.3.post1", False),
        ("0.6.3.post1", "0.6.3.post1", True),
        ("2.0.0.dev1", "2.0.0.dev5", False),
        ("2.0.0rc1", "2.0.0.dev5", True),
        ("2.0.0rc1", "2.0.0rc2", False),
        ("2.14.0.dev20260601+cu130", "2.14", True),
        ("2.14.0.dev20260601+cu130", "2.14.0.dev20260602+cu130", False),
        ("2.13.0+cpu", "2.13.0+cu130", True),
        ("2.29.7", "2.29.7-1", True),
        ("6.11.0-19-generic", "6.11.0-19-generic", True),
    ],
)
def test_the_first_version_may_lie_between_releases(installed, first, has_it):
    known = bug(f"expect='hang', fixed_in={{'a': {first!r}}}, introduced_in={{'a': {first!r}}}")
    assert verdicts.is_fixed_here(known, {"a": installed}.get) is has_it
    assert verdicts.is_too_old(known, {"a": installed}.get) is not has_it
