"""Fetching releases with pip."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

import msgspec
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from pytest_cudarepro._bisect.packages.installer import run_installer
from pytest_cudarepro._util.errors import BadInput

_INDEX_SETTING = re.compile(r"(?m)^[^=]*\.(?:(?:extra-)?index-url|no-index|find-links)=")
_AVAILABLE = re.compile(r"(?m)^Available versions: (.*)")
_SKIPPED_FILE = re.compile(
    r"(?m)^\s*(?:Skipping link|Link requires a different Python)\b"
    r".*?/([^/\s]+\.(?:whl|tar\.gz|zip))(?:[#?\s]|$)"
)


class _PlannedRelease(msgspec.Struct):
    name: str
    version: str


class _PlannedInstall(msgspec.Struct):
    metadata: _PlannedRelease


class _InstallReport(msgspec.Struct):
    """The part of `pip install --report` that says what would be installed."""

    install: list[_PlannedInstall]


class Pip:
    """The `Installer` that runs this environment's pip, or else the one on the PATH."""

    name = "pip"

    def __init__(self) -> None:
        self._command = _find_pip()

    @cached_property
    def settings(self) -> str:
        if self._command is None:
            return ""
        return self._run("config", "list").stdout

    @property
    def has_index_settings(self) -> bool:
        return bool(_INDEX_SETTING.search(self.settings))

    def releases(self, package: str, low: Version, high: Version) -> set[Version]:
        # `--json` would not do. Only the log names the files that are yanked or are for another
        # Python, and the pips that come with Python 3.10 and 3.11 lack that option.
        log = self._run("index", "versions", "-vv", "--pre", package).stdout
        found = set()
        available = _AVAILABLE.search(log)
        if available:
            for text in available[1].split(", "):
                with suppress(InvalidVersion):
                    found.add(Version(text))
        for file in _SKIPPED_FILE.findall(log):
            with suppress(ValueError):
                name, version = _release_of_file(unquote(file))
                if name == package:
                    found.add(version)
        return found

    def plan(self, requirements: Sequence[str]) -> dict[str, str] | None:
        result = self._run("install", "--quiet", "--dry-run", "--report=-", *requirements)
        if result.returncode:
            return None
        report = msgspec.json.decode(result.stdout, type=_InstallReport)
        return {entry.metadata.name: entry.metadata.version for entry in report.install}

    def install(self, pins: Sequence[str], folder: Path) -> bool:
        options = "--quiet", "--no-deps", "--no-compile", "--no-user", f"--target={folder}"
        return self._run("install", *options, *pins).returncode == 0

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        if self._command is None:
            raise BadInput("pip is neither in this environment nor on the PATH")
        options = "--disable-pip-version-check", "--no-input"
        return run_installer([*self._command, *options, *arguments])


def _find_pip() -> list[str] | None:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    program = shutil.which("pip")
    if program:
        return [program, "--python", sys.executable]
    return None


def _release_of_file(file: str) -> tuple[str, Version]:
    if file.endswith(".whl"):
        name, version, _build, _tags = parse_wheel_filename(file)
        return name, version
    return parse_sdist_filename(file)
