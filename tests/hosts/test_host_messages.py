import json
import math

import pytest

from pytest_cudarepro._hardware.requirements import Shortfall
from pytest_cudarepro._hosts import host_messages, orders
from pytest_cudarepro._hosts.host_messages import Envelope
from pytest_cudarepro._isolation.protocol.messages import Quit
from pytest_cudarepro._items.admission import NotRunnable

TOO_FEW_GPUS = NotRunnable(
    outcome="skipped",
    reason="why",
    missing_hardware=Shortfall(needs="2 GPUs", found="1", is_hardware=True),
)


def on_the_wire(name, **fields):
    return json.dumps({"message": {"type": name, **fields}, "sent_at": 0, "lag": 0}).encode()


@pytest.mark.parametrize(
    "message",
    [
        host_messages.Heartbeat(),
        host_messages.Hello(
            version="1.0", host=1, local_rank=0, is_on_loopback=True, tests=("test_it[é]",)
        ),
        host_messages.Arrived(test="test", obstacle=TOO_FEW_GPUS, traits={}, gpus=()),
        host_messages.RankOrder(rank=2, order=orders.TearDown()),
        host_messages.RankOrder(rank=2, order=orders.Inspect(with_frames=True)),
        host_messages.RankQuit(rank=2, request=Quit(reason="enough", returncode=None)),
        host_messages.Broken("half a character: \udc80"),
        host_messages.RankLogs(rank=1, output={"call": "text"}, logs={"stderr": "\0"}),
    ],
)
def test_a_message_arrives_as_it_was_sent(message):
    sent = Envelope(message=message, sent_at=1.5, lag=math.inf)
    assert host_messages.decode(host_messages.encode(sent)) == sent


@pytest.mark.parametrize(
    "data, complaint",
    [
        (b"", "Expecting value"),
        (b"\xff", "decode"),
        (b"[1, ", "Expecting value"),
        (b"[]", "Expected `object`"),
        pytest.param(b"[" * 100_000, "recursion|overflow|Expecting value", id="deep"),
        (on_the_wire("Envelope"), "Envelope"),
        (on_the_wire("Kill"), "Kill"),
        (on_the_wire("Done"), "missing required field `exit_code`"),
        (on_the_wire("Done", exit_code="1"), "Expected `int`"),
        (on_the_wire("RankOrder", rank=0, order={"type": "NextExample"}), "NextExample"),
        (on_the_wire("RankLogs", rank=0, output={}, logs={"../elsewhere": ""}), "elsewhere"),
        (on_the_wire("Reported", reports=[{"outcome": "passed"}], is_last=False), "missing"),
    ],
)
def test_anything_else_is_refused(data, complaint):
    with pytest.raises(ValueError, match=complaint):
        host_messages.decode(data)
