"""The versions on which a script was exported."""

from __future__ import annotations

import importlib.metadata
import platform
import sys
from collections.abc import Iterable, Mapping
from functools import cache

import torch
from packaging.utils import canonicalize_name

from pytest_cudarepro._hardware.versions import of_distribution


def libraries(named: Iterable[str], imported: Iterable[str]) -> dict[str, str]:
    """The version of each installed distribution that a test's markers name, or that it imports."""
    names = list(named)
    for package in sorted(set(imported) - {"torch", *sys.stdlib_module_names}):
        names += _distributions_of_packages().get(package, [])
    versions = {}
    for name in names:
        if version := of_distribution(name):
            versions[str(canonicalize_name(name))] = version
    return versions


def in_words(libraries: Mapping[str, str]) -> str:
    """Such as `Python 3.12.1, torch 2.9.0, numpy 2.1.0`."""
    versions = {"Python": platform.python_version(), "torch": torch.__version__, **libraries}
    return ", ".join(f"{name} {version}" for name, version in versions.items())


@cache
def _distributions_of_packages() -> Mapping[str, list[str]]:
    """The distributions of each package. This reads every one's list of files, which is slow."""
    return importlib.metadata.packages_distributions()
