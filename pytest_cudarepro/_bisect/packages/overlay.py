"""Laying one release of a package over this environment, without changing that."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

import msgspec
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pytest_cudarepro._bisect.packages import misfits
from pytest_cudarepro._bisect.packages.installer import CannotInstall, Installer
from pytest_cudarepro._bisect.trials import cache_folder, digest
from pytest_cudarepro._hardware.versions import of_distribution
from pytest_cudarepro._util.console import warn

_MISFITS = "misfits.json"


@dataclass(frozen=True)
class Overlay:
    folder: Path
    """It goes first on the path."""
    misfits: misfits.Misfits


class Overlays:
    """Each is kept in the cache, for later searches too."""

    def __init__(self, package: str, installer: Installer) -> None:
        self._package, self._installer = package, installer

    def of(self, release: str) -> Overlay | None:
        """None if this is the release that is installed."""
        if _is_installed_from_an_index(self._package, release):
            return None
        folder = cache_folder() / "packages" / self.environment / f"{self._package}-{release}"
        if not folder.is_dir():
            warn(f"fetching {self._package} {release} with {self._installer.name}")
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
                site = Path(draft, "site")
                self._fill(site, release)
                (site / _MISFITS).write_bytes(msgspec.json.encode(misfits.set_aside(site)))
                with suppress(OSError):  # another search has been faster
                    site.rename(folder)
        found = msgspec.json.decode((folder / _MISFITS).read_bytes(), type=misfits.Misfits)
        return Overlay(folder, found)

    @cached_property
    def environment(self) -> str:
        """A digest of what an overlay's content depends on: what is installed, and the index."""
        installed = sorted(f"{each.name} {each.version}" for each in metadata.distributions())
        settings = re.sub(r"://[^/@\s]*@", "://", self._installer.settings)
        return digest(sys.version, installed, self._installer.name, settings)

    def _fill(self, folder: Path, release: str) -> None:
        installer = self._installer
        if not installer.install([f"{self._package}=={release}"], folder):
            raise CannotInstall(
                f"{installer.name} could not install it, or a constraint of yours forbids it"
            )
        [distribution] = metadata.distributions(name=self._package, path=[str(folder)])
        needs = misfits.requirements_of(distribution)
        needs_but_torch = [need for need in needs if misfits.name_of(need) != "torch"]
        if all(map(_is_satisfied, needs_but_torch)):
            return
        wanted = [str(need) for need in needs_but_torch]
        if self._package != "torch" and (torch := of_distribution("torch")):
            wanted.append(f"torch=={torch}")
        if (plan := installer.plan(wanted)) is None:
            raise CannotInstall("its dependencies cannot be had beside the installed torch")
        missing = [
            f"{name}=={version}"
            for name, version in plan.items()
            if canonicalize_name(name) != self._package and of_distribution(name) != version
        ]
        with tempfile.TemporaryDirectory(dir=folder.parent) as more:
            # pip would replace a namespace, such as `nvidia`, that the folder already has.
            if missing and not installer.install(missing, Path(more)):
                raise CannotInstall(f"{installer.name} could not install its dependencies")
            shutil.copytree(more, folder, dirs_exist_ok=True, copy_function=os.replace)


def _is_installed_from_an_index(name: str, release: str) -> bool:
    """A maintainer's own checkout may bear the release's number, and have the fix all the same."""
    if (version := of_distribution(name)) is None:
        return False
    own = metadata.distribution(name)
    is_a_build = re.fullmatch(rf"{re.escape(release)}(?:\+(?:cpu|cu\d+|rocm[\d.]+))?", version)
    return bool(is_a_build and own.read_text("INSTALLER") and not own.read_text("direct_url.json"))


def _is_satisfied(requirement: Requirement) -> bool:
    version = of_distribution(requirement.name)
    return not requirement.extras and bool(
        version and requirement.specifier.contains(version, True)
    )
