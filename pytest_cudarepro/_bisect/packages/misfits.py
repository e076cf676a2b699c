"""What is installed, but cannot be imported once an overlay has replaced what it needs.

pytest imports every plugin, and a library such as transformers imports each optional package that
it finds. Either would fail for a reason that has nothing to do with the test.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

_IMPORT_SECONDS = 300


class Misfits(msgspec.Struct):
    plugins: list[str] = []
    """The pytest plugins to switch off."""
    distributions: list[str] = []
    """Those that are hidden."""


def set_aside(folder: Path) -> Misfits:
    """Only what fails to import is set aside, so a test loses nothing that it could have used."""
    laid_over = _by_name([str(folder)])
    misfits, hidden = Misfits(), []
    plugins: dict[str, str] = {}
    for distribution in laid_over.values():
        plugins |= _plugins_of(distribution)
    for name, distribution in _by_name(sys.path).items():
        if name in laid_over:
            # pytest would load the plugins of both releases, each from the overlay's code.
            misfits.plugins += sorted(_plugins_of(distribution).keys() - plugins.keys())
            continue
        needs = [need for need in requirements_of(distribution) if name_of(need) in laid_over]
        if not needs or name == "pytest-cudarepro":
            continue
        plugins |= _plugins_of(distribution)
        modules = (
            [] if all(_is_met(need, laid_over) for need in needs) else modules_of(distribution)
        )
        if modules and not any(_imports(module, folder) for module in modules):
            misfits.distributions.append(name)
            hidden += modules
    if hidden:
        (folder / "hidden.txt").write_text("\n".join(hidden), encoding="utf-8")
        shutil.copy(Path(__file__).with_name("hiding.py"), folder / "sitecustomize.py")
    misfits.plugins += [name for name, module in plugins.items() if not _imports(module, folder)]
    return misfits


def requirements_of(distribution: metadata.Distribution) -> Iterator[Requirement]:
    """Those that hold here with no extra, without their markers."""
    for text in distribution.requires or ():
        with suppress(InvalidRequirement):
            requirement = Requirement(text)
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                requirement.marker = None
                yield requirement


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def modules_of(distribution: metadata.Distribution) -> list[str]:
    """Its modules at the top level. A namespace is none of them, as others share it."""
    modules = []
    for file in distribution.files or ():
        name = file.parts[0].removesuffix(".py")
        is_top = file.parts[1:] == ("__init__.py",) or file.parts == (f"{name}.py",)
        if is_top and name.isidentifier() and name not in ("test", "tests", "conftest"):
            modules.append(name)
    return modules


def path_with(folder: Path) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def _by_name(paths: list[str]) -> dict[str, metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions(path=paths):
        if distribution.name:
            found.setdefault(canonicalize_name(distribution.name), distribution)
    return found


def _plugins_of(distribution: metadata.Distribution) -> dict[str, str]:
    return {
        entry.name: entry.module for entry in distribution.entry_points.select(group="pytest11")
    }


def _is_met(need: Requirement, laid_over: Mapping[str, metadata.Distribution]) -> bool:
    return need.specifier.contains(laid_over[name_of(need)].version, prereleases=True)


def _imports(module: str, folder: Path) -> bool:
    try:
        result = subprocess.run(
            [sys.executable, "-c", "import sys; __import__(sys.argv[1])", module],
            env={**os.environ, "PYTHONPATH": path_with(folder)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_IMPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False
    return result.returncode == 0
