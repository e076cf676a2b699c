"""Tuples of sizes, and ranks that may die."""

import pytest
from harness import source

pytestmark = pytest.mark.slow

BEFORE_A_DEATH = ["test_it_fails_before_it_dies"]
if pytest.version_tuple >= (9,):
    BEFORE_A_DEATH.append("test_a_subtest_fails_before_it_dies")


@source("""
    @pytest.mark.ranks([1, 2, 3], backend=("gloo",))
    def test_it(process_group):
        assert 4 % process_group.world_size == 0
""")
def test_each_size_is_a_test(run):
    assert list(run.outcomes.items()) == [
        ("test_it[1-gloo]", "passed"),
        ("test_it[2-gloo]", "passed"),
        ("test_it[3-gloo]", "failed"),
    ]


DEATHS = source("""
    import unittest

    pytestmark = pytest.mark.ranks(3, backend="gloo", may_die=(2,), timeout=20)

    def end(process_group, rank=2, how=lambda: os.kill(os.getpid(), signal.SIGKILL)):
        dist.barrier()
        if process_group.rank == rank:
            time.sleep(0.2)
            how()

    @pytest.mark.parametrize("how", ["signal", "exit"])
    def test_survivors_recover(process_group, how):
        end(process_group) if how == "signal" else end(process_group, how=lambda: os._exit(0))
        with pytest.raises(RuntimeError):
            dist.recv(torch.ones(1), 2)
        time.sleep(1.5 if how == "signal" else 0)  # longer than peers get after a crash

    @pytest.mark.ranks(4, backend="gloo", may_die=(2,), timeout=20)
    def test_all_survivors_of_a_ring_notice(process_group):
        end(process_group)
        with pytest.raises(RuntimeError):
            dist.all_reduce(torch.ones(1))

    @pytest.mark.ranks(3, backend="gloo", may_die=(0,), timeout=60)
    def test_survivors_regroup_without_rank_0():
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 0:
            os._exit(0)
        with pytest.raises(RuntimeError):
            dist.recv(torch.ones(1), 0)
        dist.barrier(dist.new_group([1, 2], use_local_synchronization=True))

    def test_nobody_dies(process_group):
        dist.barrier()

    def test_recovery_is_broken(process_group):
        end(process_group)
        time.sleep(0.4)
        assert process_group.rank != 1

    def test_survivors_do_not_cope(process_group):
        end(process_group)
        dist.recv(torch.ones(1), 2)

    def test_another_rank_dies(process_group):
        end(process_group, rank=1)

    class TestInUnittest(unittest.TestCase):
        def tearDown(self):
            if os.environ["RANK"] == "2":
                os._exit(0)

        def test_it_fails_before_it_dies(self):
            assert os.environ["RANK"] != "2"

        @pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest has no subtests")
        def test_a_subtest_fails_before_it_dies(self):
            with self.subTest():
                assert os.environ["RANK"] != "2"

    def test_it_fails_without_dying(process_group):
        assert process_group.rank != 2

    @pytest.mark.ranks(3, backend="gloo", may_die=(2,), timeout=2)
    def test_a_survivor_hangs(process_group):
        end(process_group)
        time.sleep(60 * process_group.rank)

    @pytest.mark.ranks(2, backend="gloo", may_die=(0,), reuse=True)
    @pytest.mark.parametrize("again", range(2))
    def test_reused(process_group, again):
        end(process_group, rank=0)
""")


@DEATHS
def test_survivors_decide(run):
    passed = {name for name, outcome in run.outcomes.items() if outcome == "passed"}
    assert passed == {
        *("test_survivors_recover[signal]", "test_survivors_recover[exit]", "test_nobody_dies"),
        *("test_reused[0]", "test_reused[1]", "test_all_survivors_of_a_ring_notice"),
        "test_survivors_regroup_without_rank_0",
    }, run.output


@DEATHS
def test_an_allowed_death_covers_no_failure(run):
    assert {
        name: (run[name].kind, run[name].rank)
        for name in run.tests
        if run[name].outcome == "failed" and name != "test_survivors_do_not_cope"
    } == {
        "test_recovery_is_broken": ("wrong-result", 1),
        "test_another_rank_dies": ("crash", 1),
        "test_it_fails_without_dying": ("wrong-result", 2),
        "test_a_survivor_hangs": ("hang", 1),
        **{f"TestInUnittest::{name}": ("wrong-result", 2) for name in BEFORE_A_DEATH},
    }
    unhandled = run["test_survivors_do_not_cope"]
    assert (unhandled.outcome, unhandled.kind) == ("failed", "peer-lost")
    assert unhandled.rank != 2
