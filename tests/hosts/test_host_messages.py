import json
import math

import pytest

from pytest_cudarepro._hosts import host_messages
from pytest_cudarepro._hosts.host_messages import Envelope


def on_the_wire(name, **body):
    return json.dumps({"type": name, "body": body, "sent_at": 0, "lag": 0}).encode()


@pytest.mark.parametrize(
    "letter",
    [
        host_messages.Heartbeat(),
        host_messages.Hello("1.0", 1, 0, True, ("test_it.py::test_it[é]",)),
        host_messages.Arrived(
            "test", host_messages.Obstacle("skipped", "why", ("2 GPUs", "1")), {}, ()
        ),
        host_messages.Evidence(3, "", "half a character: \udc80", {"NCCL_ALGO": "Ring"}),
        host_messages.RankLogs(1, {"call": "text"}, {"stderr": "\0"}),
    ],
)
def test_a_letter_arrives_as_it_was_sent(letter):
    sent = Envelope(letter, 1.5, math.inf)
    assert host_messages.decode(host_messages.encode(sent)) == sent


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff",
        b"[1, ",
        b"[]",
        pytest.param(b"[" * 100_000, id="deep"),
        on_the_wire("Envelope"),
        on_the_wire("Done"),
        on_the_wire("Done", exit_code="1"),
        on_the_wire("Command", rank=0, deed="another"),
        on_the_wire("RankLogs", rank=0, output={}, logs={"../elsewhere": ""}),
        on_the_wire("Reported", reports=[{"outcome": "passed"}], is_last=False),
    ],
)
def test_anything_else_is_refused(data):
    with pytest.raises(ValueError):
        host_messages.decode(data)
