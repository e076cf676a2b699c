"""The versions on which a script was exported, and the code that prints those on which it runs."""

from __future__ import annotations

import importlib.metadata
import platform
import sys
from collections.abc import Iterable, Mapping
from functools import cache

import torch
from packaging.utils import canonicalize_name

from pytest_cudarepro._hardware.versions import of_distribution

# They go to standard error, so that standard output has only what the test prints.
_PRINTING = """\
def print_versions():
    found = [f"Python {sys.version.split()[0]}", f"torch {torch.__version__}"]
%s    print("running on", ", ".join(found), file=sys.stderr)"""
_OF_LIBRARIES = """\
    for name in %r:
        found += [f"{name} {each.version}" for each in importlib.metadata.distributions(name=name)]
"""


def libraries(named: Iterable[str], imported: Iterable[str]) -> dict[str, str]:
    """The version of each installed distribution that a test's markers name, or that it imports."""
    names = list(named)
    for package in sorted(set(imported) - {"torch", *sys.stdlib_module_names}):
        names += _distributions_of_packages().get(package, [])
    versions = {str(canonicalize_name(name)): of_distribution(name) for name in names}
    return {name: version for name, version in versions.items() if version}


def in_words(libraries: Mapping[str, str]) -> str:
    versions = {"Python": platform.python_version(), "torch": torch.__version__, **libraries}
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def printing(libraries: Mapping[str, str]) -> str:
    """The script's `print_versions`."""
    return _PRINTING % (_OF_LIBRARIES % list(libraries) if libraries else "")


@cache
def _distributions_of_packages() -> Mapping[str, list[str]]:
    """It reads the list of files of every distribution, which is slow."""
    return importlib.metadata.packages_distributions()
