"""What is decided about lost contexts and leaks, over a stand-in for CUDA's state."""

import re
import shutil

import pytest
from harness import STAND_INS

PRELUDE = "import os, pytest\nfrom pretend_cuda import allocate, launch, state, synchronize\n"


@pytest.fixture
def project(project):
    shutil.copy(STAND_INS / "pretend_cuda.py", project.folder)
    return project


ASYNCHRONOUS = """\
from hypothesis import given, strategies as st
pytestmark = pytest.mark.cuda_isolated()
def test_surfaces_later():
    launch(faulty=True)
    synchronize()

def test_never_looks():
    launch(faulty=True)

def test_cublas_notices_first():
    launch(faulty=True)
    raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`")

def test_only_without_blocking():
    launch(faulty="CUDA_LAUNCH_BLOCKING" not in os.environ)

@pytest.mark.repro("url", expect="illegal-memory-access", hazard="it hurts")
def test_hazard():
    with open("hazard", "a") as file:
        print("ran", file=file)
    launch(faulty=True)

@given(n=st.integers(0, 20))
def test_swept(n):
    launch(faulty=n > 9)
"""


def test_cuda_locate(project):
    run = project.write(ASYNCHRONOUS, prelude=PRELUDE).run("--cuda-locate", "--repro-hazards")
    assert {test.kind for test in run.tests.values()} == {"illegal-memory-access"}
    assert "surfaced at test_it.py:7\nlaunched at test_it.py:6" in run["test_surfaces_later"].text
    assert run["test_only_without_blocking"].outcome == "failed"
    assert "did not fail, which suggests a race" in run["test_only_without_blocking"].text
    assert project.lines("hazard") == ["ran"]
    assert run["test_swept"].boundary == "fails at n=10, passes at n=9"
    assert "launched at test_it.py:27" in run["test_swept"].text


def test_without_the_flag_the_report_suggests_it(project):
    run = project.write(ASYNCHRONOUS, prelude=PRELUDE).run("-k", "surfaces")
    assert "--cuda-locate finds the launch" in run["test_surfaces_later"].text


UNMARKED = """
def test_before():
    launch()

def test_ordinary_failure():
    assert not state.synchronized or os.environ["PROBE"] == "always", "a green test was probed"
    assert False

def test_loses_it():
    launch(faulty=True)
    if os.environ["PROBE"] != "always":
        synchronize()

def test_after():
    launch()
"""


@pytest.mark.parametrize(
    ("probe", "after"), [("failed", "passed"), ("always", "passed"), ("never", "failed")]
)
def test_an_ordinary_test_that_loses_its_context(project, probe, after):
    options = [] if probe == "failed" else ["-o", f"cudarepro_context_probe={probe}"]
    run = project.write(UNMARKED, prelude=PRELUDE).run(*options, env={"PROBE": probe})
    assert list(run.outcomes.values()) == ["passed", "failed", "failed", after], run
    assert (
        "assert False" in run["test_ordinary_failure"].text
        and run["test_ordinary_failure"].kind is None
    )
    if probe != "never":
        assert run["test_loses_it"].kind == "illegal-memory-access"
        assert "test_it.py::test_loses_it lost the CUDA context" in run.output


def test_cuda_isolate(project):
    run = project.write(UNMARKED, prelude=PRELUDE).run("--cuda-isolate", env={"PROBE": "always"})
    assert [test.kind for test in run.tests.values()] == [
        None,
        "wrong-result",
        "illegal-memory-access",
        None,
    ]


def test_cuda_leaks(project):
    source = """
        def test_leaks(): allocate(4096)
        def test_frees(): allocate(4096); allocate(-4096)
        def test_within_the_cache(): allocate(512, from_driver=False)

        @pytest.mark.ranks(2, backend="gloo")
        def test_in_a_rank(process_group): allocate(2048 * process_group.rank)
    """
    run = project.write(source, prelude=PRELUDE).run("--cuda-leaks")
    assert list(run.outcomes.values()) == ["failed", "passed", "passed", "failed"]
    assert "left 4,096 bytes" in run["test_leaks"].text and run["test_in_a_rank"].rank == 1
    assert re.search("left 512 bytes.*took no more from the driver", run.output)
    project.run().assert_all_passed()
