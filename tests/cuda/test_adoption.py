"""`--adopt-ranks` and `--ranks`, with NCCL."""

import pytest
from pretend_kernels import FAULTY, KERNELS, line_of

ADOPTED = """
from torch.testing._internal import common_distributed as harness

def note(name):
    with open(name, "a") as file:
        print(dist.get_world_size(), os.environ["CUDA_VISIBLE_DEVICES"], file=file)

class TestFresh(harness.MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def reduce(self):
        if not dist.is_initialized():
            torch.cuda.set_device(self.rank)
            store = dist.FileStore(self.file_name, self.world_size)
            dist.init_process_group("nccl", store=store, rank=self.rank, world_size=self.world_size)
        dist.all_reduce(total := ones())
        return total.cpu()

    @harness.requires_nccl()
    @harness.skip_if_lt_x_gpu(2)
    def test_passes(self):
        self.assertEqual(self.reduce()[0].item(), 2)

    @harness.skip_if_lt_x_gpu(5)
    def test_needs_five(self):
        assert False

    def test_faults(self):
        if self.rank == 1:  # before there is a watchdog, which might meet the fault first
            result = ones().sin()  # launched
            result.cpu()  # surfaced
        self.reduce()

    @pytest.mark.cuda_isolated(timeout=5)
    def test_hangs(self):
        self.reduce()
        time.sleep(60 * self.rank)  # sleeps
        self.reduce()

class TestLasting(harness.MultiProcContinuousTest):
    @classmethod
    def backend_str(cls):
        return "nccl"

    def test_on_every_gpu(self):
        dist.all_reduce(total := torch.ones(1).cuda(self.rank))
        self.assertEqual(total.cpu().item(), self.world_size)
        note("lasting")
"""
OF_A_WORKER = """
class TestOfAWorker(TestFresh):
    test_passes = test_needs_five = test_faults = test_hangs = None

    @harness.skip_if_lt_x_gpu(2)
    def test_two(self):
        self.reduce()
        note("two")

    @harness.skip_if_lt_x_gpu(3)
    def test_three(self):
        self.reduce()
        note("three")
"""


@pytest.fixture(scope="module")
def adopted(new_project):
    project = new_project().write(KERNELS + ADOPTED)
    return project, project.run("--adopt-ranks", "--cuda-locate", env={**FAULTY, "PRETEND_GPUS": 4})


@pytest.mark.parametrize(
    ("name", "outcome", "kind", "rank"),
    [
        ("TestFresh::test_passes", "passed", None, None),
        ("TestFresh::test_needs_five", "skipped", None, None),
        ("TestFresh::test_faults", "failed", "illegal-memory-access", 1),
        ("TestFresh::test_hangs", "failed", "hang", 1),
        ("TestLasting::test_on_every_gpu", "passed", None, None),
    ],
)
def test_outcomes(adopted, name, outcome, kind, rank):
    test = adopted[1][name]
    assert (test.outcome, test.kind, test.rank) == (outcome, kind, rank), test.text


def test_the_launch_and_the_hang_are_located(adopted):
    project, run = adopted
    surfaced, launched, sleeps = (
        line_of(project, f"# {x}") for x in ("surfaced", "launched", "sleeps")
    )
    assert f"surfaced at {surfaced}\nlaunched at {launched}" in run["TestFresh::test_faults"].text
    assert sleeps in run["TestFresh::test_hangs"].text.partition("\n")[0]


@pytest.mark.thorough
def test_a_worker_leases_as_many_gpus_as_the_test_asks_for(project):
    project.write(KERNELS + ADOPTED + OF_A_WORKER)
    chosen = ("-k", "TestOfAWorker or TestLasting")
    run = project.run("--adopt-ranks", "--gpus=4", "-n2", *chosen, env={"PRETEND_GPUS": 8})
    run.assert_all_passed(3)
    for name, gpus in [("two", 2), ("three", 3)]:
        [line] = set(project.lines(name))
        assert len(line.split()[1].split(",")) == gpus


def test_a_suite_written_for_torchrun(project):
    project.write(
        KERNELS
        + """
@pytest.fixture(scope="session", autouse=True)
def group():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")

def test_faults():
    if dist.get_rank() == 1:
        ones().sin().cpu()
    dist.barrier()

def test_after_it():
    dist.all_reduce(total := ones())
    assert total.cpu().eq(2).all()
"""
    )
    run = project.run("--ranks=2", env=FAULTY)
    assert run.outcomes == {"test_faults": "failed", "test_after_it": "passed"}, run
    assert (run["test_faults"].kind, run["test_faults"].rank) == ("illegal-memory-access", 1)
