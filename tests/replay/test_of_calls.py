import pytest
from captures import calls
from msgspec.structs import replace

from pytest_cudarepro._capture import matching
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._replay import of_calls
from pytest_cudarepro._replay.draft import ReplayedBug, source


def smallest(*texts):
    ranks = {rank: matching.Rank(calls(text, len(texts))) for rank, text in enumerate(texts)}
    difference = matching.first_mismatch(ranks) or matching.waits(ranks)
    return next(of_calls.of_difference(difference, "gloo", is_a_hang=True))


@pytest.mark.parametrize(
    ("texts", "shrunk"),
    [
        (
            ["all_reduce:80"] * 40 + ["all_reduce:90"] + ["all_reduce:80"] * 23,
            "rank 0: all_reduce of float32[1]; rank 1: all_reduce of float32[2]",
        ),
        (
            ["all_reduce@m"] * 5 + ["all_reduce"],
            "rank 0: all_reduce of float32[1] in group m; rank 1: all_reduce of float32[1]",
        ),
        (["all_reduce:7", "all_reduce:7", ""], "rank 0: all_reduce of float32[1]; rank 1: no call"),
        (
            [f"send>{(rank + 1) % 64}" for rank in range(64)],
            "rank 0: send of float32[1] to rank 1; rank 1: send of float32[1] to rank 0",
        ),
        (
            ["broadcast>0"] * 3 + ["broadcast>3"],
            "rank 0: broadcast of float32[1] with its root at rank 0; rank 1: broadcast of float32[1] with its root at rank 1",
        ),
    ],
    ids=["sizes", "groups", "absent", "ring", "roots"],
)
def test_two_ranks_keep_the_difference(texts, shrunk):
    assert smallest(*texts).shrunk == shrunk


@pytest.mark.parametrize("reduction", [None, "MAX", "PREMUL_SUM", "unknown"])
def test_a_reduction_is_replayed_or_said_to_be_missing(reduction):
    call = replace(calls("all_reduce", 2)[0], reduction=reduction)
    draft = next(of_calls.of_one_call(call, {}, "gloo"))
    assert ("op=" in draft.body[0]) == (reduction == "MAX")
    assert ("a sum stands in" in draft.caveat) == (reduction in ("PREMUL_SUM", "unknown"))


def test_the_jobs_text_stays_text():
    text = '''"""; coding: rot13 \\\nraise SystemExit'''
    bug = ReplayedBug(url=text, kind=Kind.HANG, match=None, symptom=text, original=text)
    module = compile(source(smallest("barrier", "recv>0"), bug).encode(), "test_it.py", "exec")
    assert "SystemExit" not in module.co_names and text in module.co_consts
