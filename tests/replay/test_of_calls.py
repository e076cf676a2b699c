import pytest
from captures import calls
from msgspec.structs import replace
from states import passed, situation_of, waiting

from pytest_cudarepro._facts.calls import Tensor
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.situation import Mismatch
from pytest_cudarepro._replay import of_calls
from pytest_cudarepro._replay.draft import CannotReplay, ReplayedBug, lines_of_calls, source


def smallest(*texts):
    situation = situation_of(*(waiting(text) if text else passed() for text in texts))
    difference = situation.mismatch or situation.as_difference()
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


def unfit(*made):
    """The smallest draft of calls that have met, and do not fit."""
    mismatch = Mismatch(calls=dict(enumerate(made)))
    return next(of_calls.of_difference(mismatch, "gloo", is_a_hang=False))


def test_calls_that_differ_only_in_dtype_or_reduction_stay_different():
    [usual] = calls("all_reduce:80", 3)
    of_integers = replace(usual, inputs=((Tensor("int32", (80,)), 1),))
    assert unfit(usual, usual, of_integers).body == (
        "if process_group.rank == 0:",
        "    dist.all_reduce(torch.ones(1))",
        "else:",
        "    dist.all_reduce(torch.zeros(1, dtype=torch.int32))",
    )
    draft = unfit(usual, usual, replace(usual, reduction="MAX"))
    assert draft.body[-1] == "    dist.all_reduce(torch.ones(1), op=dist.ReduceOp.MAX)"
    assert draft.control == ("dist.all_reduce(torch.ones(1))",)


@pytest.mark.parametrize(
    ("text", "body"),
    [
        ("barrier", ["dist.barrier()"]),
        ("all_reduce:9@m", ["group = dist.new_group()", "dist.all_reduce(torch.ones(1), group=group)"]),
        ("all_to_all_single:8", ["dist.all_to_all_single(torch.ones(2), torch.ones(2))"]),
        (
            "gather>3:9",
            [
                "if process_group.rank == 0:",
                "    dist.gather(torch.ones(1), [torch.ones(1) for _ in range(2)], dst=0)",
                "else:",
                "    dist.gather(torch.ones(1), dst=0)",
            ],
        ),
    ],
)  # fmt: skip
def test_one_call_is_first_made_by_two_ranks(text, body):
    draft = next(of_calls.of_one_call(calls(text, 4)[0], {}, "gloo"))
    assert (list(draft.body), draft.marker.arguments) == (body, (2,))
    assert ("import torch" in draft.imports) == (text != "barrier")


@pytest.mark.parametrize(
    ("text", "size", "reason"),
    [
        ("all_reduce", 65, "its group has 65 ranks"),
        ("send>1", 9, "its group has 9 ranks"),
        ("all_shuffle", 2, "all_shuffle is not known"),
    ],
)
def test_what_cannot_be_replayed_is_named(text, size, reason):
    with pytest.raises(CannotReplay, match=reason):
        next(of_calls.of_one_call(calls(text, size)[0], {}, "gloo"))


def test_the_lines_at_which_the_ranks_must_wait():
    draft = smallest("barrier", "recv>0")
    bug = ReplayedBug(url="url", kind=Kind.HANG, match=None, symptom="It hangs.", original="Calls.")
    text = source(draft, bug)
    lines = [text.splitlines()[number - 1].strip() for number in lines_of_calls(draft, text)]
    assert lines == ["dist.barrier()", "dist.recv(torch.ones(1), src=0)"]


def test_the_jobs_text_stays_text():
    text = '''"""; coding: rot13 \\\nraise SystemExit'''
    bug = ReplayedBug(url=text, kind=Kind.HANG, match=None, symptom=text, original=text)
    module = compile(source(smallest("barrier", "recv>0"), bug).encode(), "test_it.py", "exec")
    assert "SystemExit" not in module.co_names and text in module.co_consts
