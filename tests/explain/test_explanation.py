import pytest
from states import PEER_LOST, died, dump, failure_of, passed, raised, running, waiting

from pytest_cudarepro._explain.text import explain
from pytest_cudarepro._facts.stacks import Stacks


def test_equal_errors_and_stacks_are_shown_once():
    outcomes = [raised(PEER_LOST), died(), raised(PEER_LOST), *[waiting()] * 5]
    lines = explain(failure_of(*outcomes)).splitlines()
    assert f"  then ranks 0, 2: peer-lost in test_it.py:1: RuntimeError: {PEER_LOST}" in lines
    assert [line for line in lines if line.startswith("stack of")] == [
        "stack of rank 1 (innermost last):",
        "stack of ranks 3-7 (innermost last):",
    ]


def test_groups_are_named_with_their_members():
    named, unnamed = waiting("all_reduce@tp=0,1"), waiting("all_reduce@=1,2")
    text = explain(failure_of(named, unnamed, running(), timeout=1))
    assert "\ntp [0, 1]: rank 0 waits in all_reduce #1; rank 1 is in group =1,2 [1, 2]\n" in text
    assert "\ngroup =1,2 [1, 2]: rank 1 waits in all_reduce #1; rank 2 never called it\n" in text


def deep(rank):
    own = {f"NCCL_{n}": str(rank) for n in range(20)}
    frames = "".join(dump(rank + n).partition("\n")[2] for n in range(30))
    pair = f"all_reduce@pair={rank // 2 * 2},{rank // 2 * 2 + 1}"
    return waiting(pair, stacks=Stacks.of_dump(f"Thread 0x1\n{frames}"), variables=own, on_gpu=True)


@pytest.mark.parametrize(
    "outcomes",
    [
        [raised(f"got {rank}") for rank in range(64)],
        [raised("x", line=rank + 1) for rank in range(64)],
        [*map(deep, range(63)), died(line=99)],
    ],
    ids=["other messages", "other lines", "other stacks, groups and variables"],
)
def test_a_brief_explanation_is_short_though_every_rank_differs(outcomes):
    failure = failure_of(*outcomes)
    whole, brief = explain(failure).splitlines(), explain(failure, brief=True).splitlines()
    assert len(brief) <= 50 < 64 <= len(whole) and brief[0] == whole[0]
    assert ("stack of rank 63 (innermost last):" in brief) == (failure.rank == 63)


def test_native_frames_are_demangled_and_the_handlers_left_out():
    handler = "/lib/libc.so.6(+0x3c050)[0xa0]\n"
    text = (
        f"{dump(3)}/lib/libffi.so.8(+0x1)[0x10]\n{handler}/lib/libc.so.6(raise+0x1)[0xb0]\n{handler}"
        "/lib/libk.so(_ZN2at4fillEi+0x1d)[0xc0]\n"
        + "/lib/libk.so(+0x77) [0xd0]\n" * 3
        + "python(_PyEval_EvalFrameDefault+0x9)[0xe0]\npython(main+0x1)[0xf0]\n"
    )
    text = explain(failure_of(died(stacks=Stacks.of_dump(text))))
    assert "crashed:\n    libk.so+0x77\n    at::fill(int) in libk.so\nCUDAREPRO_SEED=7" in text


def test_only_variables_that_the_user_can_have_set_apart_are_shown():
    def variables(rank):
        return {"NCCL_HOSTID": f"cudarepro-rank-{rank}", "NCCL_SAME": "1", "NCCL_DEBUG": str(rank)}

    text = explain(failure_of(died(variables=variables(0)), passed() | {"variables": variables(1)}))
    heading = "variables that differ between ranks (for rank 0, the values at the start):"
    assert f"{heading}\n  NCCL_DEBUG: '0' on rank 0; '1' on rank 1\nCUDAREPRO_SEED=7" in text
