"""A rank that leaves the test early excuses those that wait for it, and no others."""

import pytest
from harness import source, torch_is

PRELUDE = """
pytestmark = pytest.mark.ranks(3, backend="gloo", timeout=3)

@pytest.fixture
def pair(process_group):
    return dist.new_group([0, 1])

def rank_unless_it_is_2(leave=pytest.skip):
    if dist.get_rank() == 2:
        leave()
    return dist.get_rank()

def receive(**source):
    dist.recv(torch.ones(1), **source)
"""
SOURCE = """
def test_one_never_calls(pair):
    if rank_unless_it_is_2(pytest.xfail) == 0:
        dist.all_reduce(torch.ones(1), group=pair)

def test_one_goes_on_to_a_barrier_of_all(pair):
    if rank_unless_it_is_2() == 0:
        dist.all_reduce(torch.ones(1), group=pair)
    dist.barrier()

@pytest.mark.repro("url", expect="wrong-result")
def test_bug_beside_a_deadlock(process_group):
    receive(src=1 - rank_unless_it_is_2(pytest.fail))

def test_waits_through_a_waiter(pair):
    if rank_unless_it_is_2() == 1:
        receive(src=2)
    dist.all_reduce(torch.ones(1), group=pair)

def test_peer_named_by_its_place(process_group):
    last_two = dist.new_group([1, 2])
    if rank_unless_it_is_2() == 1:
        receive(group=last_two, group_src=1)

def test_waits_for_a_handle(process_group):
    rank_unless_it_is_2()
    dist.irecv(torch.ones(1), src=2).wait()
"""
pytestmark = [source(PRELUDE + SOURCE), pytest.mark.slow]
NEEDS_THE_RECORDER = pytest.mark.skipif(torch_is("<2.8"), reason="gloo has no flight recorder")


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("test_one_never_calls", 1),
        pytest.param("test_one_goes_on_to_a_barrier_of_all", None, marks=NEEDS_THE_RECORDER),
    ],
)
def test_a_deadlock_of_the_others_is_a_hang(run, name, rank):
    test = run[name]
    assert (test.outcome, test.kind, test.rank) == ("failed", "hang", rank), test.text


def test_a_bug_covers_no_deadlock(run):
    test = run["test_bug_beside_a_deadlock"]
    assert test.verdict == "different-failure" and "and also hang" in test.text, test.text


@pytest.mark.parametrize(
    "name",
    [
        "test_waits_through_a_waiter",
        pytest.param(
            "test_peer_named_by_its_place",
            marks=pytest.mark.skipif(torch_is("<2.6"), reason="recv has no group_src"),
        ),
        "test_waits_for_a_handle",
    ],
)
def test_a_wait_that_leads_to_the_skip_is_none(run, name):
    assert run[name].outcome == "skipped", run[name].text
