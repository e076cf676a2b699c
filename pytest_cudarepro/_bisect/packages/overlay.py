"""Laying one release of a package over this environment, without changing that."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

import msgspec
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pytest_cudarepro._bisect.cache import cache_folder, digest
from pytest_cudarepro._bisect.packages.distributions import name_of, requirements_of
from pytest_cudarepro._bisect.packages.incompatible import Incompatible, set_aside
from pytest_cudarepro._bisect.packages.installer import CannotInstall, Installer
from pytest_cudarepro._hardware.versions import of_distribution
from pytest_cudarepro._util.console import warn

_INCOMPATIBLE_FILE = "incompatible.json"
# By this name the diagnosis knows that the code is a library's. A failure is then placed at the
# project's own line, which stays the same from one release to the next.
_SITE = "site-packages"
_CREDENTIALS = re.compile(r"://[^/@\s]*@")


@dataclass(frozen=True, kw_only=True)
class Overlay:
    """One release, with those of its dependencies that this environment lacks."""

    folder: Path
    """It goes first on Python's path."""
    incompatible: Incompatible


class OverlayCache:
    """The overlays of one package. Each is fetched on first use, and kept for later searches.

    An overlay is filled under another name and then renamed, so one that exists is complete.
    """

    def __init__(self, package: str, installer: Installer) -> None:
        self._package = package
        self._installer = installer

    def of(self, release: str) -> Overlay | None:
        """The overlay of a release, or None if that is the one that is installed."""
        if _is_installed_from_an_index(self._package, release):
            return None
        name = f"{self._package}-{release}"
        folder = cache_folder() / "packages" / self.environment / name / _SITE
        if not folder.is_dir():
            self._fetch(release, folder)
        stored = (folder / _INCOMPATIBLE_FILE).read_bytes()
        return Overlay(folder=folder, incompatible=msgspec.json.decode(stored, type=Incompatible))

    @cached_property
    def environment(self) -> str:
        """A digest of what an overlay's content depends on: what is installed, and the index."""
        installed = []
        for distribution in metadata.distributions():
            installed.append(f"{distribution.name} {distribution.version}")
        settings = _CREDENTIALS.sub("://", self._installer.settings)
        return digest(sys.version, sorted(installed), self._installer.name, settings)

    def _fetch(self, release: str, folder: Path) -> None:
        installer = self._installer
        warn(f"fetching {self._package} {release} with {installer.name}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, _SITE)
            if not installer.install([f"{self._package}=={release}"], draft):
                raise CannotInstall(
                    f"{installer.name} could not install it, or a constraint of yours forbids it"
                )
            missing = self._missing_dependencies(draft)
            if missing:
                self._add(missing, draft)
            (draft / _INCOMPATIBLE_FILE).write_bytes(msgspec.json.encode(set_aside(draft)))
            with suppress(OSError):  # Another search has been faster.
                draft.rename(folder)

    def _missing_dependencies(self, folder: Path) -> list[str]:
        """Pins of what the release in this folder needs. The installed torch is never replaced."""
        [distribution] = metadata.distributions(name=self._package, path=[str(folder)])
        needs = [need for need in requirements_of(distribution) if name_of(need) != "torch"]
        if all(_is_satisfied(need) for need in needs):
            return []
        wanted = [str(need) for need in needs]
        torch_version = of_distribution("torch")
        if torch_version and self._package != "torch":
            wanted.append(f"torch=={torch_version}")
        plan = self._installer.plan(wanted)
        if plan is None:
            raise CannotInstall("its dependencies cannot be had beside the installed torch")
        missing = []
        for name, version in plan.items():
            if canonicalize_name(name) != self._package and of_distribution(name) != version:
                missing.append(f"{name}=={version}")
        return missing

    def _add(self, pins: Sequence[str], folder: Path) -> None:
        # In the same folder, pip would replace a namespace, such as `nvidia`, that is there.
        with tempfile.TemporaryDirectory(dir=folder.parent) as apart:
            if not self._installer.install(pins, Path(apart)):
                raise CannotInstall(f"{self._installer.name} could not install its dependencies")
            shutil.copytree(apart, folder, dirs_exist_ok=True, copy_function=os.replace)


def _is_installed_from_an_index(name: str, release: str) -> bool:
    """Whether this very release is installed.

    A maintainer's own checkout may bear the release's number, and have the fix all the same.
    """
    version = of_distribution(name)
    if version is None:
        return False
    official_builds = rf"{re.escape(release)}(?:\+(?:cpu|cu\d+|rocm[\d.]+))?"
    if not re.fullmatch(official_builds, version):
        return False
    distribution = metadata.distribution(name)
    if distribution.read_text("direct_url.json"):
        return False
    return bool(distribution.read_text("INSTALLER"))


def _is_satisfied(requirement: Requirement) -> bool:
    """Whether the installed version will do. What an extra needs is left to the installer."""
    version = of_distribution(requirement.name)
    if not version or requirement.extras:
        return False
    return requirement.specifier.contains(version, prereleases=True)
