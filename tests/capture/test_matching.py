import pytest
from captures import calls
from msgspec.structs import replace

from pytest_cudarepro._capture import matching


def ranks(*texts, size=None, **standings):
    size = size or len(texts)
    return {
        rank: matching.Rank(calls(text, size), **standings.get(f"rank{rank}", {}))
        for rank, text in enumerate(texts)
    }


@pytest.mark.parametrize(
    ("texts", "involved", "culprit"),
    [
        (["all_gather:9", "all_gather:8", "all_gather:8"], [0, 1, 2], 0),
        (["all_gather:9", "all_gather:8"], [0, 1], None),
        (["all_reduce", "all_reduce", "barrier"], [0, 1, 2], 2),
        (["broadcast>0", "broadcast>1", "broadcast>0"], [0, 1, 2], 1),
        (["all_reduce:1", "all_reduce:2", "all_reduce:3"], [0, 1, 2], None),
        (
            ["all_reduce:2 all_reduce", "all_reduce all_reduce", "all_reduce all_reduce:2"],
            [0, 1, 2],
            0,
        ),
        (["send>1:9", "recv>0:8", ""], [0, 1], None),
        (["barrier", "all_reduce", "all_reduce", "", "", ""], [0, 1, 2], None),
    ],
)
def test_mismatches(texts, involved, culprit):
    found = matching.first_mismatch(ranks(*texts))
    assert (sorted(found.calls), found.culprit) == (involved, culprit)


@pytest.mark.parametrize(
    "texts",
    [
        ["all_to_all:3", "all_to_all:5"],
        ["send>1:8 recv>1", "recv>0:9 send>0"],
        ["all_reduce:1@a=0,1", "all_reduce:1@a=0,1 all_reduce:2@b=1,2", "all_reduce:2@b=1,2"],
        ["recv recv", "send>0", "send>0"],
        ["barrier@a barrier@b" + " barrier" * 20, "barrier@b barrier@a" + " barrier" * 20],
    ],
)
def test_calls_that_fit(texts):
    assert matching.first_mismatch(ranks(*texts)) is None and matching.waits(ranks(*texts)) is None


TP0, TP1, DP0, DP1 = (f"all_reduce@{each}" for each in ("tp=0,1", "tp=2,3", "dp=0,2", "dp=1,3"))
FINISHED, IDLE = {"is_elsewhere": True, "has_finished": True}, {"is_elsewhere": True}


@pytest.mark.parametrize(
    ("given", "absent", "culprit"),
    [
        (ranks("barrier barrier", "barrier"), {0: {1}}, 1),
        (ranks("barrier@m", "barrier", "barrier@m"), {0: {1}, 1: {0, 2}, 2: {1}}, 1),
        (ranks("barrier", "recv>0"), {0: {1}, 1: {0}}, None),
        (ranks("send>1", "send>2", "send>0"), {0: {1}, 1: {2}, 2: {0}}, None),
        (ranks(TP0, "", f"{TP1} {DP0}", f"{TP1} {DP1}"), {0: {1}, 2: {0}, 3: {1}}, 1),
        (ranks("barrier", "", ""), {0: {1, 2}}, None),
        (ranks("barrier", "", "", rank1=FINISHED, rank2=FINISHED), {0: {1, 2}}, 0),
        (ranks("barrier", "recv>0", rank1=IDLE), {0: {1}}, 1),
        (ranks("recv>1 barrier", "", rank0={"where": "train.py:2"}), {0: {1}}, 1),
        # Each has enqueued both calls, as on NCCL.
        (
            ranks(*["barrier@a barrier@b"] * 2, "barrier@b barrier@a"),
            {0: {2}, 1: {2}, 2: {0, 1}},
            2,
        ),
        # Rank 1 may itself wait for rank 2, which was not recorded.
        (ranks(TP0, "barrier@p=1,2", size=3), {0: {1}}, None),
    ],
)
def test_waits(given, absent, culprit):
    found = matching.waits(given)
    assert (found.absent, found.culprit) == (absent, culprit)


def test_splits_that_one_rank_gets_wrong():
    def exchange(*sent):
        [call] = calls(f"all_to_all_single:{sum(sent)}", 3)
        return matching.Rank([replace(call, input_splits=sent, output_bytes=12)])

    even = exchange(1, 1, 1)
    assert matching.first_mismatch({0: even, 1: even, 2: even}) is None
    assert matching.first_mismatch({0: even, 1: exchange(2, 1, 0), 2: even}).culprit == 1


def test_a_root_may_wait_for_a_rank_that_was_not_recorded():
    assert matching.waits(ranks("broadcast>0", "broadcast>0 barrier", size=3)).culprit is None


def test_a_rank_whose_recording_is_cut_short_is_not_absent():
    assert matching.waits(ranks("barrier barrier", "barrier", rank1={"is_whole": False})) is None
