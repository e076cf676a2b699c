import pytest

from pytest_cudarepro._diagnosis.verdicts import Verdict
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._trials.result import TrialResult


def failed(kind, **facts):
    return TrialResult(outcome="failed", kind=kind, **facts)


KEY_ERROR = failed(Kind.EXCEPTION, error_type="KeyError", symptom="exception in a.py:1 (KeyError)")
THE_BUG = failed(Kind.HANG, verdict=Verdict.REPRODUCED, symptom="hang in a.py:1")


@pytest.mark.parametrize(
    ("one", "other", "are_alike"),
    [
        (TrialResult(outcome="passed", verdict=Verdict.FIXED), TrialResult(outcome="passed"), True),
        (TrialResult(outcome="passed"), TrialResult(outcome="skipped"), False),
        (failed(Kind.CRASH, rank=0, symptom="crash"), failed(Kind.CRASH, rank=1, symptom="crash"), True),
        (KEY_ERROR, failed(Kind.EXCEPTION, error_type="KeyError", symptom="exception in a.py:2 (KeyError)"), False),
        (KEY_ERROR, failed(Kind.EXCEPTION, error_type="KeyError"), True),
        (KEY_ERROR, failed(Kind.EXCEPTION, error_type="NameError"), False),
        (THE_BUG, failed(Kind.CRASH, verdict=Verdict.REGRESSED, symptom="crash"), True),
        (THE_BUG, failed(Kind.HANG, verdict=Verdict.DIFFERENT_FAILURE, symptom="hang in a.py:1"), False),
        (THE_BUG, failed(Kind.HANG), True),
        (THE_BUG, failed(Kind.CRASH), False),
    ],
)  # fmt: skip
def test_what_is_alike(one, other, are_alike):
    assert one.is_like(other) == other.is_like(one) == are_alike


@pytest.mark.parametrize(
    ("kind", "lines", "is_there"),
    [
        (Kind.CRASH, {"a.py:1"}, True),
        (Kind.CRASH, {"a.py:12"}, False),
        (Kind.ILLEGAL_MEMORY_ACCESS, {"a.py:12"}, True),
    ],
)
def test_where_a_failure_must_be(kind, lines, is_there):
    assert failed(kind, lines=frozenset(lines)).is_at(["a.py:1", "a.py:2"]) == is_there
