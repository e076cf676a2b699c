"""The package as users get it: from a wheel or a git address, away from the checkout."""

import json
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import ROOT, torch_is
from logs import traceback
from machines import EIGHT_H100, simulate

pytestmark = pytest.mark.skipif(
    not (find_spec("hatchling") and find_spec("pip")), reason="needs hatchling and pip"
)
OFFLINE = ("-q", "--no-deps", "--no-index", "--no-build-isolation")


def check(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def as_wheel(folder):
    check(sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", folder, ROOT)
    [wheel] = folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    at_the_top = {name.partition("/")[0].partition("-")[0] for name in names}
    assert at_the_top == {"pytest_cudarepro", "pytest_cudarepro.pth"}
    assert "pytest_cudarepro/py.typed" in names and not [
        name for name in names if "__pycache__" in name
    ]
    templates = ROOT.glob("pytest_cudarepro/*/templates/*.*")
    assert {str(path.relative_to(ROOT)) for path in templates} < set(names)
    return wheel


def as_git_address(folder):
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        check(
            "git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command, cwd=folder
        )
    return f"git+file://{folder}"


def install(package, folder):
    """Into a new environment in this folder. Returns that environment's folder of packages."""
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    # The dependencies come from this environment, after the new one's own packages.
    [packages] = folder.glob("venv/lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    check(
        python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", package(folder / "source")
    )
    return packages


@pytest.mark.slow
@pytest.mark.thorough
def test_a_git_address_installs_the_same_files_as_a_wheel(tmp_path_factory):
    def files_of(package):
        packages = install(package, tmp_path_factory.mktemp("installed"))
        paths = packages.glob("pytest_cudarepro/**/*.*")
        [entry_points] = packages.glob("pytest_cudarepro-*.dist-info/entry_points.txt")
        return {
            path.relative_to(packages): path.read_bytes()
            for path in [*paths, entry_points]
            if path.is_file() and path.suffix != ".pyc"
        }

    assert files_of(as_git_address) == files_of(as_wheel)


@pytest.mark.slow
def test_installed(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    packages = install(as_wheel, folder)
    python, cudarepro = folder / "venv/bin/python", folder / "venv/bin/cudarepro"
    env = project.environ(PYTHONPATH=None, PYTEST_PLUGINS=None, PYTEST_ADDOPTS="-pno:randomly")
    here = {"cwd": project.folder, "env": env}
    location = check(python, "-c", "import pytest_cudarepro as p; print(p.__file__)", **here)
    assert Path(location.strip()).is_relative_to(packages)
    assert "1 reproduced" in check(
        python, "-m", "pytest", "--pyargs", "pytest_cudarepro.repros", "-k", "30723", **here
    )
    sweep = ("pytest_cudarepro.sweeps.collectives", "-mgloo", "-kplain_broadcast_on_2")
    sweep += ("-ppytest_cudarepro.sweeps.depth", "--hypothesis-profile=sample")
    assert not torch_is(">=2.13") or "1 passed" in check(
        python, "-m", "pytest", "--pyargs", *sweep, **here
    )
    [metadata] = packages.glob("pytest_cudarepro-*.dist-info")
    assert check(cudarepro, "--version", **here) == f"cudarepro {metadata.stem.partition('-')[2]}\n"
    assert "Versions" in check(cudarepro, "doctor", **here)
    assert (
        sum(bool(bug["runs"]) for bug in json.loads(check(cudarepro, "list", "--json", **here)))
        >= 15
    )
    assert "verl#1049" in check(
        cudarepro,
        "triage",
        input=traceback(
            "RuntimeError: CUDA-capable devices are busy or unavailable",
            ("a.py", 1, "mem_get_info"),
        ),
        **here,
    )
    project.write(
        "@pytest.mark.ranks(2, backend='gloo')\ndef test_it(process_group): dist.barrier()"
    )
    check(cudarepro, "export", "test_it.py::test_it", "-o", "script.py", **here)
    assert check(python, "script.py", **here).endswith("passed\n")
    assert (
        check(cudarepro, "new", "https://github.com/a/b/pull/3", **here)
        == "repros/b/test_3_bug.py\n"
    )


@pytest.mark.slow
def test_a_bare_checkout_needs_no_installing(project):
    # With autoloading off, only the checkout's conftest.py can bring the plugin in.
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": None}
    run = project.run(ROOT / "repros/pytorch/test_30723_gloo_is_completed.py", env=env)
    assert (run.status, run["test_polling"].verdict) == (0, "reproduced"), run


@pytest.mark.parametrize("options", [[], ["-pxdist", "-n2"]], ids=["alone", "xdist"])
def test_a_bare_checkout_knows_the_short_options(project, options):
    shutil.copy(ROOT / "conftest.py", project.folder)
    project.write(
        "def test_it(): assert os.environ['CUDA_VISIBLE_DEVICES'] == '3'", prelude="import os\n"
    )
    env = simulate(project, EIGHT_H100, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_PLUGINS=None)
    project.run("--gpus=3,", *options, env=env).assert_all_passed()
