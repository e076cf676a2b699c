"""How an exported script has ended. It runs without pytest, so only its output can tell."""

from __future__ import annotations

import re

from pytest_cudarepro._diagnosis.signatures import classify
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._trials.result import TrialResult
from pytest_cudarepro._trials.running import Finished

# faulthandler prints these two, at the script's time limit and at a fatal signal.
_TIMEOUT = re.compile(r"Timeout \(\d+:\d\d:[\d.]+\)!")
_FATAL_SIGNAL = re.compile(r"Fatal Python error.*")
_FIRST_ERROR = re.compile(
    rf"(?m)\b\w*(?:Error|Exception)(?:: .*|$)|{_FATAL_SIGNAL.pattern}|{_TIMEOUT.pattern}"
)
_TRACEBACK = "Traceback (most recent call last)"
_USUAL_TYPES = r"Exception|Failed|[A-Z]\w{0,80}?(?:Error|Exception)"
_ASSERTIONS = ("AssertionError", "Failed")


def first_error(finished: Finished) -> str:
    if finished.exit_code is None:
        return "it did not end"
    error = _FIRST_ERROR.search(finished.output)
    if error:
        return error[0]
    return "a rank has ended early"


def results(finished: Finished, expected_type: str | None) -> list[TrialResult]:
    """A pass, or each failure that the output shows. The ranks' errors come in no certain order.

    `expected_type` is the test's own exception, whose name need not look like that of an error.
    """
    if finished.exit_code == 0:
        return [TrialResult(outcome="passed")]
    failures = _exceptions(finished.output, expected_type)
    # A rank that leaves without a word shows only in the errors of its peers.
    only_echoes = all(failure.kind and failure.kind.is_collateral for failure in failures)
    if not failures and _has_raised(finished.output):
        only_echoes = False

    kinds = []
    if finished.exit_code is None or _TIMEOUT.search(finished.output):
        # The script's time limit may come before that of the collective.
        kinds += [Kind.HANG, Kind.COLLECTIVE_TIMEOUT]
    elif only_echoes:
        kinds += [Kind.CRASH, Kind.HOST_OUT_OF_MEMORY]
    if _FATAL_SIGNAL.search(finished.output):
        kinds.append(Kind.CRASH)
    # A library may print its error and abort, or give the cause on a later line of a message.
    known_error = classify(finished.output)
    if known_error:
        kinds.append(known_error[0])
    return failures + [TrialResult(outcome="failed", kind=kind) for kind in kinds]


def _exceptions(output: str, expected_type: str | None) -> list[TrialResult]:
    if _TRACEBACK not in output:
        return []
    types = _USUAL_TYPES
    if expected_type:
        types = rf"\b{re.escape(expected_type)}|{types}"
    # Python writes a type and its message apart, so another rank's type may come between them.
    pattern = rf"(?m)(?P<type>{types})(?=: (?P<message>.*)|$|[A-Z])"
    raised = {(error["type"], error["message"]) for error in re.finditer(pattern, output)}
    return [_result_of(error_type, message) for error_type, message in raised]


def _result_of(error_type: str, message: str | None) -> TrialResult:
    if error_type in _ASSERTIONS:
        return TrialResult(outcome="failed", kind=Kind.WRONG_RESULT)
    known_error = classify(f"{error_type}: {message or ''}")
    if known_error:
        return TrialResult(outcome="failed", kind=known_error[0])
    return TrialResult(outcome="failed", kind=Kind.EXCEPTION, error_type=error_type)


def _has_raised(output: str) -> bool:
    """Python prints no traceback for a script that it cannot parse."""
    is_unparsed = re.search(r"(?m)^(?:Syntax|Indentation|Tab)Error: ", output)
    return bool(is_unparsed) or (_TRACEBACK in output and "SystemExit" not in output)
