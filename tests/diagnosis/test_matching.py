import pytest
from captures import calls
from msgspec.structs import replace
from states import passed, situation_of, waiting

from pytest_cudarepro._diagnosis import matching
from pytest_cudarepro._facts.rank_state import Progress, RankState


def mismatch_of(*made):
    return situation_of(*map(passed, made)).mismatch


@pytest.mark.parametrize(
    ("made", "involved", "culprit", "can_complete"),
    [
        (["all_gather:9", "all_gather:8", "all_gather:8"], [0, 1, 2], 0, False),
        (["all_gather:9", "all_gather:8"], [0, 1], None, False),
        (["all_reduce", "all_reduce", "barrier"], [0, 1, 2], 2, False),
        (["broadcast>0", "broadcast>1", "broadcast>0"], [0, 1, 2], 1, False),
        (["all_reduce:1", "all_reduce:2", "all_reduce:3"], [0, 1, 2], None, False),
        (["all_reduce:2 all_reduce", "all_reduce all_reduce", "all_reduce all_reduce:2"], [0, 1, 2], 0, False),
        (["send>1:9", "recv>0:8", ""], [0, 1], None, False),
        (["barrier", "all_reduce", "all_reduce", "", "", ""], [0, 1, 2], None, False),
        (["all_reduce:4", "all_reduce:4xint32", "all_reduce:4"], [0, 1, 2], 1, True),
        (["all_reduce", "all_reduce", "all_reduce/MAX"], [0, 1, 2], 2, True),
        (["send>1:4", "recv>0:4xint32"], [0, 1], None, True),
        # The one that can keep the ranks comes before an earlier one that cannot.
        (["all_reduce/MAX barrier", "all_reduce barrier", "all_reduce all_reduce"], [0, 1, 2], 2, False),
    ],
)  # fmt: skip
def test_mismatches(made, involved, culprit, can_complete):
    found = mismatch_of(*made)
    assert (sorted(found.calls), found.culprit, found.can_complete) == (
        involved,
        culprit,
        can_complete,
    )


@pytest.mark.parametrize(
    "made",
    [
        ["all_to_all:3", "all_to_all:5"],
        ["send>1:8 recv>1", "recv>0:9 send>0"],
        ["all_reduce:1@a=0,1", "all_reduce:1@a=0,1 all_reduce:2@b=1,2", "all_reduce:2@b=1,2"],
        ["recv recv", "send>0", "send>0"],
        ["recv:100 recv>1:1", "send>0:100 send>0:1"],
        ["barrier@a barrier@b" + " barrier" * 20, "barrier@b barrier@a" + " barrier" * 20],
    ],
)
def test_calls_that_fit(made):
    situation = situation_of(*map(waiting, made))
    assert situation.mismatch is None and situation.as_difference() is None


def exchanges(size, splits_of, count=1):
    [call] = calls(f"all_to_all_single:{size}", size)
    ranks = {}
    for rank in range(size):
        own = replace(call, input_splits=splits_of(rank), output_bytes=4 * size)
        made = [replace(own, index=number, number=number + 1) for number in range(count)]
        ranks[rank] = RankState(rank=rank, progress=Progress.FINISHED, calls=made)
    return ranks


def test_splits_that_one_rank_gets_wrong():
    assert matching.first_mismatch(exchanges(3, lambda rank: (1, 1, 1))) is None
    wrong = exchanges(3, lambda rank: (2, 1, 0) if rank == 1 else ())
    assert matching.first_mismatch(wrong).culprit == 1


def test_even_splits_of_another_size():
    ranks = exchanges(3, lambda rank: ())
    ranks[2].calls[0] = replace(ranks[2].calls[0], input_bytes=24, output_bytes=24)
    assert matching.first_mismatch(ranks).culprit == 2


@pytest.mark.parametrize(
    ("values", "odd"),
    [("aba", 1), ("baa", 0), ("ab", None), ("aaa", None), ("aabb", None), ("aabc", None)],
)
def test_the_odd_rank(values, odd):
    assert matching.odd_rank(dict(enumerate(values))) == odd
