"""Fetching releases with pip."""

from __future__ import annotations

import json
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

from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from pytest_cudarepro._bisect.packages.installer import run
from pytest_cudarepro._util.errors import BadInput

_INDEX_SETTING = re.compile(r"(?m)^[^=]*\.(?:(?:extra-)?index-url|no-index|find-links)=")
_SKIPPED_FILE = re.compile(
    r"(?m)^\s*(?:Skipping link|Link requires a different Python)\b"
    r".*?/([^/\s]+\.(?:whl|tar\.gz|zip))(?:[#?\s]|$)"
)


class Pip:
    name = "pip"

    def __init__(self) -> None:
        self._command: list[str] | None = None
        if find_spec("pip"):
            self._command = [sys.executable, "-m", "pip"]
        elif program := shutil.which("pip"):
            self._command = [program, "--python", sys.executable]

    @cached_property
    def settings(self) -> str:
        return self._run("config", "list").stdout if self._command else ""

    @property
    def has_index_settings(self) -> bool:
        return bool(_INDEX_SETTING.search(self.settings))

    def releases(self, package: str, low: Version, high: Version) -> set[Version]:
        # Only its log names the files that are yanked, or that are for another Python.
        log = self._run("index", "versions", "-vv", "--pre", package).stdout
        found = set()
        listed = re.search(r"(?m)^Available versions: (.*)", log)
        for text in listed[1].split(", ") if listed else ():
            with suppress(InvalidVersion):
                found.add(Version(text))
        for file in map(unquote, _SKIPPED_FILE.findall(log)):
            parse = parse_wheel_filename if file.endswith(".whl") else parse_sdist_filename
            with suppress(ValueError):
                name, version, *_ = parse(file)
                if name == package:
                    found.add(version)
        return found

    def plan(self, requirements: Sequence[str]) -> dict[str, str] | None:
        result = self._run("install", "--quiet", "--dry-run", "--report=-", *requirements)
        if result.returncode:
            return None
        entries = [entry["metadata"] for entry in json.loads(result.stdout)["install"]]
        return {entry["name"]: entry["version"] for entry in entries}

    def install(self, pins: Sequence[str], folder: Path) -> bool:
        options = "--quiet", "--no-deps", "--no-compile", "--no-user", f"--target={folder}"
        return self._run("install", *options, *pins).returncode == 0

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        if self._command is None:
            raise BadInput("pip is neither in this environment nor on the PATH")
        return run([*self._command, "--disable-pip-version-check", "--no-input", *arguments])
