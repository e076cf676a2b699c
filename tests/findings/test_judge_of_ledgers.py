"""The judge on ledgers that are written by hand, through the real ring."""

import pytest

from pytest_cudarepro._explain import checked
from pytest_cudarepro._facts.sanitizers import OwnTools
from pytest_cudarepro._findings import failures, ledgers
from pytest_cudarepro._findings.judge import Judge
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.ring import Ring
from pytest_cudarepro._inprocess.sanitizers import asked


class Rank:
    clock = 0

    def __init__(self, folder, rank, name=None):
        self.rank = rank
        path = folder / names.SANITIZERS / f"{name or rank}-1-elsewhere{asked.LEDGER}"
        self.ring = Ring(path, asked.LEDGER_BYTES, tuple)
        self.write("process", rank=rank, size=2)
        self.join(1)

    def write(self, sort, **fields):
        Rank.clock += 1
        self.ring.write({"is": sort, "at": Rank.clock, **fields})

    def join(self, index):
        self.write("join", index=index, place="port 1", rank=self.rank, size=2)

    def broadcast(self, number, value, join=1, **fields):
        values = {"sent": [{"exact": value}]}
        if self.rank == 1:
            values = {"sent": [], "got": [{"exact": value}]}
        call = {"name": "broadcast", "peer": 0, "dtype": "int8", "item_size": 1, "where": "a.py:1"}
        seat = {"join": join, "channel": "0", "number": number, "rank": self.rank, "size": 2}
        self.write("call", **call, **seat, **values, **fields)


@pytest.fixture
def folder(tmp_path):
    asked.ask(tmp_path, OwnTools(tools=("collectives",)))
    return tmp_path


def verdict_of(judge):
    judge.look()
    return judge.verdict(is_final=True)


def test_the_first_wrong_call_stands_when_the_ledgers_have_long_lost_it(folder):
    ranks, judge = [Rank(folder, 0), Rank(folder, 1)], Judge([folder])
    for number in range(1, 3001):
        for rank in ranks:
            is_wrong = rank.rank == 1 and number >= 500
            rank.broadcast(number, number + is_wrong, filler="x" * 4000)
        if number % 300 == 0:
            judge.look()
    verdict = verdict_of(judge)
    assert [one.message for one in verdict.findings] == [
        "broadcast #500 did not give what was sent"
    ]
    assert verdict.counts == {"results": 3000}
    assert {path.stat().st_size for path in ledgers.paths_in([folder])} == {asked.LEDGER_BYTES}

    late = verdict_of(Judge([folder]))
    assert late.counts["lost kibibytes"] > 16_000
    assert "records that came too fast" in checked.describe(["collectives"], late.counts)[0]


def test_a_rank_that_comes_again_begins_a_new_world(folder):
    first, second = Rank(folder, 0), Rank(folder, 1)
    first.broadcast(1, 11)  # its peer never gets this far
    second.join(2), Rank(folder, 0, name="restarted").broadcast(1, 22)
    second.broadcast(1, 22, join=2)
    verdict = verdict_of(Judge([folder]))
    assert (verdict.findings, verdict.counts) == ([], {"results": 1, "lone calls": 1})


def test_a_damaged_record_is_counted_and_the_rest_is_judged(folder):
    first, second = Rank(folder, 0), Rank(folder, 1)
    first.write("call", rank="none")
    first.broadcast(1, 1), second.broadcast(1, 2)
    verdict = verdict_of(Judge([folder]))
    assert len(verdict.findings) == 1 and verdict.counts["lost kibibytes"] == 1


def origin(source, op, **fields):
    return {"source": source, "op": op, "at": 1, "where": "a.py:2", "lines": "a.py:2", **fields}


@pytest.mark.parametrize(
    ("sent", "sink", "summary"),
    [
        ("made", "number", "rank 1: wrong-result (nan) in a.py:2: aten.div made a NaN at a.py:2"),
        ("overflow", "parameter", "rank 1: wrong-result (nan) in a.py:2: aten.div made a NaN"),
        ("overflow", "number", None),
        ("unwritten", "copied parameter", None),
        ("meant", "number", "rank 0: wrong-result (nan) in a.py:2: aten._softmax made a NaN"),
        (None, "number", "rank 0: wrong-result (nan) in a.py:2: a NaN or an Inf was in the result"),
    ],
)
def test_a_nan_is_followed_to_its_sender(folder, sent, sink, summary):
    receiver, sender = Rank(folder, 0), Rank(folder, 1)
    if sent:
        sender.write("sent", join=1, channel="0", number=3, origin=origin(sent, "aten.div"))
    later = origin("made", "aten._softmax")
    received = origin("received", "recv", call=[1, "0", 3], if_it_was_meant=later)
    receiver.write("arrival", origin=received, sink=sink, what="it", lines="a.py:9")
    failure = failures.of_findings(verdict_of(Judge([folder])).findings)
    assert failure is None if summary is None else failure.summary.startswith(summary)
