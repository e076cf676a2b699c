import pytest
from messages import BEYOND_THE_EXAMPLES, HINTS

from pytest_cudarepro._diagnosis.signatures import classify
from pytest_cudarepro._facts.kinds import Kind


@pytest.mark.parametrize(("kind", "message"), BEYOND_THE_EXAMPLES)
def test_known_messages(kind, message):
    assert classify(f"RuntimeError: {message}\n{HINTS}")[0] is Kind(kind)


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
