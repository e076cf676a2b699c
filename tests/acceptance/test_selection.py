import re

import pytest
from machines import EIGHT_H100, simulate

from pytest_cudarepro._hardware.versions import of_torch_build
from pytest_cudarepro._plan.options import INI, SHORT_OPTIONS


def test_a_wrong_argument_fails_that_test_alone(project):
    project.write("@pytest.mark.ranks(0)\ndef test_bad(): pass\ndef test_good(): pass")
    run = project.run("--strict-markers")
    assert run.outcomes == {"test_bad": "error", "test_good": "passed"}
    assert run["test_bad"].text.startswith("test_it.py::test_bad: ranks(n=0): expected a whole")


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
    if "cuda" in of_torch_build():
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


def test_an_unregistered_marker_is_ours_and_its_error_says_how_to_take_it(project):
    source = """
        @pytest.mark.versions("3.1", "3.2")
        def test_own(): pass

        @pytest.mark.cudarepro_versions("3.1")
        def test_surely_ours(): pass
    """
    run = project.write(source, prelude="import pytest\n").run()
    assert run.outcomes == {"test_own": "error", "test_surely_ours": "error"}
    assert "register" not in run["test_surely_ours"].text
    [advised] = re.findall(r'"(markers = .*)"', run["test_own"].text)
    project.write(f"[pytest]\n{advised}", "pytest.ini")
    assert project.run().outcomes == {"test_own": "passed", "test_surely_ours": "error"}


@pytest.mark.parametrize("owner", ["conftest", "own_plugin"])
def test_a_project_may_have_an_option_of_any_of_our_names(project, owner):
    options = f"""
        import os

        ON_IMPORT = os.environ.get("WORLD_SIZE")

        def pytest_addoption(parser):
            for name in {SHORT_OPTIONS}:
                parser.addoption(name)

        def pytest_report_header():
            return f"WORLD_SIZE was {{ON_IMPORT}}"
    """
    source = f"""
        def test_own(pytestconfig):
            assert {{pytestconfig.getoption(name) for name in {SHORT_OPTIONS}}} == {{"3"}}
            assert not pytestconfig.pluginmanager.has_plugin("cudarepro-rank")

        @pytest.mark.gpu(64)
        def test_ours(): pass

        @pytest.mark.repro("u", expect="crash", hazard="it eats RAM")
        def test_hazard(): pass
    """
    project.write(options, f"{owner}.py", "").write(source, prelude="import pytest\n")
    first, *rest = (f"{name}=3" for name in SHORT_OPTIONS)
    project.write(f"[pytest]\naddopts = {' '.join(rest)}", "pytest.ini")
    loading = ["-pown_plugin"] if owner == "own_plugin" else []
    run = project.run(*loading, first, "--cudarepro-strict-hardware")
    assert run.outcomes == {"test_own": "passed", "test_ours": "failed", "test_hazard": "skipped"}
    assert "its own --share-gpus option; ours is --cudarepro-share-gpus" in run.output
    assert "WORLD_SIZE was None" in run.output
    assert not (project.folder / "3").exists()


def test_short_options_are_ours_wherever_they_are_given(project):
    """The record's file is no test's path, and an option that a later conftest adds is no clash."""
    project.write(
        "def pytest_addoption(parser): parser.addoption('--own')", "tests/conftest.py", ""
    )
    late = "def pytest_addoption(parser): parser.addoption('--cuda-leaks')"
    project.write(late, "tests/deep/conftest.py", "").write("", "tests/deep/__init__.py", "")
    project.write(
        "@pytest.mark.gpu(64)\ndef test_it(): pass", "tests/deep/test_it.py", "import pytest\n"
    )
    project.write("--strict-hardware", "arguments")
    strict = "@arguments" if pytest.version_tuple >= (8, 2) else "--strict-hardware"
    for _ in ("the record is new", "the record exists"):
        run = project.run("--repro-record", "run.json", "--own=1", strict)
        assert run.outcomes == {"test_it": "failed"}, run
    assert "test_it.py::test_it" in (project.folder / "run.json").read_text()


@pytest.mark.parametrize("owner", ["conftest", "own_plugin"])
def test_a_project_may_have_an_ini_option_of_any_of_our_names(project, owner):
    options = f"""
        def pytest_addoption(parser):
            for name in {list(INI)}:
                parser.addini(name, "the project's own", type="linelist")
    """
    source = f"""
        def test_own(pytestconfig):
            for name in {list(INI)}:
                assert pytestconfig.getini(name) == ["own words"]
    """
    project.write(options, f"{owner}.py", "").write(source, prelude="")
    project.write("\n".join(["[pytest]", *(f"{name} = own words" for name in INI)]), "pytest.ini")
    run = project.run(*(["-pown_plugin"] if owner == "own_plugin" else []))
    run.assert_all_passed(1)
    assert "its own cudarepro_timeout ini option; ours is --cudarepro-timeout" in run.output


@pytest.mark.slow
def test_the_command_line_overrides_an_ini_option(project):
    source = """
        @pytest.mark.cuda_isolated
        def test_it():
            assert {"wave", "colorsys"} <= sys.modules.keys()
            time.sleep(60)
    """
    project.write(source).write("[pytest]\ncudarepro_timeout = 600", "pytest.ini")
    run = project.run("--cudarepro-timeout=1", "--cudarepro-preload=wave colorsys")
    assert "hang (timeout after 1 s)" in run["test_it"].text
