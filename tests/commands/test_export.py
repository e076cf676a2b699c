"""Exports that run pytest, and then the script. What needs neither is tested in tests/export.

Each rank of a script imports torch anew, so a test here has two only if it needs a peer.
"""

import os
import random
import shutil
import subprocess
import sys

import pytest
from harness import ROOT, beside, thorough

from pytest_cudarepro._catalogue import source
from pytest_cudarepro._hardware.versions import of_distribution

# The script's folder comes first on its path, so these stand in the way of the real ones.
FORBIDDEN = ("pytest_cudarepro", "pytest", "hypothesis")
SOURCE = '''
"""A "quoted" \\\\ docstring."""
import numpy, trainlib
from hypothesis import given, settings
from pytest_cudarepro.strategies import placements, sizes, tensor_specs

pytestmark = pytest.mark.ranks(2, backend="gloo", env={"SHARED": "a"}, rank_env={1: {"SHARED": None}})
SETTINGS = {}
SETTINGS["limit"] = 3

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
    assert os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"] == "2"
    assert os.environ["LOCAL_RANK"] == str(process_group.rank)
    assert os.environ["MASTER_ADDR"] == "127.0.0.1" and int(os.environ["MASTER_PORT"])

@settings(max_examples=2)
@given(spec=tensor_specs(max_bytes=64))
def test_own_group(spec):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    dist.barrier()
    assert spec.build().shape == spec.shape

@pytest.mark.versions(torch=">=2.5")
@given(spec=tensor_specs(shape=[2], dtype=torch.float32, signed=True), where=placements(1))
def test_placed(process_group, spec, where):
    from torch.distributed.device_mesh import init_device_mesh
    local = spec.distribute(init_device_mesh("cpu", (2,)), where).to_local()
    assert len(local) == 1 or local.tolist() == [-1, 2]

@pytest.mark.ranks(1, backend="gloo")
@given(n=sizes(1, 9))
def test_shrunk(n):
    assert n <= SETTINGS["limit"]

@pytest.mark.ranks(2, backend="gloo", timeout=1)
def test_hangs(process_group):
    time.sleep(600 * process_group.rank)

@pytest.mark.gpu(64)
@pytest.mark.timeout(2)
def test_with_a_limit_of_pytest_timeout(process_group): pass

@pytest.mark.ranks(1, backend="gloo")
def test_aborts_at_the_end(process_group):
    import atexit
    atexit.register(os.abort)

def test_exits_early(process_group):
    if process_group.rank == 1:
        os._exit(0)

@pytest.mark.gpu(64)
@given(n=sizes(7, 99))
def test_cannot_run_here(cuda_device, n):
    torch.ones(n, device=cuda_device)

@pytest.fixture(params=[3])
def rank(request, process_group, mine, shared):
    yield request.param + mine + shared
    Path("torn-down").touch()

@pytest.fixture
def needy(request): return request.node

def test_needy(needy): pass
@pytest.mark.usefixtures("undefined")
def test_undefined(): pass

@pytest.mark.ranks(1, backend="gloo")
def test_only_under_pytest():
    assert "PYTEST_CURRENT_TEST" in os.environ
    {}[0]

@pytest.mark.ranks(1, backend="gloo")
def test_did_not_raise():
    with pytest.raises(KeyError): pass

@pytest.mark.parametrize("value", [object(), 1], ids=["object", "one"])
def test_value(value): pass

@pytest.mark.ranks(1, backend="gloo")
class TestClass:
    def setup_method(self):
        self.start = self.first

    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def early(cls):
        cls.first = 1

    @pytest.fixture(autouse=True)
    def more(self, rank):
        self.start += rank

    @pytest.mark.parametrize("step", [1])
    @torch.no_grad()
    def test_method(self, step):
        assert not torch.is_grad_enabled()
        assert self.start == trainlib.SIX + step
        with pytest.raises(KeyError, match="absent") as caught:
            {}["absent"]
        assert caught.value.args == ("absent",)

    def test_other(self): unused()
'''


NO_COLLECTOR = """
    import atexit, gc
    gc.disable()
    atexit.register(gc.freeze)
"""
"""It spares each process the search for garbage among torch's objects, on import and at exit."""


def environ(project, *options):
    path = os.pathsep.join([str(project.folder / "site"), project.environ()["PYTHONPATH"]])
    return {"PYTHONPATH": path, "PYTEST_ADDOPTS": " ".join(["-pno:randomly", *options])}


def export(project, nodeid, *options, to="script/exported.py"):
    """What the command says of its own run of the script, and the script."""
    result = project.cli("export", nodeid, "-o", to, env=environ(project, *options))
    assert result.returncode == 0, result.stderr
    return result.stderr, (project.folder / to).read_text()


@pytest.fixture
def project(project):
    for name in FORBIDDEN:
        project.write("raise ImportError", f"script/{name}.py", "")
    project.write("SIX = 6", "trainlib.py", "").write(NO_COLLECTOR, "site/sitecustomize.py", "")
    return project.write(SOURCE).write("@pytest.fixture\ndef shared(): return 2", "conftest.py")


def slow(*row):
    return pytest.param(*row, marks=pytest.mark.slow, id=row[0])


@pytest.mark.parametrize(
    ("name", "does", "text"),
    [
        ("TestClass::test_method[3-1]", "passes", "import trainlib"),
        slow("test_shrunk", "fails (AssertionError)", "test_shrunk(n=4)"),
        thorough(
            "test_placed",
            "fails (AssertionError)",
            "where=(torch.distributed.tensor.",
            id="test_placed",
        ),
        slow("test_passes[all]", "passes", "torch.distributed.ReduceOp.MAX"),
        thorough(
            "test_own_group", "passes", "test_own_group(spec=TensorSpec(", id="test_own_group"
        ),
        slow("test_hangs", "fails (Timeout (0:00:01)", "dump_traceback_later(1, exit=True)"),
        thorough(
            "test_aborts_at_the_end",
            "fails",
            "atexit.register(os.abort)",
            id="test_aborts_at_the_end",
        ),
        thorough(
            "test_exits_early",
            "fails (a rank has ended early)",
            "os._exit(0)",
            id="test_exits_early",
        ),
        thorough(
            "test_did_not_raise",
            "fails (AssertionError: did not raise",
            "class raises",
            id="test_did_not_raise",
        ),
    ],
)
def test_the_script_exits_as_the_test_does(project, name, does, text):
    said, script = export(project, f"test_it.py::{name}")
    assert said.startswith(f"the script {does}") and said.endswith(", as the test does\n")
    assert text in script and "unused" not in script and "numpy" not in script
    assert str(project.folder) not in script
    assert f"The test {'passed' if does == 'passes' else 'failed'} on Python 3." in script


@pytest.mark.slow
def test_the_script_names_the_versions_that_it_was_exported_on_and_runs_on(project):
    source = """
        @pytest.mark.versions(pluggy=">=1")
        @pytest.mark.gpu(64)
        def test_it():
            import xdist.scheduler, trainlib
    """
    assert project.write(source).cli("export", "test_it.py", "-oout.py").returncode == 0
    names = ("torch", "pluggy", "pytest-xdist")
    torch, *others = (f"{name} {of_distribution(name)}" for name in names)
    script = " ".join((project.folder / "out.py").read_text().split())
    assert "The test was not run" in script and torch in script and ", ".join(others) in script
    printed = subprocess.run(
        [sys.executable, project.folder / "out.py"],
        env=project.environ(**environ(project)),
        capture_output=True,
        text=True,
    )
    first_line = printed.stderr.partition("\n")[0]
    assert torch in first_line and first_line.endswith(", ".join(others))


@pytest.mark.slow
def test_an_outcome_that_differs_is_told(project):
    said, _ = export(project, "test_it.py::test_only_under_pytest")
    assert "outcomes differ: the script fails (AssertionError), but the test fails in" in said


@pytest.mark.slow
@beside("pytest_timeout")
@pytest.mark.thorough
def test_the_script_keeps_pytest_timeouts_limit(project):
    nodeid = "test_it.py::test_with_a_limit_of_pytest_timeout"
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
        ("test_needy", "the fixture needy, which needs pytest"),
        ("test_undefined", "the fixture undefined"),
        ("test_value[object]", "value=<object object"),
        ("test_value", "give one of: test_it.py::test_value["),
        ("test_unknown", "there is no such test"),
    ],
)
def test_what_cannot_be_exported_is_named(project, name, message):
    result = project.cli("export", f"test_it.py::{name}", "-o", "out.py")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and message in result.stderr
    assert not (project.folder / "out.py").exists()


XUNIT = """
    import unittest
    from shared_hooks import note, teardown_function

    def setUpModule(): note("setUpModule")
    def teardown_module(module): note("teardown_module", module.note is note)
    def setup_function(function): note("setup_function", function.__name__)

    @pytest.fixture(autouse=True, scope="session")
    def first(): note("session")

    @pytest.fixture(autouse=True, scope="module")
    def second(): note("module")

    @pytest.fixture(autouse=True)
    def last():
        note("function")
        yield
        note("function ends")

    def test_function(): note("test")

    class TestClass:
        def setup_class(cls): note("setup_class", cls.__name__)
        def teardown_method(self, method): note("teardown_method", method.__name__)
        @pytest.fixture(autouse=True)
        def setup_method(self): note("a fixture")
        def test_method(self): note("test")

    class TestOfUnittest(unittest.TestCase):
        @classmethod
        def setUpClass(cls): cls.addClassCleanup(note, "class cleanup")
        @classmethod
        def tearDownClass(cls): note("tearDownClass")
        def setup_method(self, method): note("setup_method")
        def setUp(self): note("setUp")
        def test_method(self): note("test")
"""
SHARED_HOOKS = """
    def note(*words):
        with open("script.calls" if sys.argv[0].endswith("out.py") else "test.calls", "a") as file:
            print(*words, file=file)

    def teardown_function(): note("teardown_function")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [thorough("test_function"), "TestClass", thorough("TestOfUnittest")]
)
def test_the_script_sets_up_and_tears_down_in_pytests_order(project, name):
    project.write(XUNIT).write(SHARED_HOOKS, "shared_hooks.py")
    said, _ = export(project, f"test_it.py::{name}", to="out.py")
    assert said == "the script passes, as the test does\n"
    assert project.lines("script.calls") == project.lines("test.calls")
    assert {"setUpModule", "test", "teardown_module True"} < set(project.lines("script.calls"))


HARNESSES = """
    from torch.testing._internal import common_distributed, common_utils

    class TestSpawned(common_distributed.MultiProcessTestCase):
        def setUp(self):
            super().setUp()
            self._spawn_processes()

        def test_it(self): Path("ran").touch()

    class TestThreads(common_distributed.MultiThreadedTestCase):
        world_size = 2

        def setUp(self):
            super().setUp()
            self._spawn_threads()

        @common_utils.parametrize("limit", [1])
        def test_it(self, limit): self.assertLess(self.rank, limit)

    common_utils.instantiate_parametrized_tests(TestThreads)
"""


@pytest.mark.slow
def test_a_test_whose_harness_starts_processes_is_refused(project):
    result = project.write(HARNESSES).cli("export", "test_it.py::TestSpawned", "-oout.py")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "it is written for MultiProcessTestCase" in result.stderr
    assert not {"out.py", "ran"} & {path.name for path in project.folder.iterdir()}


@pytest.mark.slow
@pytest.mark.thorough
def test_a_generated_method_of_another_harness_is_exported(project):
    said, _ = export(project.write(HARNESSES), "test_it.py::TestThreads", to="out.py")
    assert "1 not less than 1), as the test does" in said


def test_only_an_earlier_export_is_overwritten(project):
    project.write("@pytest.mark.gpu(64)\ndef test_cannot_run_here(): pass")

    def export_to(name):
        return project.cli("export", "test_it.py::test_cannot_run_here", "-o", name)

    assert export_to("out.py").returncode == 0
    script = (project.folder / "out.py").read_bytes()
    edited = script.replace(b"pass\n", b"assert False\n", 1).replace(b"\n", b"\r\n")
    assert b"assert False" in edited
    (project.folder / "out.py").write_bytes(b"\xef\xbb\xbf" + edited)
    assert export_to("out.py").returncode == 0
    assert (project.folder / "out.py").read_bytes() == script

    (project.folder / "report.md").write_bytes(b"My report has this script:\n" + script)
    (project.folder / "quotes.py").write_bytes(b'"""Mine."""\n' + script)
    for name in ("test_it.py", "report.md", "quotes.py"):
        before = (project.folder / name).read_bytes()
        refusal = export_to(name)
        assert refusal.returncode == 2 and "is not an exported script" in refusal.stderr
        assert (project.folder / name).read_bytes() == before


CPU_REPROS = [
    f"{file.path.relative_to(ROOT)}::{name}"
    for file in source.read_folder(ROOT / "repros")[0]
    for name, plan in file.tests.items()
    if plan.bug and not plan.gpu and all(map(of_distribution, plan.libraries))
    if "job" not in plan.fixtures  # Those cannot be exported.
]


def pytest_generate_tests(metafunc):
    if "cpu_repro" in metafunc.fixturenames:
        option = metafunc.config.option
        shuffled = random.Random(option.storm_seed).sample(CPU_REPROS, len(CPU_REPROS))
        metafunc.parametrize("cpu_repro", shuffled[: option.exports])


@pytest.mark.slow
def test_a_repro_of_the_catalogue(project, cpu_repro):
    if "/pytorch/" not in cpu_repro:  # some libraries import these
        shutil.rmtree(project.folder / "script")
        (project.folder / "script").mkdir()
    # Any failing example will do, and shrinking it takes most of the time.
    said, _ = export(project, ROOT / cpu_repro, "-ocudarepro_shrink_timeout=0.01")
    assert said.endswith(", as the test does\n")
