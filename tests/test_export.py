import subprocess
import sys

import pytest
from harness import ROOT, beside, torch_is

from pytest_cudarepro._catalogue import records, source

# The script's folder comes first on its path, so these stand in the way of the real ones.
FORBIDDEN = ("pytest_cudarepro", "pytest", "hypothesis")
SOURCE = '''
"""A "quoted" \\\\ docstring."""
import numpy
from hypothesis import example, given, strategies as st
from pytest_cudarepro.strategies import sizes, tensor_specs

pytestmark = pytest.mark.ranks(2, backend="gloo", env={"SHARED": "a"}, rank_env={1: {"SHARED": None}})
SETTINGS = {}
SETTINGS["limit"] = 4096

def unused():
    return numpy.ones(1)

def double(value):
    return 2 * value

@pytest.fixture
def mine():
    return 1

@pytest.mark.parametrize("values", [(torch.half, dist.ReduceOp.MAX, double, [float("inf")])], ids=["all"])
def test_passes(process_group, shared_tmp_path, tmp_path, launch_blocking, values):
    dtype, op, function, [infinity] = values
    total = torch.tensor([function(process_group.rank)], dtype=dtype)
    dist.all_reduce(total, op)
    assert total == 2 < infinity and shared_tmp_path.is_dir() and tmp_path.is_dir()
    assert os.environ.get("SHARED") == ["a", None][process_group.rank]
    assert os.environ["CUDA_LAUNCH_BLOCKING"] == "1"

def test_variables(process_group):
    assert os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"] == "2"
    assert os.environ["MASTER_ADDR"] == "127.0.0.1" and int(os.environ["MASTER_PORT"])

def test_own_group():
    dist.init_process_group("gloo")
    dist.barrier()

@given(spec=tensor_specs(max_bytes=64))
def test_spec(spec):
    assert spec.build().shape == spec.shape

@given(n=sizes(1, 5000))
def test_shrunk(n):
    assert n <= SETTINGS["limit"]

@pytest.mark.ranks(2, backend="gloo", timeout=1)
def test_hangs(process_group):
    time.sleep(600 * process_group.rank)

@pytest.mark.timeout(2)
def test_hangs_past_a_limit_of_pytest_timeout(process_group):
    time.sleep(600)

def test_exits_early(process_group):
    if process_group.rank == 1:
        os._exit(0)

@pytest.mark.gpu(64)
@given(n=sizes(7, 99))
def test_cannot_run_here(cuda_device, n):
    torch.ones(n, device=cuda_device)

def test_fixture(mine): pass
@pytest.mark.usefixtures("undefined")
def test_undefined(): pass
def test_numpy(): unused()
def test_raises():
    with pytest.raises(KeyError): {}[0]

@pytest.mark.parametrize("value", [object(), 1], ids=["object", "one"])
def test_value(value): pass

class TestClass:
    def test_method(self): pass
'''


def export_and_run(project, nodeid):
    result = project.cli("export", nodeid, "-o", "script/exported.py")
    assert result.returncode == 0, result.stderr
    process = subprocess.run(
        [sys.executable, "script/exported.py"],
        cwd=project.folder,
        env=project.environ(),
        capture_output=True,
        text=True,
    )
    project.assert_no_process_left()
    return process.returncode, process.stderr, (project.folder / "script/exported.py").read_text()


@pytest.fixture
def project(project):
    for name in FORBIDDEN:
        project.write("raise ImportError", f"script/{name}.py", "")
    return project.write(SOURCE)


@pytest.mark.parametrize(
    ("name", "status", "text"),
    [
        ("test_passes[all]", 0, "torch.distributed.ReduceOp.MAX"),
        ("test_own_group", 0, "127.0.0.1"),
        ("test_variables", 0, "127.0.0.1"),
        ("test_spec", 0, "class TensorSpec"),
        ("test_shrunk", 1, "test_shrunk(n=4097)"),
        ("test_hangs", 1, "Timeout (0:00:01)"),
        ("test_exits_early", 1, "exit codes of the ranks"),
    ],
)
def test_the_script_exits_as_the_test_does(project, name, status, text):
    exit_code, errors, script = export_and_run(project, f"test_it.py::{name}")
    assert exit_code == status and text in script + errors, errors
    assert "unused" not in script and "numpy" not in script


@beside("pytest_timeout")
def test_the_script_keeps_pytest_timeouts_limit(project):
    nodeid = "test_it.py::test_hangs_past_a_limit_of_pytest_timeout"
    assert project.cli("export", nodeid, "-o", "out.py").returncode == 0
    assert "dump_traceback_later(2, " in (project.folder / "out.py").read_text()


def test_a_test_that_cannot_run_here_is_exported_with_its_simplest_example(project):
    assert project.cli("export", "test_it.py::test_cannot_run_here", "-o", "out.py").returncode == 0
    assert (
        "test_cannot_run_here(cuda_device=device, n=7)" in (project.folder / "out.py").read_text()
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test_fixture", "the fixture mine"),
        ("test_undefined", "the fixture undefined"),
        ("test_numpy", "it uses numpy"),
        ("test_raises", "it uses pytest"),
        ("test_value[object]", "value=<object object"),
        ("test_value", "give one of: test_it.py::test_value["),
        ("TestClass::test_method", "not a plain function"),
        ("test_unknown", "there is no such test"),
    ],
)
def test_what_cannot_be_exported_is_named(project, name, message):
    result = project.cli("export", f"test_it.py::{name}", "-o", "out.py")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and message in result.stderr
    assert not (project.folder / "out.py").exists()


def test_only_an_earlier_export_is_overwritten(project):
    assert project.cli("export", "test_it.py::test_own_group", "-o", "test_it.py").returncode == 2


CPU_TESTS = [
    f"{file.path.relative_to(ROOT)}::{name}"
    for file in source.read_folder(ROOT / "repros")[0]
    for name, plan in file.tests.items()
    if plan.gpu is None
]


@pytest.mark.slow
@pytest.mark.skipif(not torch_is("==2.13.*"), reason="compares with the record of torch 2.13")
@pytest.mark.parametrize("nodeid", CPU_TESTS)
def test_every_cpu_repro_and_control(project, nodeid):
    record = records.read(ROOT / "repros/records/cpu-torch-2.13.json")
    [test] = [test for test in record.tests if test.id == nodeid]
    assert test.outcome in ("passed", "xfailed")
    exit_code, errors, _ = export_and_run(project, ROOT / nodeid)
    assert exit_code == (test.outcome == "xfailed"), errors
    assert "NameError" not in errors and "ImportError" not in errors
