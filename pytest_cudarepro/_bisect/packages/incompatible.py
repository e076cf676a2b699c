"""What is installed, but cannot be imported once an overlay has replaced what it needs.

pytest imports every plugin, and a library such as transformers imports each optional package that
it finds. Either would fail for a reason that has nothing to do with the test.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

import msgspec
from packaging.requirements import Requirement

from pytest_cudarepro._bisect.packages.distributions import (
    by_name,
    modules_of,
    name_of,
    plugins_of,
    requirements_of,
)
from pytest_cudarepro._trials.running import run_program

_IMPORT_SECONDS = 300


class Incompatible(msgspec.Struct, kw_only=True):
    """What has to be left out of the trials of one overlay."""

    plugins: list[str] = []
    """The pytest plugins to switch off."""
    distributions: list[str] = []
    """The distributions whose modules the overlay hides."""


def set_aside(folder: Path) -> Incompatible:
    """Find what does not fit the overlay in this folder, and have the overlay hide its modules.

    Only what fails to import is set aside, so a test loses nothing that it could have used.
    """
    laid_over = by_name([str(folder)])
    incompatible = Incompatible()
    hidden_modules = []
    plugins_to_check: dict[str, str] = {}
    for distribution in laid_over.values():
        plugins_to_check |= plugins_of(distribution)

    for name, distribution in by_name(sys.path).items():
        if name in laid_over:
            # pytest would load the plugins of both releases, each from the overlay's code.
            only_installed = plugins_of(distribution).keys() - plugins_to_check.keys()
            incompatible.plugins += sorted(only_installed)
            continue
        needs = [need for need in requirements_of(distribution) if name_of(need) in laid_over]
        if not needs or name == "pytest-cudarepro":
            continue
        plugins_to_check |= plugins_of(distribution)
        if all(_is_met(need, laid_over) for need in needs):
            continue
        modules = modules_of(distribution)
        if modules and not any(_can_import(module, folder) for module in modules):
            incompatible.distributions.append(name)
            hidden_modules += modules

    # This comes first, as a plugin may be importable only with those modules hidden, or without.
    if hidden_modules:
        _hide(hidden_modules, folder)
    for name, module in plugins_to_check.items():
        if not _can_import(module, folder):
            incompatible.plugins.append(name)
    return incompatible


def environ_with(folder: Path) -> dict[str, str]:
    """This process's variables, with an overlay's folder first on Python's path."""
    paths = [str(folder)]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def _hide(modules: Sequence[str], folder: Path) -> None:
    (folder / "hidden.txt").write_text("\n".join(modules), encoding="utf-8")
    shutil.copy(Path(__file__).with_name("hiding.py"), folder / "sitecustomize.py")


def _is_met(need: Requirement, laid_over: Mapping[str, metadata.Distribution]) -> bool:
    return need.specifier.contains(laid_over[name_of(need)].version, prereleases=True)


def _can_import(module: str, folder: Path) -> bool:
    command = [sys.executable, "-c", "import sys; __import__(sys.argv[1])", module]
    return run_program(command, environ_with(folder), _IMPORT_SECONDS).exit_code == 0
