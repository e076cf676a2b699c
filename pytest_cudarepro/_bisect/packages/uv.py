"""Fetching releases with uv."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.version import InvalidVersion, Version

from pytest_cudarepro._bisect.packages.installer import run_installer
from pytest_cudarepro._bisect.packages.uv_settings import UvSettings
from pytest_cudarepro._util.errors import BadInput

_PLANNED = re.compile(r"(?m)^ \+ (\S+)==(\S+)")
_NO_SUCH_PACKAGE = re.compile(r"not found in the|no versions of \S+ and")


class Uv:
    """The `Installer` that runs `uv pip`."""

    name = "uv"

    def __init__(self) -> None:
        self._program = _find_uv()
        self._settings = UvSettings()

    @property
    def settings(self) -> str:
        return str(self._settings)

    @property
    def has_index_settings(self) -> bool:
        return self._settings.names_an_index

    def releases(self, package: str, low: Version, high: Version) -> set[Version]:
        """The releases between the two.

        uv has no command that lists them, so it is asked for one more until it has none. Its
        refusal then names those that are yanked, or that are for another Python.
        """
        found: set[Version] = set()
        while True:
            exclusions = "".join(f",!={version}" for version in sorted(found))
            with tempfile.TemporaryDirectory() as empty:
                options = "--dry-run", "--no-deps", "--prerelease=allow", f"--target={empty}"
                result = self._install([f"{package}>={low},<={high}{exclusions}"], options)
            has_refused = result.returncode != 0
            answer = " ".join(result.stderr.split())  # It may wrap its lines.
            if has_refused and "No solution found" not in answer:
                raise BadInput(f"uv could not read your index; try `uv pip install {package}`")
            if _NO_SUCH_PACKAGE.search(answer):
                return found

            named = _versions_in(answer, package)
            if has_refused:  # The ends are in the question, which a refusal repeats.
                named -= {low, high}
            new = {version for version in named - found if low <= version <= high}
            if not new:
                return found
            found |= new

    def plan(self, requirements: Sequence[str]) -> dict[str, str] | None:
        # A source does not hold for a dependency's dependency, so its index must be asked first.
        environ = dict(os.environ)
        urls = [index["url"] for index in self._settings.indexes_of_sources]
        if urls:
            environ["UV_INDEX"] = " ".join([*urls, environ.get("UV_INDEX", "")])
        # A dry run changes nothing, but uv would refuse one for a distribution's own Python.
        result = self._install(requirements, ["--dry-run", "--break-system-packages"], environ)
        if result.returncode:
            return None
        return dict(_PLANNED.findall(result.stderr))

    def install(self, pins: Sequence[str], folder: Path) -> bool:
        return self._install(pins, ["--no-deps", f"--target={folder}"]).returncode == 0

    def _install(
        self,
        requirements: Sequence[str],
        options: Sequence[str],
        environ: Mapping[str, str] | None = None,
    ) -> subprocess.CompletedProcess[str]:
        if self._program is None:
            raise BadInput("uv is not on the PATH; put it there, or give --installer pip")
        command = [self._program, "pip", "install", "--color=never", f"--python={sys.executable}"]
        with tempfile.TemporaryDirectory() as folder:
            project = Path(folder, "pyproject.toml")
            project.write_text(self._settings.project(requirements), encoding="utf-8")
            return run_installer([*command, *options, "-r", str(project)], environ)


def _find_uv() -> str | None:
    # `uv run` says in this variable where it is.
    if os.environ.get("UV"):
        return os.environ["UV"]
    on_the_path = shutil.which("uv")
    if on_the_path:
        return on_the_path
    return shutil.which("uv", path=Path(sys.executable).parent)


def _versions_in(answer: str, package: str) -> set[Version]:
    """The versions of the package that uv names, as in `name==1.2` or `name>=1.1,<=1.3`."""
    pattern = rf"(?:\b{re.escape(package)}|(?<=\d),)[<>=]=?(\d[\w.!+]*\w|\d)"
    versions = set()
    for text in re.findall(pattern, answer):
        with suppress(InvalidVersion):
            versions.add(Version(Version(text).public))
    return versions
