"""streams, collectives and nan in real ranks on gloo."""

import re

import pytest
from harness import ROOT, marked_line, source, thorough, torch_is

pytestmark = pytest.mark.slow

PROGRAMS = ROOT / "tests/support/sanitized_programs.py"
FAULTS = {
    "read_before_the_wait": (
        "race",
        0,
        r"gloo writes 16 bytes in all_reduce.*\n.*the host reads 16",
    ),
    "handle_dropped": ("race", 0, "all ranks: race .collective."),
    "read_through_numpy": ("race", 0, "the host reads 4 bytes in NumPy's indexing"),
    "sent_buffer_refilled": ("race", 1, "gloo reads 16 bytes in send(?s:.*)remedy: wait"),
    "functional_input_refilled": ("race", 0, "gloo reads 16 bytes in all_gather_into_tensor"),
    "converted_in_inference_mode": ("race", 0, "the host reads 16 bytes in aten.to"),
    "column_reduced": (
        "wrong-result",
        0,
        "all_reduce #1 did not give the sum(?s:.*)not contiguous",
    ),
    "halves_mixed": ("wrong-result", None, r"rank 0: bfloat16, at .*\n  rank 1: float16"),
    "wrapper_bypassed": ("wrong-result", None, "parameter 0.weight .* differs after step 3"),
    "batches_differ_under_tensor_parallelism": ("wrong-result", None, "DTensor of from_local"),
    "no_tokens_on_one_rank": (
        "wrong-result",
        1,
        r"aten.div .* after 1 step.*\n.*parameter 0.weight",
    ),
    "passed_down_a_pipeline": ("wrong-result", 1, r"aten.log made a NaN.*\n.*in item .* on rank 0"),
    "root_of_zero_in_backward": ("wrong-result", 1, r"\(SqrtBackward0\).*\n.*parameter weight"),
    "half_written": ("wrong-result", 1, r"before it was written\n.*Python number in tolist"),
    "all_masked": ("wrong-result", 1, "aten._softmax made a NaN"),
}
HEALTHY = [
    *("overflowing_scaler", "local_sgd_of_torchs", "uneven_inputs", "hook_that_changes_its_result"),
    *("groups_in_another_order", "every_collective", "work_of_pythons", "compiled"),
]
ALL_PROGRAMS = f"""
import sanitized_programs as programs
pytestmark = [
    pytest.mark.ranks(2, backend="gloo", timeout=120, reuse=True),
    pytest.mark.sanitize("streams,collectives,nan"),
]

@pytest.mark.parametrize("name", {list(FAULTS)})
def test_faulty(process_group, name):
    getattr(programs, name)(is_fixed=False)

@pytest.mark.parametrize("name", {list(FAULTS)})
def test_fixed(process_group, name):
    getattr(programs, name)(is_fixed=True)

@pytest.mark.parametrize("name", {HEALTHY})
def test_healthy(process_group, name):
    getattr(programs, name)()
"""


@pytest.fixture(scope="module")
def programs(new_project):
    return new_project().write(ALL_PROGRAMS).run("-ocudarepro_preload=torch._dynamo")


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_at_its_line_and_its_twin_is_not_accused(programs, name):
    if "tensor_parallelism" in name and torch_is("<2.5"):
        pytest.skip("DTensor has another module")
    kind, rank, text = FAULTS[name]
    faulty, fixed = programs[f"test_faulty[{name}]"], programs[f"test_fixed[{name}]"]
    assert (faulty.outcome, faulty.kind, faulty.rank) == ("failed", kind, rank), faulty.text
    assert f" in {marked_line(name, PROGRAMS)}" in faulty.text.splitlines()[0]
    assert re.search(text, faulty.text), faulty.text
    assert fixed.outcome == "passed", fixed.text


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_is_not_accused(programs, name):
    test = programs[f"test_healthy[{name}]"]
    assert test.outcome == "passed", test.text


def test_the_run_says_what_was_checked_and_what_was_not(programs):
    output = " ".join(programs.output.split())
    assert re.search(
        r"streams checked [\d,]+ ops on the CPU and \d+ collectives; it could not", output
    )
    assert re.search(r"collectives checked \d+ results of collectives and \d+ replicas; it", output)
    assert "replicas with leave to differ" in output and "unusual reduction or tensor" in output
    assert re.search(r"nan checked [\d,]+ ops and \d+ steps of optimizers", output)
    assert "silence does not show that the results are right" in output


BESIDE_OTHER_THINGS = """
import sanitized_programs as programs
from hypothesis import given, settings, strategies as st

two = pytest.mark.ranks(2, backend="gloo", timeout=120)
streams, nan = pytest.mark.sanitize("streams"), pytest.mark.sanitize("nan")

def not_a_number():
    return (torch.zeros(()) / 0).item()

@two
@streams
def test_then_a_wrong_result(process_group):
    programs.read_before_the_wait(False)
    assert process_group.rank == 0

@two
@streams
def test_then_another_error(process_group):
    programs.read_before_the_wait(False)
    int("ten")

@nan
def test_then_an_error_that_tells_of_it():
    int(not_a_number())

@pytest.mark.ranks(2, backend="gloo", timeout=3)
@pytest.mark.sanitize("streams,collectives,nan")
def test_hang(process_group):
    if process_group.rank == 0:
        dist.all_reduce(torch.ones(1))
    time.sleep(60)

@pytest.fixture
def late():
    yield
    not_a_number()

@nan
def test_in_teardown(late):
    pass

@nan
@pytest.mark.repro("https://github.com/a/b/issues/1", expect="wrong-result", match="aten.div made")
def test_repro():
    not_a_number()

@two
@pytest.mark.sanitize("streams", ignore="support/sanitized_*.py")
def test_ignored(process_group):
    programs.read_before_the_wait(False)

@two
@pytest.mark.sanitize("collectives", ignore="replicas")
def test_local_sgd(process_group):
    programs.local_sgd_by_hand()

@two
@pytest.mark.sanitize("collectives")
def test_flattened_on_one_side(process_group):
    dist.broadcast(torch.ones(6 if process_group.rank else (2, 3)), 0)

@nan
@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 20))
def test_sweep(number):
    torch.tensor(12.0 - number).sqrt().item()

@nan
def test_child():
    Path("child.py").write_text("import torch\\ntorch.zeros(1).log().item()")
    subprocess.run([sys.executable, "child.py"], check=True)

def worker(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    programs.sent_buffer_refilled(False)

@streams
def test_forked_ranks(tmp_path):
    torch.multiprocessing.start_processes(worker, (tmp_path / "store",), 2, start_method="fork")

@pytest.fixture
def an_op():
    torch.ones(1).sum()

@nan
def test_ledger_closed(an_op):
    for number in os.listdir("/proc/self/fd"):
        if os.path.realpath(f"/proc/self/fd/{number}").endswith(".ledger"):
            os.close(int(number))
    not_a_number()

@nan
def test_method_patched(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "sum", lambda _: 1 / 0)
    assert torch.ones(1).add(1).item() == 2

def test_asks_for_none(tmp_path):
    pass

@pytest.mark.cuda_isolated
def test_pays_nothing():
    torch.ones(1)
    assert not [name for name in sys.modules if ".sanitizers." in name and "asked" not in name]
    assert torch._C._len_torch_dispatch_stack() == 0
"""
beside_other_things = source(BESIDE_OTHER_THINGS)


@beside_other_things
@pytest.mark.parametrize(
    ("name", "outcome", "kind", "rank", "text"),
    [
        ("then_a_wrong_result", "failed", "race", 0, r"then rank 1: wrong-result in test_it.py"),
        ("then_another_error", "failed", "exception", 0, r"also all ranks: race \(collective\)"),
        ("then_an_error_that_tells_of_it", "failed", "wrong-result", 0, "then rank 0: exception"),
        ("hang", "failed", "hang", 1, r"rank 0 waits in all_reduce"),
        ("in_teardown", "error", "wrong-result", 0, "aten.div made a NaN"),
        ("repro", "xfailed", "wrong-result", 0, "reproduced"),
        ("ignored", "passed", None, None, ""),
        ("local_sgd", "passed", None, None, ""),
        ("flattened_on_one_side", "passed", None, None, ""),
        ("sweep", "failed", "wrong-result", 0, "fails at number=13, passes at number=12"),
        ("child", "failed", "wrong-result", None, r"child.py \(pid \d+\): .* in child.py:2"),
        ("forked_ranks", "failed", "race", 1, "gloo reads 16 bytes in send"),
        ("ledger_closed", "error", None, None, "the sanitizers have stopped early"),
        ("method_patched", "error", None, None, "not checked: ZeroDivisionError"),
        ("pays_nothing", "passed", None, None, ""),
    ],
)
def test_beside(run, name, outcome, kind, rank, text):
    test = run[f"test_{name}"]
    assert (test.outcome, test.kind, test.rank) == (outcome, kind, rank), test.text
    assert re.search(text, test.text), test.text


@beside_other_things
def test_what_is_only_possible_is_a_warning(run):
    assert re.search(r"PytestWarning: possible wrong-result .*\n.*differ in the shape", run.output)


ADOPTED = """
from torch.testing._internal.common_distributed import MultiProcessTestCase
import sanitized_programs as programs

class Test(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def run_program(self, is_fixed):
        dist.init_process_group("gloo", f"file://{self.file_name}", rank=self.rank, world_size=2)
        programs.passed_down_a_pipeline(is_fixed)
        programs.read_before_the_wait(False)
        dist.barrier()

    def test_faulty(self):
        self.run_program(False)

    def test_fixed(self):
        self.run_program(True)
"""


def test_the_options_in_adopted_tests(project):
    options = "--adopt-ranks", "--sanitize=NaN", "--sanitize", "collectives"
    run = project.write(ADOPTED).run(*options)
    faulty = run["Test::test_faulty"]
    assert (faulty.kind, faulty.rank, run["Test::test_fixed"].outcome) == (
        "wrong-result",
        1,
        "passed",
    )
    assert "2 adopted" in run.output and "collectives checked 6 results" in run.output, run


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--sanitize=streams,nans", "one or more of streams, collectives, nan, memcheck"),
        thorough("--sanitize=memcheck,initcheck", "only one of memcheck and initcheck"),
    ],
)
def test_an_unknown_tool(project, option, message):
    run = project.write("def test_it(): pass").run(option)
    assert run.status == pytest.ExitCode.USAGE_ERROR and message in run.output, run
