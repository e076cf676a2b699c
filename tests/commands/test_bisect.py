import json
from importlib.util import find_spec
from pathlib import Path
from subprocess import CalledProcessError

import pytest
from harness import OTHER_PLUGINS
from wheels import install, only_from, write_wheel

SOURCE = """
def test_step():
    assert Path("fixed").exists() or os.environ.get("MY_TOKEN") != "hunter2"

def test_pair():
    assert not (os.environ.get("FUSED") == "1" and os.environ.get("MY_TOKEN"))

def test_first_run_passes():
    is_first = not Path("ran").exists()
    Path("ran").touch()
    assert is_first

def test_hangs():
    if os.environ.get("ODD_TOKEN"):
        time.sleep(600)

def test_library():
    import widgets
    assert widgets.size() == 1
"""
SCRIPT = """
export MY_TOKEN=hunter2 MASTER_ADDR=$(hostname) RANK=3
ray job submit --runtime-env-json '{"env_vars": {"FUSED": "1"}}' -- python train.py
"""


@pytest.fixture
def env(project):
    project.write(SOURCE).write(SCRIPT, "launch.sh").write("# nothing", "empty.env")
    project.write("MY_TOKEN=hunter2\nRANK=3", "token.env")
    return {
        "XDG_CACHE_HOME": project.folder / "cache",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1,
        "PYTEST_ADDOPTS": "-pxdist -pfrozen_imports",
        **only_from(project.folder / "index"),
    }


def stored(project):
    return "".join(path.read_text() for path in project.folder.glob("cache/*/searches/*"))


@pytest.mark.slow
@pytest.mark.thorough
def test_each_of_two_variables_is_shown_to_matter_and_no_secret_is_shown(project, env):
    result = project.cli("bisect", "test_it.py::test_pair", "--env=launch.sh", "--json", env=env)
    assert json.loads(result.stdout) == {
        "variables": {"MY_TOKEN": None, "FUSED": "1"},
        "change": "introduced",
        "left_out": ["MASTER_ADDR", "RANK"],
        "trials": 4,
        "confirmations": 20,
    }
    for setting in (
        "MY_TOKEN: passes",
        "FUSED: passes",
        "0 variables: passes",
        "MY_TOKEN, FUSED: fails",
    ):
        assert result.stderr.count(f"with {setting}") == 5
    assert "hunter2" not in result.stderr


def test_a_flip_that_was_chance_is_no_answer(project, env):
    result = project.cli("bisect", "test_it.py::test_first_run_passes", "--env=token.env", env=env)
    assert (result.returncode, result.stdout) == (2, "")
    assert "too unsteady for an answer: with 0 variables, it passes" in result.stderr


@pytest.mark.slow
def test_an_interrupted_search_goes_on_but_does_not_answer_from_memory(project, env):
    project.write("FUSED=1\nMY_TOKEN=hunter2", "both.env")
    project.write(
        """
        def pytest_runtest_call():
            if Path("stop").exists() and "FUSED" in os.environ and "MY_TOKEN" not in os.environ:
                Path("stop").unlink()
                import psutil
                guardian = psutil.Process().parent()
                guardian.parent().send_signal(signal.SIGINT)
                time.sleep(60)
        """,
        "conftest.py",
    )
    (project.folder / "stop").touch()
    command = "bisect", "test_it.py::test_step", "--env=both.env"
    with pytest.raises(CalledProcessError) as stopped:
        project.cli_in_a_process(*command, env=env)
    assert stopped.value.returncode == 130 and "MY_TOKEN: fails" in stopped.value.stderr
    assert stored(project) and "hunter2" not in stored(project)
    project.assert_no_process_left()

    (project.folder / "fixed").touch()
    result = project.cli(*command, env=env)
    assert "2 trials are known" in result.stderr
    assert "both ends behave alike" in result.stderr.splitlines()[-1]
    assert not result.stdout and not stored(project)


@pytest.mark.slow
def test_variables_that_do_not_reach_the_ranks_are_named(project, env):
    project.write(
        """
        @pytest.mark.ranks(1, backend="gloo", env={"OWN": "0"})
        def test_ras():
            assert os.environ["NCCL_RAS_ENABLE"] != "1"
        """
    )
    project.write("NCCL_RAS_ENABLE=1\nGLOO_SOCKET_IFNAME=lo\nOWN=1\nOTHER=1", "job.env")
    env["PYTEST_ADDOPTS"] += " -pcudarepro"
    result = project.cli("bisect", "test_it.py::test_ras", "--env=job.env", env=env)
    assert "left out: GLOO_SOCKET_IFNAME, NCCL_RAS_ENABLE, OWN\n" in result.stderr, result


@pytest.mark.slow
def test_a_hang_of_a_test_that_is_not_isolated(project, env):
    env["PYTEST_ADDOPTS"] += " -pcudarepro -ocudarepro_timeout=1"
    project.write("ODD_TOKEN=hunter2", "odd.env")
    result = project.cli("bisect", "test_it.py::test_hangs", "--env=odd.env", env=env)
    assert result.stdout == "With this variable, the test fails: hang\nODD_TOKEN=<hidden>\n"


@pytest.mark.slow
@pytest.mark.thorough
def test_the_release_is_found_past_one_that_is_broken_and_one_that_cannot_be_had(project, env):
    index = project.folder / "index"
    write_wheel(index, "cogs", "1.0", "SIZE = 1")
    for version, source, requires in [
        ("1.1", "def size(): return 2", ["torch<1", "pytest"]),
        ("1.2", "def size(): return 1", ["no-such-package"]),
        ("1.3", "def size(): return {}[0]", []),
        ("1.4", "import cogs\ndef size(): return cogs.SIZE", ["cogs", "packaging"]),
        ("1.4rc1", "def size(): return 1", []),
    ]:
        write_wheel(index, "widgets", version, source, requires)
    # A checkout that has the fix, and bears the number of a release that has not.
    project.write("def size(): return 1", "checkout/widgets.py", "")
    project.write("Name: widgets\nVersion: 1.1+gabc", "checkout/widgets.egg-info/PKG-INFO")
    env["PYTHONPATH"] = f"{project.folder / 'checkout'}:{project.environ()['PYTHONPATH']}"
    command = "bisect", "test_it.py::test_library", "--package", "Widgets", "--from=1.1", "--to=1.4"
    result = project.cli(*command, env=env)
    assert result.stdout.splitlines()[1:] == [
        "On widgets 1.4, the test passes",
        "It may have flipped earlier, as these tell nothing: 1.2, 1.3",
        "The search assumes one flip, and cannot see a release that your index does not list.",
        "It may also flip at these, which were not tried: 1.4rc1",
        'fixed_in={"widgets": "1.4"}',
    ], result
    fetched = {path.name for path in project.folder.glob("cache/*/packages/*/*/site-packages/*.py")}
    assert fetched == {"widgets.py", "cogs.py"} and not find_spec("widgets")

    project.write("def size(): return 1", "widgets.py", "")
    again = project.cli(*command, env=env)
    assert "widgets.py is imported in place of" in again.stderr and "fetching" not in again.stderr


@pytest.mark.slow
def test_a_release_whose_dependencies_do_not_fit_what_is_installed(project, env):
    """As with transformers, whose older hub lacks a plugin and breaks an optional package."""
    index, site = project.folder / "index", project.folder / "site"
    optional = "import importlib.util\nif importlib.util.find_spec('kernels'): import kernels\n"
    write_wheel(index, "widgets", "1.0", f"{optional}def size(): return 2", ["hub<2", "extra"])
    write_wheel(index, "widgets", "2.0", f"{optional}def size(): return 1", ["hub>=2"])
    write_wheel(index, "hub", "1.0", "")
    write_wheel(index, "hub", "2.0", "NEW = 1", plugin="from hub import NEW")
    write_wheel(index, "extra", "1.0", "", plugin="from pytest import long_gone")
    write_wheel(index, "kernels", "1.0", "from hub import NEW", ["hub>=2"])
    write_wheel(index, "tolerant", "1.0", "import hub", ["hub>=2"])
    for name in ("widgets-2.0", "hub-2.0", "kernels-1.0", "tolerant-1.0"):
        install(index / f"{name}-py3-none-any.whl", site)
    project.write("import builtins; builtins.CUSTOMIZED = 1", "site/sitecustomize.py", "")
    project.write("import tolerant; assert CUSTOMIZED", "conftest.py")
    env["PYTHONPATH"] = f"{site}:{project.environ()['PYTHONPATH']}"
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = None
    others = (*OTHER_PLUGINS, "cudarepro", "hypothesispytest")
    env["PYTEST_ADDOPTS"] = " ".join(["-pfrozen_imports", *(f"-pno:{name}" for name in others)])
    command = "bisect", "test_it.py::test_library", "--package=widgets", "--from=1", "--to=2"
    result = project.cli_in_a_process(*command, "--json", env=env)
    assert "1.0: kernels, the pytest plugin hub, the pytest plugin extra\n" in result.stderr
    found = json.loads(result.stdout)
    assert (found["before"], found["after"], found["change"]) == ("1.0", "2.0", "fixed")


@pytest.mark.slow
def test_a_trial_that_cannot_start_names_the_module_and_keeps_the_output(project, env):
    env["PYTEST_ADDOPTS"] = "-pxdist -pno_such_plugin"
    error = project.cli("bisect", "test_it.py::test_step", "--env=token.env", env=env).stderr
    assert "No module named 'no_such_plugin'" in error
    assert "Error importing plugin" in Path(error.split()[-1]).read_text()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("test_it.py --env launch.sh", "selects 5 tests; give one"),
        ("test_it.py::test_none --env launch.sh", "selects no test"),
        ("test_it.py::test_hangs --env launch.sh", "what was left out: MASTER_ADDR, RANK"),
        ("test_it.py::test_step --env index", "not one that `cudarepro capture` has written"),
        ("test_it.py::test_step --env empty.env", "empty.env has no variables"),
        ("test_it.py::test_step --env absent.sh", "absent.sh: No such file"),
        ("test_it.py::test_step --package cogs --from 2 --to 1", "must be an earlier release"),
        ("test_it.py::test_step --package cogs --from 1", "needs the two ends"),
        pytest.param(
            "test_it.py::test_step --package cogs --from 1 --to 3",
            "no release 3; the nearest are 1.0",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "test_it.py::test_step --package gears --from 1 --to 3",
            "index has no gears",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_bad_input(project, env, args, message):
    write_wheel(project.folder / "index", "cogs", "1.0", "")
    result = project.cli("bisect", *args.split(), env=env)
    assert result.returncode == 2 and message in result.stderr.splitlines()[-1], result
