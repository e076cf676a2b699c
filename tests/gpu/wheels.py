"""Gather the wheels that an offline GPU machine may lack, for run.py to use there.

Run this where there is a network. The folder must then travel with the checkout.
"""

import argparse
import ast
import json
import platform
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / ".wheels"
FOR_REPROS = ["liger-kernel==0.8.3"]
"""Small libraries that only repros call. They need no more than torch and Triton."""


class MissingPackage(Exception):
    pass


def requirements() -> list[str]:
    # Python 3.10 has no tomllib.
    listed = re.search(r"(?ms)^dependencies = (\[.*?^\])", (ROOT / "pyproject.toml").read_text())
    return ast.literal_eval(listed[1])


def requirements_but_torch() -> list[str]:
    return [each for each in requirements() if name_of(each) != "torch"]


def name_of(requirement: str) -> str:
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def gather(folder: Path, python: str, processor: str) -> None:
    glibcs = ["2014", *(f"_2_{minor}" for minor in range(17, 29))]
    download = [
        *(sys.executable, "-m", "pip", "download", "--quiet", f"--dest={folder}"),
        *("--only-binary=:all:", f"--python-version={python}"),
        *(f"--platform=manylinux{glibc}_{processor}" for glibc in glibcs),
    ]
    # pip judges markers by the Python that runs it, and so would leave out what 3.10 needs.
    backports = ["exceptiongroup", "tomli"] * (python == "3.10")
    subprocess.run([*download, "pip", *backports, *requirements_but_torch()], check=True)
    subprocess.run([*download, "--no-deps", *FOR_REPROS], check=True)


def provide(folder: Path, site: Path) -> None:
    """Unpack into `site` what this Python lacks, or has in too old a version."""
    pips = sorted(folder.glob("pip-*.whl"))
    if pips:
        install = [sys.executable, pips[-1] / "pip", "--isolated", "install", "--quiet"]
        install += ["--no-index", f"--find-links={folder}", "--root-user-action=ignore"]
        plan = _pip([*install, "--dry-run", "--report=-", *requirements_but_torch()])
        lacking = [each["download_info"]["url"] for each in json.loads(plan)["install"]]
        if lacking := lacking + _not_installed(FOR_REPROS, site):
            _pip([*install, "--no-deps", f"--target={site}", *lacking])
    if missing := _not_installed(requirements(), site):
        raise MissingPackage(f"this Python lacks {', '.join(missing)}. {_remedy()}")


def _pip(command: list[str | Path]) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise MissingPackage(f"the wheels do not suffice:\n{result.stderr}{_remedy()}")
    return result.stdout


def _not_installed(wanted: list[str], site: Path) -> list[str]:
    names = (each.metadata["Name"] for each in distributions(path=[str(site), *sys.path]))
    installed = set(map(name_of, filter(None, names)))
    return [each for each in wanted if name_of(each) not in installed]


def _this_python() -> str:
    return "{}.{}".format(*sys.version_info)


def _remedy() -> str:
    return (
        "Where there is a network, this gathers all but torch: python tests/gpu/wheels.py"
        f" --python={_this_python()} --processor={platform.machine()}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=_this_python(), help="the GPU machine's, such as 3.12")
    parser.add_argument("--processor", default="x86_64", choices=["x86_64", "aarch64"])
    parser.add_argument("--wheels", type=Path, default=FOLDER, metavar="DIR")
    options = parser.parse_args()
    try:
        gather(options.wheels, options.python, options.processor)
    except subprocess.CalledProcessError:
        sys.exit("pip could not gather the wheels; its output says why")
    print(f"the wheels are in {options.wheels}")
