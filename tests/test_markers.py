import pytest
from machines import EIGHT_H100, simulate

BAD = {
    "ranks(0)": "ranks(n=0): expected a whole number from 1 to 64",
    "ranks(65)": "from 1 to 64",
    "ranks(True)": "n=True",
    "ranks()": "missing a required argument: 'n'",
    "ranks(2, bakend='gloo')": "it takes n, backend, env, rank_env, timeout, reuse",
    "ranks(2, backend='mpi')": "backend='mpi'): expected one of nccl, gloo",
    "ranks(2, backend=('gloo', 'mpi'))": "expected one of nccl, gloo",
    "ranks(2, rank_env={2: {}})": "keys are ranks, from 0 to 1",
    "ranks(2, env={'RANK': '1'})": "no RANK, which the plugin sets",
    "cuda_isolated(env={'A': 1})": "a dict from variable names to strings",
    "cuda_isolated(timeout=-1)": "a positive number of seconds",
    "cuda_isolated(reuse='yes')": "True or False",
    "gpu(memory='40 gigs')": 'expected a size such as "40GiB"',
    "gpu(capability=9)": 'a version specifier such as ">=9.0"',
    "gpu(name='(')": "a regular expression",
    "gpu(compute_mode='solo')": "one of default, exclusive-process",
    "versions(torch='2.6')": "a version specifier",
    "versions(python='>=3')": "it takes torch, cuda, nccl, driver, linux",
    "sanitize('valgrind')": "one of memcheck, racecheck, initcheck, synccheck",
    "repro('u')": "'expect'",
    "repro('u', expect='boom')": "expect='boom'): expected one of crash, hang,",
    "repro('u', expect='hang', match='[')": "a regular expression",
    "repro('u', expect='hang', fixed_in='2.13')": 'a dict such as {"torch": "2.13"}',
    "repro('u', expect='hang', cause='guess')": "one of confirmed, hypothesis, induced",
    "control(1, 2)": "it takes no arguments",
}


@pytest.fixture(scope="module")
def bad_run(new_project):
    tests = [f"@pytest.mark.{mark}\ndef test_{n}(): pass\n" for n, mark in enumerate(BAD)]
    project = new_project().write(
        "".join(tests) + "def test_good(): pass", prelude="import pytest\n"
    )
    return project.run("--strict-markers")


@pytest.mark.parametrize(("number", "mark"), list(enumerate(BAD)))
def test_a_wrong_argument_fails_that_test_alone(bad_run, number, mark):
    test = bad_run[f"test_{number}"]
    assert test.outcome == "error"
    assert test.text.startswith(f"test_it.py::test_{number}: {mark.partition('(')[0]}(")
    assert BAD[mark] in test.text
    assert bad_run["test_good"].outcome == "passed"


@pytest.mark.parametrize(
    ("expression", "selected"),
    [
        ("nccl", ["test_default", "test_both[nccl]", "test_fixture_only"]),
        ("gloo", ["test_both[gloo]"]),
        ("gpu and not nccl", ["test_device"]),
        ("not gpu and not gloo", ["test_isolated"]),
    ],
)
def test_automatic_markers_are_in_time_for_selection(project, expression, selected):
    source = """
        @pytest.mark.ranks(2)
        def test_default(): pass
        @pytest.mark.ranks(2, backend=("nccl", "gloo"))
        def test_both(process_group): pass
        def test_fixture_only(process_group): pass
        def test_device(cuda_device): pass
        @pytest.mark.cuda_isolated
        def test_isolated(): pass
    """
    run = project.write(source, prelude="import pytest\n").run("--co", "-q", "-m", expression)
    assert [line.partition("::")[2] for line in run.output.splitlines() if "::" in line] == selected


@pytest.mark.parametrize(
    "setting",
    ["cudarepro_timeout=soon", "cudarepro_fast_path=perhaps", "cudarepro_context_probe=x"],
)
def test_a_wrong_ini_value_is_a_usage_error(project, setting):
    run = project.run("-o", setting)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert setting.partition("=")[0] in run.output and "Traceback" not in run.output


def test_a_torch_without_nccl_gives_a_clear_skip(project):
    if pytest.importorskip("torch").distributed.is_nccl_available():
        pytest.skip("this torch has NCCL")
    run = project.write("def test_it(process_group): pass").run(env=simulate(project, EIGHT_H100))
    assert run["test_it"].outcome == "skipped"
    assert "needs a torch with NCCL" in run["test_it"].text


def test_a_projects_own_names_win(project):
    conftest = """
        def pytest_addoption(parser):
            parser.addoption("--gpus", type=int)

        def pytest_configure(config):
            config.addinivalue_line("markers", "gpu(kind): the project's own")

        @pytest.fixture
        def gpus(request):
            return request.config.getoption("gpus")
    """
    source = """
        @pytest.mark.gpu("any words")
        def test_own(gpus):
            assert gpus == 99

        @pytest.mark.parametrize("cuda_device", ["mine"])
        def test_parameter(cuda_device):
            assert cuda_device == "mine"

        @pytest.mark.cudarepro_gpu(2)
        def test_ours(cudarepro_gpus):
            assert len(cudarepro_gpus) == 2
    """
    project.write(conftest, "conftest.py", "import pytest\n").write(
        source, prelude="import pytest\n"
    )
    run = project.run("--gpus", "99", "--cudarepro-gpus=2", env=simulate(project, EIGHT_H100))
    run.assert_all_passed(3)
    assert "its own gpu marker; ours is cudarepro_gpu" in run.output
    assert "its own --gpus option; ours is --cudarepro-gpus" in run.output
    without = project.run("--gpus=99", env=simulate(project, []))
    assert list(without.outcomes.values()) == ["passed", "passed", "skipped"]
