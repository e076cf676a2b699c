import pytest
from captures import calls
from msgspec.structs import replace

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._replay import of_call
from pytest_cudarepro._replay.draft import CannotReplay, ReplayedBug, lines_of_calls, source


def smallest(text):
    return next(of_call.drafts(calls(text, 4)[0], {}, "gloo"))


@pytest.mark.parametrize("reduction", [None, "MAX", "PREMUL_SUM", "unknown"])
def test_a_reduction_is_replayed_or_said_to_be_missing(reduction):
    call = replace(calls("all_reduce", 2)[0], reduction=reduction)
    draft = next(of_call.drafts(call, {}, "gloo"))
    assert ("op=" in draft.body[0]) == (reduction == "MAX")
    assert ("a sum stands in" in draft.caveat) == (reduction in ("PREMUL_SUM", "unknown"))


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
    draft = smallest(text)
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
        next(of_call.drafts(calls(text, size)[0], {}, "gloo"))


def test_the_lines_at_which_a_rank_must_fail():
    draft = smallest("scatter>0")
    bug = ReplayedBug(url="url", kind=Kind.CRASH, match=None, symptom="It dies.", original="Calls.")
    text = source(draft, bug)
    lines = [text.splitlines()[number - 1].strip() for number in lines_of_calls(draft, text)]
    assert [line.partition("(")[0] for line in lines] == ["dist.scatter"] * 2


def test_the_jobs_text_stays_text():
    text = '''"""; coding: rot13 \\\nraise SystemExit'''
    bug = ReplayedBug(url=text, kind=Kind.CRASH, match=None, symptom=text, original=text)
    module = compile(source(smallest("barrier"), bug).encode(), "test_it.py", "exec")
    assert "SystemExit" not in module.co_names and text in module.co_consts
