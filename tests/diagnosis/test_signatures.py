import pytest
from messages import HINTS, MESSAGES

from pytest_cudarepro._diagnosis.signatures import classify
from pytest_cudarepro._facts.kinds import Kind


@pytest.mark.parametrize(
    ("kind", "message"), [(kind, message) for kind in MESSAGES for message in MESSAGES[kind]]
)
def test_known_messages(kind, message):
    assert classify(f"RuntimeError: {message}\n{HINTS}")[0] is Kind(kind)


def test_every_kind_that_has_words_has_a_message():
    wordless = {"crash", "hang", "wrong-result", "exception"}
    assert {kind.value for kind in Kind} - set(MESSAGES) == wordless


@pytest.mark.parametrize(
    "text",
    [
        HINTS,
        "OSError: [Errno 22] Invalid argument",
        "MemoryError: out of memory",
        "Expected all tensors to be on the same device, but found cuda:0 and cpu",
        "NCCL INFO NET/Plugin: Could not find: libnccl-net.so. Using internal network plugin.",
        "ConnectionResetError: [Errno 104] Connection reset by peer",
    ],
)
def test_what_is_no_cuda_error(text):
    assert classify(text) is None
