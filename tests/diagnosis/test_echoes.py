import pytest

from pytest_cudarepro._diagnosis.echoes import Echo, carries, echo_in
from pytest_cudarepro._diagnosis.reading import from_errors
from pytest_cudarepro._facts.raised import Raised


def raised(text, **fields):
    name, _, message = text.partition(": ")
    return Raised(type=name, message=message, is_assertion=name == "AssertionError", **fields)


def failure(text, **fields):
    return from_errors([(raised(text, **fields),)], 0)


@pytest.mark.parametrize(
    ("text", "echo"),
    [
        ("CalledProcessError: Command 'x' died with <Signals.SIGSEGV: 11>.", Echo.STATUS),
        ("RuntimeError: 'accelerate launch' failed with returncode 1", Echo.STATUS),
        ("RuntimeError: Server exited unexpectedly.", Echo.STATUS),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", Echo.STATUS),
        ("ActorDiedError: The actor is dead.", Echo.STATUS),
        ("ConnectionResetError: [Errno 104]", Echo.CONNECTION),
        ("EOFError", Echo.CONNECTION),
        ("AssertionError: assert b'' == b'ok'", Echo.CONNECTION),
        ("RuntimeError: [gloo] Connection closed by peer", Echo.CONNECTION),
        ("AssertionError: assert 1 == 0", None),
        ("KeyError: 'labels'", None),
        ("TimeoutError: timed out", None),
    ],
)
def test_what_an_error_is_an_echo_of(text, echo):
    assert echo_in(failure(text)) is echo


def test_an_assertion_whose_line_checks_a_status():
    assert echo_in(failure("AssertionError: 1 != 0", is_of_a_status=True)) is Echo.STATUS


def test_an_error_that_is_only_alike_was_not_sent():
    sent = (raised("ValueError: no reward"),)
    assert carries(failure("RayTaskError(ValueError): ray::step()\nValueError: no reward"), sent)
    assert not carries(failure("RayTaskError(ValueError): ValueError: no tokens"), sent)
    assert not carries(failure("ValueError: no reward"), sent)
