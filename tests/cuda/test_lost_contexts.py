"""Lost contexts in every phase and process, --cuda-locate and --cuda-leaks."""

import re

import pytest
from harness import thorough
from pretend_kernels import FAULTY, KERNELS, line_of

ISOLATED = """
pytestmark = pytest.mark.cuda_isolated()

@pytest.fixture
def faulty_set_up():
    ones().sin()

@pytest.fixture
def faulty_teardown():
    yield
    ones().sin()

def test_set_up(faulty_set_up): pass
def test_teardown(faulty_teardown): pass

def test_surfaces_later():
    values = ones().sin()  # launched
    values.cpu()  # surfaced

def test_never_looks():
    ones().sin()

@pytest.mark.parametrize("ending", ["pytest.skip()", "pytest.xfail()", "1 / 0"])
def test_ends_otherwise(ending):
    ones().sin()
    eval(ending)

def test_cublas_notices_first():
    square = torch.ones(4, 4).cuda()
    square @ square
    square.sin()
    square @ square

def test_without_torch():
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuInit(0) == driver.cuLaunchKernel(None, *[1] * 7, None, None, None) == 0

def test_in_a_late_thread():
    import threading
    threading.Timer(0.3, ones().sin).start()

def test_with_torch_patched(monkeypatch):
    ones().sin()
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: None)
    monkeypatch.setattr(torch._C, "_cuda_synchronize", lambda: None)

def test_only_without_blocking():
    "CUDA_LAUNCH_BLOCKING" in os.environ or ones().sin()

@pytest.mark.repro("url", expect="illegal-memory-access", hazard="it hurts")
def test_hazard():
    with open("hazard", "a") as file:
        print("ran", file=file)
    ones().sin()

@given(n=st.integers(0, 20))
def test_swept(n):
    n > 9 and ones().sin()  # swept

@pytest.mark.ranks(2)
def test_on_one_rank(process_group):
    process_group.rank and ones().sin()
"""
IN_ANOTHER_PHASE = ("test_set_up", "test_teardown", "test_in_a_late_thread")


@pytest.fixture(scope="module")
def located(new_project):
    project = new_project().write(KERNELS + ISOLATED)
    return project, project.run("--cuda-locate", "--repro-hazards", env=FAULTY)


def test_every_fault_is_found(located):
    run = located[1]
    assert {test.kind for test in run.tests.values()} == {"illegal-memory-access"}, run
    expected = dict.fromkeys(run.tests, "failed") | dict.fromkeys(IN_ANOTHER_PHASE, "error")
    assert run.outcomes == expected | {"test_hazard": "xfailed"}
    assert run["test_on_one_rank"].rank == 1
    assert "then ZeroDivisionError" in run["test_ends_otherwise[1 / 0]"].text


def test_a_fault_that_no_line_met_is_placed_in_its_test(located):
    project, run = located
    text = run["test_never_looks"].text
    assert f"illegal-memory-access in {line_of(project, 'def test_never_looks')}" in text
    assert "pytest_cudarepro" not in text


def test_cuda_locate(located):
    project, run = located
    surfaced, launched, swept = (
        line_of(project, f"# {x}") for x in ("surfaced", "launched", "swept")
    )
    assert f"surfaced at {surfaced}\nlaunched at {launched}" in run["test_surfaces_later"].text
    assert "did not fail, which suggests a race" in run["test_only_without_blocking"].text
    assert project.lines("hazard") == ["ran"]
    assert run["test_swept"].boundary == "fails at n=10, passes at n=9"
    assert f"launched at {swept}" in run["test_swept"].text


def test_with_reuse_the_next_test_is_not_blamed(project):
    source = ISOLATED.partition("def test_surfaces")[0].replace(
        "isolated()", "isolated(reuse=True)"
    )
    run = project.write(f"{KERNELS}{source}def test_next(): ones().cpu()").run(env=FAULTY)
    assert list(run.outcomes.values()) == ["error", "error", "passed"]
    assert "--cuda-locate finds the launch" in run["test_teardown"].text


@pytest.mark.parametrize(
    ("test", "outcome", "verdict"),
    [
        ("def test_it(cuda_device): ones().sin()", "failed", None),
        thorough(
            "def test_it(cuda_device, request): request.addfinalizer(ones().sin)", "error", None
        ),
        thorough(
            "@pytest.mark.repro('url', expect='illegal-memory-access', fixed_in=True)\n"
            "def test_it(): ones().sin()",
            "failed",
            "regressed",
        ),
    ],
    ids=["call", "teardown", "repro"],
)
def test_in_the_parent(project, test, outcome, verdict):
    run = project.write(f"{KERNELS}{test}\ndef test_next(): ones().cpu()").run(env=FAULTY)
    assert run.outcomes == {"test_it": outcome, "test_next": "passed"}, run
    assert (run["test_it"].kind, run["test_it"].verdict) == ("illegal-memory-access", verdict)


UNMARKED = """
def test_before():
    ones().cpu()

def test_ordinary_failure():
    assert False

def test_loses_it():
    ones().sin()

def test_notices():
    ones().cpu()

def test_after():
    ones().cpu()
"""


@pytest.mark.parametrize(
    ("option", "outcomes", "blamed"),
    [
        ("-q", ["passed", "failed", "passed"], "test_notices"),
        ("-ocudarepro_context_probe=always", ["failed", "passed", "passed"], "test_loses_it"),
        thorough("-ocudarepro_context_probe=never", ["passed", "failed", "failed"], None),
        thorough("--cuda-isolate", ["failed", "passed", "passed"], None),
    ],
)
def test_an_ordinary_test_that_loses_its_context(project, option, outcomes, blamed):
    run = project.write(KERNELS + UNMARKED).run(option, env=FAULTY)
    assert list(run.outcomes.values()) == ["passed", "failed", *outcomes], run
    named = re.search(r"::(\w+) (?:or an earlier test )?lost the CUDA context", run.output)
    assert (named and named[1]) == blamed
    assert run["test_ordinary_failure"].kind in (None, "wrong-result")
    if blamed:
        assert run[blamed].kind == "illegal-memory-access"


def test_work_that_never_ends(project):
    run = project.write(
        KERNELS
        + """
@pytest.mark.cuda_isolated(timeout=2)
def test_isolated(): ones().cos()

def test_in_the_parent():
    ones().cos()
    assert False

def test_next(): assert False
"""
    ).run(env=FAULTY)
    assert list(run.outcomes.values()) == ["failed"] * 3
    assert "its GPU work has not finished" in run["test_isolated"].text


def test_cuda_leaks(project):
    source = """
KEPT = []
def keep(size): KEPT.append(torch.empty(size, dtype=torch.uint8, device="cuda"))

def test_leaks(): keep(4096)
def test_frees(): keep(2**24); KEPT.pop()
def test_within_the_cache(): keep(512)
def test_product(): torch.ones(4, 4).cuda() @ torch.ones(4, 4).cuda()

@pytest.mark.ranks(2)
def test_in_a_rank(process_group): keep(2048 * process_group.rank)
"""
    run = project.write(KERNELS + source).run("--cuda-leaks")
    assert list(run.outcomes.values()) == ["failed", "passed", "passed", "passed", "failed"], run
    assert "left 4,096 bytes" in run["test_leaks"].text
    assert (
        f"rank 1: wrong-result in {line_of(project, 'test_in_a_rank')}"
        in run["test_in_a_rank"].text
    )
    assert re.search("left 512 bytes.*took no more from the driver", run.output)
    project.run().assert_all_passed()
