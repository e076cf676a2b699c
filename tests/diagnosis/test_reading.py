from dataclasses import replace

import pytest
from states import (
    ILLEGAL,
    NCCL,
    OOM,
    PEER_LOST,
    TIMED_OUT,
    died,
    error,
    failure_of,
    passed,
    raised,
    skipped,
    state_of,
)

from pytest_cudarepro._diagnosis.reading import from_errors, of_rank

CUBLAS = "CUBLAS_STATUS_EXECUTION_FAILED"
WARNING = "NCCL WARN Cuda failure 'out of memory'"
NO_STORE = "The client socket has timed out after 9s"
PORT_TAKEN = "The server socket has failed to listen on any local network address"
TYPO = error("tpyo", 4, "NameError", lacks_a_name=True)


def read(fields):
    return of_rank(state_of(fields), "test_it.py")


def handled(message, line=1):
    return error(message, line, was_handled=True)


@pytest.mark.parametrize(
    ("outcome", "what"),
    [
        (raised(error(OOM, type="AssertionError", is_assertion=True)), "wrong-result in test_it.py:1"),
        (raised(error("Torch not compiled with CUDA enabled", is_assertion=True)), "cuda-error in test_it.py:1"),
        (raised(error("0", type="SystemExit", is_exit=True)), "crash (SystemExit) in test_it.py:1"),
        (raised(error("first"), error("last", 2)), "exception in test_it.py:2"),
        (raised(error(OOM), error("wrapped", 2)), "out-of-memory in test_it.py:1"),
        (raised(handled(OOM), error("unrelated", 2)), "exception in test_it.py:2"),
        (raised(handled(OOM), error(NCCL, 2)), "out-of-memory in test_it.py:1"),
        (raised(handled(ILLEGAL), error("unrelated", 2)), "illegal-memory-access in test_it.py:1"),
        (raised(handled(CUBLAS), error(ILLEGAL, 2)), "illegal-memory-access in test_it.py:2"),
        (raised(replace(error(OOM), where=None), error("wrapped", 2)), "out-of-memory in test_it.py:2"),
        (raised(replace(error("x"), where=None)), "exception in test_it.py"),
        (raised(NCCL, output=WARNING), "out-of-memory in test_it.py:1"),
        (raised(NCCL, output=OOM), "nccl-error in test_it.py:1"),
        (raised(NCCL, output=f"NCCL WARN {PEER_LOST}"), "nccl-error in test_it.py:1"),
        (raised("x", output=WARNING), "exception in test_it.py:1"),
        (died(-6, output=ILLEGAL), "illegal-memory-access (SIGABRT) in test_it.py:1"),
        (died(1, output=OOM), "out-of-memory (exit code 1) in test_it.py:1"),
        (died(0, output=OOM), "crash (exit code 0) in test_it.py:1"),
        (died(-11, output=OOM), "crash (SIGSEGV) in test_it.py:1"),
        (died(-40, line=0), "crash (signal 40) in test_it.py"),
    ],
)  # fmt: skip
def test_kind_and_line(outcome, what):
    assert read(outcome).what == what


def test_a_pass_is_no_failure():
    assert read(passed()) is None


def test_the_last_words_of_an_abort():
    assert read(died(-6, output="what():  old\n  what():  new")).message == "new"


def test_a_refusal():
    failure = read(skipped() | {"refusal": "not found\nbecause"})
    assert (failure.summary, failure.notes) == ("rank 0: exception: not found", ("because",))


@pytest.mark.parametrize(("last_words", "others"), [("", 1), (OOM, 0), (PEER_LOST, 0)])
def test_a_death_after_an_error_counts_unless_it_says_the_same(last_words, others):
    failure = read(raised(OOM, status=-6, output=last_words))
    assert len(failure.others) == len(failure.related) == others


def test_only_the_errors_that_ended_the_test_can_be_matched():
    assert "earlier" not in read(raised(handled("earlier"), "later")).text
    assert "earlier" in read(raised("earlier", "later")).text


def test_what_met_a_lost_context_is_listed_under_it():
    failure = read(raised(handled(CUBLAS), ILLEGAL, "wrapped"))
    listed = [each.message for each in failure.related]
    assert listed == [f"RuntimeError: {CUBLAS}", "RuntimeError: wrapped"]


@pytest.mark.parametrize(
    ("chain", "missing"),
    [([TYPO], [True]), ([TYPO, error("install it")], [True]), ([error(ILLEGAL), TYPO], [False, True]), ([TYPO, error(OOM)], [False])],
)  # fmt: skip
def test_a_missing_name_is_never_lost(chain, missing):
    failure = read(raised(*chain))
    assert ["tpyo" in each.missing_name for each in failure.with_others()] == missing


@pytest.mark.parametrize(
    ("messages", "main", "others"),
    [(["a", "b"], "b", 1), ([OOM, "b"], OOM, 1), ([ILLEGAL, CUBLAS], ILLEGAL, 0), ([OOM, CUBLAS], OOM, 1), ([ILLEGAL, "b"], ILLEGAL, 1)],
)  # fmt: skip
def test_several_errors_of_one_process(messages, main, others):
    failure = from_errors([(error(each),) for each in messages], 3)
    assert (failure.message, len(failure.others)) == (f"RuntimeError: {main}", others)
    assert [(each.link, each.rank) for each in failure.related] == [("also", None)]


@pytest.mark.parametrize(
    ("outcome", "kind"),
    [
        (died(-9), "crash"),
        (died(-9, ran_out_of_memory=True), "host-out-of-memory"),
        (died(-6, output="ProcessGroupNCCL's watchdog got stuck for 480 seconds"), "hang"),
    ],
)
def test_a_death_takes_the_kind_of_its_reason(outcome, kind):
    assert read(outcome).kind.value == kind


@pytest.mark.parametrize(
    ("outcome", "is_a_timeout"),
    [
        (raised(TIMED_OUT), True),
        (raised(NO_STORE), True),
        (raised("Timed out after 9 seconds waiting for clients. 1/2 clients joined."), True),
        (raised("The client socket has failed to connect to any network address"), True),
        (raised(f"could not start\n{NO_STORE}", "wrapped"), True),
        (died(-6, output=f"noise\n{NO_STORE}"), True),
        (raised(PORT_TAKEN), False),
        (raised(PEER_LOST), False),
    ],
)
def test_a_wait_for_the_store_is_a_timeout(outcome, is_a_timeout):
    assert read(outcome).is_a_timeout is is_a_timeout


@pytest.mark.parametrize(
    ("last_error", "output", "kind"),
    [
        ("Cuda failure 'invalid argument'", "", "invalid-argument"),
        ("Cuda failure 1 'invalid argument'", "", "invalid-argument"),
        ("", WARNING, "out-of-memory"),
        ("", "", "nccl-error"),
    ],
)
def test_an_unhandled_cuda_error_of_nccl_takes_the_kind_beneath_it(last_error, output, kind):
    message = (
        "NCCL error in: NCCLUtils.hpp:268, unhandled cuda error, NCCL version 2.21.5\n"
        f"ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n{last_error}"
    )
    assert from_errors([(error(message),)], 0, output).kind.value == kind


def test_a_rank_that_waited_for_the_store_is_not_the_cause():
    failure = failure_of(raised(PORT_TAKEN, at=2), raised(NO_STORE, at=1))
    assert (failure.rank, failure.others) == (0, ())


def test_what_match_can_search_is_kept():
    output = "what():  first\nwhat():  second\nwhat():  last\n"
    aborted = read(died(-6, output=output))
    assert (aborted.message, aborted.text) == ("last", output)
    for how in ("is_assertion", "is_exit"):
        assert "the reason" in read(raised(error("the reason", **{how: True}))).message
