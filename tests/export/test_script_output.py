import pytest

from pytest_cudarepro._export.exporting import comparison
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._trials.result import TrialResult
from pytest_cudarepro._trials.running import Finished

TRACEBACK = (
    'Traceback (most recent call last):\n  File "out.py", line 9\n    with raises(KeyError):\n'
)
ECHO = f"{TRACEBACK}RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:1\n"
ILLEGAL = "CUDA error: an illegal memory access was encountered"


def said(output, kind, error_type=None, exit_code=1):
    test = TrialResult(outcome="failed", kind=kind, error_type=error_type, symptom="in a.py:1")
    return comparison(test, Finished(exit_code=exit_code, output=output), {})


@pytest.mark.parametrize(
    ("output", "kind", "error_type", "is_alike"),
    [
        (f"{ECHO}{TRACEBACK}[rank1]: KeyError: 0\n", Kind.EXCEPTION, "KeyError", True),
        (f"{TRACEBACK}NameError: name 'x' is not defined\n", Kind.EXCEPTION, "KeyError", False),
        (f"{TRACEBACK}trainlib.Diverged: at step 3\n", Kind.EXCEPTION, "Diverged", True),
        (f"{TRACEBACK}AssertionErrorAssertionError\n\n", Kind.WRONG_RESULT, None, True),
        (f"{TRACEBACK}TypeError: no\n", Kind.CRASH, None, False),
        ('  File "out.py", line 3\nSyntaxError: bad\n', Kind.CRASH, None, False),
        (f"{TRACEBACK}StopIteration\n", Kind.CRASH, None, False),
        (f"{TRACEBACK}SystemExit: 3\n", Kind.CRASH, None, True),
        (ECHO, Kind.CRASH, None, True),
        (ECHO, Kind.EXCEPTION, "RuntimeError", False),
        ("Fatal Python error: Segmentation fault\n", Kind.CRASH, None, True),
        ("Fatal Python error: Segmentation fault\n", Kind.HANG, None, False),
        (f"Timeout (0:00:01)!\n{ECHO}", Kind.HANG, None, True),
        (f"Timeout (0:00:01)!\n{ECHO}", Kind.CRASH, None, False),
        (f"{TRACEBACK}RuntimeError: {ILLEGAL}\n", Kind.ILLEGAL_MEMORY_ACCESS, None, True),
        (f"  what():  {ILLEGAL}\nFatal Python error: Aborted\n", Kind.ILLEGAL_MEMORY_ACCESS, None, True),
        (f"{TRACEBACK}ValueError: no\n", Kind.ILLEGAL_MEMORY_ACCESS, None, False),
    ],
)  # fmt: skip
def test_whether_the_script_has_failed_as_the_test_did(output, kind, error_type, is_alike):
    ending = {True: ", as the test does", False: ", but the test fails in another way"}[is_alike]
    assert said(output, kind, error_type).endswith(ending)


def test_a_script_that_passes_or_never_ends():
    assert (
        said("", Kind.HANG, exit_code=None) == "the script fails (it did not end), as the test does"
    )
    assert said("", Kind.HANG, exit_code=0).endswith("the script passes, but the test fails")


def test_no_likeness_is_claimed_to_a_failure_that_was_not_diagnosed():
    assert said(f"{TRACEBACK}KeyError: 0\n", None).endswith("not known whether in the same way")
