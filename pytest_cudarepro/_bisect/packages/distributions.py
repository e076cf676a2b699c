"""What the metadata of installed distributions says: their needs, modules and pytest plugins."""

from __future__ import annotations

from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

# Some wheels ship these by mistake, and a project has its own.
_NOT_A_LIBRARY = ("test", "tests", "conftest")


def by_name(paths: list[str]) -> dict[str, metadata.Distribution]:
    """The distributions in these folders. Of several with one name, the first counts."""
    found: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions(path=paths):
        if distribution.name:
            found.setdefault(canonicalize_name(distribution.name), distribution)
    return found


def requirements_of(distribution: metadata.Distribution) -> list[Requirement]:
    """The requirements that hold here with no extra, without their markers."""
    requirements = []
    for text in distribution.requires or ():
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            requirement.marker = None
            requirements.append(requirement)
    return requirements


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def modules_of(distribution: metadata.Distribution) -> list[str]:
    """The modules at the top level. A namespace is none of them, as others share it."""
    modules = []
    for file in distribution.files or ():
        name = file.parts[0].removesuffix(".py")
        is_a_package = file.parts[1:] == ("__init__.py",)
        is_a_module = file.parts == (f"{name}.py",)
        if (is_a_package or is_a_module) and name.isidentifier() and name not in _NOT_A_LIBRARY:
            modules.append(name)
    return modules


def plugins_of(distribution: metadata.Distribution) -> dict[str, str]:
    """The name of each pytest plugin, with its module."""
    entries = distribution.entry_points.select(group="pytest11")
    return {entry.name: entry.module for entry in entries}
